//! The ledger: what a node has counted, by name. The kernel counts by addresses and ids, whose
//! meanings change, so each reading's growth is booked under the names that they have at the time.

mod by_pod;
mod pairs;
mod series;
mod tenancy;
#[cfg(test)]
mod tests;
mod views;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use lb_common::{Addr, Route, ServiceId, TrafficCounters, UsageKey};
use serde::{Deserialize, Serialize};

use self::{
    by_pod::ByPod,
    series::Series,
    tenancy::{Tenancies, Tenant},
};
pub use self::{
    by_pod::PodKey,
    series::{Bytes, REST, SeriesKey},
    tenancy::{Moment, Watch},
    views::{Held, PATH},
};
use crate::{
    cluster::Change,
    model::ObjectName,
    peers::{MOST_PEERS, Peer, PeerTable, Side, UNKNOWN_ZONE},
    prices::Provider,
    traffic_stats::{Client, Key, Nearness, OtherKey, Regions},
    workload::Pod,
};

/// A row is kept for so many idle seconds, so that a report does not miss it.
const PATIENCE: u32 = 15 * 60;
/// Or for so many, while there is little room.
const SHORT_PATIENCE: u32 = 30;
const MOST_ROWS: usize = 2 * UsageKey::MOST as usize;

/// A Service that has had traffic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceName {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Whether it is headless.
    pub is_headless: bool,
}

