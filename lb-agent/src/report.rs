//! What the maps say about each Service, by name. `lbctl` and the metrics both show it.

use std::collections::BTreeMap;

use anyhow::Result;
use lb_common::{Client, Frontend, FrontendFlags, PortInfo, Traffic};

use crate::{datapath::Maps, model::ObjectName, select::Scope, tables::service_id};

/// Where a frontend's new connections go, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InForce {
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

    pub fn of(frontend: &Frontend, info: &PortInfo) -> Self {
        let set = frontend.set(frontend.route(Client::Outside, false));
        let is_local = frontend.flags.contains(FrontendFlags::LOCAL);
        Self::new(Scope::from_code(info.scope), is_local.then_some(set.len as usize))
    }
}

pub fn service_name(info: &PortInfo) -> ObjectName {
    ObjectName::new(info.namespace.as_str(), info.service.as_str())
}

/// The traffic of each Service that has had a connection.
pub fn traffic(maps: &Maps) -> Result<BTreeMap<ObjectName, Traffic>> {
    let (mut counted, mut named) = (maps.traffic()?.read()?, BTreeMap::new());
    maps.ports.for_each(|_, info| {
        if !counted.is_empty() {
            let name = service_name(info);
            named.extend(counted.remove(&service_id(&name)).map(|traffic| (name, traffic)));
        }
    })?;
    Ok(named)
}
