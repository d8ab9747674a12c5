//! `lbctl top`: each Service's rates on this node, the most cross-zone first.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write, stdout},
    num::NonZeroUsize,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use lb_common::{Locality, Tally, Traffic};
use lb_core::{model::ObjectName, text::duration};
use lb_plugin::output::{Format, percent, rounded, table_of};
use serde::Serialize;

use crate::kernel::datapath::{Maps, named};

/// Clouds bill a month as 730 hours.
const MONTH_SECONDS: f64 = 730.0 * 3600.0;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const SCREEN_ROWS: usize = 20;

/// What to show, and how often.
#[derive(Clone, Debug, Args)]
pub struct Top {
    /// The time between samples
    #[arg(short, long, value_name = "TIME", default_value = "2s", value_parser = interval)]
    pub interval: Duration,
    /// Stop after this many samples [default: at Ctrl-C]
    #[arg(short = 'n', long, value_name = "N")]
    pub count: Option<NonZeroUsize>,
    /// Show this many Services [default: 20 on a terminal, else all]
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroUsize>,
    /// What 10^9 bytes across zones cost. Adds the cost of a month at the current rate
    #[arg(long, value_name = "PRICE", allow_negative_numbers = true, value_parser = price)]
    pub price_per_gb: Option<f64>,
    /// The format. JSON is one line for each sample
    #[arg(short, long, default_value = "table")]
    pub output: Format,
}

fn interval(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    let interval = seconds.map_or_else(|| duration(text), Ok)?;
    ensure!(interval >= Duration::from_millis(100), "expected 100ms or more");
    Ok(interval)
}

fn price(text: &str) -> Result<f64> {
    let price = text.parse().ok().filter(|price| (0.0..1e9).contains(price));
    price.context("expected a price such as 0.02")
}

#[derive(Clone, Copy, Default, Serialize)]
struct ByLocality {
    cross_zone: f64,
    same_zone: f64,
    same_node: f64,
    unknown: f64,
}

impl ByLocality {
    fn total(self) -> f64 {
        self.cross_zone + self.same_zone + self.same_node + self.unknown
    }
}

#[derive(Serialize)]
struct Row {
    service: String,
    /// In both directions.
    bytes_per_second: ByLocality,
    connections_per_second: f64,
    cross_zone_share: f64,
    monthly_cost: Option<f64>,
}

impl Row {
    #[expect(clippy::cast_precision_loss, reason = "a rate needs no more digits")]
    fn new(
        service: String,
        [mut before, mut after]: [Traffic; 2],
        seconds: f64,
        price: Option<f64>,
    ) -> Self {
        let mut rate = |locality, count: fn(&Tally) -> u64| {
            let (before, after) = (count(before.of(locality)), count(after.of(locality)));
            // A Service that was deleted and made again has begun from zero.
            after.checked_sub(before).unwrap_or(after) as f64 / seconds
        };
        let connections = Locality::ALL.map(|it| rate(it, |tally| tally.connections));
        let [unknown, same_node, same_zone, cross_zone] = Locality::ALL.map(|it| {
            rate(it, |tally| tally.request_bytes.wrapping_add(tally.reply_bytes)).round()
        });
        let bytes = ByLocality { cross_zone, same_zone, same_node, unknown };
        Self {
            service,
            bytes_per_second: bytes,
            connections_per_second: rounded(connections.iter().sum()),
            cross_zone_share: rounded(cross_zone / bytes.total().max(1.0)),
            monthly_cost: price.map(|price| rounded(cross_zone * MONTH_SECONDS / 1e9 * price)),
        }
    }

    fn cells(&self) -> Vec<String> {
        let ByLocality { cross_zone, same_zone, same_node, unknown } = self.bytes_per_second;
        let mut cells =
            vec![self.service.clone(), rate(cross_zone), percent(self.cross_zone_share)];
        cells.extend([same_zone, same_node, unknown].map(rate));
        cells.push(format!("{:.1}", self.connections_per_second));
        cells.extend(self.monthly_cost.map(|cost| format!("{cost:.2}")));
        cells
    }
}

fn rate(bytes: f64) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| bytes >= *size) {
        Some((size, unit)) => format!("{:.1} {unit}/s", bytes / size),
        None => format!("{bytes:.0} B/s"),
    }
}

#[derive(Serialize)]
struct Sample {
    seconds: f64,
    services: Vec<Row>,
    total: Row,
}

type Totals = BTreeMap<ObjectName, Traffic>;

