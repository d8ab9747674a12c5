//! `top`: the rates of one node or of the cluster, the most cross-zone first.

use std::{
    io::{IsTerminal, Write, stdout},
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use lb_core::{
    text::{duration, printable},
    traffic_stats::TrafficStats,
};
use serde::Serialize;

use super::{
    Coverage, Names, Source,
    price::Prices,
    sample::{ClientRow, Sample, Scope, ZoneRow},
};
use crate::{
    api,
    fleet::{Measurement, NodeRates},
    output::Format,
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const SCREEN_ROWS: usize = 20;
/// Listing a large cluster's Pods is no small request.
const NAMES_LAST: Duration = Duration::from_mins(1);

/// What each row stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum By {
    /// A Service
    Service,
    /// A client, a Service, and the zones of the client and the backend
    Client,
    /// The client's zone and the backend's zone
    Zones,
}

/// Reads a time, or a number of seconds.
pub fn interval(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    let interval = seconds.map_or_else(|| duration(text), Ok)?;
    ensure!(interval >= Duration::from_millis(100), "expected 100ms or more");
    Ok(interval)
}

/// What to show, and how often.
#[derive(Clone, Debug)]
pub struct View {
    /// The time between samples.
    pub interval: Duration,
    /// How many samples, if there is an end.
    pub count: Option<NonZeroUsize>,
    /// How many rows.
    pub limit: Option<NonZeroUsize>,
    /// The prices that were given.
    pub prices: Prices,
    /// The format.
    pub output: Format,
    /// What each row stands for.
    pub by: By,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    sample: &'a Sample,
    #[serde(skip_serializing_if = "Option::is_none")]
    clients: Option<&'a [ClientRow]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    zones: Option<&'a [ZoneRow]>,
}

impl View {
    fn show(&self, mut sample: Sample, out: &mut impl Write) -> Result<()> {
        let is_screen = stdout().is_terminal() && self.output == Format::Table;
        let limit =
            self.limit.map_or(if is_screen { SCREEN_ROWS } else { usize::MAX }, usize::from);
        let notes = sample.notes();
        sample.services.truncate(limit);
        sample.clients.truncate(limit);
        sample.zones.truncate(limit);
        if self.output == Format::Json {
            let clients = (self.by == By::Client).then_some(&*sample.clients);
            let zones = (self.by == By::Zones).then_some(&*sample.zones);
            writeln!(out, "{}", serde_json::to_string(&Json { sample: &sample, clients, zones })?)?;
        } else {
            let table = match self.by {
                By::Service => sample.by_service(),
                By::Client => sample.by_client(),
                By::Zones => sample.by_zones(),
            };
            let clear = if is_screen && self.count.is_none() { CLEAR_SCREEN } else { "" };
            writeln!(out, "{clear}{table}")?;
            notes.iter().try_for_each(|note| writeln!(out, "{}", printable(note)))?;
            writeln!(out)?;
        }
        Ok(out.flush()?)
    }

    fn samples(&self) -> usize {
        self.count.map_or(usize::MAX, usize::from)
    }

    /// Shows the node whose traffic stats `read` gives.
    pub fn of_node(
        &self,
        read: impl Fn() -> Result<TrafficStats>,
        out: &mut impl Write,
    ) -> Result<()> {
        let mut before = read()?;
        for _ in 0..self.samples() {
            std::thread::sleep(self.interval);
            let after = read()?;
            let nodes = vec![NodeRates::between(&before, &after)];
            let measurement = Measurement { nodes, ..Measurement::default() };
            self.show(
                Sample::new(measurement, &Names::default(), Scope::default(), &self.prices),
                out,
            )?;
            before = after;
        }
        Ok(())
    }

    /// Shows the sum of many agents.
    pub fn of_cluster(
        &self,
        source: &Source,
        coverage: &Coverage,
        out: &mut impl Write,
    ) -> Result<()> {
        api::block_on(async {
            let session = source.session()?;
            let (session, mut names, mut named_at) =
                (session.as_ref(), Names::default(), None::<Instant>);
            let namespace = coverage.namespace(source, session);
            let mut meter = source.start(session).await?;
            for left in (0..self.samples()).rev() {
                let is_due = named_at.is_none_or(|at| at.elapsed() > NAMES_LAST);
                let naming = names.refresh(session.filter(|_| is_due), namespace.as_deref());
                let (measurement, ()) =
                    futures::try_join!(meter.measure(self.interval, left == 0), naming)?;
                named_at = if is_due { Some(Instant::now()) } else { named_at };
                let namespace = namespace.as_deref();
                self.show(source.finish(measurement, &mut names, namespace, &self.prices)?, out)?;
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests;
