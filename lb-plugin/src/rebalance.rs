//! `rebalance` for a whole cluster, and what it shares with the one for a node.

use std::{
    fmt,
    io::{Write, stdin},
    net::SocketAddr,
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use kube::Client;
use lb_core::{
    even::{self, Move, Pool},
    text::{duration, printable},
};
use log::warn;
use serde::{Deserialize, Serialize};

use crate::{
    api::{self, Access},
    explain,
    fleet::pods::{self, AgentPod},
    output::Format,
};

const AT_ONCE: usize = 32;

/// The time between two resets.
#[derive(Clone, Copy, Debug)]
pub struct Pace(pub Duration);

impl FromStr for Pace {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (count, unit) = text.split_once('/').unwrap_or((text, "s"));
        let seconds = [("s", 1.0), ("m", 60.0), ("min", 60.0)].into_iter().find(|it| it.0 == unit);
        let pause = seconds
            .zip(count.parse::<f64>().ok())
            .and_then(|((_, seconds), count)| Duration::try_from_secs_f64(seconds / count).ok());
        pause
            .filter(|it| (1e-6..=30.0).contains(&it.as_secs_f64()))
            .map(Self)
            .context("expected a rate such as 5/s or 30/m, and at least 2/m")
    }
}

/// What one node is to do for `--even`.
#[derive(Clone, Debug)]
pub struct Moves(pub Vec<Move>);

/// Which connections to move, and how fast.
#[derive(Clone, Debug, Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag of its own")]
pub struct Rebalance {
    /// The Service
    #[arg(value_name = "[NAMESPACE/]NAME")]
    pub service: String,
    /// How many TCP connections to reset in a second
    #[arg(long, default_value = "5/s")]
    pub rate: Pace,
    /// Also reset just enough connections for each backend to carry its share, and steer their clients to the backends that are short
    #[arg(long)]
    pub even: bool,
    /// Reset only connections that have been idle for this long [default: 0s, or with --even wait for 1s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub idle: Option<Duration>,
    /// List the connections, and reset none
    #[arg(long)]
    pub dry_run: bool,
    /// The format. JSON is one line for each connection
    #[arg(short, long, default_value = "table")]
    pub output: Format,
    /// Print this node's pools, for a plan for the whole cluster
    #[arg(long, hide = true, requires = "even")]
    pub census: bool,
    /// This node's part of that plan
    #[arg(long, hide = true, requires = "even", value_parser = |it: &str| serde_json::from_str(it).map(Moves))]
    pub moves: Option<Moves>,
    /// With --kubeconfig, do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// With --kubeconfig, the Service's namespace
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    access: Access,
}

/// One connection that is moved.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Moved {
    /// The transport protocol.
    pub protocol: String,
    /// None for an unconnected socket of the node.
    pub client: Option<SocketAddr>,
    /// Where it has gone so far.
    pub backend: SocketAddr,
}

impl fmt::Display for Moved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let client = self.client.map_or("a socket of the node".into(), |it| it.to_string());
        write!(f, "{} {client} -> {}", printable(&self.protocol), self.backend)
    }
}

/// A sentence about so many TCP connections and UDP flows.
pub fn summary([tcp, udp]: [usize; 2], is_dry: bool) -> String {
    let (verb, plural) =
        (if is_dry { ["Would reset", "move"] } else { ["Reset", "moved"] }, |count| {
            if count == 1 { "" } else { "s" }
        });
    format!(
        "{} {tcp} TCP connection{}, and {} {udp} UDP flow{}.",
        verb[0],
        plural(tcp),
        verb[1],
        plural(udp)
    )
}

fn counts<'a>(all: impl Iterator<Item = &'a Moved>) -> [usize; 2] {
    all.fold(
        [0, 0],
        |[tcp, udp], it| if it.protocol == "TCP" { [tcp + 1, udp] } else { [tcp, udp + 1] },
    )
}

impl Rebalance {
    /// Whether a flag names a cluster.
    pub const fn is_for_cluster(&self) -> bool {
        self.access.is_given()
    }

