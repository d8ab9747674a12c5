//! `zone`: drains and restores zones, and records their regions and addresses.

mod preview;
mod state;
mod watch;

use std::{collections::BTreeMap, io::Write, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use ipnet::IpNet;
use jiff::Timestamp;
use lb_core::{
    discovery::Found,
    text::{duration, printable},
    zone_config::{NO_ZONE, ZoneConfig},
};
use lb_kube::zones::{
    self, DRAINED_UNTIL, FAIL_HEALTH_CHECKS, NAMED_RANGES, NAT_GATEWAY, NODE_RANGES, RANGES,
    REGION, RESTORED, label,
};
use log::warn;
use serde_json::{Value, json};

use self::state::State;
use crate::{
    api::{self, Access},
    explain::Objects,
    fleet::{Agents, Roles, Survey},
    output::{self, Format, list, table},
    status::{self, Kind, Problem},
};

const ATTEMPTS: usize = 20;

/// What to do with zones.
#[derive(Clone, Debug, Args)]
pub struct Zone {
    #[command(subcommand)]
    action: Action,
    /// Show what would happen, and write nothing
    #[arg(long, global = true)]
    dry_run: bool,
    #[command(flatten)]
    access: Access,
}

#[derive(Clone, Debug, Subcommand)]
enum Action {
    /// Send no new connections to the endpoints in a zone
    Drain {
        zone: String,
        /// End the drain after this long [default: when it is restored]
        #[arg(long = "for", value_name = "TIME", value_parser = length)]
        time: Option<Duration>,
        /// Also have the zone's nodes fail /healthz, so that load balancers leave them
        #[arg(long)]
        health_checks: bool,
        #[command(flatten)]
        agents: Agents,
    },
    /// End a drain
    Restore { zone: String },
    /// Show each zone's region, addresses and drain, and whether it is dark
    List {
        /// The format
        #[arg(short, long, default_value = "table")]
        output: Format,
        #[command(flatten)]
        agents: Agents,
    },
    /// Record a zone's region, addresses and NAT gateway
    Set(Settings),
    /// Record each zone's region, and the addresses of its Nodes and their pods
    Discover {
        /// Follow them for ever, in a ConfigMap of its own that only counting goes by. The chart runs this
        #[arg(long)]
        watch: bool,
    },
}

#[derive(Clone, Debug, Args)]
struct Settings {
    #[arg(value_parser = label)]
    zone: String,
    /// The zone's region
    #[arg(long, value_parser = label)]
    region: Option<String>,
    /// The zone's addresses, with a name if they are outside the cluster. Repeat it for each range; they replace those that were set before
    #[arg(long = "range", value_name = "[NAME=]CIDR", value_delimiter = ',', value_parser = named_range)]
    ranges: Vec<NamedRange>,
    /// The zone of the NAT gateway through which this zone reaches the internet, or empty for none
    #[arg(long, value_name = "ZONE", value_parser = label_or_nothing)]
    nat_gateway: Option<String>,
}

impl Settings {
    fn apply(&self, state: &mut State) -> Result<()> {
        let Self { zone, region, ranges, nat_gateway } = self;
        ensure!(
            region.is_some() || !ranges.is_empty() || nat_gateway.is_some(),
            "give --region, --range or --nat-gateway"
        );
        for (other, it) in
            state.zone_config().0.zones().iter().filter(|(other, _)| ***other != **zone)
        {
            if let Some(range) = it.ranges().find(|range| ranges.iter().any(|it| it.1 == *range)) {
                bail!("the range {range} is already that of zone {}", printable(other));
            }
        }
        region.iter().try_for_each(|it| state.set(zone, REGION, &it.as_str().into()))?;
        if !ranges.is_empty() {
            let named = by_name(ranges.iter().map(|(name, range)| (name.as_deref(), *range)));
            state.set(zone, RANGES, &json!(ranges.iter().map(|it| it.1).collect::<Vec<_>>()))?;
            state.set(zone, NAMED_RANGES, &json!(Some(named).filter(|it| !it.is_empty())))?;
        }
        if let Some(gateway) = nat_gateway.as_deref().map(|it| Some(it).filter(|it| !it.is_empty()))
        {
            state.set(zone, NAT_GATEWAY, &gateway.into())?;
            gateway.map(|it| state.expect_known(it)).transpose()?;
        }
        Ok(())
    }
}

fn length(text: &str) -> Result<Duration> {
    Some(duration(text)?).filter(|it| it.as_secs() > 0).context("expected a second or more")
}

type NamedRange = (Option<String>, IpNet);

fn named_range(text: &str) -> Result<NamedRange> {
    match text.split_once('=') {
        Some((name, range)) => Ok((Some(label(name)?), zones::range(range)?)),
        None => Ok((None, zones::range(text)?)),
    }
}

fn label_or_nothing(text: &str) -> Result<String> {
    if text.is_empty() { Ok(String::new()) } else { label(text) }
}

/// The ranges that have names, by their names.
fn by_name<'a>(
    ranges: impl Iterator<Item = (Option<&'a str>, IpNet)>,
) -> BTreeMap<&'a str, Vec<IpNet>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (name, range) in ranges.filter_map(|(name, range)| Some((name?, range))) {
        all.entry(name).or_default().push(range);
    }
    all
}

