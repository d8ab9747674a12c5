//! What each workload has sent, in a bounded number of series that only grow.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::pairs;
use crate::peers::INTERNET;

/// The name of all that there is no room for.
pub const REST: &str = "(other)";
/// So many series are exported with their peers, and so many with at least their workloads.
const MOST_SHOWN: [usize; 2] = [1000, 1500];
/// So many are kept for `bill`, which asks for all that has been counted.
const MOST_KEPT: usize = 4000;
/// After so many idle seconds a series goes back to zero. If it just went, and came back with a
/// greater value, nobody could tell that it had begun anew.
const RESET_AFTER: u32 = 30 * 60;
const HIDDEN_AFTER: u32 = 45 * 60;

/// The labels of `zonelb_workload_bytes_total`, but for the direction.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SeriesKey {
    /// The client's namespace.
    pub namespace: String,
    /// The client's workload.
    pub workload: String,
    /// The chosen labels of the client's pod, by their keys.
    pub labels: BTreeMap<String, String>,
    /// The Service, or the name of the addresses.
    pub peer: String,
    /// The client's zone.
    pub client_zone: String,
    /// The peer's zone.
    pub backend_zone: String,
}

impl SeriesKey {
    /// The internet keeps its name, as that has a price.
    fn without_peer(self) -> Self {
        if self.peer == INTERNET { self } else { Self { peer: REST.into(), ..self } }
    }

    fn without_workload(self) -> Self {
        let (namespace, workload) = (REST.into(), REST.into());
        Self { namespace, workload, labels: BTreeMap::new(), ..self.without_peer() }
    }
}

/// Bytes of requests, and of replies.
pub type Bytes = [u64; 2];

pub(super) fn add(sum: &mut Bytes, more: Bytes) {
    *sum = [sum[0].wrapping_add(more[0]), sum[1].wrapping_add(more[1])];
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Counts {
    total: Bytes,
    /// What the metric says, while it has this series.
    shown: Option<Bytes>,
    grown_at: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Series {
    #[serde(with = "pairs")]
    all: BTreeMap<SeriesKey, Counts>,
    shown: usize,
}

impl Series {
    pub(super) fn add(&mut self, mut key: SeriesKey, bytes: Bytes, now: u32) {
        let is_shown = |key: &SeriesKey| self.all.get(key).is_some_and(|it| it.shown.is_some());
        for (most, fold) in
            MOST_SHOWN.into_iter().zip([SeriesKey::without_peer, SeriesKey::without_workload])
        {
            if self.shown >= most && !is_shown(&key) {
                key = fold(key);
            }
        }
        let counts = self.all.entry(key).or_default();
        self.shown += usize::from(counts.shown.is_none());
        add(&mut counts.total, bytes);
        add(counts.shown.get_or_insert_default(), bytes);
        counts.grown_at = now;
    }

    pub(super) fn age(&mut self, now: u32) {
        for counts in self.all.values_mut() {
            counts.shown = match now.saturating_sub(counts.grown_at) {
                ..RESET_AFTER => counts.shown,
                RESET_AFTER..HIDDEN_AFTER => counts.shown.and(Some([0, 0])),
                _ => None,
            };
        }
        self.shown = self.shown().count();
        let hidden = self.all.iter().filter(|(key, it)| it.shown.is_none() && key.workload != REST);
        let mut hidden: Vec<_> =
            hidden.map(|(key, it)| (it.total[0].saturating_add(it.total[1]), key)).collect();
        hidden.sort();
        hidden.truncate(self.all.len().saturating_sub(MOST_KEPT));
        for key in hidden.into_iter().map(|it| it.1.clone()).collect::<Vec<_>>() {
            let total = self.all.remove(&key).unwrap_or_default().total;
            add(&mut self.all.entry(key.without_workload()).or_default().total, total);
        }
    }

    pub(super) fn shown(&self) -> impl Iterator<Item = (&SeriesKey, Bytes)> {
        self.all.iter().filter_map(|(key, it)| Some((key, it.shown?)))
    }

    pub(super) fn totals(&self) -> impl Iterator<Item = (&SeriesKey, Bytes)> {
        self.all.iter().map(|(key, it)| (key, it.total))
    }
}
