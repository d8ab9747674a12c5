//! The ledger, as `top`, `bill` and the metrics show it.

use std::collections::BTreeMap;

use lb_common::TrafficCounters;
use serde::{Deserialize, Serialize};

use super::{Bytes, Ledger, PodKey, RowKey, SeriesKey, Watch, tenancy::Tenant};
use crate::{
    peers::Side,
    prices::Provider,
    traffic_stats::{Entry, Key, Nearness, Regions, TrafficStats},
};

/// The path of [`Held`] on the metrics port.
pub const PATH: &str = "/usage";

/// All that a node's workloads have sent since it began to count.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    /// The node's name.
    pub node: String,
    /// When it began, in seconds since 1970.
    pub since: i64,
    /// Its cloud.
    pub provider: Option<Provider>,
    /// The zones' regions.
    pub regions: Regions,
    /// The keys of the pods' labels that it keeps.
    pub label_keys: Vec<String>,
    /// The bytes of requests and of replies.
    pub series: Vec<(SeriesKey, Bytes)>,
}

impl Ledger {
    /// The totals by Service, zone and client.
    pub fn traffic_stats(&self) -> TrafficStats {
        let (mut services, mut zones) = (BTreeMap::new(), BTreeMap::new());
        for service in self.services.values() {
            for ((locality, zone, direct), counters) in &service.totals {
                let whole = service.name.key(*locality);
                *services.entry(whole.clone()).or_default() += *counters;
                if *locality == Nearness::CrossZone {
                    let backend_zone = self.zones.get(zone).filter(|_| *zone != 0).cloned();
                    *zones.entry(Key { backend_zone, direct: *direct, ..whole }).or_default() +=
                        *counters;
                }
            }
        }
        let entries = |rows: BTreeMap<Key, TrafficCounters>| {
            rows.into_iter().map(|(key, it)| Entry::new(key, it)).collect()
        };
        let mut stats = TrafficStats {
            zone: self.zone.clone(),
            services: entries(services),
            zones: entries(zones),
            regions: self.regions.clone(),
            knows_pods: self.tenancies.watch != Watch::Withheld,
            ..TrafficStats::default()
        };
        for (key, row) in &self.rows {
            if let Some(id) = key.tenancy()
                && let Tenant::Pod(pod) = self.tenancies.tenant(id)
            {
                stats.workloads.insert(id, pod.workload.clone());
            }
            match key {
                RowKey::Service(key) => stats.clients.push(Entry::new(key.clone(), row.total)),
                RowKey::Other(key) if key.inbound && key.peer.side == Side::Cluster => {}
                RowKey::Other(key) => stats.others.push(Entry::new(key.clone(), row.total)),
            }
        }
        stats
    }

    /// The series of `zonelb_workload_bytes_total`.
    pub fn series(&self) -> impl Iterator<Item = (&SeriesKey, Bytes)> {
        self.series.shown()
    }

    /// What each pod has sent, and what it has received.
    pub fn by_pod(&self) -> impl Iterator<Item = (&PodKey, Bytes)> {
        self.by_pod.all()
    }

    /// Every series, with all that it has ever counted.
    pub fn held(&self, node: &str) -> Held {
        Held {
            node: node.into(),
            since: self.since,
            provider: self.provider,
            regions: self.regions.clone(),
            label_keys: self.label_keys.clone(),
            series: self.series.totals().map(|(key, it)| (key.clone(), it)).collect(),
        }
    }
}
