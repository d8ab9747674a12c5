//! The objects, reduced as the agent reduces them, with the few more fields that explain them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use lb_common::Algorithm;
use lb_core::{
    defaults::Defaults,
    demand::Demand,
    model::{Family, ObjectName, Service, Slice},
    prices::Provider,
    settings::{KEYS, PREFIX},
    steering::Steering,
    zone_config::{self, ConfigMapData, ZoneConfig},
};
use lb_kube::{Kind, SKIP_LABELS, ZONE_LABEL, zones};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use serde_path_to_error::Segment;

use super::document::{Fault, Step};

pub(super) const OLD_ZONE_LABEL: &str = "failure-domain.beta.kubernetes.io/zone";
/// The first that a Service has decides alone.
pub(super) const TOPOLOGY_ANNOTATIONS: [&str; 2] =
    ["service.kubernetes.io/topology-aware-hints", "service.kubernetes.io/topology-mode"];
const CONTROL_PLANE_LABELS: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];

/// The kinds that are read, by their names in Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ObjectKind {
    Service,
    EndpointSlice,
    Node,
    /// One of zonelb's that steer.
    ConfigMap,
}

impl ObjectKind {
    /// None for a kind that is skipped, such as another group's `Service`.
    pub(crate) fn of(kind: &str, api_version: Option<&str>, name: Option<&str>) -> Option<Self> {
        let group = api_version.and_then(|it| it.split_once('/')).map(|it| it.0);
        match (kind, group) {
            ("Service", None) => Some(Self::Service),
            ("EndpointSlice", None | Some("discovery.k8s.io")) => Some(Self::EndpointSlice),
            ("Node", None) => Some(Self::Node),
            ("ConfigMap", None)
                if matches!(
                    name,
                    Some(zone_config::ZONES | zone_config::DEMAND | zone_config::DEFAULTS)
                ) =>
            {
                Some(Self::ConfigMap)
            }
            _ => None,
        }
    }
}

