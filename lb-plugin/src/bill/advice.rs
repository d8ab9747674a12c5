//! What would keep a stream in its zone, and what that saves and risks.

use std::collections::BTreeMap;

use lb_core::{demand::Demand, model::ObjectName, overload, traffic_stats::Nearness};
use serde::Serialize;

use super::streams::Stream;
use crate::output::shell_word;
use crate::{
    explain::{CrossZoneCause, Objects, Outlook},
    fleet::{Measurement, Rate},
};

/// Beyond this many times the mean, a change needs its replicas moved first.
const TOO_HOT: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Remedy {
    PreferSameZone,
    /// It asks for its zone already, and has no endpoint in the client's.
    AddReplica,
    /// New connections stay in the zone, and these are older.
    Reconnect,
    MoveReplicas,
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
        !matches!(self, Self::ClientsChoose | Self::LabelZones | Self::Restore)
    }
}

/// One remedy for one Service, with all the traffic that it bears on.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Change {
    pub service: String,
    pub remedy: Remedy,
    pub saved_bytes_per_second: f64,
    /// The load of the busiest endpoint afterwards, in multiples of the mean.
    pub hottest_load: Option<f64>,
    /// How to spread the replicas for the most even load.
    pub replicas: BTreeMap<String, usize>,
    #[serde(skip)]
    name: ObjectName,
    #[serde(skip)]
    zones: Vec<String>,
}

/// Each Service's outlook, with the demand that was measured.
pub(super) struct Adviser(BTreeMap<ObjectName, Outlook>);

impl Adviser {
    pub(super) fn new(measurement: &Measurement, objects: Option<&Objects>) -> Self {
        let weights = measurement.demands(|rate| rate.bytes);
        let demands = weights
            .into_iter()
            .filter_map(|(name, weights)| Some((name, Demand::new(weights)?.in_percent())));
        Self(objects.map(|it| it.outlooks(demands)).unwrap_or_default())
    }

    /// The change for a stream, and what it saves on that one.
    pub(super) fn advise(&self, stream: &Stream, rate: Rate) -> Option<Change> {
        let outlook = self.0.get(&stream.service);
        let cause = outlook.and_then(|it| it.zones.get(stream.from.as_deref()?));
        let remedy = match stream.nearness {
            Nearness::Unknown => Remedy::LabelZones,
            Nearness::CrossZone if stream.is_direct => Remedy::ClientsChoose,
            Nearness::CrossZone
                if stream.is_outdated && cause.is_none_or(|it| *it == CrossZoneCause::Local) =>
            {
                Remedy::Reconnect
            }
            Nearness::CrossZone => match cause? {
                CrossZoneCause::Local => Remedy::Reconnect,
                CrossZoneCause::Capped => Remedy::MoveReplicas,
                CrossZoneCause::WithoutEndpoint => Remedy::AddReplica,
                CrossZoneCause::HandWritten => Remedy::Prefer,
                CrossZoneCause::Drained => Remedy::Restore,
                CrossZoneCause::Unasked => Remedy::PreferSameZone,
                CrossZoneCause::Unhinted => Remedy::MendHints,
            },
            Nearness::SameNode | Nearness::SameZone => return None,
        };
        let outlook = outlook.filter(|_| remedy.saves());
        Some(Change {
            service: stream.service.to_string(),
            remedy,
            saved_bytes_per_second: if remedy.saves() { rate.bytes.round() } else { 0.0 },
            hottest_load: outlook
                .and_then(|it| it.hottest_load)
                .filter(|_| !matches!(remedy, Remedy::AddReplica | Remedy::MoveReplicas)),
            replicas: outlook.map(|it| it.replicas.clone()).unwrap_or_default(),
            name: stream.service.clone(),
            zones: stream.from.iter().cloned().collect(),
        })
    }