fn until(time: Timestamp) -> String {
    if time == Timestamp::MAX { RESTORED.into() } else { time.to_string() }
}

fn listing(
    zone_config: &ZoneConfig,
    found: &BTreeMap<String, Found>,
    problems: &[Problem],
    format: Format,
) -> Result<String> {
    let problem = |zone: &str| problems.iter().find(|it| it.kind == Kind::Zone && it.name == zone);
    let nodes = |zone: &str| found.get(zone).map_or(0, |it| it.nodes);
    if format == Format::Json {
        let rows = zone_config.zones().iter().map(|(name, zone)| {
            let drain = zone_config.drain(Some(name));
            json!({
                "zone": name, "region": zone.region, "nodes": nodes(name), "ranges": zone.ranges().collect::<Vec<_>>(), "drained": drain.is_some(),
                "named_ranges": by_name(zone.given_ranges.iter().map(|(range, name)| (name.as_deref(), *range))), "nat_gateway": zone.nat_gateway,
                "drained_until": drain.map(|it| it.until).filter(|it| *it != Timestamp::MAX).map(until),
                "dark": problem(name).is_some_and(|it| it.state == status::State::Dark),
                "fails_health_checks": drain.is_some_and(|it| it.fails_health_checks),
            })
        });
        return output::json("zones", &rows.collect::<Vec<_>>());
    }
    let rows = zone_config.zones().iter().map(|(name, zone)| {
        let drain = zone_config.drain(Some(name)).map(|it| {
            format!(
                "drained until {}{}",
                until(it.until),
                if it.fails_health_checks { ", failing /healthz" } else { "" }
            )
        });
        let problem =
            problem(name).map(|it| format!("{} ({})", it.state.word().to_lowercase(), it.detail));
        let state = problem
            .into_iter()
            .chain(drain)
            .reduce(|a, b| format!("{a}, {b}"))
            .unwrap_or("in service".into());
        let given = zone.given_ranges.iter().map(|(range, name)| {
            name.as_ref().map_or_else(|| range.to_string(), |name| format!("{name}={range}"))
        });
        let gateway = zone.nat_gateway.iter().map(|it| format!("NAT gateway in {it}"));
        let ranges =
            list(gateway.chain(given).chain(zone.node_ranges.iter().map(ToString::to_string)), 3);
        [
            name.to_string(),
            zone.region.as_deref().unwrap_or("-").into(),
            nodes(name).to_string(),
            state,
            ranges,
        ]
    });
    Ok(table(["ZONE", "REGION", "NODES", "STATE", "RANGES"], rows))
}