/// Why no proxy of kube-proxy's kind handles a Service.
pub(crate) enum Unproxied {
    Headless,
    ExternalName,
    /// It has this label, with this value.
    Labelled(&'static str, String),
}

pub(crate) struct Described {
    pub name: ObjectName,
    pub model: Result<Service, Unproxied>,
    pub cluster_ips: Vec<IpAddr>,
    /// None if it has no cluster IP yet, and names no families.
    pub families: Option<Vec<Family>>,
    pub distribution: Option<String>,
    /// The topology annotation in force, and its value.
    pub annotation: Option<(&'static str, String)>,
    /// Its `zonelb/` annotations as they are written, without that prefix.
    pub settings: BTreeMap<&'static str, String>,
    pub has_topology_keys: bool,
    pub selector: BTreeMap<String, String>,
}

#[derive(Clone, Default)]
pub(crate) struct Place {
    pub zone: Option<String>,
    pub old_zone: Option<String>,
    pub cpu: f64,
    pub is_ready: bool,
    /// Whether it says that it is not ready. A file may say nothing.
    pub is_down: bool,
    pub is_control_plane: bool,
}

#[derive(Default)]
pub(crate) struct Snapshot {
    pub services: BTreeMap<ObjectName, Described>,
    /// By Service, then by the slice's name.
    slices: BTreeMap<ObjectName, BTreeMap<Box<str>, Slice>>,
    pods: BTreeMap<ObjectName, HashMap<IpAddr, String>>,
    pub nodes: BTreeMap<String, Place>,
    /// Whether a Service without slices really has none.
    pub has_every_slice: bool,
    zone_config: ZoneConfig,
    demands: HashMap<ObjectName, Demand>,
    pub defaults: Defaults,
    /// What could not be read of those three.
    pub faults: Vec<String>,
    /// The minor version of Kubernetes: the server's, or else the newest kubelet's.
    pub minor_version: Option<u32>,
    /// The Nodes' clouds.
    pub providers: BTreeSet<Provider>,
    /// If zonelb only observes, the zones that it would drain as the proxy.
    pub ignored_drains: Option<BTreeSet<Arc<str>>>,
}

/// The first with `PreferSameZone` and `PreferSameNode`. An older server rejects them.
const NEW_NAMES_SINCE: u32 = 34;

/// Of a version such as `v1.33.4-eks-1`.
pub(super) fn minor_version(version: &str) -> Option<u32> {
    version.split('.').nth(1)?.parse().ok()
}

fn typed<T: DeserializeOwned>(object: &Value) -> Result<T, Fault> {
    serde_path_to_error::deserialize(object).map_err(|error| {
        let step = |segment: &Segment| match segment {
            Segment::Seq { index } => Some(Step::Index(*index)),
            Segment::Map { key } => Some(Step::Key(key.clone())),
            _ => None,
        };
        Fault { path: error.path().iter().filter_map(step).collect(), cause: error.to_string() }
    })
}

fn reduce<T: Kind>(name: &ObjectName, object: &Value) -> Result<Option<T>, Fault> {
    lb_kube::reduce(name, typed(object)?).map_err(|error| Fault::here(format!("{error:#}")))
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|it| !it.is_empty()).map(Into::into)
}

/// Where all values are strings, Kubernetes reads a key without a value as the empty one.
fn fill_in_strings(object: &mut Value) {
    for path in ["/metadata/labels", "/metadata/annotations", "/spec/selector", "/data"] {
        let entries = object.pointer_mut(path).and_then(Value::as_object_mut).into_iter().flatten();
        entries.filter(|(_, value)| value.is_null()).for_each(|(_, value)| *value = "".into());
    }
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Snapshot {
    /// Takes in an object. A later copy replaces an earlier one.
    pub(crate) fn add(
        &mut self,
        kind: ObjectKind,
        mut object: Value,
        namespace: &str,
    ) -> Result<(), Fault> {
        fill_in_strings(&mut object);
        let metadata = &object["metadata"];
        let Some(name) = text(&metadata["name"]) else {
            return Err(Fault::here(format!("this {kind:?} has no metadata.name")));
        };
        let namespace = text(&metadata["namespace"]).unwrap_or_else(|| namespace.into());
        let name = ObjectName::new(if kind == ObjectKind::Node { "" } else { &namespace }, &name);
        match kind {
            ObjectKind::Service => self.add_service(&name, object),
            ObjectKind::EndpointSlice => self.add_slice(&name, object),
            ObjectKind::Node => self.add_node(&name, &object),
            ObjectKind::ConfigMap => self.add_config(&name, &object),
        }
        .map_err(|it| Fault { cause: format!("{kind:?} {name}: {}", it.cause), ..it })
    }

    fn add_service(&mut self, name: &ObjectName, mut object: Value) -> Result<(), Fault> {
        #[derive(Deserialize)]
        struct More {
            spec: Spec,
        }
        #[derive(Deserialize)]
        struct Spec {
            selector: Option<BTreeMap<String, String>>,
        }
        let More { spec: Spec { selector } } = typed(&object)?;

        // A manifest that has not been applied has no cluster IP yet.
        let spec = &object["spec"];
        let first = text(&spec["clusterIP"]).or_else(|| text(&spec["clusterIPs"][0]));
        let all = items(&spec["clusterIPs"]).chain([&spec["clusterIP"]]);
        let cluster_ips = all.filter_map(|it| it.as_str()?.parse().ok()).collect();
        if let Some(spec) = object.get_mut("spec").and_then(Value::as_object_mut) {
            spec.insert("clusterIP".into(), json!(first.as_deref().unwrap_or("192.0.2.1")));
        }
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let model = reduce::<Service>(name, &object)?.filter(|it| !it.is_headless());
        let model = model.ok_or_else(|| {
            let labelled = |label| {
                Some(Unproxied::Labelled(label, metadata["labels"][label].as_str()?.into()))
            };
            match SKIP_LABELS.into_iter().find_map(labelled) {
                _ if spec["type"] == "ExternalName" => Unproxied::ExternalName,
                Some(labelled) if first.as_deref() != Some("None") => labelled,
                _ => Unproxied::Headless,
            }
        });
        let families: Vec<_> = match (&model, first) {
            (Ok(model), Some(_)) => model.cluster_ips.iter().map(|ip| Family::of(*ip)).collect(),
            _ => Family::ALL
                .into_iter()
                .filter(|it| items(&spec["ipFamilies"]).any(|name| name == it.name()))
                .collect(),
        };
        let annotated = |key: &str| metadata["annotations"][key].as_str().map(String::from);
        let described = Described {
            name: name.clone(),
            model,
            cluster_ips,
            families: Some(families).filter(|it| !it.is_empty()),
            distribution: text(&spec["trafficDistribution"]),
            annotation: TOPOLOGY_ANNOTATIONS
                .into_iter()
                .find_map(|key| Some((key, annotated(key)?))),
            settings: KEYS
                .into_iter()
                .filter_map(|key| Some((key, annotated(&format!("{PREFIX}{key}"))?)))
                .collect(),
            has_topology_keys: items(&spec["topologyKeys"]).next().is_some(),
            selector: selector.unwrap_or_default(),
        };
        self.services.insert(name.clone(), described);
        Ok(())
    }

    fn add_slice(&mut self, name: &ObjectName, mut object: Value) -> Result<(), Fault> {
        // The API server would fill in the name of a port that has none.
        let ports = object.get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten();
        for port in ports.filter_map(Value::as_object_mut) {
            if port.get("name").is_none_or(Value::is_null) {
                port.insert("name".into(), "".into());
            }
        }
        let Some(slice) = reduce::<Slice>(name, &object)? else { return Ok(()) };
        let service = ObjectName::new(&name.namespace, &slice.service);
        let pod = |endpoint: &Value| {
            let ip = endpoint["addresses"][0].as_str()?.parse().ok();
            ip.zip(text(&endpoint["targetRef"]["name"]))
        };
        let pods = items(&object["endpoints"]).filter_map(pod);
        self.pods.entry(service.clone()).or_default().extend(pods);
        self.slices.entry(service).or_default().insert(name.name.clone(), slice);
        Ok(())
    }

    fn add_node(&mut self, name: &ObjectName, object: &Value) -> Result<(), Fault> {
        let node = reduce::<lb_core::model::Node>(name, object)?.unwrap_or_default();
        self.providers.extend(node.provider);
        let (labels, status) = (&object["metadata"]["labels"], &object["status"]);
        let kubelet = status["nodeInfo"]["kubeletVersion"].as_str().and_then(minor_version);
        self.minor_version = self.minor_version.max(kubelet);
        let is_ready =
            |it: &Value| it["type"] == "Ready" && (it["status"] == "True" || it["status"] == true);
        let place = Place {
            zone: text(&labels[ZONE_LABEL]),
            old_zone: text(&labels[OLD_ZONE_LABEL]),
            cpu: cpus(&status["allocatable"]["cpu"]).unwrap_or(0.0),
            is_ready: items(&status["conditions"]).any(is_ready),
            is_down: node.is_down,
            is_control_plane: CONTROL_PLANE_LABELS.iter().any(|label| labels.get(label).is_some()),
        };
        self.nodes.insert(name.name.to_string(), place);
        Ok(())
    }

    fn add_config(&mut self, name: &ObjectName, object: &Value) -> Result<(), Fault> {
        let entries = reduce::<ConfigMapData>(name, object)?.unwrap_or_default();
        let faults;
        match &*name.name {
            zone_config::ZONES => {
                (self.zone_config, faults) =
                    zones::read_zone_config(&entries, jiff::Timestamp::now());
            }
            zone_config::DEMAND => (self.demands, faults) = zones::read_demands(&entries),
            _ => (self.defaults, faults) = Defaults::read(&entries),
        }
        let lines = zones::fault_lines(&name.name, &faults);
        self.faults.extend(lines.iter().map(|it| format!("WARNING  {it}.")));
        Ok(())
    }

    /// Gives the endpoints without a zone that of their address, once all objects have been added.
    pub(crate) fn place_endpoints(&mut self) {
        for slice in self.slices.values_mut().flat_map(BTreeMap::values_mut) {
            self.zone_config.infer_zones(slice);
        }
    }

    /// Whether the server takes `PreferSameZone` and `PreferSameNode`, as far as is known.
    pub(crate) fn has_new_names(&self) -> bool {
        self.minor_version.is_none_or(|it| it >= NEW_NAMES_SINCE)
    }

    /// The `trafficDistribution` that asks this server for the client's zone.
    pub(crate) fn same_zone(&self) -> &'static str {
        if self.has_new_names() { "PreferSameZone" } else { "PreferClose" }
    }

    /// Whether anything that only zonelb obeys bears on a Service.
    pub(crate) fn is_steered(&self, service: &Described) -> bool {
        let Steering { cap, tiers, algorithm, slow_start, zone_config, .. } =
            self.steering(service);
        let is_weighted = algorithm != Algorithm::RANDOM || slow_start.is_some();
        cap.is_some() || tiers.is_some() || is_weighted || !zone_config.drained().is_empty()
    }

    /// Takes all of that out, for a cluster in which zonelb only observes.
    pub(crate) fn leave_to_kube_proxy(&mut self) {
        self.ignored_drains
            .get_or_insert_default()
            .extend(self.zone_config.drained().iter().cloned());
        self.zone_config = self.zone_config.at(jiff::Timestamp::MAX);
    }

    /// The zones in which every Node `is_out`.
    pub(crate) fn zones_without(&self, is_out: impl Fn(&str, &Place) -> bool) -> BTreeSet<&str> {
        let mut zones = BTreeMap::new();
        for (name, place) in &self.nodes {
            *zones.entry(place.zone.as_deref()).or_insert(true) &= is_out(name, place);
        }
        zones.into_iter().filter_map(|(zone, is_out)| zone.filter(|_| is_out)).collect()
    }

    /// A sentence about the drained zones that no Node is in.
    pub(crate) fn stray_drains(&self) -> Option<String> {
        let has_nodes = |zone: &str| self.nodes.values().any(|it| it.zone.as_deref() == Some(zone));
        zones::stray_drains(&self.zone_config, has_nodes).filter(|_| !self.nodes.is_empty())
    }

    /// All that steers a Service, as an agent would have it.
    pub(crate) fn steering<'a>(&'a self, service: &'a Described) -> Steering<'a> {
        let unproxied = Steering { zone_config: &self.zone_config, ..Steering::default() };
        service.model.as_ref().map_or(unproxied, |model| self.steering_of(&service.name, model))
    }

    /// [`Self::steering`], if the Service were this.
    pub(crate) fn steering_of<'a>(
        &'a self,
        name: &ObjectName,
        service: &'a Service,
    ) -> Steering<'a> {
        let said = self.defaults.apply(name, service, self.demands.get(name));
        let obeyed = if self.ignored_drains.is_none() {
            said
        } else {
            Steering { demand: said.demand, ..Steering::default() }
        };
        Steering { zone_config: &self.zone_config, ..obeyed }
    }

    /// What its annotations and the defaults ask for, obeyed or not.
    pub(crate) fn requested<'a>(&'a self, service: &'a Described) -> Steering<'a> {
        let apply =
            |model| self.defaults.apply(&service.name, model, self.demands.get(&service.name));
        service.model.as_ref().map(apply).unwrap_or_default()
    }

    /// A Service's slices, in the order of their names.
    pub(crate) fn slices(&self, service: &ObjectName) -> impl Iterator<Item = &Slice> {
        let is_proxied = self.services.get(service).is_some_and(|it| it.model.is_ok());
        let all = self.slices.get(service).into_iter().flat_map(BTreeMap::values);
        all.filter(move |it| !(is_proxied && it.is_headless))
    }

    pub(crate) fn pod(&self, service: &ObjectName, ip: IpAddr) -> Option<&str> {
        self.pods.get(service)?.get(&ip).map(String::as_str)
    }

    /// The Nodes, and any other node that an endpoint is on, in that endpoint's zone.
    pub(crate) fn places(&self) -> BTreeMap<String, Place> {
        let mut places = self.nodes.clone();
        let slices = self.slices.values().flat_map(BTreeMap::values).filter(|it| !it.is_headless);
        for endpoint in slices.flat_map(|it| &it.endpoints) {
            let zone = endpoint.zone.as_deref().map(String::from);
            let unnamed =
                || Some(format!("(any in {})", zone.as_ref()?)).filter(|_| self.nodes.is_empty());
            if let Some(name) = endpoint.node.as_deref().map(String::from).or_else(unnamed) {
                places.entry(name).or_insert_with(|| Place { zone, ..Place::default() });
            }
        }
        places
    }
}

/// A quantity such as `4` or `3920m`.
fn cpus(quantity: &Value) -> Option<f64> {
    let Some(text) = quantity.as_str() else { return quantity.as_f64() };
    let scaled = |(suffix, scale): (&str, f64)| {
        Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * scale)
    };
    [("", 1.0), ("m", 1e-3), ("k", 1e3)].into_iter().find_map(scaled).filter(|it| it.is_finite())
}
