//! Which Service the traffic to an endpoint's own address counts for, and where that endpoint is.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use anyhow::Result;
use lb_common::{Addr, FrontendKey, Locality, Place, Port, Protocol, ServiceId, Target};

use crate::{
    cluster::SharedService,
    limits::{BIG, Limits},
    model::{ObjectName, Service, Slice, SliceEndpoint, Viewpoint},
    peers::{INTERNET_ZONE, PeerTable, peer_of},
    select::locality,
    tables::{domain, service_id},
};

/// Slices can name any zones, and each becomes a label of a metric.
const MOST_ZONES: usize = 200;
/// What stands for all ports.
const ANY_PORT: (Port, Protocol) = (Port(0), Protocol(0));

/// One slice of a Service.
struct Source {
    owner: Arc<(ObjectName, ServiceId)>,
    service: Arc<Service>,
    name: Arc<str>,
    slice: Arc<Slice>,
}

impl Source {
    fn is_hand_written(&self) -> bool {
        !(self.slice.is_managed && self.service.has_selector)
    }

    fn has_all_ports(&self) -> bool {
        self.service.is_headless() && self.slice.ports.is_empty()
    }

    fn ports(&self) -> impl Iterator<Item = (Port, Protocol)> {
        let listed = self.slice.ports.iter().map(|it| (Port::new(it.port), it.protocol));
        listed.chain(self.has_all_ports().then_some(ANY_PORT))
    }

    /// The most table entries that it can take.
    fn pairs(&self) -> usize {
        (self.slice.ports.len() + usize::from(self.has_all_ports())) * self.slice.endpoints.len()
    }

    /// Of the sources that have an address and port, the least gets its traffic.
    fn rank(&self) -> impl Ord {
        let owner = (!self.service.is_headless(), &self.service.created, &self.owner.0);
        (self.is_hand_written(), owner, !self.has_all_ports(), &self.name)
    }

    /// Each endpoint's claim, if this is the source with that number.
    fn claims(&self, source: u64) -> impl Iterator<Item = Claim> {
        let endpoints = self.slice.endpoints.iter().enumerate();
        endpoints.map(move |(endpoint, it)| Claim { addr: it.ip.into(), source, endpoint })
    }
}

/// One endpoint of a source. It stands for all of that source's ports, so the memory for the claims
/// grows with the slices, and not with ports times endpoints.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    addr: Addr,
    source: u64,
    endpoint: usize,
}

/// A Service of which some slices are not counted.
struct Refusal {
    shared: SharedService,
    /// Each slice's name, and its ports times its endpoints.
    slices: Vec<(Arc<str>, usize)>,
}

/// Every Service's claims to its endpoints' addresses, and what the table lacks of them.
pub struct Targets {
    /// How many entries the table holds, and how many one Service may ask for.
    capacity: usize,
    limit: usize,
    node: Box<str>,
    zone: Option<Box<str>>,
    /// Where the endpoints are whose slices do not say.
    peers: PeerTable,
    sources: HashMap<u64, Source>,
    last_source: u64,
    by_service: HashMap<ServiceId, Box<[u64]>>,
    claims: BTreeSet<Claim>,
    /// The sum of the sources' pairs.
    pairs: usize,
    refusals: BTreeMap<ObjectName, Refusal>,
    zones: BTreeMap<u16, Arc<str>>,
    /// The addresses whose entries are to be written.
    changed: Vec<Addr>,
    /// Keys that are in the table, and may no longer be wanted.
    doubtful: Vec<FrontendKey>,
}

impl Targets {
    /// For the node with this name, and a table of this `capacity` that holds these `keys`.
    pub fn adopt(node: &str, keys: Vec<FrontendKey>, capacity: usize, limits: Limits) -> Self {
        Self {
            capacity,
            limit: limits.endpoint_pairs,
            node: node.into(),
            zone: None,
            peers: PeerTable::new(),
            sources: HashMap::new(),
            last_source: 0,
            by_service: HashMap::new(),
            claims: BTreeSet::new(),
            pairs: 0,
            refusals: BTreeMap::new(),
            zones: BTreeMap::new(),
            changed: Vec::new(),
            doubtful: keys,
        }
    }

