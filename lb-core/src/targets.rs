//! Which Service the traffic to an endpoint's own address counts for, and where that endpoint is.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use lb_common::{Addr, Domain, FrontendKey, Locality, Place, Port, Protocol, ServiceId, Target};

use crate::{
    cluster::Cluster,
    model::ObjectName,
    select::locality,
    tables::{domain, service_id},
};

/// Slices can name any zones, and each becomes a label of a metric.
const MOST_ZONES: usize = 200;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    is_headless: Reverse<bool>,
    created: Box<str>,
    name: ObjectName,
    id: ServiceId,
}

/// Of the claims to one address, the least wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    addr: Addr,
    is_hand_written: bool,
    /// None only at the start of a range.
    owner: Option<Arc<Owner>>,
    /// Zero for all ports, and then the protocol is zero too.
    port: Port,
    protocol: Protocol,
    zone: u16,
    locality: Locality,
    is_terminating: bool,
}

impl Claim {
    const fn first(addr: Addr) -> Self {
        Self {
            addr,
            is_hand_written: false,
            owner: None,
            port: Port(0),
            protocol: Protocol(0),
            zone: 0,
            locality: Locality::UNKNOWN,
            is_terminating: false,
        }
    }

    const fn key(&self) -> FrontendKey {
        FrontendKey::new(self.addr, self.port, self.protocol)
    }
}

/// Every Service's claims to its endpoints' addresses.
#[derive(Default)]
pub struct Targets {
    claims: BTreeSet<Claim>,
    addresses: HashMap<ServiceId, Box<[Addr]>>,
    zones: BTreeMap<u16, Arc<str>>,
}

impl Targets {
    fn claims_to(&self, addr: Addr) -> impl Iterator<Item = &Claim> + Clone {
        self.claims.range(Claim::first(addr)..).take_while(move |it| it.addr == addr)
    }

    /// What the table is to hold for one address.
    pub fn entries(&self, addr: Addr) -> BTreeMap<FrontendKey, Target> {
        let claims =
            self.claims_to(addr).filter_map(|claim| Some((claim, claim.owner.as_deref()?)));
        let is_pods = |owner: Option<&Owner>| {
            claims.clone().any(|(claim, other)| {
                !claim.is_hand_written
                    && owner.is_none_or(|it| it.name.namespace == other.name.namespace)
            })
        };
        let mut entries = BTreeMap::new();
        for (claim, owner) in claims.clone() {
            let covers = |other: &Claim| other.port == Port(0) || other.key() == claim.key();
            let (best, owner) =
                claims.clone().find(|(other, _)| covers(other)).unwrap_or((claim, owner));
            // Anybody can write a slice that names another namespace's pod.
            let may_have = !best.is_hand_written || !is_pods(None) || is_pods(Some(owner));
            let service = if may_have { owner.id } else { ServiceId::NONE };
            let is_terminating = claims.clone().any(|(it, _)| it.is_terminating).into();
            entries.insert(
                claim.key(),
                Target {
                    is_terminating,
                    ..Target::new(service, Place::new(best.locality, Domain(best.zone)))
                },
            );
        }
        entries
    }

    /// The names of the zones that endpoints have been seen in, by their codes.
    pub const fn zones(&self) -> &BTreeMap<u16, Arc<str>> {
        &self.zones
    }

    fn wanted(&mut self, cluster: &Cluster, name: &ObjectName, id: ServiceId) -> BTreeSet<Claim> {
        let mut wanted = BTreeSet::new();
        let Some(service) = cluster.service(name) else { return wanted };
        let (is_headless, created) = (service.is_headless(), service.created.clone());
        let owner =
            Arc::new(Owner { is_headless: Reverse(is_headless), created, name: name.clone(), id });
        for from in cluster.slices(name).filter(|it| is_headless || !it.is_headless) {
            let any = (is_headless && from.ports.is_empty()).then_some((Port(0), Protocol(0)));
            let ports = from.ports.iter().map(|it| (Port::new(it.port), it.protocol)).chain(any);
            for endpoint in &from.endpoints {
                let code = endpoint.zone.as_ref().map_or(0, |zone| self.code_of(zone));
                let Place { zone, locality, .. } =
                    Place::new(locality(endpoint, cluster.viewpoint()), Domain(code));
                wanted.extend(ports.clone().map(|(port, protocol)| Claim {
                    addr: endpoint.ip.into(),
                    is_hand_written: !(from.is_managed && service.has_selector),
                    owner: Some(Arc::clone(&owner)),
                    port,
                    protocol,
                    zone,
                    locality,
                    is_terminating: endpoint.terminating,
                }));
            }
        }
        wanted
    }

    fn code_of(&mut self, zone: &Arc<str>) -> u16 {
        let code = domain(zone.as_bytes()).0;
        if self.zones.len() < MOST_ZONES {
            self.zones.entry(code).or_insert_with(|| Arc::clone(zone));
        }
        code
    }

    /// Replaces a Service's claims, and returns the entries to write and to delete.
    pub fn update(
        &mut self,
        cluster: &Cluster,
        name: &ObjectName,
    ) -> Vec<(FrontendKey, Option<Target>)> {
        let id = service_id(name);
        let wanted = self.wanted(cluster, name, id);
        let addresses = self.addresses.remove(&id).unwrap_or_default();
        let held = addresses.iter().flat_map(|addr| self.claims_to(*addr));
        let held: BTreeSet<_> =
            held.filter(|it| it.owner.as_ref().is_some_and(|it| it.id == id)).cloned().collect();
        let mut changes = Vec::new();
        let differing: Vec<_> = held.symmetric_difference(&wanted).collect();
        for claims in differing.chunk_by(|a, b| a.addr == b.addr) {
            let mut before = self.entries(claims[0].addr);
            for claim in claims {
                if !self.claims.remove(claim) {
                    self.claims.insert((*claim).clone());
                }
            }
            for (key, target) in self.entries(claims[0].addr) {
                changes
                    .extend((before.remove(&key) != Some(target)).then_some((key, Some(target))));
            }
            changes.extend(before.into_keys().map(|key| (key, None)));
        }
        let mut addresses: Vec<_> = wanted.iter().map(|it| it.addr).collect();
        addresses.dedup();
        if !addresses.is_empty() {
            self.addresses.insert(id, addresses.into());
        }
        changes
    }
}