impl Action {
    /// Changes the state, and says what that comes to.
    fn apply(
        &self,
        state: &mut State,
        found: &BTreeMap<String, Found>,
        problems: &[Problem],
    ) -> Result<String> {
        match self {
            Self::Drain { zone, time, health_checks, .. } => {
                state.expect_known(zone)?;
                let (zone_config, _) = state.zone_config();
                // A zone without Nodes may be listed for its databases alone.
                let serves =
                    |other: &str| other != zone && (found.is_empty() || found.contains_key(other));
                let is_drained = |it: &lb_core::zone_config::Zone| {
                    it.drain.is_some_and(|it| it.until > Timestamp::now())
                };
                ensure!(
                    zone_config.zones().iter().any(|(other, it)| serves(other) && !is_drained(it)),
                    "zone {zone} is the last one in service (restore another first)"
                );
                let end = time
                    .map(|it| Timestamp::now().checked_add(it)?.round(jiff::Unit::Second))
                    .transpose()
                    .context("that is too long")?;
                let end = until(end.unwrap_or(Timestamp::MAX));
                state.set(zone, DRAINED_UNTIL, &end.as_str().into())?;
                state.set(zone, FAIL_HEALTH_CHECKS, &health_checks.then_some(true).into())?;
                return Ok(format!("Zone {zone} is drained until {end}."));
            }
            Self::Restore { zone } => {
                state.expect_known(zone)?;
                [DRAINED_UNTIL, FAIL_HEALTH_CHECKS]
                    .iter()
                    .try_for_each(|field| state.set(zone, field, &Value::Null))?;
                return Ok(format!("Zone {zone} is in service."));
            }
            Self::Set(settings) => settings.apply(state)?,
            Self::Discover { .. } => {
                ensure!(!found.is_empty(), "no Node has the label {}", lb_kube::ZONE_LABEL);
                for zone in state.zone_config().0.zones().keys() {
                    let Found { regions, ranges, .. } =
                        found.get(&**zone).cloned().unwrap_or_default();
                    state.set(
                        zone,
                        NODE_RANGES,
                        &if ranges.is_empty() { Value::Null } else { json!(ranges) },
                    )?;
                    match &Vec::from_iter(regions)[..] {
                        [] => {}
                        [region] => state.set(zone, REGION, &region.as_str().into())?,
                        several => warn!(
                            "zone {zone} keeps its region, as its Nodes name several: {}",
                            printable(&several.join(", "))
                        ),
                    }
                }
            }
            Self::List { output, .. } => {
                return listing(&state.zone_config().0, found, problems, *output);
            }
        }
        listing(&state.zone_config().0, found, problems, Format::Table)
    }
}

/// Agents that cannot be asked may be proxies all the same, and a drain may be urgent.
fn expect_obedience(zone: &str, roles: Result<Roles>) -> Result<()> {
    match roles {
        Ok(Roles { proxies: 0, .. }) => bail!(
            "zone {} is not drained, as no agent would obey: zonelb only observes, and a drain needs it as the proxy",
            printable(zone)
        ),
        Ok(roles) => roles.mixture().iter().for_each(|it| warn!("{it}")),
        Err(error) => warn!(
            "a drain works only where zonelb is the proxy, and no agent can be asked whether it is: {error:#}"
        ),
    }
    Ok(())
}

/// Reads the state, changes it, and writes it unless somebody else has meanwhile.
pub(crate) fn run(request: &Zone, out: &mut impl Write) -> Result<()> {
    api::block_on(async {
        let session = request.access.open()?;
        let client = session.client()?;
        if matches!(request.action, Action::Discover { watch: true }) {
            return watch::run(&session, request.dry_run, out).await;
        }
        let is_discovery = matches!(request.action, Action::Discover { .. });
        let (mut found, is_whole) = state::read_nodes(&client, is_discovery).await?;
        if is_whole
            && !request.dry_run
            && let Err(error) = watch::refresh(&client, &found).await
        {
            warn!("counting may go by older ranges: {error:#}");
        }
        found.remove(NO_ZONE);
        let problems = match &request.action {
            // Without agents, the Nodes' conditions still tell.
            Action::List { agents, .. } => {
                status::problems(&match Survey::take(agents, Some(&session)).await {
                    Ok(survey) => survey,
                    Err(_) => Survey { nodes: api::nodes(&client).await?, ..Survey::default() },
                })
            }
            _ => Vec::new(),
        };
        for attempt in 0..ATTEMPTS {
            let mut state = State::read(&client, &found).await?;
            let (outcome, (zone_config, faults)) =
                (request.action.apply(&mut state, &found, &problems)?, state.zone_config());
            if attempt == 0 {
                for fault in faults {
                    warn!("{fault}");
                }
                let has_nodes = |zone: &str| found.contains_key(zone);
                if let Some(stray) = zones::stray_drains(&zone_config, has_nodes) {
                    warn!("{stray}");
                }
                if let Action::Drain { zone, agents, .. } = &request.action {
                    expect_obedience(zone, Roles::ask(agents, Some(&session)).await)?;
                    preview::write(&Objects::read(&client, None).await?, &zone_config, zone, out)?;
                }
            }
            if matches!(request.action, Action::List { .. })
                || !request.dry_run && state.write().await?
            {
                return Ok(writeln!(out, "{outcome}")?);
            } else if request.dry_run {
                return Ok(writeln!(
                    out,
                    "This is a dry run, and nothing is written. The outcome would be:\n{outcome}"
                )?);
            }
        }
        bail!("nothing is written, as others keep changing the zones")
    })
}
