//! The agent's picture of the cluster, and which Services each change touches.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    defaults::Defaults,
    demand::Demand,
    model::{Node, ObjectName, Service, Slice, Viewpoint},
    steering::{Health, Steering},
    zone_config::ZoneConfig,
};

/// One step of a watch.
#[derive(Clone, Debug)]
pub enum Change<T> {
    /// A full list follows. What it leaves out has been deleted.
    ListBegins,
    /// An object is now this, or is gone or of no use.
    Set(ObjectName, Option<T>),
    /// The list is complete.
    ListEnds,
}

/// One step of any of the watches.
#[derive(Clone, Debug)]
pub enum Update {
    /// Of the Services.
    Service(Change<Service>),
    /// Of the EndpointSlices.
    Slice(Change<Slice>),
    /// Of the agent's own Node.
    Node(Change<Node>),
}

/// Where a watch is with its lists.
#[derive(Default)]
struct Listing {
    /// During a list, the objects known from before that it has not named yet.
    unseen: Option<HashSet<ObjectName>>,
    has_ended: bool,
}

impl Listing {
    /// The objects that a step sets or deletes.
    fn step<T>(
        &mut self,
        change: Change<T>,
        known: impl Iterator<Item = ObjectName>,
    ) -> Vec<(ObjectName, Option<T>)> {
        match change {
            Change::ListBegins => {
                self.unseen = Some(known.collect());
                Vec::new()
            }
            Change::Set(name, object) => {
                if let Some(unseen) = &mut self.unseen {
                    unseen.remove(&name);
                }
                vec![(name, object)]
            }
            Change::ListEnds => {
                self.has_ended = true;
                self.unseen.take().into_iter().flatten().map(|name| (name, None)).collect()
            }
        }
    }

    const fn is_complete(&self) -> bool {
        self.has_ended && self.unseen.is_none()
    }
}

/// A slice with its name. A slice that has not changed stays the same `Arc`.
pub type NamedSlice = (Arc<str>, Arc<Slice>);

/// One Service's slices, in the order of their names. Most have one, and a tree has room for eleven.
#[derive(Default)]
struct Siblings(Vec<NamedSlice>);

impl Siblings {
    fn place_of(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(other, _)| (**other).cmp(name))
    }

    fn get(&self, name: &str) -> Option<&Slice> {
        self.place_of(name).ok().map(|place| &*self.0[place].1)
    }

    fn set(&mut self, name: &str, slice: Option<Slice>) {
        match (self.place_of(name), slice.map(Arc::new)) {
            (Ok(place), Some(slice)) => self.0[place].1 = slice,
            (Ok(place), None) => drop(self.0.remove(place)),
            (Err(place), Some(slice)) => {
                if self.0.is_empty() {
                    self.0.reserve_exact(1);
                }
                self.0.insert(place, (name.into(), slice));
            }
            (Err(_), None) => {}
        }
    }
}

/// A Service and its slices, as they were at one time.
#[derive(Clone, Debug)]
pub struct SharedService {
    /// The Service.
    pub service: Arc<Service>,
    /// Its slices.
    pub slices: Box<[NamedSlice]>,
}

/// Returns the name if that is a change.
fn replace<T: PartialEq>(
    all: &mut HashMap<ObjectName, T>,
    name: &ObjectName,
    value: Option<T>,
) -> Option<ObjectName> {
    if all.get(name) == value.as_ref() {
        return None;
    }
    all.remove(name);
    all.extend(value.map(|it| (name.clone(), it)));
    Some(name.clone())
}

/// The Services, their slices and this Node.
#[derive(Default)]
pub struct Cluster {
    node_name: Box<str>,
    node: Option<Node>,
    services: HashMap<ObjectName, Arc<Service>>,
    /// By Service. A slice may come before its Service.
    slices: HashMap<ObjectName, Siblings>,
    owners: HashMap<ObjectName, Box<str>>,
    zone_config: ZoneConfig,
    demands: HashMap<ObjectName, Demand>,
    defaults: Defaults,
    health: HashMap<ObjectName, Health>,
    warming: HashMap<ObjectName, BTreeMap<IpAddr, f64>>,
    listings: [Listing; 3],
    touched: BTreeSet<ObjectName>,
}

impl Cluster {
    /// An empty cluster, as the node with this name sees it.
    pub fn new(node_name: &str) -> Self {
        Self { node_name: node_name.into(), ..Self::default() }
    }

    /// Takes in one step of a watch.
    pub fn apply(&mut self, update: Update) {
        let [services, slices, nodes] = &mut self.listings;
        match update {
            Update::Service(change) => {
                for (name, service) in services.step(change, self.services.keys().cloned()) {
                    self.set_service(name, service);
                }
            }
            Update::Slice(change) => {
                for (name, slice) in slices.step(change, self.owners.keys().cloned()) {
                    self.set_slice(&name, slice);
                }
            }
            Update::Node(change) => {
                let known = self.node.iter().map(|_| ObjectName::new("", &self.node_name));
                for (_, node) in nodes.step(change, known) {
                    self.set_node(node);
                }
            }
        }
    }

    fn set_service(&mut self, name: ObjectName, service: Option<Service>) {
        if self.service(&name) == service.as_ref() {
            return;
        }
        match service {
            Some(service) => self.services.insert(name.clone(), Arc::new(service)),
            None => self.services.remove(&name),
        };
        self.touched.insert(name);
    }

