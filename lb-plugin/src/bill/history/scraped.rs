//! A period's traffic, from what Prometheus has scraped.

use anyhow::{Result, ensure};
use lb_core::{
    peers::INTERNET, prices::Provider, text::printable, traffic_stats::Regions, usage::SeriesKey,
    workload::metric_label,
};

use super::{
    growth::{
        BY_NAMESPACE, BY_WORKLOAD, BYTES, COUNTING_START, NODES, REGIONS, RULE_DELAY, RULE_STEP,
        growth,
    },
    period::{Period, shown},
    prometheus::{Prometheus, Series},
    statement::{By, History, TIME},
};
use crate::{bill::timeline::Bar, output::percent};

/// In so many steps a period is searched for data.
const PROBES: i64 = 720;
/// The lengths of the steps in which the counters are followed. A reboot loses one step of its node at most.
const STEPS: [i64; 6] = [1, 5, 10, 30, 60, RULE_STEP];
const MOST_STEPS: i64 = 2000;
/// The lengths of the timeline's bars, each of which is one query.
const BARS: [i64; 12] = [1, 2, 5, 10, 30, 60, 300, 900, 3600, 6 * 3600, 86_400, 7 * 86_400];
const MOST_BARS: i64 = 48;
/// The rules' steps do not end where a bar does, so they serve only bars that have many.
const SHORTEST_BAR_OF_RULES: i64 = 3600;

fn shortest(lengths: &[i64], most: i64, period: Period) -> i64 {
    let fitting = lengths.iter().find(|it| period.seconds() <= **it * most);
    fitting.or(lengths.last()).copied().unwrap_or(1)
}

/// When there is data.
struct Coverage {
    step: i64,
    /// The ends of the steps that have the agents' own metrics, and of those that have the rules'.
    scraped: Vec<i64>,
    recorded: Vec<i64>,
    /// The fewest and the most nodes at one time.
    nodes: [f64; 2],
    /// Whether every sample of the agents' is read.
    is_thorough: bool,
}

impl Coverage {
    async fn probe(prometheus: &Prometheus, period: Period) -> Result<Self> {
        let step = (period.seconds() + PROBES - 1) / PROBES;
        let period =
            Period { start: period.end - (period.seconds() + step - 1) / step * step, ..period };
        let mut nodes = [f64::INFINITY, 0.0];
        let mut ends = async |query: String| {
            let values: Vec<_> = prometheus
                .over(&query, period, step)
                .await?
                .into_iter()
                .flat_map(|it| it.values)
                .collect();
            nodes = values.iter().fold(nodes, |[low, high], it| [it.1.min(low), it.1.max(high)]);
            anyhow::Ok(values.into_iter().map(|it| it.0).collect::<Vec<_>>())
        };
        let recorded =
            ends(format!("max(last_over_time({NODES}[{}s]))", step.max(RULE_STEP))).await?;
        // Reading every sample finds the shortest stay, and beside the rules is not worth its time.
        let is_thorough = recorded.is_empty() || step <= RULE_STEP;
        let present = |metric| {
            let between = if is_thorough {
                format!(" or last_over_time({metric}[{step}s])")
            } else {
                String::new()
            };
            format!("count(count by (instance) ({metric}{between}))")
        };
        let mut scraped = ends(present(COUNTING_START)).await?;
        if scraped.is_empty() && recorded.is_empty() {
            // A scrape job may keep only the metrics that it knows.
            scraped = ends(present(BYTES)).await?;
        }
        Ok(Self { step, scraped, recorded, nodes, is_thorough })
    }

    /// Looks closer for as long as the data is in a small part of the period.
    async fn find(prometheus: &Prometheus, mut period: Period) -> Result<Option<(Self, Period)>> {
        loop {
            let coverage = Self::probe(prometheus, period).await?;
            let ends = || coverage.scraped.iter().chain(&coverage.recorded);
            let Some((first, last)) = ends().min().zip(ends().max()) else { return Ok(None) };
            let margin = if coverage.recorded.is_empty() { 0 } else { RULE_STEP + RULE_DELAY };
            let span =
                Period { start: first - 2 * coverage.step - margin, end: last + coverage.step }
                    .within(period);
            if 2 * span.seconds() >= period.seconds() {
                return Ok(Some((coverage, span)));
            }
            period = span;
        }
    }

    fn seconds(&self, ends: &[i64], period: Period) -> i64 {
        ends.iter()
            .map(|end| Period { start: end - self.step, end: *end }.within(period).seconds())
            .sum()
    }
}

