//! Which endpoints get a Service port's new connections, and why: kube-proxy's rules as one pure
//! function.

use std::{cmp::Reverse, collections::BTreeMap, net::SocketAddr, sync::Arc};

use lb_common::Locality;

use crate::{
    model::{Candidate, Family, ServicePort, Slice, SliceEndpoint, Viewpoint},
    overload::{Overload, real},
};

/// Why a port's new connections go where they do, under the Cluster policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// To the ready endpoints hinted for this node.
    SameNode,
    /// To the ready endpoints hinted for this zone.
    SameZone,
    /// As one of those two, but this zone's endpoints cannot take it all, and the rest goes to others.
    Capped,
    /// To all ready endpoints.
    Everywhere(Fallback),
    /// To the terminating endpoints that still serve, as none is ready.
    Draining,
    /// Nowhere.
    NoEndpoints,
}

/// Why hints do not narrow the choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// No ready endpoint has a hint.
    NoHints,
    /// Some ready endpoints have hints, but not all.
    MissingHint,
    /// This node has no zone label.
    NodeWithoutZone,
    /// No hint names this node's zone.
    NoneForZone,
    /// No hint names this node, and there are no zone hints.
    NoneForNode,
}

impl Scope {
    /// In the order of the codes that are pinned in the port table, so new ones go at the end.
    const BY_CODE: [Self; 10] = [
        Self::NoEndpoints,
        Self::SameNode,
        Self::SameZone,
        Self::Draining,
        Self::Everywhere(Fallback::NoHints),
        Self::Everywhere(Fallback::MissingHint),
        Self::Everywhere(Fallback::NodeWithoutZone),
        Self::Everywhere(Fallback::NoneForZone),
        Self::Everywhere(Fallback::NoneForNode),
        Self::Capped,
    ];

    /// Its code in the port table.
    pub fn code(self) -> u8 {
        (0..)
            .zip(Self::BY_CODE)
            .find_map(|(code, scope)| (scope == self).then_some(code))
            .unwrap_or(0)
    }

    /// The scope with this code.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::BY_CODE.get(usize::from(code)).copied()
    }

    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::SameNode => "same_node",
            Self::SameZone => "same_zone",
            Self::Capped => "capped",
            Self::Everywhere(_) => "everywhere",
            Self::Draining => "draining",
            Self::NoEndpoints => "none",
        }
    }

    /// The reason: a name for scripts, and words for people.
    pub const fn reason(self) -> (&'static str, &'static str) {
        match self {
            Self::SameNode => ("node_hints", "hints name this node"),
            Self::SameZone => ("zone_hints", "hints name this zone"),
            Self::Capped => ("max_overload", "this zone is at its cap"),
            Self::Draining => ("only_terminating", "no endpoint is ready"),
            Self::NoEndpoints => ("no_endpoints", "no endpoints: refused"),
            Self::Everywhere(fallback) => match fallback {
                Fallback::NoHints => ("no_hints", "no hints"),
                Fallback::MissingHint => ("missing_hint", "a ready endpoint has no hint"),
                Fallback::NodeWithoutZone => ("node_without_zone", "this node has no zone label"),
                Fallback::NoneForZone => ("no_hint_for_zone", "no hint names this zone"),
                Fallback::NoneForNode => ("no_hint_for_node", "no hint names this node"),
            },
        }
    }
}

/// The backends of one Service port in one family, each list in address order.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection<'a> {
    /// Under the Cluster policy. It is empty only if no endpoint anywhere can be used.
    pub cluster: Vec<Candidate<'a>>,
    /// The share of new connections that each of `cluster` gets, unless all get the same.
    pub shares: Option<Vec<f64>>,
    /// Why `cluster` is what it is.
    pub scope: Scope,
    /// Under the Local policy, which ignores hints.
    pub local: Vec<Candidate<'a>>,
    /// Every endpoint of the port, whatever its conditions.
    pub all: Vec<Candidate<'a>>,
}

impl Selection<'_> {
    /// The share of new connections of the backend at this place of `cluster`.
    pub fn share(&self, place: usize) -> f64 {
        self.shares.as_ref().map_or(1.0 / real(self.cluster.len()), |shares| shares[place])
    }
}

/// Chooses the backends that kube-proxy would on the node `here`, and then applies any `cap`.
pub fn select<'a>(
    port: &ServicePort,
    family: Family,
    slices: impl IntoIterator<Item = &'a Slice>,
    here: Viewpoint<'_>,
    cap: Option<Overload>,
) -> Selection<'a> {
    let all = candidates(port, family, slices, here);
    let ready = filter(&all, |endpoint| endpoint.ready);
    let draining = filter(&all, |endpoint| endpoint.serving && endpoint.terminating);

    let mut local = filter(&ready, |endpoint| is_local(endpoint, here));
    if local.is_empty() {
        local = filter(&draining, |endpoint| is_local(endpoint, here));
    }
    let (cluster, scope) = match (ready.is_empty(), draining.is_empty()) {
        (false, _) => follow_hints(ready, here),
        (true, false) => (draining, Scope::Draining),
        (true, true) => (Vec::new(), Scope::NoEndpoints),
    };
    let mut selection = Selection { cluster, shares: None, scope, local, all };
    if let (Some(cap), Some(zone), Scope::SameNode | Scope::SameZone) = (cap, here.zone, scope)
        && let Some((cluster, shares)) = spill(&selection, cap, zone)
    {
        (selection.cluster, selection.shares) = (cluster, Some(shares));
        selection.scope = Scope::Capped;
    }
    selection
}

