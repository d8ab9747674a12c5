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
pub(super) enum Refusal<'a> {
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

/// How many endpoints a zone should be given.
struct Due {
    least: usize,
    aim: f64,
}

/// The cluster as Auto sees it: the ready nodes outside the control plane.
pub(super) struct Auto<'a> {
    without_zone: Vec<&'a str>,
    without_cpu: Vec<&'a str>,
    cpus: BTreeMap<&'a str, f64>,
}

impl<'a> Auto<'a> {
    pub(super) fn new(nodes: impl Iterator<Item = (&'a str, &'a Place)>) -> Self {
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

    /// What each zone is due of this many endpoints.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "a small whole number"
    )]
    fn dues(&self, endpoints: usize) -> BTreeMap<&'a str, Due> {
        let all: f64 = self.cpus.values().sum();
        let due = |cpu: f64| {
            let share = cpu / all * real(endpoints);
            let least = (share * (1.0 / AUTO_OVERLOAD)).ceil();
            Due { least: least as usize, aim: share.max(least) }
        };
        self.cpus.iter().map(|(zone, cpu)| (*zone, due(*cpu))).collect()
    }

    fn needed(&self, endpoints: usize) -> usize {
        self.dues(endpoints).values().map(|due| due.least).sum()
    }

    /// Every reason to give up on these ready endpoints, which are of one family.
    pub(super) fn refusals<'b>(&self, ready: &[&'b SliceEndpoint]) -> Vec<Refusal<'b>>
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

    /// A slice keeps its hints if they leave every zone its least. The other endpoints are hinted to
    /// their own zones, and then hints move from the largest surplus to the largest lack.
    fn allocate(&self, slices: Vec<Vec<&mut SliceEndpoint>>) {
        let count = slices.iter().map(Vec::len).sum();
        let (dues, spare) = (self.dues(count), count.saturating_sub(self.needed(count)));
        let (mut hinted, mut fresh) = (BTreeMap::<Arc<str>, usize>::new(), Vec::new());
        for ready in slices {
            let mut with_these = hinted.clone();
            for zone in ready.iter().flat_map(|it| &it.for_zones) {
                *with_these.entry(Arc::clone(zone)).or_default() += 1;
            }
            let fits = |(zone, count): (&Arc<str>, &usize)| {
                dues.get(&**zone).is_some_and(|due| *count <= due.least + spare)
            };
            if ready.iter().all(|it| !it.for_zones.is_empty()) && with_these.iter().all(fits) {
                hinted = with_these;
            } else {
                fresh.extend(ready);
            }
        }
        for endpoint in &mut fresh {
            (endpoint.for_nodes, endpoint.for_zones) =
                ([].into(), endpoint.zone.iter().cloned().collect());
            *hinted.entry(endpoint.zone.clone().unwrap_or_default()).or_default() += 1;
        }
        let surplus = |(zone, due): (&&'a str, &Due)| {
            (*zone, real(hinted.get(*zone).copied().unwrap_or(0)) - due.aim)
        };
        let mut surplus: Vec<_> = dues.iter().map(surplus).collect();
        loop {
            surplus.sort_by(|a, b| a.1.total_cmp(&b.1));
            let [(taker, lack), .., (giver, spare)] = &mut surplus[..] else { return };
            if spare.min(-*lack) < 0.5 || spare.max(-*lack) < 1.0 {
                return;
            }
            if let Some(endpoint) =
                fresh.iter_mut().find(|it| it.for_zones.iter().any(|zone| &**zone == *giver))
            {
                endpoint.for_zones = [(*taker).into()].into();
            }
            (*spare, *lack) = (*spare - 1.0, *lack + 1.0);
        }
    }
}

/// Takes the hints off a slice that the controller would write anew.
pub(super) fn clear_hints(slice: &mut Slice) {
    for endpoint in &mut slice.endpoints {
        (endpoint.for_nodes, endpoint.for_zones) = Default::default();
    }
}

/// Replaces the hints with those that the controller would write.
pub(super) fn write_hints(slices: &mut [Slice], preference: Preference, auto: &Auto<'_>) {
    for family in Family::ALL {
        let is_of_family =
            |slice: &&mut Slice| slice.endpoints.iter().any(|it| Family::of(it.ip) == family);
        let mut slices: Vec<_> = slices.iter_mut().filter(is_of_family).collect();
        let ready: Vec<_> =
            slices.iter().flat_map(|it| &it.endpoints).filter(|it| it.ready).collect();
        if preference == Preference::Auto && auto.refusals(&ready).is_empty() {
            let ready =
                slices.iter_mut().map(|it| it.endpoints.iter_mut().filter(|it| it.ready).collect());
            auto.allocate(ready.collect());
            continue;
        }
        for endpoint in slices.iter_mut().flat_map(|it| &mut it.endpoints) {
            let by_node = preference == Preference::SameNode && endpoint.ready;
            let by_zone = by_node || (preference == Preference::SameZone && endpoint.ready);
            endpoint.for_nodes = endpoint.node.iter().filter(|_| by_node).cloned().collect();
            endpoint.for_zones = endpoint.zone.iter().filter(|_| by_zone).cloned().collect();
        }
    }
}
