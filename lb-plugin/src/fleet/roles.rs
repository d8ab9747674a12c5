//! Whether the agents are their nodes' proxies. An observer obeys no cap, `zonelb/prefer` or drain.

use std::{pin::pin, time::Duration};

use anyhow::{Result, anyhow};
use futures::StreamExt;
use lb_core::{
    text::printable,
    traffic_stats::{PATH, TrafficStats},
};
use lb_kube::Session;
use tokio::time::{Instant, timeout_at};

use super::{Agents, read};

/// A drain is urgent when a zone is down, and that zone's agents do not answer.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_BESIDE_A_PROXY: Duration = Duration::from_secs(1);

/// Of the agents that have answered.
#[derive(Clone, Copy, Default)]
pub(crate) struct Roles {
    pub proxies: usize,
    pub observers: usize,
}

impl Roles {
    /// Fails if no agent answers.
    pub(crate) async fn ask(agents: &Agents, session: Option<&Session>) -> Result<Self> {
        let (agents, client) =
            (agents.find(session).await?, session.map(Session::client).transpose()?);
        let mut answers =
            pin!(read::all::<TrafficStats>(agents.iter().enumerate(), client.as_ref(), PATH));
        let (mut roles, mut until) = (Self::default(), Instant::now() + PATIENCE);
        let mut fault = format!("none has answered in {PATIENCE:?}");
        while let Ok(Some((number, answer))) = timeout_at(until, answers.next()).await {
            match answer {
                Ok(stats) if stats.observing => roles.observers += 1,
                Ok(_) => {
                    roles.proxies += 1;
                    until = until.min(Instant::now() + PATIENCE_BESIDE_A_PROXY);
                }
                Err(error) => fault = format!("{}: {}", agents[number], lb_kube::describe(error)),
            }
        }
        (roles.proxies + roles.observers > 0)
            .then_some(roles)
            .ok_or_else(|| anyhow!(printable(&fault)))
    }

    /// A sentence, if only some observe.
    pub(crate) fn mixture(self) -> Option<String> {
        let Self { proxies, observers } = self;
        (proxies > 0 && observers > 0).then(|| {
            format!(
                "zonelb only observes on {observers} of the {} nodes that have answered. Caps, zonelb/prefer and drains are not in force there",
                proxies + observers
            )
        })
    }
}
