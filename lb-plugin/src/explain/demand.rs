//! Where `explain` takes the clients to be.

use std::{collections::BTreeMap, net::SocketAddr, str::FromStr, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use lb_core::{
    demand::Demand,
    model::{Candidate, ObjectName},
    overload::real,
    text::printable,
};
use log::warn;

use super::routing::Clients;
use crate::{
    api::{self, Access},
    fleet::{
        Agents, Meter,
        survey::{self, Loads},
    },
    output::{list, rounded},
};

const MEASURED_FOR: Duration = Duration::from_secs(5);
const EVEN: &str = "every zone with worker nodes opens as many connections to the ClusterIP as any other, \
                    spread evenly over those nodes, and all connections carry alike. A Service that has a demand goes by that instead";

#[derive(Clone, Debug)]
enum Given {
    Weights(Demand),
    Measured,
}

impl FromStr for Given {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "measured" { Ok(Self::Measured) } else { text.parse().map(Self::Weights) }
    }
}

/// What to assume.
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Where the clients are")]
pub(super) struct Assumptions {
    /// Each zone's share of the traffic, such as a=4,b=1,c=1, or "measured" to ask the agents [default: equal shares]
    #[arg(long, value_name = "WEIGHTS")]
    demand: Option<Given>,
    #[command(flatten)]
    pub agents: Agents,
}

pub(super) enum Demands {
    Even,
    Given(Demand),
    Measured(BTreeMap<ObjectName, Demand>, Loads),
}

impl Demands {
    pub(super) fn new(
        assumptions: &Assumptions,
        access: &Access,
        clients: &Clients,
    ) -> Result<Self> {
        match &assumptions.demand {
            None => Ok(Self::Even),
            Some(Given::Measured) => api::block_on(measure(&assumptions.agents, access)),
            Some(Given::Weights(demand)) => {
                let known: Vec<_> = clients
                    .places
                    .values()
                    .filter_map(|it| it.zone.as_deref())
                    .collect::<std::collections::BTreeSet<_>>()
                    .into_iter()
                    .collect();
                for (zone, _) in demand.shares() {
                    ensure!(
                        known.contains(&zone),
                        "--demand names zone {zone:?}, which no node is in (the zones are: {})",
                        printable(&known.join(", "))
                    );
                }
                Ok(Self::Given(demand.clone()))
            }
        }
    }

    pub(super) fn of(&self, service: &ObjectName) -> Option<&Demand> {
        match self {
            Self::Even => None,
            Self::Given(demand) => Some(demand),
            Self::Measured(all, _) => all.get(service),
        }
    }

    /// The bytes that were measured for these endpoints, in multiples of the mean of the ready ones.
    #[expect(clippy::cast_precision_loss, reason = "a load needs no more digits")]
    pub(super) fn loads(
        &self,
        service: &ObjectName,
        endpoints: &[Candidate],
    ) -> Option<BTreeMap<SocketAddr, f64>> {
        let Self::Measured(_, loads) = self else { return None };
        let (measured, ready) =
            (loads.get(service)?, endpoints.iter().filter(|it| it.endpoint.ready).count());
        let bytes = || {
            endpoints.iter().filter_map(|it| Some((it.address, *measured.get(&it.address)? as f64)))
        };
        let mean = bytes().map(|it| it.1).sum::<f64>() / real(ready.max(1));
        (mean > 0.0).then(|| bytes().map(|(address, it)| (address, rounded(it / mean))).collect())
    }

    pub(super) fn assumption(&self) -> String {
        match self {
            Self::Even => EVEN.into(),
            Self::Given(demand) => format!(
                "the zones send traffic in the proportions {demand}, spread evenly over their nodes"
            ),
            Self::Measured(..) => format!(
                "each zone sends the share of a Service's bytes that it did in the last {MEASURED_FOR:?}, spread evenly over its nodes. \
                 For a Service that had no traffic, all zones count alike"
            ),
        }
    }
}

async fn measure(agents: &Agents, access: &Access) -> Result<Demands> {
    let session = if agents.addresses.is_empty() { Some(access.open()?) } else { None };
    let (session, agents) = (session.as_ref(), agents.find(session.as_ref()).await?);
    let rates = async {
        Meter::start(agents.clone(), session).await?.measure(MEASURED_FOR, true).await?.or_fail()
    };
    let (measurement, loads) =
        futures::try_join!(rates, survey::loads(&agents, session, MEASURED_FOR))?;
    if !measurement.silent.is_empty() {
        let silent = list(measurement.silent.iter().map(|it| &it.agent), 10);
        warn!("the measured demand is partial, as these have not answered: {}", printable(&silent));
    }
    let weights = measurement.demands(|rate| rate.bytes).into_iter();
    let demands =
        weights.filter_map(|(name, weights)| Some((name, Demand::new(weights)?.in_percent())));
    Ok(Demands::Measured(demands.collect(), loads))
}
