//! What the tables should hold for one Service. Pure.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crc::{CRC_16_IBM_SDLC, Crc};
use ipnet::IpNet;
use lb_common::{
    Backend, Client, Domain, Endpoint, Frontend, FrontendFlags, FrontendKey, FrontendKind,
    Locality, Membership, Name, PortId, PortInfo, Protocol, RangeKey, ServiceId, Tag,
};
use sha2::{Digest, Sha256};

use super::{claims::Claims, frontends::frontends, shares::set_shares};
use crate::{
    cluster::Cluster,
    limits::{Limits, address_pairs},
    model::{Candidate, Family, ObjectName, Policy, Service, ServicePort, Viewpoint},
    select::{Share, SlicesByPort, locality, select},
    steering::{Detour, Tier},
};

/// A ClusterIP, a NodePort, a load balancer's address and an external IP.
const USUAL_FRONTENDS: usize = 4;

/// An amount of table space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Frontends. It bounds ports and source ranges too.
    pub frontends: usize,
    /// Places in backend sets. It bounds members too.
    pub backends: usize,
}

impl Capacity {
    /// What one Service may have of tables of this size.
    pub fn limits(self) -> Limits {
        Limits::of(self.frontends, self.backends)
    }

    /// The space that one port takes. The nftables table lists its backends and ranges for each
    /// frontend, which counts once a port has more than the usual few.
    pub(super) fn of_port(frontends: usize, ranges: usize, places: usize, members: usize) -> Self {
        let copies = frontends.div_ceil(USUAL_FRONTENDS);
        Self {
            frontends: frontends.max(ranges * copies).max(1),
            backends: (places * copies).max(members),
        }
    }

    pub(super) const fn fits_in(self, other: Self) -> bool {
        self.frontends <= other.frontends && self.backends <= other.backends
    }
}

impl std::ops::Add for Capacity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            frontends: self.frontends + other.frontends,
            backends: self.backends + other.backends,
        }
    }
}

impl std::ops::Sub for Capacity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            frontends: self.frontends - other.frontends,
            backends: self.backends - other.backends,
        }
    }
}

/// Why a Service is not written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NoRoom {
    /// It has this many, which is past its limit.
    AddressPairs(usize),
    /// Likewise.
    EndpointPairs(usize),
    /// It is bigger than the tables.
    Ever,
    /// Other Services hold the space.
    Now,
    UntilRetiredSetsGo,
}

/// One Service port in one family.
pub(super) struct PortPlan {
    pub info: PortInfo,
    pub protocol: Protocol,
    /// Their sets are not filled in: those get ids when they are written.
    pub frontends: BTreeMap<FrontendKey, Frontend>,
    /// Empty if no frontend uses it, like `local`.
    pub cluster: Vec<Backend>,
    pub local: Vec<Backend>,
    pub wider: Vec<Backend>,
    pub members: Vec<Backend>,
    pub ranges: BTreeSet<RangeKey>,
}

impl PortPlan {
    /// Sets that are alike are written once.
    pub(super) fn distinct_sets(&self) -> impl Iterator<Item = &Vec<Backend>> {
        let sets = [&self.cluster, &self.local, &self.wider];
        (0..sets.len()).filter(move |at| !sets[..*at].contains(&sets[*at])).map(move |at| sets[at])
    }

    pub(super) fn size(&self) -> Capacity {
        let places = self.distinct_sets().map(Vec::len).sum();
        Capacity::of_port(self.frontends.len(), self.ranges.len(), places, self.members.len())
    }
}

pub(super) type Plan = BTreeMap<PortId, PortPlan>;

/// The plan of a Service, which is empty if it is gone. Gives up on one that is too big, before it
/// has used the time and memory that all of it would take.
pub(super) fn plan(
    cluster: &Cluster,
    name: &ObjectName,
    claims: &Claims,
    capacity: Capacity,
    has_failover: bool,
) -> Result<Plan, NoRoom> {
    let mut plan = Plan::new();
    let Some(service) = cluster.service(name).filter(|it| !it.is_headless()) else {
        return Ok(plan);
    };
    let slices = &SlicesByPort::new(&service.ports, cluster.slices(name));
    pairs(service, slices, capacity.limits())?;
    if !claims.has(name) {
        return Err(NoRoom::Now);
    }
    let mut size = Capacity::default();
    for cluster_ip in &service.cluster_ips {
        for port in &service.ports {
            let won = frontends(service, port, *cluster_ip);
            let won: Vec<_> = won.filter(|(key, kind)| claims.wins(name, *key, *kind)).collect();
            if won.is_empty() {
                continue;
            }
            let family = Family::of(*cluster_ip);
            let id = port_id(name, port, family);
            let port = Planner { cluster, name, service, slices, port, family, id, has_failover }
                .plan(&won);
            size = size + port.size();
            if !size.fits_in(capacity) {
                return Err(NoRoom::Ever);
            }
            plan.insert(id, port);
        }
    }
    Ok(plan)
}