    /// The largest saving first.
    pub(super) fn changes(&self, streams: &BTreeMap<Stream, Rate>) -> Vec<Change> {
        let mut all = BTreeMap::<_, Change>::new();
        for change in streams.iter().filter_map(|(stream, rate)| self.advise(stream, *rate)) {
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
        self.zones.extend_from_slice(&other.zones);
        self.zones.sort();
        self.zones.dedup();
    }

    fn spread(&self) -> String {
        self.replicas
            .iter()
            .map(|(zone, count)| format!("{zone}={count}"))
            .collect::<Vec<_>>()
            .join(",")
    }

    pub(super) fn is_risky(&self) -> bool {
        self.hottest_load.is_some_and(|it| it > TOO_HOT)
    }

    /// For a cell of a table. `saving` is in the reader's unit.
    pub(super) fn brief(&self, saving: &str) -> String {
        let hottest =
            self.hottest_load.map(|it| format!("; hottest pod {it:.1}x")).unwrap_or_default();
        let first = if self.is_risky() {
            format!(", so first spread the replicas {}", self.spread())
        } else {
            String::new()
        };
        match self.remedy {
            Remedy::PreferSameZone => format!("PreferSameZone saves {saving}{hottest}{first}"),
            Remedy::AddReplica => format!(
                "a replica in zone {}, with PreferSameZone, saves {saving}",
                self.zones.join(" and ")
            ),
            Remedy::Reconnect => format!("older connections; rebalance saves {saving}"),
            Remedy::MoveReplicas => {
                format!("the cap sends it; replicas {} save {saving}", self.spread())
            }
            Remedy::MendHints => {
                format!("hints are not in force; fixing them saves {saving}{hottest}{first}")
            }
            Remedy::Prefer => {
                format!("no selector; zonelb/prefer=zone saves {saving}{hottest}{first}")
            }
            Remedy::Restore => "the client's zone is drained".into(),
            Remedy::ClientsChoose => "clients choose the pod; no proxy can help".into(),
            Remedy::LabelZones => {
                "a zone is not known; label the node, or run zone discover".into()
            }
        }
    }

    pub(super) fn title(&self) -> String {
        match self.remedy {
            Remedy::PreferSameZone => "Prefer the client's zone".into(),
            Remedy::AddReplica => format!(
                "Run a replica in zone {}, and prefer the client's zone",
                self.zones.join(" and ")
            ),
            Remedy::Reconnect => {
                "Move the connections that are older than its zone preference".into()
            }
            Remedy::MoveReplicas => {
                format!("Spread the replicas as the clients are spread: {}", self.spread())
            }
            Remedy::MendHints => "Find out why its zone hints are not in force".into(),
            Remedy::Prefer => {
                "Prefer the client's zone without hints, once zonelb is the proxy".into()
            }
            Remedy::Restore => format!(
                "Zone {} is drained, and its clients use other zones until that ends",
                self.zones.join(" and ")
            ),
            Remedy::ClientsChoose => "Have the clients choose a pod in their own zone".into(),
            Remedy::LabelZones => "Give its endpoints and their nodes a zone".into(),
        }
    }

    pub(super) fn command(&self) -> String {
        let (namespace, name) = (shell_word(&self.name.namespace), shell_word(&self.name.name));
        match self.remedy {
            Remedy::PreferSameZone => format!(
                r#"kubectl -n {namespace} patch service {name} -p '{{"spec":{{"trafficDistribution":"PreferSameZone"}}}}'"#
            ),
            Remedy::ClientsChoose => format!(
                "kubectl -n {namespace} get endpointslices -l kubernetes.io/service-name={name} -o yaml"
            ),
            Remedy::Prefer => {
                format!("kubectl -n {namespace} annotate service {name} zonelb/prefer=zone")
            }
            Remedy::Reconnect => format!("kubectl zonelb rebalance {namespace}/{name}"),
            Remedy::Restore => "kubectl zonelb zone list".into(),
            _ => format!("kubectl zonelb explain {namespace}/{name} --demand measured"),
        }
    }

    pub(super) fn risk(&self) -> String {
        match (self.remedy, self.hottest_load) {
            (Remedy::ClientsChoose, _) => "No proxy can help, as clients connect to a pod's own address. Look for a rack or zone setting in the client.".into(),
            (Remedy::LabelZones, _) => "None. Until then, this traffic may or may not cross zones, and is not in the totals.".into(),
            (Remedy::AddReplica | Remedy::MoveReplicas, _) => format!("A zone's pods then carry all of its clients. For the most even load that so many pods allow, spread them {}.", self.spread()),
            (Remedy::Restore, _) => "Restore it only once its maintenance is over.".into(),
            (Remedy::Reconnect, _) => "Each of them is reset, and its client has to connect again. zonelb can reset only those that it has opened.".into(),
            (_, Some(load)) if self.is_risky() => format!(
                "The busiest pod would get {load:.1} times the mean load. First spread the replicas {}, or cap the load with the annotation {}.",
                self.spread(),
                overload::ANNOTATION
            ),
            (_, Some(load)) => format!("Low: the busiest pod would get {load:.1} times the mean load. Open connections stay where they are."),
            (_, None) => "The load on each pod cannot be predicted.".into(),
        }
    }
}
