//! What would keep a stream in its zone, and what that saves and risks.

mod text;

use std::collections::{BTreeMap, HashSet};

use lb_core::{demand::Demand, model::ObjectName, steering, traffic_stats::Nearness};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Names, streams::Stream, volume::Volume};
use crate::{
    explain::{CrossZoneCause, Objects, Outlook},
    fleet::{Measurement, Rate},
};

/// Beyond this many times the mean, a change needs its replicas moved first.
const TOO_HOT: f64 = 1.5;
/// Those of etcd, MySQL, PostgreSQL, RabbitMQ, Redis, Cassandra, Kafka, Elasticsearch, memcached and
/// MongoDB. Even without a volume, a second replica of these would not have the first one's data.
const DATA_PORTS: [u16; 10] = [2379, 3306, 5432, 5672, 6379, 9042, 9092, 9200, 11_211, 27_017];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Remedy {
    PreferSameZone,
    /// It has no endpoint in the client's zone.
    AddReplica,
    /// New connections stay in the zone, and these are older.
    Reconnect,
    MoveReplicas,
    /// It would take other replicas, and the workload may have state.
    MoveClients,
    MendHints,
    /// The controller writes no hints for it.
    Prefer,
    /// The client's zone is drained.
    Restore,
    ClientsChoose,
    LabelZones,
}

impl Remedy {
    const fn saves(self) -> bool {
        !matches!(self, Self::ClientsChoose | Self::LabelZones | Self::Restore | Self::MoveClients)
    }
}

/// What can be done about a Service's replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Replicas {
    /// Another spread would even the load.
    Uneven,
    /// Only more of them would.
    Spread,
    /// Nothing, as they may have state.
    Fixed,
}

/// One remedy for one Service, with all the traffic that it bears on.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Change {
    pub service: String,
    pub remedy: Remedy,
    pub saved_bytes_per_second: f64,
    /// The same by class, each of which has its own price.
    #[serde(skip)]
    pub saved: Volume,
    /// The load of the busiest endpoint afterwards, in multiples of the mean.
    pub hottest_load: Option<f64>,
    /// How to spread the replicas for the most even load. Empty if they may have state.
    pub replicas: BTreeMap<String, usize>,
    /// Whether it does nothing until zonelb is the proxy, where it now observes.
    pub needs_proxy: bool,
    #[serde(skip)]
    name: ObjectName,
    /// Those of the clients.
    #[serde(skip)]
    zones: Vec<String>,
    #[serde(skip)]
    latitude: Replicas,
    #[serde(skip)]
    is_observed: bool,
    /// The `trafficDistribution` that this cluster takes.
    #[serde(skip)]
    same_zone: &'static str,
}

pub(super) struct Adviser<'a> {
    /// Each Service's, with the demand that was measured.
    outlooks: BTreeMap<ObjectName, (Outlook, Replicas)>,
    objects: Option<&'a Objects>,
    /// Their clients and their endpoints are missing, and will be back.
    pub dark_zones: Vec<String>,
}

/// An endpoint that is no known pod may be a database outside the cluster.
fn latitude(outlook: &Outlook, names: &Names) -> Replicas {
    let is_stateless = outlook.backends.iter().all(|backend| {
        !DATA_PORTS.contains(&backend.port())
            && names.workloads.get(backend.ip()).is_some_and(|it| !it.has_state)
    });
    match (is_stateless, outlook.is_spread) {
        (false, _) => Replicas::Fixed,
        (true, true) => Replicas::Spread,
        (true, false) => Replicas::Uneven,
    }
}

fn remedy(stream: &Stream, outlook: Option<&Outlook>, latitude: Replicas) -> Option<Remedy> {
    let cause = outlook.and_then(|it| it.zones.get(stream.from.as_deref()?));
    Some(match stream.nearness {
        Nearness::Unknown => Remedy::LabelZones,
        Nearness::SameNode | Nearness::SameZone | Nearness::Internet => return None,
        _ if stream.is_direct => Remedy::ClientsChoose,
        _ if stream.is_outdated && cause.is_none() => Remedy::Reconnect,
        Nearness::CrossZone | Nearness::CrossRegion => match cause? {
            CrossZoneCause::Local => Remedy::Reconnect,
            CrossZoneCause::Capped | CrossZoneCause::Drained if stream.is_observed => return None,
            CrossZoneCause::Capped | CrossZoneCause::WithoutEndpoint
                if latitude == Replicas::Fixed =>
            {
                Remedy::MoveClients
            }
            CrossZoneCause::Capped => Remedy::MoveReplicas,
            CrossZoneCause::WithoutEndpoint => Remedy::AddReplica,
            CrossZoneCause::HandWritten => Remedy::Prefer,
            CrossZoneCause::Drained => Remedy::Restore,
            CrossZoneCause::Unasked => Remedy::PreferSameZone,
            CrossZoneCause::Unhinted => Remedy::MendHints,
        },
    })
}