    fn arguments(&self, service: &str, task: Option<&String>, is_dry: bool) -> Vec<String> {
        let mut all = vec![
            "rebalance".into(),
            service.into(),
            format!("--rate={}/s", 1.0 / self.rate.0.as_secs_f64()),
        ];
        all.extend(self.idle.map(|it| format!("--idle={}ms", it.as_millis())));
        all.extend(task.into_iter().flat_map(|it| ["--even".into(), it.clone()]));
        all.extend(is_dry.then(|| "--dry-run".into()));
        all
    }

    fn print(&self, node: &str, moved: &[Moved], is_dry: bool, out: &mut impl Write) -> Result<()> {
        match self.output {
            Format::Json => {
                writeln!(out, "{}", serde_json::json!({ "node": node, "connections": moved }))?;
            }
            Format::Table => {
                writeln!(out, "{}: {}", printable(node), summary(counts(moved.iter()), is_dry))?;
            }
        }
        Ok(out.flush()?)
    }

    /// For `--even`, the flag with each agent's moves. No node could tell by its own connections alone.
    async fn plan(
        &self,
        client: &Client,
        agents: &[AgentPod],
        service: &str,
    ) -> Result<Vec<String>> {
        let arguments = self.arguments(service, Some(&"--census".into()), true);
        let asked = agents.iter().map(|it| it.lbctl::<Pool>(client.clone(), arguments.clone()));
        let census: Vec<_> = stream::iter(asked)
            .buffered(AT_ONCE)
            .try_collect()
            .await
            .context("nothing is changed")?;
        let mut moves = even::plan(&census.concat()).into_iter();
        let flag = |pools: &Vec<Pool>| {
            let own: Vec<_> = moves.by_ref().take(pools.len()).flatten().collect();
            Ok(format!("--moves={}", serde_json::to_string(&own)?))
        };
        census.iter().map(flag).collect()
    }

    /// Lists on every node, asks, and then takes the nodes one by one, so that the rate is the cluster's.
    pub fn run_everywhere(&self, out: &mut impl Write) -> Result<()> {
        api::block_on(async {
            let session = self.access.open()?;
            let client = session.client()?;
            let service = explain::resolve(
                &client,
                &self.service,
                self.namespace.as_deref().unwrap_or(session.namespace()),
            )
            .await?
            .1
            .to_string();
            let agents = pods::find(&client, None).await?;
            let tasks =
                if self.even { self.plan(&client, &agents, &service).await? } else { Vec::new() };
            let lists = agents.iter().enumerate().map(async |(number, agent)| {
                let task = tasks.get(number);
                (
                    (agent, task),
                    agent
                        .lbctl::<Moved>(client.clone(), self.arguments(&service, task, true))
                        .await,
                )
            });
            let (mut found, mut failures) = (Vec::new(), 0);
            let mut fail = |error: anyhow::Error| {
                warn!("{error:#}");
                failures += 1;
            };
            for (agent, list) in stream::iter(lists).buffered(AT_ONCE).collect::<Vec<_>>().await {
                found.extend(
                    list.map_err(&mut fail).ok().filter(|it| !it.is_empty()).map(|it| (agent, it)),
                );
            }
            if self.dry_run {
                found
                    .iter()
                    .try_for_each(|((agent, _), list)| self.print(&agent.node, list, true, out))?;
            }
            eprintln!("{service}: {}", summary(counts(found.iter().flat_map(|it| &it.1)), true));
            if !self.dry_run && !found.is_empty() {
                ensure!(self.yes || agrees()?, "nothing is changed (answer y, or pass --yes)");
                for (number, ((agent, task), _)) in found.into_iter().enumerate() {
                    // A node makes its first reset at once, and may have no other.
                    if number > 0 {
                        tokio::time::sleep(self.rate.0).await;
                    }
                    match agent
                        .lbctl(session.client()?, self.arguments(&service, task, false))
                        .await
                    {
                        Ok(moved) => self.print(&agent.node, &moved, false, out)?,
                        Err(error) => fail(error),
                    }
                }
            }
            ensure!(failures == 0, "{failures} of {} nodes were left as they are", agents.len());
            Ok(())
        })
    }
}

fn agrees() -> Result<bool> {
    eprint!("Clients will see a reset, and have to connect again. Go on? [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}
