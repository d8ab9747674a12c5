//! Who sends how much across zones, what that costs, and what to change: `top`, `report`, `advise` and `bill`.

mod advice;
pub mod advise;
mod client;
pub(crate) mod forecast;
pub mod history;
mod notes;
mod page;
pub mod price;
pub mod report;
mod sample;
mod streams;
mod table;
#[cfg(test)]
mod tests;
mod timeline;
pub mod top;
mod volume;
mod workloads;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use lb_kube::Session;
use log::warn;

use self::{
    client::ClientFilter,
    price::Prices,
    sample::{Sample, Scope},
    timeline::Bar,
    workloads::Workloads,
};
use crate::{
    api::{self, Access},
    explain::Objects,
    fleet::{Agents, Measurement, Meter, NodeRates, Silent},
};

/// Where the figures come from.
#[derive(Clone, Debug, Default, Args)]
pub struct Source {
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    access: Access,
    /// Cover the Services of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Cover only what these clients exchange, with the Services of every namespace
    #[arg(long, value_name = "NAMESPACE[/WORKLOAD]|ADDRESS")]
    client: Option<ClientFilter>,
}

impl Source {
    /// Whether any flag asks for more than this node.
    pub const fn is_given(&self) -> bool {
        !self.agents.addresses.is_empty()
            || self.access.is_given()
            || self.all_namespaces
            || self.client.is_some()
    }

    fn session(&self) -> Result<Option<Session>> {
        self.agents.session(&self.access)
    }

    async fn start<'a>(&self, session: Option<&'a Session>) -> Result<Meter<'a>> {
        Meter::start(self.agents.find(session).await?, session).await
    }

    fn finish(
        &self,
        measurement: Measurement,
        names: &mut Names,
        namespace: Option<&str>,
        prices: &Prices,
    ) -> Result<Sample> {
        let mut measurement = measurement.or_fail()?;
        self.note_bare_nodes(&mut measurement, names);
        if let Some(objects) = &mut names.objects
            && measurement.nodes.iter().all(|it| it.is_observing)
        {
            objects.leave_to_kube_proxy();
        }
        if let Some(client) = &self.client {
            let known = measurement.nodes.iter().flat_map(|it| it.workloads.values());
            client
                .check(known.chain(names.workloads.pods().map(|it| &it.workload)))
                .with_context(|| format!("cannot tell who {client} is"))?;
        }
        Ok(Sample::new(
            measurement,
            names,
            Scope { namespace, client: self.client.as_ref() },
            prices,
        ))
    }

    /// A node without an agent counts nothing, which must not pass for no traffic.
    fn note_bare_nodes(&self, measurement: &mut Measurement, names: &Names) {
        if let Some(objects) = names
            .objects
            .as_ref()
            .filter(|_| self.agents.addresses.is_empty() && !self.agents.direct)
        {
            let answered = measurement.nodes.iter().filter_map(|it| it.node.as_deref());
            let asked: std::collections::HashSet<_> = answered
                .chain(measurement.silent.iter().filter_map(|it| it.agent.split(' ').next()))
                .collect();
            let bare = objects.nodes().filter(|it| !asked.contains(it));
            let bare: Vec<_> = bare
                .map(|node| Silent { agent: node.into(), why: "it has no agent".into() })
                .collect();
            measurement.silent.extend(bare);
        }
    }
}

/// One long measurement, as `report` and `advise` take it.
#[derive(Clone, Debug, Args)]
struct Survey {
    #[command(flatten)]
    prices: Prices,
    /// Cover only this namespace's Services [default: all]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    source: Source,
}

impl Survey {
    /// `check` runs before the wait.
    fn sample(&self, time: Duration, check: impl FnOnce() -> Result<()>) -> Result<Sample> {
        let Self { prices, namespace, source } = self;
        let namespace = namespace.as_deref().filter(|_| !source.all_namespaces);
        api::block_on(async {
            let (session, mut names) = (source.session()?, Names::default());
            let session = session.as_ref();
            let mut meter = source.start(session).await?.in_short_steps(time);
            check()?;
            eprintln!("Measuring for {time:?}.");
            names.refresh(session, namespace).await?;
            let (scope, mut timeline) =
                (Scope { namespace, client: source.client.as_ref() }, Vec::new());
            let mut tell = |nodes: &[NodeRates]| {
                let volume = scope
                    .streams(nodes, &names)
                    .iter()
                    .map(|(stream, rate)| stream.volume(*rate))
                    .sum();
                let label = jiff::Timestamp::now().strftime("%H:%M:%S").to_string();
                timeline.push(Bar { label, volume: (!nodes.is_empty()).then_some(volume) });
            };
            let measurement = meter.measure_telling(time, true, Some(&mut tell)).await?;
            names.refresh(session.filter(|_| time.as_secs() >= 60), namespace).await?;
            Ok(Sample { timeline, ..source.finish(measurement, &mut names, namespace, prices)? })
        })
    }
}

/// Which Services a command covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Every namespace's.
    All,
    /// Those of this namespace, or else of the context's, unless `-A` or `--client` is given.
    Namespace(Option<String>),
}

impl Coverage {
    fn namespace(&self, source: &Source, session: Option<&Session>) -> Option<String> {
        match self {
            Self::Namespace(given) if !source.all_namespaces => {
                let session = session.filter(|_| source.client.is_none());
                given.clone().or_else(|| Some(session?.namespace().into()))
            }
            _ => None,
        }
    }
}

/// What the API adds to the agents' figures. They are shown without it if it cannot be read.
#[derive(Default)]
struct Names {
    workloads: Workloads,
    objects: Option<Objects>,
}

impl Names {
    async fn refresh(&mut self, session: Option<&Session>, namespace: Option<&str>) -> Result<()> {
        let Some(client) = session.map(Session::client).transpose()? else { return Ok(()) };
        let (workloads, objects) = futures::join!(
            self.workloads.refresh(&client, namespace),
            Objects::read(&client, namespace)
        );
        if let Err(error) = workloads {
            warn!("some clients may be shown by address, as the Pods cannot be read: {error:#}");
        }
        match objects {
            Ok(objects) => self.objects = Some(objects),
            Err(error) => warn!("there is no advice, as the Services cannot be read: {error:#}"),
        }
        Ok(())
    }
}
