//! What each pod has sent and received, whoever opened the connection. That is how OpenCost counts.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    pairs,
    series::{self, Bytes},
};
use crate::{prices::PRICED, traffic_stats::Nearness, workload::Pod};

/// How many seconds a pod's series outlast it.
const LINGERING: u32 = 15 * 60;
/// Beyond this many, the series of pods that have gone do not linger.
const MOST: usize = 4000;

/// The labels of OpenCost's counters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodKey {
    /// The pod's namespace.
    pub namespace: String,
    /// Its name.
    pub pod: String,
    /// Where the other end is, or the NAT gateway on the way there.
    pub nearness: Nearness,
    /// Whether it is on the internet, behind a NAT gateway.
    pub has_gateway: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ByPod(#[serde(with = "pairs")] BTreeMap<PodKey, (Bytes, u32)>);

impl PodKey {
    pub(super) fn new(pod: &Pod, nearness: Nearness, has_gateway: bool) -> Self {
        let (namespace, pod) = (pod.workload.namespace.clone(), pod.name.clone());
        Self { namespace, pod, nearness, has_gateway }
    }
}

impl ByPod {
    /// Takes what was sent, and what was received.
    pub(super) fn add(&mut self, key: PodKey, bytes: Bytes, now: u32) {
        let (sum, seen_at) = self.0.entry(key).or_default();
        series::add(sum, bytes);
        *seen_at = now;
    }

    /// A running pod's series begin at zero, as OpenCost would miss what one has at its first scrape.
    pub(super) fn follow<'a>(
        &mut self,
        running: impl Iterator<Item = &'a Pod>,
        gateway: Option<Nearness>,
        now: u32,
    ) {
        let mut names = BTreeSet::new();
        for pod in running {
            names.insert((&*pod.workload.namespace, &*pod.name));
            for (nearness, has_gateway) in
                PRICED.map(|it| (it, false)).into_iter().chain(gateway.map(|it| (it, true)))
            {
                self.add(PodKey::new(pod, nearness, has_gateway), [0, 0], now);
            }
        }
        let lingering = if self.0.len() > MOST { 60 } else { LINGERING };
        self.0.retain(|key, (_, seen_at)| {
            names.contains(&(&*key.namespace, &*key.pod))
                || now.saturating_sub(*seen_at) < lingering
        });
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&PodKey, Bytes)> {
        self.0.iter().map(|(key, it)| (key, it.0))
    }
}
