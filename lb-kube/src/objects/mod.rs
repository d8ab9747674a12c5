//! Reads just the fields that matter from each API object, so that no full object is ever held.

mod pod;

use std::{borrow::Cow, collections::BTreeMap, fmt::Debug, net::IpAddr};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};
use kube::{Resource, api::ObjectMeta};
use lb_common::Protocol;
use lb_core::{
    model::{
        Family, Node, ObjectName, Policy, Preference, Service, ServicePort, Slice, SliceEndpoint,
        SlicePort,
    },
    prices::Provider,
    settings::{KEYS, PREFIX, Setting, Settings},
    text::{Faults, excerpt},
    zone_config::ConfigMapData,
};
use log::warn;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use crate::{lenient, names::shared};

/// An object with one of these labels is not kube-proxy's, whatever the value.
pub const SKIP_LABELS: [&str; 2] = [OTHER_PROXY_LABEL, HEADLESS_LABEL];
pub(crate) const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const MANAGER: (&str, &str) =
    ("endpointslice.kubernetes.io/managed-by", "endpointslice-controller.k8s.io");
/// The label that ties a slice to its Service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// The label that holds a Node's zone.
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const REGION_LABEL: &str = "topology.kubernetes.io/region";
const DELETION_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

/// A kind of object that the agent watches.
pub trait Kind: Clone + Debug + Send + Sized + 'static {
    /// The API's own type, which knows the kind's names and paths.
    type Api: Resource<DynamicType = ()>;
    /// The fields that are read.
    type Fields: DeserializeOwned + AsRef<Metadata>;

    /// The model of an object, or `None` if it is not ours to use. A bad value that does not spoil
    /// the rest goes to `ignored`.
    fn reduce(fields: Self::Fields, ignored: &mut Faults) -> Result<Option<Self>>;
}

/// [`Kind::reduce`], with what is ignored going to the log.
pub fn reduce<T: Kind>(name: &ObjectName, fields: T::Fields) -> Result<Option<T>> {
    let mut ignored = Faults::default();
    let model = T::reduce(fields, &mut ignored);
    ignored.lines(format_args!("{} {name}", T::Api::kind(&()))).for_each(|line| warn!("{line}"));
    model
}

/// An API object, reduced on arrival. One that is malformed is logged and has no model, and does not
/// fail the list or the watch that it came in.
#[derive(Clone, Debug)]
pub struct Object<T> {
    meta: Box<ObjectMeta>,
    /// Its namespace and name.
    pub name: ObjectName,
    /// What the agent keeps of it.
    pub model: Option<T>,
}

/// What is read of an object that is malformed.
#[derive(Deserialize)]
struct Identity {
    metadata: IdentityFields,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IdentityFields {
    namespace: String,
    name: String,
    resource_version: Option<String>,
}

impl<'de, T: Kind> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let fields = serde_json::from_str::<T::Fields>(raw.get());
        let (name, resource_version) = if let Ok(fields) = &fields {
            let Metadata { namespace, name, resource_version, .. } = fields.as_ref();
            let [namespace, name] = [namespace, name].map(|it| it.as_str().unwrap_or_default());
            (ObjectName::new(namespace, name), resource_version.as_str().map(String::from))
        } else {
            let Identity { metadata } =
                serde_json::from_str(raw.get()).map_err(serde::de::Error::custom)?;
            (ObjectName::new(&metadata.namespace, &metadata.name), metadata.resource_version)
        };
        let model = fields
            .map_err(anyhow::Error::from)
            .and_then(|fields| reduce(&name, fields))
            .unwrap_or_else(|error| {
                warn!("skipping malformed {} {name}: {error:#}", T::Api::kind(&()));
                None
            });
        let meta = ObjectMeta { resource_version, ..Default::default() };
        Ok(Self { meta: Box::new(meta), name, model })
    }
}

impl<T: Kind> Resource for Object<T> {
    type DynamicType = ();
    type Scope = <T::Api as Resource>::Scope;

    fn kind(dynamic: &()) -> Cow<'_, str> {
        T::Api::kind(dynamic)
    }

    fn group(dynamic: &()) -> Cow<'_, str> {
        T::Api::group(dynamic)
    }

    fn version(dynamic: &()) -> Cow<'_, str> {
        T::Api::version(dynamic)
    }

    fn plural(dynamic: &()) -> Cow<'_, str> {
        T::Api::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}

