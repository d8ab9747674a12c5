//! What is in force on a frontend, as `dump`, `explain` and the metrics all say it.

use lb_common::{Client, Frontend, FrontendFlags, PortInfo};

use crate::select::Scope;

/// Where a frontend's new connections go, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InForce {
    /// Where they go.
    pub scope: &'static str,
    /// For scripts.
    pub reason: &'static str,
    /// For people.
    pub why: &'static str,
}

impl InForce {
    /// `local` is how many backends this node has, if the policy is Local.
    pub fn new(scope: Option<Scope>, local: Option<usize>) -> Self {
        let (scope, (reason, why)) = match (scope, local) {
            (_, Some(1..)) => ("local", ("local_policy", "the policy is Local")),
            (_, Some(0)) if scope != Some(Scope::NoEndpoints) => {
                ("none", ("no_local_endpoints", "no endpoint on this node: dropped"))
            }
            (Some(scope), _) => (scope.name(), scope.reason()),
            (None, _) => ("unknown", ("unknown", "written by a later release")),
        };
        Self { scope, reason, why }
    }

    /// As the tables have it.
    pub fn of(frontend: &Frontend, info: &PortInfo) -> Self {
        let set = frontend.set(frontend.route(Client::Outside, false));
        let is_local = frontend.flags.contains(FrontendFlags::LOCAL);
        Self::new(Scope::from_code(info.scope), is_local.then_some(set.len as usize))
    }
}
