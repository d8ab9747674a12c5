//! What the agents say of their nodes and their backends, and which agents say nothing.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::{Result, anyhow};
use futures::StreamExt;
use lb_core::{
    health::report::{LOAD_PATH, Load, STATUS_PATH, Status},
    model::{Node, ObjectName},
};
use lb_kube::Session;
use log::warn;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Agent, Agents, read};
use crate::api;

/// Agents that are named may be asked just because the API server is gone.
const PATIENCE_FOR_NODES: Duration = Duration::from_secs(5);

/// An agent that has not answered.
#[derive(Clone, Debug)]
pub(crate) struct Absent {
    /// Its node's name, or else its address.
    pub name: String,
    pub zone: Option<String>,
    pub why: String,
}

#[derive(Debug, Default)]
pub(crate) struct Survey {
    pub answers: Vec<Status>,
    pub absent: Vec<Absent>,
    /// Empty if they cannot be listed.
    pub nodes: Vec<(Box<str>, Node)>,
}

impl Agent {
    fn is_on(&self, name: &str, node: &Node) -> bool {
        match self {
            Self::Forwarded(pod) => pod.node == name,
            Self::Direct(address) => {
                let ip = address.as_str().parse::<SocketAddr>();
                address.host() == name || ip.is_ok_and(|it| node.all_addresses.contains(&it.ip()))
            }
        }
    }
}

impl Survey {
    pub(crate) async fn take(agents: &Agents, session: Option<&Session>) -> Result<Self> {
        let (agents, client) =
            (agents.find(session).await?, session.map(Session::client).transpose()?);
        let nodes = async {
            let Some(client) = &client else { return Ok(Vec::new()) };
            let late = |_| {
                Err(anyhow!("the API server has not listed the Nodes in {PATIENCE_FOR_NODES:?}"))
            };
            timeout(PATIENCE_FOR_NODES, api::nodes(client)).await.unwrap_or_else(late)
        };
        let answers = read::all::<Status>(agents.iter().enumerate(), client.as_ref(), STATUS_PATH);
        let (nodes, answers) = futures::join!(nodes, answers.collect::<BTreeMap<_, _>>());
        let nodes =
            nodes.inspect_err(|it| warn!("the zones of silent agents are not known: {it:#}"));
        let mut survey = Self { nodes: nodes.unwrap_or_default(), ..Self::default() };
        for (agent, answer) in agents.iter().zip(answers.into_values()) {
            match answer {
                Ok(status) => survey.answers.push(status),
                Err(error) => {
                    let node = survey.nodes.iter().find(|(name, node)| agent.is_on(name, node));
                    survey.absent.push(Absent {
                        name: node.map_or_else(|| agent.to_string(), |it| it.0.to_string()),
                        zone: node.and_then(|it| it.1.zone.as_deref()).map(Into::into),
                        why: lb_kube::describe(error),
                    });
                }
            }
        }
        Ok(survey)
    }
}

/// The bytes that each backend of each Service exchanges with the agents' nodes.
pub(crate) type Loads = BTreeMap<ObjectName, BTreeMap<SocketAddr, u64>>;

/// Measures for so much time. It leaves out the agents that do not answer.
pub(crate) async fn loads(
    agents: &[Agent],
    session: Option<&Session>,
    time: Duration,
) -> Result<Loads> {
    let (client, start) = (session.map(Session::client).transpose()?, Instant::now());
    let read = || {
        read::all::<Load>(agents.iter().enumerate(), client.as_ref(), LOAD_PATH)
            .collect::<BTreeMap<_, _>>()
    };
    let before = read().await;
    sleep_until(start + time).await;
    let mut loads = Loads::new();
    for both in before.into_values().zip(read().await.into_values()) {
        let (Ok(before), Ok(after)) = both else { continue };
        let before: BTreeMap<_, _> = before
            .backends
            .iter()
            .map(|it| ((&it.namespace, &it.service, it.address), it.bytes))
            .collect();
        for it in &after.backends {
            let earlier = before
                .get(&(&it.namespace, &it.service, it.address))
                .filter(|earlier| **earlier <= it.bytes);
            let sum = loads
                .entry(ObjectName::new(&it.namespace, &it.service))
                .or_default()
                .entry(it.address)
                .or_default();
            *sum = sum.saturating_add(it.bytes - earlier.unwrap_or(&0));
        }
    }
    Ok(loads)
}