/// Declares the wire form of part of an object. The API writes `null` and nothing interchangeably.
macro_rules! fields {
    ($($vis:vis $name:ident { $($(#[$attr:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $vis struct $name {
            $($(#[$attr])* #[serde(deserialize_with = "null_as_default")] $field: $type),*
        }
    )*};
}

use fields;

fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fields! {
    pub Metadata {
        // In a file, these three may be anything.
        namespace: Value,
        name: Value,
        resource_version: Value,
        labels: BTreeMap<String, String>,
        annotations: Annotations,
        creation_timestamp: Box<str>,
        deletion_timestamp: Option<String>,
    }
    Annotations {
        #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")] trigger_time: String,
        #[serde(rename = "service.kubernetes.io/topology-mode")] topology_mode: Option<String>,
        #[serde(rename = "service.kubernetes.io/topology-aware-hints")] old_topology_mode: Option<String>,
        #[serde(rename = "zonelb/max-overload")] max_overload: Option<String>,
        #[serde(rename = "zonelb/demand")] demand: Option<String>,
        #[serde(rename = "zonelb/prefer")] prefer: Option<String>,
        #[serde(rename = "zonelb/algorithm")] algorithm: Option<String>,
        #[serde(rename = "zonelb/slow-start")] slow_start: Option<String>,
    }
    PortFields { name: Option<Box<str>>, protocol: Option<String>, port: i64, node_port: i64 }

    pub ServiceFields { metadata: Metadata, spec: ServiceSpec, status: ServiceStatus }
    ServiceSpec {
        r#type: String,
        #[serde(rename = "clusterIP")] cluster_ip: String,
        #[serde(rename = "clusterIPs")] cluster_ips: Vec<String>,
        #[serde(rename = "externalIPs")] external_ips: Vec<String>,
        ports: Vec<PortFields>,
        selector: BTreeMap<String, Value>,
        internal_traffic_policy: String,
        external_traffic_policy: String,
        traffic_distribution: String,
        session_affinity: String,
        session_affinity_config: AffinityConfig,
        load_balancer_source_ranges: Vec<String>,
        health_check_node_port: i64,
    }
    AffinityConfig { #[serde(rename = "clientIP")] client_ip: ClientIpConfig }
    ClientIpConfig { timeout_seconds: Option<u32> }
    ServiceStatus { load_balancer: BalancerStatus }
    BalancerStatus { ingress: Vec<Ingress> }
    Ingress { ip: String, ip_mode: String }

    pub SliceFields {
        metadata: Metadata,
        address_type: String,
        ports: Vec<PortFields>,
        endpoints: Vec<EndpointFields>,
    }
    EndpointFields {
        addresses: Vec<String>,
        conditions: Conditions,
        node_name: Option<Box<str>>,
        zone: Option<Box<str>>,
        hints: Hints,
    }
    Conditions { ready: Option<bool>, serving: Option<bool>, terminating: bool }
    Hints { for_zones: Vec<Hint>, for_nodes: Vec<Hint> }
    Hint { name: Box<str> }

    pub ConfigFields { metadata: Metadata, data: BTreeMap<String, String> }

    pub NodeFields { metadata: Metadata, spec: NodeSpec, status: NodeStatus }
    NodeSpec {
        #[serde(rename = "podCIDRs")] pod_cidrs: Vec<String>,
        #[serde(rename = "providerID")] provider_id: String,
        taints: Vec<Taint>,
    }
    Taint { key: String }
    NodeStatus { addresses: Vec<NodeAddress>, conditions: Vec<NodeCondition> }
    // In a file, the status may be a bare true.
    NodeCondition { r#type: String, status: Value }
    NodeAddress { r#type: String, address: String }
}

macro_rules! with_metadata {
    ($($name:ident),*) => {$(
        impl AsRef<Metadata> for $name {
            fn as_ref(&self) -> &Metadata {
                &self.metadata
            }
        }
    )*};
}

with_metadata!(ServiceFields, SliceFields, ConfigFields, NodeFields);

impl Metadata {
    fn has_label(&self, key: &str) -> bool {
        self.labels.contains_key(key)
    }

    fn label(&self, key: &str) -> Option<Box<str>> {
        self.labels.get(key).filter(|value| !value.is_empty()).map(|value| value.as_str().into())
    }
}

impl PortFields {
    fn protocol(&self) -> Result<Protocol> {
        match self.protocol.as_deref() {
            None | Some("TCP") => Ok(Protocol::TCP),
            Some("UDP") => Ok(Protocol::UDP),
            Some("SCTP") => Ok(Protocol::SCTP),
            Some(other) => bail!("unknown protocol {other:?}"),
        }
    }
}

/// Zero stands for no port.
fn port_number(number: i64) -> Result<Option<u16>> {
    let port = u16::try_from(number).ok().with_context(|| format!("{number} is not a port"))?;
    Ok(Some(port).filter(|port| *port != 0))
}

fn policy(text: &str) -> Policy {
    if text == "Local" { Policy::Local } else { Policy::Cluster }
}

fn usable_ip(text: &str) -> Option<IpAddr> {
    lenient::ip(text).filter(|ip| !ip.is_unspecified())
}

/// A list that is collected from its wire form keeps that one's larger buffer, and one that has
/// grown has room for four. Most hold one item, and there are tens of thousands of them.
fn snug<T>(mut list: Vec<T>) -> Vec<T> {
    let mut snug = Vec::with_capacity(list.len());
    snug.append(&mut list);
    snug
}

/// Parses what it can. A bad entry does not take the rest of its Service with it.
fn each<T>(
    ignored: &mut Faults,
    what: &str,
    texts: impl IntoIterator<Item = String>,
    parse: fn(&str) -> Option<T>,
) -> Vec<T> {
    let parse = |text: String| {
        let parsed = parse(&text);
        if parsed.is_none() {
            ignored.add(format_args!("{:?}, which is not a usable {what}", excerpt(&text)));
        }
        parsed
    };
    snug(texts.into_iter().filter_map(parse).collect())
}

impl Annotations {
    /// A bad value is ignored alone.
    fn settings(&self, ignored: &mut Faults) -> Option<Box<Settings>> {
        let mut settings = Settings::default();
        // A Service that has turned topology off has said so for the defaults too.
        if self.topology_mode().is_some() {
            settings.tiers = Setting::Off;
        }
        let texts =
            [&self.prefer, &self.max_overload, &self.demand, &self.algorithm, &self.slow_start];
        for (key, text) in
            KEYS.into_iter().zip(texts).filter_map(|(key, it)| Some((key, it.as_ref()?)))
        {
            let complain =
                |error| ignored.add(format_args!("{PREFIX}{key} {:?}: {error}", excerpt(text)));
            settings.set(key, text).unwrap_or_else(complain);
        }
        (settings != Settings::default()).then(|| settings.into())
    }

    fn topology_mode(&self) -> Option<&str> {
        self.old_topology_mode.as_deref().or(self.topology_mode.as_deref())
    }
}

impl Kind for ConfigMapData {
    type Api = core::ConfigMap;
    type Fields = ConfigFields;

    fn reduce(fields: ConfigFields, _: &mut Faults) -> Result<Option<Self>> {
        Ok(Some(Self(fields.data)))
    }
}

impl Kind for Service {
    type Api = core::Service;
    type Fields = ServiceFields;

    fn reduce(fields: ServiceFields, ignored: &mut Faults) -> Result<Option<Self>> {
        let ServiceFields { metadata, mut spec, status } = fields;
        let has_selector = !spec.selector.is_empty();
        if spec.cluster_ip == "None" && !metadata.has_label(OTHER_PROXY_LABEL) {
            let created = metadata.creation_timestamp;
            return Ok(Some(Self { created, has_selector, ..Self::default() }));
        }
        if SKIP_LABELS.iter().any(|label| metadata.has_label(label))
            || spec.r#type == "ExternalName"
            || spec.cluster_ip.is_empty()
        {
            return Ok(None);
        }
        if spec.cluster_ips.is_empty() {
            spec.cluster_ips.push(spec.cluster_ip);
        }
        let cluster_ips = spec.cluster_ips.iter().map(|text| {
            usable_ip(text).with_context(|| format!("{text:?} is not a usable cluster IP"))
        });
        let mut cluster_ips: Vec<_> = cluster_ips.collect::<Result<_>>()?;
        cluster_ips.sort_by_key(|ip| Family::of(*ip));
        cluster_ips.dedup_by_key(|ip| Family::of(*ip));
        let ports = spec.ports.into_iter().map(|port| {
            Ok(ServicePort {
                protocol: port.protocol()?,
                port: port_number(port.port)?.context("a port has no number")?,
                node_port: port_number(port.node_port)?,
                name: port.name.unwrap_or_default(),
            })
        });
        let ingress = status.load_balancer.ingress.into_iter();
        let ingress = ingress.filter(|it| !it.ip.is_empty() && matches!(&*it.ip_mode, "" | "VIP"));
        let external_policy = policy(&spec.external_traffic_policy);
        let is_checked = spec.r#type == "LoadBalancer" && external_policy == Policy::Local;
        let timeout = spec.session_affinity_config.client_ip.timeout_seconds;
        Ok(Some(Self {
            preference: Preference::of(
                metadata.annotations.topology_mode(),
                &spec.traffic_distribution,
            ),
            settings: metadata.annotations.settings(ignored),
            has_selector,
            created: metadata.creation_timestamp,
            cluster_ips: snug(cluster_ips),
            external_ips: each(ignored, "external IP", spec.external_ips, usable_ip),
            ingress_ips: each(ignored, "ingress IP", ingress.map(|it| it.ip), usable_ip),
            source_ranges: each(ignored, "range", spec.load_balancer_source_ranges, lenient::cidr),
            ports: snug(ports.collect::<Result<_>>()?),
            internal_policy: policy(&spec.internal_traffic_policy),
            external_policy,
            affinity_seconds: match spec.session_affinity.as_str() {
                "ClientIP" => timeout.unwrap_or(DEFAULT_AFFINITY_SECONDS),
                _ => 0,
            },
            health_check_port: port_number(spec.health_check_node_port)?.filter(|_| is_checked),
        }))
    }
}

impl Kind for Slice {
    type Api = discovery::EndpointSlice;
    type Fields = SliceFields;

    fn reduce(fields: SliceFields, ignored: &mut Faults) -> Result<Option<Self>> {
        let family = match fields.address_type.as_str() {
            "IPv4" => Family::V4,
            "IPv6" => Family::V6,
            _ => return Ok(None),
        };
        let service = fields.metadata.label(SERVICE_NAME_LABEL);
        let Some(service) = service.filter(|_| !fields.metadata.has_label(OTHER_PROXY_LABEL))
        else {
            return Ok(None);
        };
        let mut ports = Vec::with_capacity(fields.ports.len());
        for fields in fields.ports {
            // The API does not check a slice's port numbers, so one bad port spares the others.
            let number = port_number(fields.port).unwrap_or_else(|error| {
                ignored.add(format_args!("a port: {error}"));
                None
            });
            let protocol = fields.protocol()?;
            ports.extend(fields.name.zip(number).map(|(name, port)| SlicePort {
                name,
                protocol,
                port,
            }));
        }
        let names = |hints: Vec<Hint>| hints.iter().map(|hint| shared(&hint.name)).collect();
        let mut endpoints = Vec::with_capacity(fields.endpoints.len());
        for endpoint in fields.endpoints {
            let Some(text) = endpoint.addresses.first() else { continue };
            let Some(ip) = usable_ip(text).filter(|ip| Family::of(*ip) == family) else {
                let (text, wanted) = (excerpt(text), family.name());
                ignored.add(format_args!("{text:?}, which is not an {wanted} address"));
                continue;
            };
            endpoints.push(SliceEndpoint {
                ip,
                ready: endpoint.conditions.ready.unwrap_or(true),
                serving: endpoint.conditions.serving.unwrap_or(true),
                terminating: endpoint.conditions.terminating,
                node: endpoint.node_name.as_deref().map(shared),
                zone: endpoint.zone.as_deref().filter(|zone| !zone.is_empty()).map(shared),
                is_zone_inferred: false,
                for_nodes: names(endpoint.hints.for_nodes),
                for_zones: names(endpoint.hints.for_zones),
            });
        }
        let triggered = fields.metadata.annotations.trigger_time.parse().ok();
        Ok(Some(Self {
            service,
            ports,
            endpoints,
            triggered: triggered.map(|at| (family, at)),
            is_headless: fields.metadata.has_label(HEADLESS_LABEL),
            is_managed: fields.metadata.label(MANAGER.0).is_some_and(|it| *it == *MANAGER.1),
        }))
    }
}

impl Kind for Node {
    type Api = core::Node;
    type Fields = NodeFields;

    fn reduce(fields: NodeFields, _: &mut Faults) -> Result<Option<Self>> {
        let NodeFields { metadata, spec, status } = fields;
        let (mut addresses, mut all_addresses) = (Vec::new(), Vec::new());
        for kind in ["InternalIP", "ExternalIP"] {
            let listed = status.addresses.iter().filter(|address| address.r#type == kind);
            for ip in listed.filter_map(|address| usable_ip(&address.address)) {
                all_addresses.push(ip);
                if Family::of(ip).among(&addresses).next().is_none() {
                    addresses.push(ip);
                }
            }
        }
        addresses.sort();
        Ok(Some(Self {
            zone: metadata.label(ZONE_LABEL),
            region: metadata.label(REGION_LABEL),
            addresses,
            all_addresses,
            is_down: status
                .conditions
                .iter()
                .any(|it| it.r#type == "Ready" && it.status != "True" && it.status != true),
            provider: Provider::of(&spec.provider_id),
            pod_cidrs: spec.pod_cidrs.iter().filter_map(|text| lenient::cidr(text)).collect(),
            eligible: metadata.deletion_timestamp.is_none()
                && spec.taints.iter().all(|taint| taint.key != DELETION_TAINT),
        }))
    }
}