    /// Takes in the node's zone, and the Services that have changed or gone.
    pub fn update<'a>(
        &mut self,
        zone: Option<&str>,
        services: impl IntoIterator<Item = (&'a ObjectName, &'a Option<SharedService>)>,
    ) {
        if zone != self.zone.as_deref() {
            self.zone = zone.map(Into::into);
            self.changed.extend(self.claims.iter().map(|it| it.addr));
        }
        let before = self.pairs;
        for (name, shared) in services {
            self.set(name, shared.as_ref());
        }
        if self.pairs < before {
            for (name, Refusal { shared, .. }) in std::mem::take(&mut self.refusals) {
                self.set(&name, Some(&shared));
            }
        }
    }

    /// Takes in where addresses are.
    pub fn set_peers(&mut self, peers: PeerTable) {
        let endpoints = self.sources.values().flat_map(|it| &it.slice.endpoints);
        self.changed.extend(endpoints.filter(|it| it.zone.is_none()).map(|it| Addr::from(it.ip)));
        let zones = peers.values().flatten().filter_map(|it| it.zone.as_deref());
        for zone in zones.chain([INTERNET_ZONE]) {
            self.name_zone(zone);
        }
        self.peers = peers;
    }

    fn name_zone(&mut self, zone: &str) {
        if self.zones.len() < MOST_ZONES {
            self.zones.entry(domain(zone.as_bytes()).0).or_insert_with(|| zone.into());
        }
    }

    /// The internet has a zone's code, so that its bytes get their class, but it is in no locality.
    fn place(&self, endpoint: &SliceEndpoint) -> Place {
        let here = Viewpoint { name: &self.node, zone: self.zone.as_deref() };
        let of_peer = || peer_of(&self.peers, endpoint.ip)?.zone_from(here.zone, false);
        let (told, zone) = (locality(endpoint, here), endpoint.zone.as_deref().or_else(of_peer));
        let code = zone.map(|it| domain(it.as_bytes())).unwrap_or_default();
        let locality = match (told, zone) {
            (Locality::UNKNOWN, Some(INTERNET_ZONE)) => {
                return Place { zone: code.0, ..Place::default() };
            }
            (Locality::UNKNOWN, Some(_)) if zone == here.zone => Locality::SAME_ZONE,
            (Locality::UNKNOWN, Some(_)) if here.zone.is_some() => Locality::CROSS_ZONE,
            _ => told,
        };
        Place::new(locality, code)
    }

    fn set(&mut self, name: &ObjectName, shared: Option<&SharedService>) {
        let owner = Arc::new((name.clone(), service_id(name)));
        let held = self.by_service.remove(&owner.1).unwrap_or_default();
        let mut held: HashMap<_, _> =
            held.iter().map(|it| (Arc::clone(&self.sources[it].name), *it)).collect();
        self.pairs -= held.values().map(|it| self.sources[it].pairs()).sum::<usize>();
        self.refusals.remove(name);
        let mut numbers = Vec::new();
        for source in shared.map(|it| self.admit(&owner, it)).unwrap_or_default() {
            let is_same = |number: &u64| {
                let Source { service, slice, .. } = &self.sources[number];
                Arc::ptr_eq(service, &source.service) && Arc::ptr_eq(slice, &source.slice)
            };
            let kept =
                held.get(&source.name).is_some_and(is_same).then(|| held.remove(&source.name));
            numbers.push(kept.flatten().unwrap_or_else(|| self.add(source)));
        }
        for number in held.into_values() {
            self.remove(number);
        }
        if !numbers.is_empty() {
            self.by_service.insert(owner.1, numbers.into());
        }
    }

    /// The slices that there is room for. The small ones come first, so a huge one is refused alone.
    fn admit(
        &mut self,
        owner: &Arc<(ObjectName, ServiceId)>,
        shared: &SharedService,
    ) -> Vec<Source> {
        let SharedService { service, slices } = shared;
        let own = slices.iter().filter(|(_, slice)| service.is_headless() || !slice.is_headless);
        let source = |(name, slice): &(Arc<str>, Arc<Slice>)| Source {
            owner: Arc::clone(owner),
            service: Arc::clone(service),
            name: Arc::clone(name),
            slice: Arc::clone(slice),
        };
        let mut sources: Vec<_> = own.map(source).filter(|it| it.pairs() > 0).collect();
        sources.sort_by_key(Source::pairs);
        let mut taken = 0;
        let fitting = sources.iter().take_while(|source| {
            let wanted = taken + source.pairs();
            // Big Services leave the last eighth of the table to the others.
            let room = if wanted > BIG { self.capacity / 8 * 7 } else { self.capacity };
            let fits = wanted <= self.limit && self.pairs + wanted <= room;
            taken = if fits { wanted } else { taken };
            fits
        });
        let fitting = fitting.count();
        self.pairs += taken;
        let slices: Vec<_> =
            sources.drain(fitting..).map(|it| (Arc::clone(&it.name), it.pairs())).collect();
        if !slices.is_empty() {
            self.refusals.insert(owner.0.clone(), Refusal { shared: shared.clone(), slices });
        }
        sources
    }

    fn add(&mut self, source: Source) -> u64 {
        self.last_source += 1;
        for claim in source.claims(self.last_source) {
            self.claims.insert(claim);
            self.changed.push(claim.addr);
        }
        for zone in source.slice.endpoints.iter().filter_map(|it| it.zone.as_ref()) {
            self.name_zone(zone);
        }
        self.sources.insert(self.last_source, source);
        self.last_source
    }

    fn remove(&mut self, number: u64) {
        let Some(source) = self.sources.remove(&number) else { return };
        for claim @ Claim { addr, .. } in source.claims(number) {
            self.claims.remove(&claim);
            self.changed.push(addr);
            let keys =
                source.ports().map(|(port, protocol)| FrontendKey::new(addr, port, protocol));
            self.doubtful.extend(keys);
        }
    }

    /// What the table is to hold for one address.
    fn entries(&self, addr: Addr) -> BTreeMap<FrontendKey, Target> {
        let claims = self.claims.range(Claim { addr, source: 0, endpoint: 0 }..);
        let mut claims: Vec<(&Source, &SliceEndpoint)> = claims
            .take_while(|it| it.addr == addr)
            .map(|it| (&self.sources[&it.source], it.endpoint))
            .map(|(source, place)| (source, &source.slice.endpoints[place]))
            .collect();
        claims.sort_by(|a, b| a.0.rank().cmp(&b.0.rank()));
        let pods = claims.iter().filter(|(source, _)| !source.is_hand_written());
        let namespaces: HashSet<_> = pods.map(|(source, _)| &source.owner.0.namespace).collect();
        let is_terminating = claims.iter().any(|(_, endpoint)| endpoint.terminating).into();

        let (mut entries, mut for_all_ports) = (BTreeMap::new(), None);
        for (source, endpoint) in claims {
            let (name, id) = &*source.owner;
            // Anybody can write a slice that names another namespace's pod.
            let may_have = namespaces.is_empty() || namespaces.contains(&name.namespace);
            let target = for_all_ports.unwrap_or(Target {
                service: if may_have { *id } else { ServiceId::NONE },
                place: self.place(endpoint),
                is_terminating,
            });
            for_all_ports = for_all_ports.or(source.has_all_ports().then_some(target));
            for (port, protocol) in source.ports() {
                entries.entry(FrontendKey::new(addr, port, protocol)).or_insert(target);
            }
        }
        entries
    }

    /// Has `write` delete, and then add or replace, what the updates have changed. Each address is
    /// worked out once, however many Services have it. After an error, the next call does it all again.
    pub fn flush(
        &mut self,
        mut write: impl FnMut(&FrontendKey, Option<&Target>) -> Result<()>,
    ) -> Result<()> {
        self.doubtful.sort_unstable();
        self.doubtful.dedup();
        for keys in self.doubtful.chunk_by(|a, b| a.addr == b.addr) {
            let wanted = self.entries(keys[0].addr);
            keys.iter().filter(|it| !wanted.contains_key(it)).try_for_each(|it| write(it, None))?;
        }
        self.doubtful = Vec::new();
        self.changed.sort_unstable();
        self.changed.dedup();
        for addr in &self.changed {
            self.entries(*addr).iter().try_for_each(|(key, target)| write(key, Some(target)))?;
        }
        self.changed = Vec::new();
        Ok(())
    }

    /// The names of the zones that endpoints have been seen in, by their codes.
    pub const fn zones(&self) -> &BTreeMap<u16, Arc<str>> {
        &self.zones
    }

    /// For each Service with slices that are not counted, a line that names the largest and says why.
    pub fn refusals(&self) -> impl Iterator<Item = String> {
        self.refusals.iter().filter_map(|(service, Refusal { slices, .. })| {
            let ((name, pairs), others) = slices.split_last()?;
            let more = if others.is_empty() { "" } else { " and others" };
            Some(format!(
                "EndpointSlice {}{more} of Service {service}: its ports times its endpoints come \
                 to {pairs}, and the table allows {} for one Service and {} in all",
                ObjectName::new(&service.namespace, name),
                self.limit.min(self.capacity),
                self.capacity
            ))
        })
    }
}