/// What the kernel holds, and what its numbers stand for.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// When it was taken.
    pub moment: Moment,
    /// The counts.
    pub rows: HashMap<UsageKey, TrafficCounters>,
    /// The node's zone.
    pub zone: Option<String>,
    /// The other zones, by their codes.
    pub zones: BTreeMap<u16, String>,
    /// Those of the rows' addresses that are the node's own.
    pub own: BTreeSet<Addr>,
    /// The names of the [`Ledger::unnamed`] Services, if they still exist.
    pub services: HashMap<ServiceId, ServiceName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Service {
    name: ServiceName,
    /// By where the backend is, the code of its zone, and whether it was addressed itself.
    #[serde(with = "pairs")]
    totals: BTreeMap<(Nearness, u16, bool), TrafficCounters>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum RowKey {
    Service(Key),
    Other(OtherKey),
}

impl RowKey {
    const fn tenancy(&self) -> Option<u32> {
        match self {
            Self::Service(key) => key.tenancy,
            Self::Other(key) => key.tenancy,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Row {
    total: TrafficCounters,
    /// What waits for its pod to be known, before it goes into the series.
    unbilled: Bytes,
    grown_at: u32,
}

/// An agent leaves it to the next as JSON. With the kernel's rows, it gives all that has been counted since.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// When counting began, in seconds since 1970.
    pub since: i64,
    /// The node's cloud.
    pub provider: Option<Provider>,
    /// The zones' regions.
    pub regions: Regions,
    /// The keys of the pods' labels that are kept.
    pub label_keys: Vec<String>,
    /// Whether each pod's traffic is kept too.
    pub is_by_pod: bool,
    zone: Option<String>,
    zones: BTreeMap<u16, String>,
    /// The zone of the NAT gateway that the node uses.
    gateway: Option<String>,
    peers: BTreeMap<u64, Peer>,
    /// Each of the kernel's rows as it was last read, and when it had last grown.
    #[serde(with = "pairs")]
    seen: BTreeMap<[u64; 4], (TrafficCounters, u32)>,
    services: BTreeMap<u64, Service>,
    #[serde(with = "pairs")]
    rows: BTreeMap<RowKey, Row>,
    tenancies: Tenancies,
    series: Series,
    by_pod: ByPod,
}

impl Ledger {
    /// What a row has counted since it was last read. One that has less has been made anew.
    fn growth(&self, key: &UsageKey, counters: TrafficCounters) -> TrafficCounters {
        let seen = self.seen.get(bytemuck::cast_ref::<_, [u64; 4]>(key)).map(|it| it.0);
        let is_same = |seen: &TrafficCounters| seen.beyond(counters) == TrafficCounters::default();
        counters.beyond(seen.filter(is_same).unwrap_or_default())
    }

    /// The Services that have new traffic in these rows, and no name here yet.
    pub fn unnamed(&self, rows: &HashMap<UsageKey, TrafficCounters>) -> BTreeSet<ServiceId> {
        let grown =
            rows.iter().filter(|(key, it)| self.growth(key, **it) != TrafficCounters::default());
        grown
            .filter_map(|it| it.0.service())
            .filter(|it| !self.services.contains_key(&it.0))
            .collect()
    }

    /// Books what has been counted since the last reading.
    pub fn absorb(&mut self, reading: &Reading) {
        self.zone.clone_from(&reading.zone);
        self.zones.clone_from(&reading.zones);
        let (now, mut seen) = (reading.moment.now, BTreeMap::new());
        for (key, counters) in &reading.rows {
            let (growth, words) = (self.growth(key, *counters), bytemuck::cast(*key));
            let is_idle = growth == TrafficCounters::default();
            let grown_at = self.seen.get(&words).filter(|_| is_idle).map_or(now, |it| it.1);
            seen.insert(words, (*counters, grown_at));
            if !is_idle {
                self.book(key, growth, reading);
            }
        }
        self.seen = seen;
        self.bill(&reading.moment);
    }

    fn client(&mut self, key: &UsageKey, reading: &Reading) -> (Client, Option<u32>) {
        let address = IpAddr::from(key.local);
        match key.link {
            UsageKey::REST => (Client::Rest, None),
            UsageKey::INHERITED if key.local == Addr::default() => (Client::Rest, None),
            _ if key.local.is_unspecified() => (Client::Outside, None),
            _ if reading.own.contains(&key.local) => (Client::Node, None),
            // A pod that forges its addresses must not cost the others their rows.
            link if self.rows.len() >= MOST_ROWS && !self.tenancies.is_known(address, link) => {
                (Client::Rest, None)
            }
            UsageKey::INHERITED => (Client::Pod(address), None),
            link => (Client::Pod(address), Some(self.tenancies.of(address, link, &reading.moment))),
        }
    }

    fn book(&mut self, key: &UsageKey, growth: TrafficCounters, reading: &Reading) {
        let (client, tenancy) = self.client(key, reading);
        let (locality, direct) = (Nearness::from(key.locality), key.route == Route::DIRECT);
        if let Some(name) = key.service().and_then(|id| reading.services.get(&id)) {
            let new = || Service { name: name.clone(), totals: BTreeMap::new() };
            self.services.entry(key.subject).or_insert_with(new);
        }
        let other = |peer| {
            RowKey::Other(OtherKey { client, tenancy, peer, inbound: key.route == Route::INBOUND })
        };
        let backend_zone = self.zones.get(&key.zone).filter(|_| key.zone != 0).cloned();
        let unplaced = Peer { side: Side::Cluster, zone: None, name: None };
        let row = match (key.service().and_then(|id| self.services.get_mut(&id.0)), locality) {
            (Some(service), _) => {
                *service.totals.entry((locality, key.zone, direct)).or_default() += growth;
                let whole = service.name.key(locality);
                RowKey::Service(Key {
                    backend_zone,
                    direct,
                    client: Some(client),
                    tenancy,
                    ..whole
                })
            }
            _ if key.service().is_none() => {
                other(self.peers.get(&key.subject).cloned().unwrap_or(unplaced))
            }
            // The connection has outlived its Service.
            (None, Nearness::SameNode) => return,
            (None, Nearness::SameZone) => other(Peer { zone: self.zone.clone(), ..unplaced }),
            (None, _) => other(Peer { zone: backend_zone, ..unplaced }),
        };
        let row = self.rows.entry(row).or_default();
        row.total += growth;
        row.grown_at = reading.moment.now;
        if key.link != UsageKey::INHERITED {
            series::add(&mut row.unbilled, [growth.request_bytes, growth.reply_bytes]);
        }
    }

    /// Adds to the series what the rows hold for pods that are known by now.
    fn bill(&mut self, moment: &Moment) {
        self.tenancies.settle(moment);
        let own = self.zone.as_deref();
        for (key, row) in self.rows.iter_mut().filter(|(_, it)| it.unbilled != [0, 0]) {
            let pod = match key.tenancy().map(|id| self.tenancies.tenant(id)) {
                Some(Tenant::Pending) => continue,
                Some(Tenant::Pod(pod)) => Some(&**pod),
                Some(Tenant::Nobody) | None => None,
            };
            let bytes @ [requests, replies] = std::mem::take(&mut row.unbilled);
            let (peer, far, client, other) = match key {
                RowKey::Service(key) if key.locality == Nearness::SameNode => continue,
                RowKey::Service(key) => {
                    let name = format!("{}/{}", key.namespace, key.service);
                    (name, key.zone_from(own), key.client.unwrap_or(Client::Rest), None)
                }
                RowKey::Other(key) => (
                    key.title().into(),
                    key.peer.zone_from(own, key.inbound),
                    key.client,
                    Some(key),
                ),
            };
            let inbound = other.filter(|it| it.inbound);
            if let Some(pod) = pod.filter(|_| self.is_by_pod) {
                let gateway = other
                    .filter(|it| it.peer.side == Side::Internet && !it.inbound)
                    .and_then(|it| it.peer.zone.as_deref());
                let key = PodKey::new(
                    pod,
                    self.regions.nearness(own, gateway.or(far)),
                    gateway.is_some(),
                );
                let bytes = if inbound.is_some() { [replies, requests] } else { bytes };
                self.by_pod.add(key, bytes, moment.now);
            }
            let (names, labels, [from, to]) = match (inbound, pod) {
                (Some(key), _) if key.peer.side == Side::Cluster => continue,
                (Some(key), _) => ([Client::Outside.namespace(), key.opener()], None, [far, own]),
                (None, Some(Pod { workload, labels, .. })) => {
                    ([&*workload.namespace, &workload.name], Some(labels), [own, far])
                }
                (None, None) => ([client.namespace(), client.workload()], None, [own, far]),
            };
            let ([namespace, workload], labels) =
                (names.map(Into::into), labels.cloned().unwrap_or_default());
            let [client_zone, backend_zone] =
                [from, to].map(|it| it.unwrap_or(UNKNOWN_ZONE).into());
            let key = SeriesKey { namespace, workload, labels, peer, client_zone, backend_zone };
            self.series.add(key, bytes, moment.now);
        }
        let running = self.tenancies.running().filter(|_| self.is_by_pod);
        let gateway = self.gateway.as_deref().map(|it| self.regions.nearness(own, Some(it)));
        self.by_pod.follow(running, gateway, moment.now);
    }

    /// Takes in changes to the node's pods. A reading must have been absorbed just before.
    pub fn follow_pods(&mut self, changes: impl IntoIterator<Item = Change<Pod>>, moment: &Moment) {
        for mut change in changes {
            if let Change::Set(_, Some(pod)) = &mut change {
                pod.labels.retain(|key, _| self.label_keys.contains(key));
            }
            self.tenancies.apply(change, moment);
        }
        self.bill(moment);
    }

    /// Notes that the pods are not being heard of.
    pub fn lose_pods(&mut self, watch: Watch) {
        self.tenancies.watch = watch;
        if watch == Watch::Withheld {
            self.tenancies.forget_pods();
        }
    }

    /// Learns the zones' regions. A zone that has gone keeps its own, for the bytes that are held for it.
    pub fn name_regions(&mut self, mut regions: BTreeMap<String, String>) {
        for (zone, region) in std::mem::take(&mut self.regions.0) {
            if regions.len() < MOST_PEERS {
                regions.entry(zone).or_insert(region);
            }
        }
        self.regions = Regions(regions);
    }

    /// Learns the peers' ids. The earlier ones are kept while the kernel has a row for them.
    pub fn name_peers(&mut self, table: &PeerTable) {
        let peers: BTreeSet<_> = table.values().flatten().collect();
        let internet = peers.iter().find(|it| it.side == Side::Internet);
        self.gateway = internet.and_then(|it| it.zone.clone());
        if self.peers.len() > 4 * peers.len() {
            let used: BTreeSet<_> =
                self.seen.keys().map(|it| bytemuck::cast::<_, UsageKey>(*it).subject).collect();
            self.peers.retain(|id, _| used.contains(id));
        }
        self.peers.extend(peers.into_iter().map(|it| (it.id(self.is_by_pod).0.into(), it.clone())));
    }

    /// The Services that it has totals for.
    pub fn services(&self) -> impl Iterator<Item = ServiceId> {
        self.services.keys().copied().map(ServiceId)
    }

    /// Drops the totals of deleted Services. What their clients have sent stays in the series.
    pub fn forget(&mut self, services: &BTreeSet<ServiceId>) {
        self.services.retain(|id, _| !services.contains(&ServiceId(*id)));
    }

    /// Lets go of what has been idle, and returns the kernel's rows that can be deleted.
    pub fn age(&mut self, now: u32) -> Vec<UsageKey> {
        let is_crowded = self.seen.len().max(self.rows.len() / 2) > UsageKey::MOST as usize / 2;
        let patience = if is_crowded { SHORT_PATIENCE } else { PATIENCE };
        let is_idle = |grown_at: u32| now.saturating_sub(grown_at) >= patience;
        self.rows.retain(|_, it| !is_idle(it.grown_at) || it.unbilled != [0, 0]);
        self.tenancies.retain(&self.rows.keys().filter_map(RowKey::tenancy).collect());
        self.series.age(now);
        self.seen
            .iter()
            .filter(|(_, it)| is_idle(it.1))
            .map(|(key, _)| bytemuck::cast(*key))
            .collect()
    }

    /// Notes that one of the kernel's rows has been deleted.
    pub fn unsee(&mut self, key: UsageKey) {
        self.seen.remove(&bytemuck::cast::<_, [u64; 4]>(key));
    }
}

impl ServiceName {
    /// Of the Service with this name.
    pub fn new(ObjectName { namespace, name }: &ObjectName, is_headless: bool) -> Self {
        Self { namespace: namespace.to_string(), name: name.to_string(), is_headless }
    }

    fn key(&self, locality: Nearness) -> Key {
        Key {
            namespace: self.namespace.clone(),
            service: self.name.clone(),
            headless: self.is_headless,
            locality,
            backend_zone: None,
            direct: false,
            client: None,
            tenancy: None,
        }
    }
}
