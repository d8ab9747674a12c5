//! The cluster's agents: finding them, and reading what they have counted.

mod exec;
mod meter;
pub(crate) mod pods;
pub(crate) mod read;
mod roles;
pub(crate) mod survey;

use std::{collections::BTreeSet, fmt, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use clap::Args;
use hyper::http::uri::Authority;
use lb_core::traffic_stats::PROXY_PORT;
use lb_kube::Session;

use self::pods::AgentPod;
pub(crate) use self::{
    meter::{Measurement, Meter, NodeRates, Rate, Silent},
    roles::Roles,
    survey::Survey,
};
use crate::api::Access;

/// Which agents to read.
#[derive(Clone, Debug, Default, Args)]
pub(crate) struct Agents {
    /// Read this agent's metrics port directly. Repeat it for each [default: every agent's pod, by port-forward]
    #[arg(long = "agent", value_name = "HOST:PORT", value_parser = address)]
    pub addresses: Vec<Authority>,
    /// Read the agents' pods at their own addresses, as a pod in the cluster can. Their metrics must be open
    #[arg(long, conflicts_with = "addresses")]
    pub direct: bool,
}

fn address(text: &str) -> Result<Authority> {
    let expected = "expected a host and a port, such as 192.0.2.1:10249 or [2001:db8::1]:10249";
    let given: Authority = text.parse().ok().context(expected)?;
    ensure!(!text.contains('@') && !given.host().is_empty(), expected);
    if given.host() == text {
        return Ok(format!("{text}:{PROXY_PORT}").parse()?);
    }
    ensure!(given.port_u16().is_some_and(|port| port != 0), expected);
    Ok(given)
}

/// How one agent is reached.
#[derive(Clone)]
pub(crate) enum Agent {
    Direct(Authority),
    Forwarded(AgentPod),
}

impl fmt::Display for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct(address) => address.fmt(f),
            Self::Forwarded(pod) => write!(f, "{} (pod {})", pod.node, pod.name),
        }
    }
}

impl Agents {
    /// Agents that are named can be read without a cluster.
    pub(crate) fn session(&self, access: &Access) -> Result<Option<Session>> {
        (self.addresses.is_empty() || access.is_given()).then(|| access.open()).transpose()
    }

    /// Those that were named, or else the cluster's.
    pub(crate) async fn find(&self, session: Option<&Session>) -> Result<Vec<Agent>> {
        let Some(session) = session.filter(|_| self.addresses.is_empty()) else {
            let mut seen = BTreeSet::new();
            let distinct =
                self.addresses.iter().filter(|it| seen.insert(it.as_str().to_lowercase()));
            return Ok(distinct.cloned().map(Agent::Direct).collect());
        };
        let reach = |pod: AgentPod| {
            let address = pod
                .ip
                .zip(pod.ports.first().copied())
                .filter(|_| self.direct)
                .and_then(|it| SocketAddr::from(it).to_string().parse().ok());
            address.map_or(Agent::Forwarded(pod), Agent::Direct)
        };
        Ok(pods::find(&session.client()?, None).await?.into_iter().map(reach).collect())
    }
}
