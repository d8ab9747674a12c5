//! Gives the cluster's picture what the ConfigMaps say, and ends each drain at its time.

use std::time::{Duration, Instant};

use ipnet::IpNet;
use jiff::Timestamp;
use lb_common::{Algorithm, StatusKind};
use lb_core::{
    cluster::Cluster,
    defaults::Defaults,
    model::{Family, ObjectName},
    select::{SlicesByPort, select},
    steering::{Steering, Tier},
    text::excerpt,
    zone_config::{self, ConfigMapData, ZoneConfig},
};
use lb_kube::{
    Reading,
    zones::{fault_lines, read_demands, read_zone_config},
};
use log::{info, warn};

use crate::kernel::datapath::Maps;

/// A drain ends by the wall clock, which may be set while we wait.
const CLOCK_CHECK: Duration = Duration::from_secs(1);
/// A ConfigMap has room for tens of thousands of zones.
const MOST_LOGGED: usize = 20;

/// In the order of their numbers in the pinned copy.
const NAMES: [&str; 3] = [zone_config::DEMAND, zone_config::ZONES, zone_config::DEFAULTS];

#[derive(Default)]
pub(super) struct Zones {
    /// What each ConfigMap was last known to say.
    known: [Option<ConfigMapData>; 3],
    was_forbidden: bool,
    /// For each ConfigMap, how many of its values are ignored, and the lines about them.
    ignored: [(usize, Vec<String>); 3],
    /// That of the flags.
    algorithm: Algorithm,
}

/// What a ConfigMap says now, if that is news. After a failure it is what it was, even for another agent.
fn news(
    known: &mut Option<ConfigMapData>,
    reading: Reading,
    pinned: impl FnOnce() -> ConfigMapData,
) -> Option<ConfigMapData> {
    let entries = match reading {
        Reading::Read(entries) => entries,
        Reading::Forbidden | Reading::Failed if known.is_some() => return None,
        Reading::Forbidden => ConfigMapData::default(),
        Reading::Failed => pinned(),
    };
    (known.replace(entries.clone()).as_ref() != Some(&entries)).then_some(entries)
}

impl Zones {
    pub(super) fn new(algorithm: Algorithm) -> Self {
        Self { algorithm, ..Self::default() }
    }

    /// Until then a sync could end a drain that an earlier agent has begun.
    pub(super) fn is_known(&self) -> bool {
        self.known.iter().all(Option::is_some)
    }

    pub(super) fn hear(
        &mut self,
        name: &str,
        reading: Reading,
        cluster: &mut Cluster,
        maps: &Maps,
    ) {
        let Some((number, _)) = (0_u8..).zip(NAMES).find(|it| it.1 == name) else { return };
        if matches!(reading, Reading::Forbidden)
            && !std::mem::replace(&mut self.was_forbidden, true)
        {
            warn!(
                "may not read the ConfigMaps in {} that hold zone drains, regions, measured demand and defaults, such as {name}, so it does not follow those (apply this release's manifest)",
                zone_config::NAMESPACE
            );
        }
        let pinned = || maps.cached_config_map(number.into()).unwrap_or_default();
        let Some(entries) = news(&mut self.known[usize::from(number)], reading, pinned) else {
            return;
        };
        if let Err(error) = maps.cache_config_map(number.into(), &entries) {
            warn!(
                "the next agent will not know the ConfigMap {name} until it has read it: {error:#}"
            );
        }
        let faults = match name {
            zone_config::ZONES => {
                let (zone_config, faults) = read_zone_config(&entries, Timestamp::now());
                set_zone_config(cluster, zone_config, maps);
                faults
            }
            zone_config::DEMAND => {
                let (demands, faults) = read_demands(&entries);
                cluster.set_demands(demands);
                faults
            }
            _ => {
                let (mut defaults, faults) = Defaults::read(&entries);
                defaults.algorithm = self.algorithm;
                cluster.set_defaults(defaults);
                faults
            }
        };
        let (lines, (count, reported)) =
            (fault_lines(name, &faults), &mut self.ignored[usize::from(number)]);
        lines.iter().filter(|it| !reported.contains(it)).for_each(|line| warn!("{line}"));
        (*count, *reported) = (faults.count(), lines);
        let (count, lines) =
            (self.ignored.iter().map(|it| it.0).sum(), self.ignored.iter().flat_map(|it| &it.1));
        if let Err(error) = maps.set_status(StatusKind::IGNORED, count, lines) {
            warn!("`lbctl check` will not know what is ignored in the ConfigMap {name}: {error:#}");
        }
    }
}

fn set_zone_config(cluster: &mut Cluster, zone_config: ZoneConfig, maps: &Maps) {
    let (before, now) = (cluster.zone_config().drained(), zone_config.drained());
    let mut changed = before.symmetric_difference(now);
    for zone in changed.by_ref().take(MOST_LOGGED) {
        let state = if now.contains(zone) { "drained" } else { "in service again" };
        info!("zone {} is {state}", excerpt(zone));
    }
    if let rest @ 1.. = changed.count() {
        info!("{rest} more zones are drained or in service again");
    }
    maps.report_status(StatusKind::DRAINED, zone_config.drained());
    cluster.set_zone_config(zone_config);
}

/// Ends the drains whose time has come, and returns whether there was one.
pub(super) fn end_drains(cluster: &mut Cluster, maps: &Maps) -> bool {
    let now = Timestamp::now();
    let is_due = cluster.zone_config().next_change().is_some_and(|at| at <= now);
    if is_due {
        set_zone_config(cluster, cluster.zone_config().at(now), maps);
    }
    is_due
}

pub(super) fn next_due(cluster: &Cluster) -> Option<Instant> {
    let left = cluster.zone_config().next_change()?.duration_since(Timestamp::now());
    Some(Instant::now() + Duration::try_from(left).unwrap_or_default().min(CLOCK_CHECK))
}

/// The API server's own Service.
pub(super) fn api_service() -> ObjectName {
    ObjectName::new("default", "kubernetes")
}

/// Where the API servers are that this node's pods prefer, if they prefer any.
pub(super) fn near_api_servers(cluster: &Cluster) -> Vec<IpNet> {
    let (name, here, mut near) = (api_service(), cluster.viewpoint(), Vec::new());
    let ports = cluster.service(&name).map_or(&[][..], |it| &it.ports);
    let (steering, slices) = (
        Steering { algorithm: Algorithm::RANDOM, ..cluster.steering(&name) },
        SlicesByPort::new(ports, cluster.slices(&name)),
    );
    for port in ports {
        let selections = Family::ALL.map(|family| select(port, family, &slices, here, &steering));
        let narrowed =
            selections.iter().filter(|it| it.course.tier.is_some_and(|it| it != Tier::All));
        near.extend(
            narrowed.flat_map(|selection| &selection.cluster).map(|it| IpNet::from(it.endpoint.ip)),
        );
    }
    // The agent may know a server by another address than the one that it advertises.
    let own = here.zone.filter(|zone| {
        steering.prefers(Tier::Zone) && steering.zone_config.drain(Some(zone)).is_none()
    });
    near.extend(
        own.and_then(|zone| steering.zone_config.zones().get(zone))
            .into_iter()
            .flat_map(zone_config::Zone::ranges),
    );
    near
}
