//! `balance`: measures where each capped Service's clients are, and tells the agents.

mod estimate;

use std::{
    collections::{BTreeSet, HashMap},
    io::Write,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kube::{Client, api::ListParams};
use lb_core::{
    defaults::Defaults,
    model::{ObjectName, Service},
    overload::real,
    text::printable,
    zone_config::{self, ConfigMapData},
};
use lb_kube::{Object, Session, zones};
use log::warn;

use self::estimate::{Estimate, FEWEST};
use crate::{
    api::{self, Access},
    bill::top::interval,
    fleet::{Agents, Measurement, Meter},
    output::list,
};

/// The share of the agents that must answer. The rest could all be in one zone.
const QUORUM: f64 = 0.9;

/// How to measure.
#[derive(Clone, Debug, Args)]
pub struct Balance {
    /// Measure for one interval, write the weights without smoothing, and exit
    #[arg(long)]
    once: bool,
    /// The time between measurements
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = interval)]
    interval: Duration,
    /// Print the weights, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    access: Access,
}

async fn capped(client: &Client) -> Result<BTreeSet<ObjectName>> {
    let entries = api::config_map(client.clone(), zone_config::DEFAULTS).await;
    let entries =
        entries.inspect_err(|it| warn!("no Service gets a cap from the defaults: {it:#}"));
    let (defaults, mut names) = (Defaults::read(&entries.unwrap_or_default()).0, BTreeSet::new());
    let take = |it: Object<Service>| {
        let service = it.model.filter(|it| !it.is_headless());
        names.extend(
            service
                .and_then(|service| defaults.apply(&it.name, &service, None).cap)
                .map(|_| it.name),
        );
    };
    api::list(client, &api::collection("api/v1", None, "services"), ListParams::default(), take)
        .await
        .map_err(api::failure)
        .context("cannot list the Services")?;
    Ok(names)
}

struct Balancer<'a> {
    request: &'a Balance,
    session: &'a Session,
    estimates: HashMap<ObjectName, Estimate>,
    /// In a dry run, what would have been written.
    imagined: Option<ConfigMapData>,
}

impl Balancer<'_> {
    async fn round(&mut self, measurement: Measurement, out: &mut impl Write) -> Result<()> {
        let (answered, silent) = (measurement.nodes.len(), &measurement.silent);
        ensure!(
            real(answered) >= QUORUM * real(answered + silent.len()),
            "nothing is written, as only {answered} of {} agents have answered: {}",
            answered + silent.len(),
            printable(&list(silent.iter().map(|it| format!("{}: {}", it.agent, it.why)), 5))
        );
        let client = self.session.client()?;
        let capped = capped(&client).await?;
        let stored = api::config_map(client.clone(), zone_config::DEMAND)
            .await
            .context("cannot read the weights")?;
        let before = self.imagined.clone().unwrap_or(stored);
        let (written, seconds) = (zones::read_demands(&before).0, measurement.seconds());
        let (mut measured, mut after, mut lines) =
            (measurement.demands(|rate| rate.connections), ConfigMapData::default(), Vec::new());
        self.estimates.retain(|name, _| capped.contains(name));
        for name in capped {
            let mut counts = measured.remove(&name).unwrap_or_default();
            for count in counts.values_mut() {
                *count *= seconds;
            }
            let (key, connections) = (zones::demand_key(&name), counts.values().sum::<f64>() + 0.0);
            let change =
                self.estimates.entry(name.clone()).or_default().add(counts, written.get(&name));
            lines.extend(match &change {
                Some(demand) => Some(format!("{name}: {demand}")),
                None if !self.request.once => None,
                None if connections < FEWEST => Some(format!("{name}: unchanged, as {connections:.0} new connections are too few ({FEWEST} are needed)")),
                None => Some(format!("{name}: unchanged")),
            });
            after.0.extend(
                change
                    .map(|it| it.to_string())
                    .or_else(|| before.0.get(&key).cloned())
                    .map(|text| (key, text)),
            );
        }
        if self.request.dry_run {
            self.imagined = Some(after);
        } else if after != before {
            api::apply_config_map(client, zone_config::DEMAND, "zonelb-balance", &after)
                .await
                .context("cannot write the weights")?;
        }
        lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
        Ok(out.flush()?)
    }
}

/// Measures and writes, once or for ever. A round that fails leaves the last weights.
pub(crate) fn run(request: &Balance, out: &mut impl Write) -> Result<()> {
    api::block_on(async {
        let session = &request.access.open()?;
        let mut balancer = Balancer { request, session, estimates: HashMap::new(), imagined: None };
        let mut meter =
            Meter::start(request.agents.find(Some(session)).await?, Some(session)).await?;
        loop {
            let outcome =
                balancer.round(meter.measure(request.interval, request.once).await?, out).await;
            if request.once {
                return outcome;
            }
            let renewal = async { meter.replace(request.agents.find(Some(session)).await?).await };
            outcome.and(renewal.await).unwrap_or_else(|error| warn!("{error:#}"));
        }
    })
}