impl<'a> Adviser<'a> {
    pub(super) fn new(measurement: &Measurement, names: &'a Names) -> Self {
        let (weights, objects) = (measurement.demands(|rate| rate.bytes), names.objects.as_ref());
        let heard: HashSet<_> =
            measurement.nodes.iter().filter_map(|it| it.node.as_deref()).collect();
        let is_silent = |node: &str| !measurement.silent.is_empty() && !heard.contains(node);
        let dark_zones = objects.map(|it| it.dark_zones(is_silent)).unwrap_or_default();
        let demands = weights
            .into_iter()
            .filter_map(|(name, weights)| Some((name, Demand::new(weights)?.in_percent())));
        let outlooks = objects.map(|it| it.outlooks(demands)).unwrap_or_default().into_iter();
        let outlooks = outlooks.map(|(name, outlook)| {
            let latitude =
                if dark_zones.is_empty() { latitude(&outlook, names) } else { Replicas::Fixed };
            (name, (outlook, latitude))
        });
        Self { outlooks: outlooks.collect(), objects, dark_zones }
    }

    /// The change for a stream, and what it saves on that one.
    pub(super) fn advise(&self, stream: &Stream, volume: Volume) -> Option<Change> {
        let service = stream.destination.service()?;
        let known = self.outlooks.get(service);
        let (outlook, latitude) = known.map_or((None, Replicas::Fixed), |it| (Some(&it.0), it.1));
        let remedy = remedy(stream, outlook, latitude)
            .filter(|it| *it != Remedy::MoveClients || self.dark_zones.is_empty())?;
        let outlook = outlook.filter(|_| remedy.saves());
        let saved = if remedy.saves() { volume } else { Volume::default() };
        Some(Change {
            service: service.to_string(),
            remedy,
            saved_bytes_per_second: saved.total(),
            saved,
            hottest_load: outlook
                .and_then(|it| it.hottest_load)
                .filter(|_| !matches!(remedy, Remedy::AddReplica | Remedy::MoveReplicas)),
            replicas: outlook
                .filter(|_| latitude != Replicas::Fixed)
                .map(|it| it.replicas.clone())
                .unwrap_or_default(),
            needs_proxy: stream.is_observed && matches!(remedy, Remedy::Prefer | Remedy::Reconnect),
            name: service.clone(),
            zones: stream.from.iter().cloned().collect(),
            latitude,
            is_observed: stream.is_observed,
            same_zone: self.objects.map(Objects::same_zone).unwrap_or_default(),
        })
    }

    /// The largest saving first.
    pub(super) fn changes(&self, streams: &BTreeMap<Stream, Rate>) -> Vec<Change> {
        let mut all = BTreeMap::<_, Change>::new();
        for change in
            streams.iter().filter_map(|(stream, rate)| self.advise(stream, stream.volume(*rate)))
        {
            all.entry((change.name.clone(), change.remedy))
                .and_modify(|it| it.join(&change))
                .or_insert(change);
        }
        let mut all: Vec<_> = all.into_values().collect();
        all.sort_by(|a, b| b.saved_bytes_per_second.total_cmp(&a.saved_bytes_per_second));
        all
    }
}

impl Change {
    fn join(&mut self, other: &Self) {
        self.saved_bytes_per_second += other.saved_bytes_per_second;
        self.saved += other.saved;
        self.needs_proxy |= other.needs_proxy;
        self.is_observed |= other.is_observed;
        self.zones.extend_from_slice(&other.zones);
        self.zones.sort();
        self.zones.dedup();
    }

    pub(super) fn is_risky(&self) -> bool {
        self.hottest_load.is_some_and(|it| it > TOO_HOT)
    }

    /// A strategic merge patch, if one makes the change at once and overloads no pod.
    pub(super) fn patch(&self) -> Option<Value> {
        let metadata = json!({ "name": self.name.name, "namespace": self.name.namespace });
        let mut patch = json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata });
        match self.remedy {
            _ if self.hottest_load.is_none() || self.is_risky() || self.needs_proxy => return None,
            Remedy::PreferSameZone => patch["spec"]["trafficDistribution"] = self.same_zone.into(),
            Remedy::Prefer => patch["metadata"]["annotations"][steering::PREFER] = "zone".into(),
            _ => return None,
        }
        Some(patch)
    }
}