/// The labels that a bill needs, without which the internet would have no price. Where a scrape job
/// has a namespace of its own, the workload's has another name.
fn summed(by: &By, series: &str) -> String {
    let key = match by {
        By::Namespace => ", namespace, exported_namespace".into(),
        By::Workload => ", namespace, exported_namespace, workload".into(),
        By::Service => ", peer".into(),
        By::Zones => String::new(),
        By::Label(key) => format!(", {}", metric_label(key)),
    };
    let marked = format!(r#"label_replace({series}, "public", "yes", "peer", "\\(internet\\)")"#);
    format!("sum by (client_zone, backend_zone, direction, public{key}) ({marked})")
}

fn entry(by: &By, Series { mut labels, values }: Series) -> (SeriesKey, [f64; 2]) {
    let mut take = |name: &str| labels.remove(name);
    let (bytes, is_reply) =
        (values.first().map_or(0.0, |it| it.1), take("direction").as_deref() == Some("reply"));
    let chosen = if let By::Label(key) = by {
        take(&metric_label(key)).map(|it| (key.clone(), it))
    } else {
        None
    };
    let key = SeriesKey {
        namespace: take("exported_namespace").or_else(|| take("namespace")).unwrap_or_default(),
        workload: take("workload").unwrap_or_default(),
        labels: chosen.into_iter().collect(),
        peer: take("public").map(|_| INTERNET.into()).or_else(|| take("peer")).unwrap_or_default(),
        client_zone: take("client_zone").unwrap_or_default(),
        backend_zone: take("backend_zone").unwrap_or_default(),
    };
    (key, if is_reply { [0.0, bytes] } else { [bytes, 0.0] })
}

/// The regions and the cloud. A region may have lost its last node long before the period's end.
async fn describe(
    prometheus: &Prometheus,
    history: &mut History,
    span: Period,
    &Coverage { step, is_thorough, .. }: &Coverage,
) -> Result<()> {
    let metrics = if is_thorough { &[REGIONS, "zonelb_zone_info"][..] } else { &[REGIONS] };
    let query = |it| format!("max by (zone, region) (last_over_time({it}[{}s]))", step + RULE_STEP);
    let query = metrics.iter().map(query).collect::<Vec<_>>().join(" or ");
    let mut zones = prometheus.over(&query, span.aligned(step), step).await?;
    zones.sort_by_key(|it| it.values.last().map(|it| it.0));
    let zones = zones.into_iter().map(|it| it.labels);
    history.regions =
        Regions(zones.filter_map(|mut it| it.remove("zone").zip(it.remove("region"))).collect());
    let query = format!(
        "max by (provider) (last_over_time(zonelb_list_price_per_gb[{}s]))",
        3600 + 2 * step
    );
    for Series { labels, .. } in prometheus.at(&query, span.end).await? {
        history.providers.extend(
            Provider::ALL.into_iter().find(|it| labels.values().any(|name| name == it.name())),
        );
    }
    Ok(())
}

pub(super) async fn read(prometheus: &Prometheus, period: Period, by: &By) -> Result<History> {
    let (name, found) = (&prometheus.name, Coverage::find(prometheus, period).await?);
    let Some((coverage, span)) = found else {
        anyhow::bail!(
            "the Prometheus at {} has no {BYTES} from {} to {} (it must scrape the agents, and keep that long)",
            printable(name),
            shown(period.start, TIME),
            shown(period.end, TIME)
        );
    };
    let mut history = History::new(name, period);
    describe(prometheus, &mut history, span, &coverage).await?;
    let (step, width) = (shortest(&STEPS, MOST_STEPS, span), shortest(&BARS, MOST_BARS, span));
    let (growth, span) = (summed(by, &growth(step, 0, Some(period.start))), span.aligned(step));
    let rule = if matches!(by, By::Workload | By::Service) { BY_WORKLOAD } else { BY_NAMESPACE };
    let (bars, mut covered) = (span.aligned(width), 0);
    for start in (bars.start..bars.end).step_by(width.try_into()?) {
        let bar = Period { start, end: start + width }.within(span);
        let [scraped, recorded] = [&coverage.scraped, &coverage.recorded]
            .map(|it| coverage.seconds(it, bar.within(period)));
        let has_rules = recorded > 0
            && (coverage.scraped.is_empty()
                || width >= SHORTEST_BAR_OF_RULES && recorded >= scraped);
        // Before its third release, Prometheus takes both ends of a range.
        let range = 1000 * bar.seconds() - 1;
        let answer = if has_rules {
            let query = summed(by, &format!("sum_over_time({rule}[{range}ms])"));
            prometheus.at(&query, bar.end + RULE_DELAY + RULE_STEP / 2).await?
        } else {
            prometheus.at(&format!("sum_over_time(({growth})[{range}ms:{step}s])"), bar.end).await?
        };
        let seconds = if has_rules { recorded } else { scraped };
        covered += seconds;
        let is_known = seconds > coverage.step || !answer.is_empty();
        let volume = history.add(by, answer.into_iter().map(|it| entry(by, it)));
        let format = match width {
            ..60 => "%H:%M:%S",
            60..3600 => "%H:%M",
            3600..86_400 => "%b %d %H:%M",
            _ => "%b %d",
        };
        history
            .timeline
            .push(Bar { label: shown(start, format), volume: is_known.then_some(volume) });
    }
    ensure!(
        covered > 0 || !history.rows.is_empty(),
        "the Prometheus at {} has lost its data meanwhile",
        printable(name)
    );
    history.covered = period.share(covered);
    let (data, share) = (span.within(period), percent(history.covered));
    let limits = if data == period {
        String::new()
    } else {
        format!(", all of it between {} and {}", shown(data.start, TIME), shown(data.end, TIME))
    };
    let [fewest, most] = coverage.nodes;
    let nodes = if fewest < most { format!("{fewest} to {most}") } else { most.to_string() };
    history.notes.push(format!(
        "The Prometheus at {name} has covered {share} of the period{limits}, with {nodes} nodes."
    ));
    Ok(history)
}
