//! Which endpoints get a Service port's new connections, and why: kube-proxy's rules as one pure
//! function.

mod ports;
mod spill;
mod weigh;

use std::sync::Arc;

use lb_common::{Locality, Protocol, Weighting};

pub use self::{ports::SlicesByPort, weigh::Share};
use self::{spill::Spill, weigh::weigh};
use crate::{
    model::{Candidate, Family, ServicePort, SliceEndpoint, Viewpoint, is_local},
    overload::real,
    steering::{Course, Detour, Steering, Tier, Tiers},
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
    pub shares: Option<Vec<Share>>,
    /// Why `cluster` is what it is.
    pub scope: Scope,
    /// What steering has done to `cluster`.
    pub course: Course,
    /// Under the Local policy, which ignores hints.
    pub local: Vec<Candidate<'a>>,
    /// Their shares, unless all get the same.
    pub local_shares: Option<Vec<Share>>,
    /// Every endpoint of the port, whatever its conditions.
    pub all: Vec<Candidate<'a>>,
}

impl Selection<'_> {
    /// The share of new connections of the backend at this place of `cluster`.
    pub fn share(&self, place: usize) -> f64 {
        self.shares.as_ref().map_or(1.0 / real(self.cluster.len()), |shares| shares[place].part)
    }
}

/// Chooses the backends for the node `here`. With the default `steering`, kube-proxy would choose
/// the same.
pub fn select<'a>(
    port: &ServicePort,
    family: Family,
    slices: &SlicesByPort<'a>,
    here: Viewpoint<'_>,
    steering: &Steering<'_>,
) -> Selection<'a> {
    let all = slices.candidates(port, family, here);
    let ready = filter(&all, |endpoint| endpoint.ready);
    let draining = filter(&all, |endpoint| endpoint.serving && endpoint.terminating);

    let mut local = filter(&ready, |endpoint| is_local(endpoint, here));
    if local.is_empty() {
        local = filter(&draining, |endpoint| is_local(endpoint, here));
    }
    let (is_ready, pool) = if ready.is_empty() { (false, draining) } else { (true, ready) };
    let choose = |usable: &[Candidate<'a>]| {
        let (near, scope, tier) = match steering.tiers {
            _ if usable.is_empty() => (Vec::new(), Scope::NoEndpoints, None),
            _ if !is_ready => (usable.to_vec(), Scope::Draining, None),
            Some(tiers) => follow_tiers(usable, tiers, here, steering),
            None => {
                let (near, scope) = follow_hints(usable, here);
                (near, scope, None)
            }
        };
        let spill = Spill { steering, ready: &pool, usable, near: &near };
        match (is_ready && steering.cap.is_some()).then(|| spill.shares(here)).flatten() {
            Some((cluster, parts)) => {
                let share = |part| Share { part, weighting: Weighting::empty() };
                ((cluster, Some(parts.into_iter().map(share).collect())), Scope::Capped, tier)
            }
            None => ((near, None), scope, tier),
        }
    };
    let (mut choice, mut detour, mut undrained) = (choose(&pool), Detour::None, None);
    if pool.iter().any(|it| steering.is_drained(it.endpoint, here)) {
        let usable = filter(&pool, |endpoint| !steering.is_drained(endpoint, here));
        if usable.is_empty() {
            detour = Detour::Impossible;
        } else {
            let (usual, ..) = std::mem::replace(&mut choice, choose(undrained.insert(usable)));
            detour = if usual.0 == choice.0.0 { Detour::None } else { Detour::Taken };
        }
    }
    let ((usual, scope, tier), is_tcp) = (choice, port.protocol == Protocol::TCP);
    let usable = undrained.as_ref().unwrap_or(&pool);
    let (cluster, shares) = weigh(usual, usable, |it| choose(it).0, steering, is_tcp);
    let (local, local_shares) =
        weigh((local.clone(), None), &local, |it| (it.to_vec(), None), steering, is_tcp);
    let weighting = shares.iter().flatten().map(|it| it.weighting - Weighting::SPARE).collect();
    Selection {
        cluster,
        shares,
        scope,
        course: Course { tier, detour, weighting },
        local,
        local_shares,
        all,
    }
}

fn follow_tiers<'a>(
    ready: &[Candidate<'a>],
    tiers: &Tiers,
    here: Viewpoint<'_>,
    steering: &Steering<'_>,
) -> (Vec<Candidate<'a>>, Scope, Option<Tier>) {
    let within = |tier: &Tier| {
        Some((filter(ready, |it| steering.is_within(*tier, it, here)), *tier))
            .filter(|it| !it.0.is_empty())
    };
    let (near, tier) =
        tiers.0.iter().find_map(within).unwrap_or_else(|| (ready.to_vec(), Tier::All));
    let scope = match tier {
        Tier::Node => Scope::SameNode,
        Tier::Zone => Scope::SameZone,
        Tier::Region | Tier::All => Scope::Everywhere(Fallback::NoHints),
    };
    (near, scope, Some(tier))
}

/// The zone that an endpoint takes the traffic of, if its hints name exactly one.
pub fn served_zone(endpoint: &SliceEndpoint) -> Option<&str> {
    if let [zone] = &*endpoint.for_zones { Some(zone) } else { None }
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

fn filter<'a>(from: &[Candidate<'a>], keep: impl Fn(&SliceEndpoint) -> bool) -> Vec<Candidate<'a>> {
    from.iter().copied().filter(|candidate| keep(candidate.endpoint)).collect()
}

/// One tier of hints over the ready endpoints.
enum Hinted<'a> {
    Unhinted,
    /// One endpoint without a hint turns the tier off.
    Incomplete,
    /// The endpoints whose hints name us, which may be none.
    Complete(Vec<Candidate<'a>>),
}

fn hinted<'a>(
    ready: &[Candidate<'a>],
    hints: fn(&SliceEndpoint) -> &[Arc<str>],
    us: Option<&str>,
) -> Hinted<'a> {
    match ready.iter().filter(|candidate| !hints(candidate.endpoint).is_empty()).count() {
        0 => Hinted::Unhinted,
        hinted if hinted < ready.len() => Hinted::Incomplete,
        _ => Hinted::Complete(filter(ready, |it| hints(it).iter().any(|hint| Some(&**hint) == us))),
    }
}

fn follow_hints<'a>(ready: &[Candidate<'a>], here: Viewpoint<'_>) -> (Vec<Candidate<'a>>, Scope) {
    let by_node = hinted(ready, |endpoint| &endpoint.for_nodes, Some(here.name));
    let by_zone = hinted(ready, |endpoint| &endpoint.for_zones, here.zone);
    let fallback = match (by_node, by_zone) {
        (Hinted::Complete(near), _) if !near.is_empty() => return (near, Scope::SameNode),
        (_, Hinted::Complete(near)) if !near.is_empty() => return (near, Scope::SameZone),
        (_, Hinted::Complete(_)) if here.zone.is_none() => Fallback::NodeWithoutZone,
        (_, Hinted::Complete(_)) => Fallback::NoneForZone,
        (Hinted::Incomplete, _) | (_, Hinted::Incomplete) => Fallback::MissingHint,
        (Hinted::Complete(_), Hinted::Unhinted) => Fallback::NoneForNode,
        (Hinted::Unhinted, Hinted::Unhinted) => Fallback::NoHints,
    };
    (ready.to_vec(), Scope::Everywhere(fallback))
}