impl Sample {
    fn between(before: &Totals, after: &Totals, seconds: f64, price: Option<f64>) -> Self {
        let row = |(name, after): (&ObjectName, &Traffic)| {
            let before = before.get(name).copied().unwrap_or_default();
            Row::new(name.to_string(), [before, *after], seconds, price)
        };
        let mut services: Vec<_> = after.iter().map(row).collect();
        services.sort_by(|a, b| {
            let (a, b) = (a.bytes_per_second, b.bytes_per_second);
            b.cross_zone.total_cmp(&a.cross_zone).then(b.total().total_cmp(&a.total()))
        });
        let sum = |field: fn(&Row) -> f64| rounded(services.iter().map(field).sum());
        let bytes = ByLocality {
            cross_zone: sum(|it| it.bytes_per_second.cross_zone),
            same_zone: sum(|it| it.bytes_per_second.same_zone),
            same_node: sum(|it| it.bytes_per_second.same_node),
            unknown: sum(|it| it.bytes_per_second.unknown),
        };
        let total = Row {
            service: "total".into(),
            bytes_per_second: bytes,
            connections_per_second: sum(|it| it.connections_per_second),
            cross_zone_share: rounded(bytes.cross_zone / bytes.total().max(1.0)),
            monthly_cost: price.map(|_| sum(|it| it.monthly_cost.unwrap_or(0.0))),
        };
        Self { seconds: rounded(seconds), services, total }
    }

    fn table(&self) -> String {
        let mut header =
            vec!["SERVICE", "CROSS-ZONE", "SHARE", "SAME ZONE", "SAME NODE", "UNKNOWN", "CONN/S"];
        header.extend(self.total.monthly_cost.map(|_| "COST/MONTH"));
        table_of(&header, self.services.iter().chain([&self.total]).map(Row::cells))
    }
}

/// Prints a sample at each interval.
pub fn run(pin_dir: &Path, request: &Top, out: &mut impl Write) -> Result<()> {
    // The maps are opened each time, as a resize replaces some.
    let read = || anyhow::Ok((named::traffic(&Maps::open(pin_dir)?)?, Instant::now()));
    let is_screen = stdout().is_terminal() && request.output == Format::Table;
    let limit = request.limit.map_or(if is_screen { SCREEN_ROWS } else { usize::MAX }, usize::from);
    let (mut before, mut since) = read()?;
    for _ in 0..request.count.map_or(usize::MAX, usize::from) {
        std::thread::sleep(request.interval);
        let (after, now) = read()?;
        let mut sample =
            Sample::between(&before, &after, (now - since).as_secs_f64(), request.price_per_gb);
        sample.services.truncate(limit);
        if request.output == Format::Json {
            writeln!(out, "{}", serde_json::to_string(&sample)?)?;
        } else {
            let clear = if is_screen && request.count.is_none() { CLEAR_SCREEN } else { "" };
            writeln!(out, "{clear}{}\n", sample.table())?;
        }
        out.flush()?;
        (before, since) = (after, now);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn totals(counts: &[(&str, Locality, u64)]) -> Totals {
        let mut totals = Totals::new();
        for (name, locality, bytes) in counts {
            *totals.entry(ObjectName::new("shop", name)).or_default().of(*locality) = Tally {
                request_bytes: bytes / 4,
                reply_bytes: bytes / 4 * 3,
                connections: bytes / 1_000_000,
            };
        }
        totals
    }

    #[test]
    fn the_most_cross_zone_comes_first_with_the_cost_of_a_month() {
        let (near, far) = (Locality::SAME_ZONE, Locality::CROSS_ZONE);
        let before = totals(&[("cart", far, 4_000_000), ("remade", far, 900_000_000)]);
        let after = totals(&[
            ("busy", near, 800_000_000),
            ("cart", far, 8_000_000),
            ("cart", near, 12_000_000),
            ("remade", far, 2_000_000),
        ]);
        assert_eq!(
            Sample::between(&before, &after, 2.0, Some(0.02)).table(),
            "\
SERVICE      CROSS-ZONE  SHARE  SAME ZONE   SAME NODE  UNKNOWN  CONN/S  COST/MONTH
shop/cart    2.0 MB/s    25%    6.0 MB/s    0 B/s      0 B/s    8.0     105.12
shop/remade  1.0 MB/s    100%   0 B/s       0 B/s      0 B/s    1.0     52.56
shop/busy    0 B/s       0%     400.0 MB/s  0 B/s      0 B/s    400.0   0.00
total        3.0 MB/s    0.7%   406.0 MB/s  0 B/s      0 B/s    409.0   157.68"
        );
    }
}