    fn set_slice(&mut self, name: &ObjectName, mut slice: Option<Slice>) {
        if let Some(slice) = &mut slice {
            self.zone_config.infer_zones(slice);
        }
        let service_named = |service: &str| ObjectName::new(&name.namespace, service);
        if let Some(owner) = self.owners.get(name).map(|owner| service_named(owner))
            && let Some(siblings) = self.slices.get_mut(&owner)
        {
            if siblings.get(&name.name) == slice.as_ref() {
                return;
            }
            siblings.set(&name.name, None);
            if siblings.0.is_empty() {
                self.slices.remove(&owner);
            }
            self.owners.remove(name);
            self.touched.insert(owner);
        }
        if let Some(slice) = slice {
            let owner = service_named(&slice.service);
            self.owners.insert(name.clone(), slice.service.clone());
            self.slices.entry(owner.clone()).or_default().set(&name.name, Some(slice));
            self.touched.insert(owner);
        }
    }

    fn set_node(&mut self, node: Option<Node>) {
        // A deleted Node still has pods running, so its zone and addresses stay in force.
        let node = node.or_else(|| Some(Node { eligible: false, ..self.node.clone()? }));
        let routing = |node: &Option<Node>| node.clone().map(|node| (node.zone, node.addresses));
        if routing(&node) != routing(&self.node) {
            self.touch_all();
        }
        self.node = node;
    }

    /// Replaces what is known of the zones.
    pub fn set_zone_config(&mut self, zone_config: ZoneConfig) {
        if zone_config != self.zone_config {
            for (_, slice) in self.slices.values_mut().flat_map(|siblings| &mut siblings.0) {
                if slice.endpoints.iter().any(|it| it.zone.is_none() || it.is_zone_inferred) {
                    zone_config.infer_zones(Arc::make_mut(slice));
                }
            }
            self.zone_config = zone_config;
            self.touch_all();
        }
    }

    /// What is known of the zones.
    pub const fn zone_config(&self) -> &ZoneConfig {
        &self.zone_config
    }

    /// Replaces the demands that have been measured.
    pub fn set_demands(&mut self, demands: HashMap<ObjectName, Demand>) {
        let changed = self
            .demands
            .keys()
            .chain(demands.keys())
            .filter(|name| self.demands.get(name) != demands.get(name));
        self.touched.extend(changed.cloned());
        self.demands = demands;
    }

    /// Replaces the defaults.
    pub fn set_defaults(&mut self, defaults: Defaults) {
        if defaults != self.defaults {
            self.defaults = defaults;
            self.touch_all();
        }
    }

    /// Replaces what is known of a Service's backends. None stands for nothing wrong.
    pub fn set_health(&mut self, name: &ObjectName, health: Option<Health>) {
        self.touched.extend(replace(&mut self.health, name, health));
    }

    /// Replaces the weights of a Service's endpoints that are in their slow start.
    pub fn set_warming(&mut self, name: &ObjectName, weights: BTreeMap<IpAddr, f64>) {
        self.touched.extend(replace(
            &mut self.warming,
            name,
            Some(weights).filter(|it| !it.is_empty()),
        ));
    }

    /// All that steers a Service.
    pub fn steering(&self, name: &ObjectName) -> Steering<'_> {
        static GOOD: Health = Health::GOOD;
        let said = self
            .service(name)
            .map(|it| self.defaults.apply(name, it, self.demands.get(name)))
            .unwrap_or_default();
        Steering {
            warming: self.warming.get(name).unwrap_or(said.warming),
            health: self.health.get(name).unwrap_or(&GOOD),
            zone_config: &self.zone_config,
            ..said
        }
    }

    /// Whether all three lists are whole. Until then, what is missing may only be late.
    pub fn is_complete(&self) -> bool {
        self.listings.iter().all(Listing::is_complete)
    }

    /// Has [`Self::take_touched`] name every Service.
    pub fn touch_all(&mut self) {
        self.touched.extend(self.services.keys().cloned());
    }

    /// What [`Self::take_touched`] would return.
    pub const fn touched(&self) -> &BTreeSet<ObjectName> {
        &self.touched
    }

    /// The Services that changes have touched since the last call.
    pub fn take_touched(&mut self) -> BTreeSet<ObjectName> {
        std::mem::take(&mut self.touched)
    }

    /// The Service with this name.
    pub fn service(&self, name: &ObjectName) -> Option<&Service> {
        self.services.get(name).map(Arc::as_ref)
    }

    /// How many Services there are.
    pub fn service_count(&self) -> usize {
        self.services.len()
    }

    /// A Service's slices, in the order of their names.
    pub fn slices(&self, service: &ObjectName) -> impl Iterator<Item = &Slice> {
        self.named_slices(service).iter().map(|(_, slice)| &**slice)
    }

    pub(crate) fn named_slices(&self, service: &ObjectName) -> &[NamedSlice] {
        self.slices.get(service).map_or(&[], |it| &it.0)
    }

    /// A Service and its slices, for another thread. None of the objects is copied.
    pub fn share(&self, name: &ObjectName) -> Option<SharedService> {
        let service = Arc::clone(self.services.get(name)?);
        Some(SharedService { service, slices: self.named_slices(name).into() })
    }

    /// The slice with this name.
    pub fn slice(&self, name: &ObjectName) -> Option<&Slice> {
        let owner = ObjectName::new(&name.namespace, self.owners.get(name)?);
        self.slices.get(&owner)?.get(&name.name)
    }

    /// This Node, if the API has ever had it.
    pub const fn node(&self) -> Option<&Node> {
        self.node.as_ref()
    }

    /// This node, for selection.
    pub fn viewpoint(&self) -> Viewpoint<'_> {
        Viewpoint { name: &self.node_name, zone: self.node().and_then(|node| node.zone.as_deref()) }
    }
}
