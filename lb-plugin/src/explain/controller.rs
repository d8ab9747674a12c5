//! What the EndpointSlice controller does with a preference: the hints it writes, and why Auto gives up.

use std::{collections::BTreeMap, sync::Arc};

use lb_core::{
    model::{Family, Preference, Slice, SliceEndpoint},
    overload::real,
};

use super::snapshot::Place;

/// The controller accepts endpoints that get a fifth more than their share.
const AUTO_OVERLOAD: f64 = 1.2;

/// A reason for which Auto writes no hints.
pub enum Refusal<'a> {
    NodesWithoutZone(Vec<&'a str>),
    NodesWithoutCpu(Vec<&'a str>),
    /// The counted nodes are in this many zones.
    TooFewZones(usize),
    FewerEndpointsThanZones {
        endpoints: usize,
        zones: usize,
    },
    /// The zones' minimums add up to `needed`, and the next count that works is `enough`.
    TooFewEndpoints {
        endpoints: usize,
        needed: usize,
        enough: usize,
    },
    EndpointsWithoutZone(Vec<&'a SliceEndpoint>),
}

/// The cluster as Auto sees it: the ready nodes outside the control plane.
pub struct Auto<'a> {
    without_zone: Vec<&'a str>,
    without_cpu: Vec<&'a str>,
    cpus: BTreeMap<&'a str, f64>,
}

impl<'a> Auto<'a> {
    pub fn new(nodes: impl Iterator<Item = (&'a str, &'a Place)>) -> Self {
        let mut auto =
            Self { without_zone: Vec::new(), without_cpu: Vec::new(), cpus: BTreeMap::new() };
        for (name, node) in nodes.filter(|(_, node)| node.is_ready && !node.is_control_plane) {
            auto.without_cpu.extend((node.cpu <= 0.0).then_some(name));
            match &node.zone {
                Some(zone) => *auto.cpus.entry(zone).or_default() += (node.cpu * 1000.0).round(),
                None => auto.without_zone.push(name),
            }
        }
        auto
    }

    /// How many of this many endpoints each zone should have.
    fn targets(&self, endpoints: usize) -> impl Iterator<Item = (&'a str, f64)> {
        let all: f64 = self.cpus.values().sum();
        self.cpus.iter().map(move |(zone, cpu)| (*zone, cpu / all * real(endpoints)))
    }

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "a small whole number"
    )]
    fn needed(&self, endpoints: usize) -> usize {
        self.targets(endpoints)
            .map(|(_, target)| (target * (1.0 / AUTO_OVERLOAD)).ceil() as usize)
            .sum()
    }

    /// Every reason to give up on these ready endpoints, which are of one family.
    pub fn refusals<'b>(&self, ready: &[&'b SliceEndpoint]) -> Vec<Refusal<'b>>
    where
        'a: 'b,
    {
        let (endpoints, zones) = (ready.len(), self.cpus.len());
        let listed = |names: &Vec<&'a str>| Some(names.clone()).filter(|it| !it.is_empty());
        let mut all = Vec::new();
        all.extend(listed(&self.without_zone).map(Refusal::NodesWithoutZone));
        all.extend(listed(&self.without_cpu).map(Refusal::NodesWithoutCpu));
        if !all.is_empty() {
            return all;
        }
        let needed = self.needed(endpoints);
        if zones < 2 {
            all.push(Refusal::TooFewZones(zones));
        } else if endpoints < zones {
            all.push(Refusal::FewerEndpointsThanZones { endpoints, zones });
        } else if needed > endpoints {
            // Rounding up adds less than one for each zone, so six for each are always enough.
            let enough = (endpoints..6 * zones).find(|count| self.needed(*count) <= *count);
            all.push(Refusal::TooFewEndpoints {
                endpoints,
                needed,
                enough: enough.unwrap_or(6 * zones),
            });
        }
        let unplaced: Vec<_> = ready.iter().copied().filter(|it| it.zone.is_none()).collect();
        all.extend((!unplaced.is_empty()).then_some(Refusal::EndpointsWithoutZone(unplaced)));
        all
    }

    /// Hints each to its own zone, and then moves hints from the largest surplus to the largest lack.
    fn allocate(&self, mut ready: Vec<&mut SliceEndpoint>) {
        let mut surplus: BTreeMap<Arc<str>, f64> =
            self.targets(ready.len()).map(|(zone, it)| (zone.into(), -it)).collect();
        for endpoint in &mut ready {
            endpoint.for_zones = endpoint.zone.iter().cloned().collect();
            *surplus.entry(endpoint.zone.clone().unwrap_or_default()).or_default() += 1.0;
        }
        loop {
            let mut ranked: Vec<_> = surplus.iter_mut().collect();
            ranked.sort_by(|a, b| a.1.total_cmp(b.1));
            let [(taker, lack), .., (giver, spare)] = &mut ranked[..] else { return };
            let is_worth_it = spare.min(-**lack) >= 0.5 && spare.max(-**lack) >= 1.0;
            let endpoint = ready.iter_mut().find(|it| it.for_zones.first() == Some(giver));
            let Some(endpoint) = endpoint.filter(|_| is_worth_it) else { return };
            endpoint.for_zones = [(*taker).clone()].into();
            (**spare, **lack) = (**spare - 1.0, **lack + 1.0);
        }
    }
}

/// Replaces the hints with those that the controller would write.
pub fn write_hints(slices: &mut [Slice], preference: Preference, auto: &Auto<'_>) {
    for family in Family::ALL {
        let mut ready = Vec::new();
        for endpoint in slices
            .iter_mut()
            .flat_map(|it| &mut it.endpoints)
            .filter(|it| Family::of(it.ip) == family)
        {
            let by_node = preference == Preference::SameNode && endpoint.ready;
            let by_zone = by_node || (preference == Preference::SameZone && endpoint.ready);
            endpoint.for_nodes = endpoint.node.iter().filter(|_| by_node).cloned().collect();
            endpoint.for_zones = endpoint.zone.iter().filter(|_| by_zone).cloned().collect();
            if endpoint.ready {
                ready.push(endpoint);
            }
        }
        if preference == Preference::Auto
            && auto.refusals(&ready.iter().map(|it| &**it).collect::<Vec<_>>()).is_empty()
        {
            auto.allocate(ready);
        }
    }
}