/// The zone that an endpoint takes the traffic of, if its hints name exactly one.
pub fn served_zone(endpoint: &SliceEndpoint) -> Option<&str> {
    if let [zone] = &*endpoint.for_zones { Some(zone) } else { None }
}

/// The backends and their shares, if `zone` has more traffic than its endpoints may take.
fn spill<'a>(
    near: &Selection<'a>,
    cap: Overload,
    zone: &str,
) -> Option<(Vec<Candidate<'a>>, Vec<f64>)> {
    let ready = filter(&near.all, |endpoint| endpoint.ready);
    let mut counts = BTreeMap::new();
    for candidate in &ready {
        *counts.entry(served_zone(candidate.endpoint)?).or_default() += 1;
    }
    let split = cap.split(&counts, zone)?;
    let share = |candidate: Candidate<'a>| {
        let is_near =
            near.cluster.binary_search_by_key(&candidate.address, |it| it.address).is_ok();
        let other = served_zone(candidate.endpoint).filter(|other| *other != zone);
        let kept = if is_near { split[zone] / real(near.cluster.len()) } else { 0.0 };
        let spilt = other.and_then(|other| Some(split.get(other)? / real(counts[other])));
        Some((candidate, kept + spilt.unwrap_or(0.0))).filter(|(_, share)| *share > 0.0)
    };
    Some(ready.into_iter().filter_map(share).unzip())
}

/// Where an endpoint really is, whatever its hints say.
pub fn locality(endpoint: &SliceEndpoint, here: Viewpoint<'_>) -> Locality {
    match (endpoint.zone.as_deref(), here.zone) {
        _ if is_local(endpoint, here) => Locality::SAME_NODE,
        (Some(there), Some(here)) if there == here => Locality::SAME_ZONE,
        (Some(_), Some(_)) => Locality::CROSS_ZONE,
        _ => Locality::UNKNOWN,
    }
}

/// Whether an endpoint is on the node `here`.
pub fn is_local(endpoint: &SliceEndpoint, here: Viewpoint<'_>) -> bool {
    endpoint.node.as_deref() == Some(here.name)
}

fn candidates<'a>(
    port: &ServicePort,
    family: Family,
    slices: impl IntoIterator<Item = &'a Slice>,
    here: Viewpoint<'_>,
) -> Vec<Candidate<'a>> {
    let mut all = Vec::new();
    for slice in slices {
        for target in &slice.ports {
            if target.name == port.name && target.protocol == port.protocol {
                let endpoints = slice.endpoints.iter().filter(|it| Family::of(it.ip) == family);
                all.extend(endpoints.map(|endpoint| Candidate {
                    address: SocketAddr::new(endpoint.ip, target.port),
                    endpoint,
                }));
            }
        }
    }
    // Of two copies, one is taken whole: the local one, else the one with a future.
    all.sort_by_key(|Candidate { address, endpoint }| {
        (*address, Reverse((is_local(endpoint, here), !endpoint.terminating, endpoint.ready)))
    });
    all.dedup_by_key(|candidate| candidate.address);
    all
}

fn filter<'a>(from: &[Candidate<'a>], keep: impl Fn(&SliceEndpoint) -> bool) -> Vec<Candidate<'a>> {
    from.iter().copied().filter(|candidate| keep(candidate.endpoint)).collect()
}

/// One tier of hints over the ready endpoints.
enum Tier<'a> {
    Unhinted,
    /// One endpoint without a hint turns the tier off.
    Incomplete,
    /// The endpoints whose hints name us, which may be none.
    Complete(Vec<Candidate<'a>>),
}

fn tier<'a>(
    ready: &[Candidate<'a>],
    hints: fn(&SliceEndpoint) -> &[Arc<str>],
    us: Option<&str>,
) -> Tier<'a> {
    match ready.iter().filter(|candidate| !hints(candidate.endpoint).is_empty()).count() {
        0 => Tier::Unhinted,
        hinted if hinted < ready.len() => Tier::Incomplete,
        _ => Tier::Complete(filter(ready, |it| hints(it).iter().any(|hint| Some(&**hint) == us))),
    }
}

fn follow_hints<'a>(ready: Vec<Candidate<'a>>, here: Viewpoint<'_>) -> (Vec<Candidate<'a>>, Scope) {
    let by_node = tier(&ready, |endpoint| &endpoint.for_nodes, Some(here.name));
    let by_zone = tier(&ready, |endpoint| &endpoint.for_zones, here.zone);
    let fallback = match (by_node, by_zone) {
        (Tier::Complete(near), _) if !near.is_empty() => return (near, Scope::SameNode),
        (_, Tier::Complete(near)) if !near.is_empty() => return (near, Scope::SameZone),
        (_, Tier::Complete(_)) if here.zone.is_none() => Fallback::NodeWithoutZone,
        (_, Tier::Complete(_)) => Fallback::NoneForZone,
        (Tier::Incomplete, _) | (_, Tier::Incomplete) => Fallback::MissingHint,
        (Tier::Complete(_), Tier::Unhinted) => Fallback::NoneForNode,
        (Tier::Unhinted, Tier::Unhinted) => Fallback::NoHints,
    };
    (ready, Scope::Everywhere(fallback))
}