/// The work of planning a Service, unless it is past a limit.
pub(super) fn pairs(
    service: &Service,
    slices: &SlicesByPort,
    limits: Limits,
) -> Result<usize, NoRoom> {
    match (address_pairs(service), slices.pairs(&service.ports)) {
        (pairs, _) if pairs > limits.address_pairs => Err(NoRoom::AddressPairs(pairs)),
        (_, pairs) if pairs > limits.endpoint_pairs => Err(NoRoom::EndpointPairs(pairs)),
        (addresses, endpoints) => Ok(addresses + endpoints),
    }
}

/// Pinned entries are found again by this, so it must never change. The hash is a strong one
/// because whoever can create a Service chooses its input.
fn id_of(names: &[&str], more: &[u8]) -> u64 {
    let mut hash = Sha256::new();
    for name in names {
        hash.update(name.as_bytes());
        hash.update([0]);
    }
    hash.update(more);
    hash.finalize().iter().take(8).fold(0, |id, byte| id << 8 | u64::from(*byte)).max(1)
}

fn port_id(service: &ObjectName, port: &ServicePort, family: Family) -> PortId {
    let more = [port.protocol.0, if family == Family::V4 { 4 } else { 6 }];
    PortId(id_of(&[&service.namespace, &service.name, &port.name], &more))
}

/// The id that a Service's traffic is counted under.
pub fn service_id(service: &ObjectName) -> ServiceId {
    ServiceId(id_of(&[&service.namespace, &service.name], &[]))
}

/// The hash of what a backend may fail with. It is pinned, so every build has to arrive at the same.
pub fn domain(name: &[u8]) -> Domain {
    static CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_IBM_SDLC);
    Domain(CRC.checksum(name))
}

fn backend(Candidate { address, endpoint }: &Candidate, here: Viewpoint<'_>) -> Backend {
    let mut membership = Membership::empty();
    membership.set(Membership::TERMINATING, endpoint.terminating);
    let locality = locality(endpoint, here);
    let is_remote = endpoint.node.is_some() && locality != Locality::SAME_NODE;
    membership.set(Membership::REMOTE, is_remote);
    let shared = match locality {
        Locality::SAME_NODE => None,
        Locality::CROSS_ZONE => endpoint.zone.as_deref(),
        _ => endpoint.node.as_deref(),
    };
    let endpoint = Endpoint::from(*address);
    let domain = domain(shared.map_or(bytemuck::bytes_of(&endpoint), str::as_bytes));
    Backend { endpoint, locality, membership, domain, ..Backend::default() }
}

/// A tag for each. It changes only if an earlier one comes to have the same.
fn tags(candidates: &[Candidate]) -> Vec<Tag> {
    let mut taken = HashSet::with_capacity(candidates.len());
    let free = |candidate: &Candidate| {
        let mut tag = Tag::of(&candidate.address.into());
        while !taken.insert(tag) {
            tag = tag.next();
        }
        tag
    };
    candidates.iter().map(free).collect()
}

/// The key of a range in the prefix trie.
pub fn range_key(owner: PortId, range: IpNet) -> RangeKey {
    let host_bits = range.max_prefix_len() - range.prefix_len();
    RangeKey::new(owner, range.network().into(), (128 - host_bits).into())
}

struct Planner<'a> {
    cluster: &'a Cluster,
    name: &'a ObjectName,
    service: &'a Service,
    slices: &'a SlicesByPort<'a>,
    port: &'a ServicePort,
    family: Family,
    id: PortId,
    has_failover: bool,
}

