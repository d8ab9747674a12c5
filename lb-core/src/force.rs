//! What is in force on a frontend, as `dump`, `explain` and the metrics all say it.

use lb_common::{Client, Frontend, FrontendFlags, Locality, PortInfo, Weighting};
use serde::{Serialize, Serializer};

use crate::{
    select::Scope,
    steering::{Course, Tier},
};

/// Where a frontend's new connections go, and why. In JSON it is `scope`, `reason` and `why`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InForce {
    /// As selection has it.
    Selected(Scope),
    /// As selection has it, with more than kube-proxy's rules.
    Steered(Scope, Course),
    /// To this node's endpoints.
    Local,
    /// Nowhere, as the policy is Local and the endpoints are elsewhere.
    NoLocalEndpoints,
    /// A later release has written a scope that this one does not know.
    Unknown,
}

impl InForce {
    /// `local` is how many backends this node has, if the policy is Local.
    pub fn new(scope: Option<Scope>, local: Option<usize>) -> Self {
        match local {
            Some(1..) => Self::Local,
            Some(0) if scope != Some(Scope::NoEndpoints) => Self::NoLocalEndpoints,
            _ => scope.map_or(Self::Unknown, Self::Selected),
        }
    }

    /// With what steering has done, which is nothing under a Local policy.
    #[must_use]
    pub fn on(self, course: Course) -> Self {
        match self {
            Self::Selected(scope) if course != Course::default() => Self::Steered(scope, course),
            other => other,
        }
    }

    /// As the tables have it.
    pub fn of(frontend: &Frontend, info: &PortInfo) -> Self {
        let set = frontend.set(Client::Outside);
        let is_local = frontend.flags.contains(FrontendFlags::LOCAL);
        Self::new(Scope::from_code(info.scope), is_local.then_some(set.len as usize))
            .on(Course::of(info))
    }

    /// For a connection that has got a backend in this `locality`. Under the external Local policy,
    /// pods and the node choose from the whole cluster.
    pub fn of_backend(frontend: &Frontend, info: &PortInfo, locality: Locality) -> Self {
        let is_local =
            frontend.flags.contains(FrontendFlags::LOCAL) && locality == Locality::SAME_NODE;
        Self::new(Scope::from_code(info.scope), is_local.then_some(1)).on(Course::of(info))
    }

    /// Whether the cap sends some of the zone's connections to others.
    pub const fn is_capped(self) -> bool {
        matches!(self, Self::Selected(Scope::Capped) | Self::Steered(Scope::Capped, _))
    }

    /// What it is called.
    pub fn words(self) -> Words {
        let (scope, (reason, why)) = match self {
            Self::Selected(scope) => (scope.name(), scope.reason()),
            Self::Steered(scope, course) => {
                let name = match course.tier {
                    _ if course.weighting.contains(Weighting::AVOIDED) => "weighted",
                    Some(Tier::Region) if !self.is_capped() => "same_region",
                    _ => scope.name(),
                };
                (name, course.reason(self.is_capped()).unwrap_or(scope.reason()))
            }
            Self::Local => ("local", ("local_policy", "the policy is Local")),
            Self::NoLocalEndpoints => {
                ("none", ("no_local_endpoints", "no endpoint on this node: dropped"))
            }
            Self::Unknown => ("unknown", ("unknown", "written by a later release")),
        };
        Words { scope, reason, why }
    }
}

/// An [`InForce`], for output.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Words {
    /// Where connections go.
    pub scope: &'static str,
    /// Why, for scripts.
    pub reason: &'static str,
    /// Why, for people.
    pub why: &'static str,
}

impl Serialize for InForce {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.words().serialize(serializer)
    }
}