impl Planner<'_> {
    fn plan(&self, won: &[(FrontendKey, FrontendKind)]) -> PortPlan {
        let here = self.cluster.viewpoint();
        let steering = self.cluster.steering(self.name);
        let mut selection = select(self.port, self.family, self.slices, here, &steering);
        let course = selection.course;
        let is_drained = |it: &Candidate| {
            course.detour != Detour::Impossible && steering.is_drained(it.endpoint, here)
        };
        let ranges = self.ranges(won);
        let frontends: BTreeMap<_, _> = won
            .iter()
            .map(|&(key, kind)| {
                let mut frontend =
                    Frontend { algorithm: steering.algorithm, ..self.frontend(kind) };
                frontend.flags.set(FrontendFlags::HAS_ENDPOINTS, !selection.cluster.is_empty());
                let guarded = kind == FrontendKind::LOAD_BALANCER && !ranges.is_empty();
                frontend.flags.set(FrontendFlags::GUARDED, guarded);
                (key, frontend)
            })
            .collect();
        let used = frontends.values().map(sets_used).collect::<Membership>();
        if !used.contains(Membership::CLUSTER) {
            selection.cluster.clear();
        }
        if !used.contains(Membership::LOCAL) {
            selection.local.clear();
        }

        let tags = tags(&selection.all);
        let backend = |candidate: &Candidate| {
            let mut backend = backend(candidate, here);
            let is_in_region = steering.prefers(Tier::Region)
                && steering.is_within(Tier::Region, candidate.endpoint, here);
            backend.membership.set(Membership::IN_REGION, is_in_region);
            let place = selection.all.binary_search_by_key(&candidate.address, |it| it.address);
            backend.tag = place.map_or(Tag::NONE, |place| tags[place]);
            backend
        };
        let set = |candidates: &[Candidate], shares: Option<&[Share]>| {
            let mut set: Vec<_> = candidates.iter().map(backend).collect();
            shares.filter(|_| !set.is_empty()).into_iter().for_each(|it| set_shares(&mut set, it));
            set
        };
        let cluster = set(&selection.cluster, selection.shares.as_deref());
        let ready = selection.all.iter().filter(|it| it.endpoint.ready && !is_drained(it));
        let has_wider = self.has_failover
            && self.port.protocol != Protocol::SCTP
            && (1..ready.clone().count()).contains(&cluster.len());
        let member = |candidate: &Candidate| {
            let is_in = |set: &[Candidate]| {
                set.binary_search_by_key(&candidate.address, |other| other.address).is_ok()
            };
            let mut member = backend(candidate);
            member.membership.set(Membership::CLUSTER, is_in(&selection.cluster));
            member.membership.set(Membership::LOCAL, is_in(&selection.local));
            member.membership.set(Membership::DRAINED, is_drained(candidate));
            member
        };
        let has_members = self.port.protocol == Protocol::UDP || self.service.affinity_seconds != 0;
        let serving = selection.all.iter().filter(|it| it.endpoint.ready || it.endpoint.serving);
        PortPlan {
            info: PortInfo {
                namespace: Name::new(&self.name.namespace),
                service: Name::new(&self.name.name),
                port: Name::new(&self.port.name),
                scope: selection.scope.code(),
                preference: self.service.preference as u8,
                spare: course.codes(),
            },
            protocol: self.port.protocol,
            frontends,
            cluster,
            wider: ready.filter(|_| has_wider).map(backend).collect(),
            local: set(&selection.local, selection.local_shares.as_deref()),
            members: serving.filter(|_| has_members).map(member).collect(),
            ranges,
        }
    }

    fn frontend(&self, kind: FrontendKind) -> Frontend {
        let policy = match kind {
            FrontendKind::CLUSTER_IP => self.service.internal_policy,
            _ => self.service.external_policy,
        };
        let mut flags = FrontendFlags::empty();
        flags.set(FrontendFlags::LOCAL, policy == Policy::Local);
        let affinity_seconds = self.service.affinity_seconds;
        Frontend {
            port: self.id,
            service: service_id(self.name),
            affinity_seconds,
            kind,
            flags,
            ..Frontend::default()
        }
    }

    /// Who may use the load balancer's addresses. None stands for everyone.
    fn ranges(&self, won: &[(FrontendKey, FrontendKind)]) -> BTreeSet<RangeKey> {
        if won.iter().all(|(_, kind)| *kind != FrontendKind::LOAD_BALANCER) {
            return BTreeSet::new();
        }
        let listed = self.service.source_ranges.iter().copied();
        let mut ranges: Vec<_> = listed.filter(|it| Family::of(it.addr()) == self.family).collect();
        // A node that holds the balancer's address sends from it.
        let mut node_ips = self.cluster.node().into_iter().flat_map(|node| &node.addresses);
        if node_ips.any(|ip| ranges.iter().any(|range| range.contains(ip))) {
            ranges.extend(self.family.among(&self.service.ingress_ips).map(IpNet::from));
        }
        ranges.into_iter().map(|range| range_key(self.id, range)).collect()
    }
}

/// The sets that some client of a frontend is sent to.
pub(super) fn sets_used(frontend: &Frontend) -> Membership {
    frontend.policy(Client::Inside) | frontend.policy(Client::Outside)
}
