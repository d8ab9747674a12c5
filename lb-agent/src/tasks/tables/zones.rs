//! Gives the cluster's picture what the ConfigMaps say, and ends each drain at its time.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use jiff::Timestamp;
use lb_common::NoticeKind;
use lb_core::{
    atlas::{self, Atlas, Entries},
    cluster::Cluster,
    model::{Family, ObjectName},
    select::select,
    steering::Tier,
};
use lb_kube::{
    Reading,
    zones::{read_atlas, read_demands},
};
use log::{info, warn};

use crate::kernel::datapath::Maps;

/// A drain ends by the wall clock, which may be set while we wait.
const CLOCK_CHECK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Zones {
    /// What each ConfigMap was last known to say.
    atlas: Option<Entries>,
    demands: Option<Entries>,
    was_forbidden: bool,
    reported: [BTreeSet<String>; 2],
}

/// What a ConfigMap says now, if that is news. After a failure it is what it was, even for another agent.
fn news(
    known: &mut Option<Entries>,
    reading: Reading,
    pinned: impl FnOnce() -> Entries,
) -> Option<Entries> {
    let entries = match reading {
        Reading::Read(entries) => entries,
        Reading::Forbidden | Reading::Failed if known.is_some() => return None,
        Reading::Forbidden => Entries::default(),
        Reading::Failed => pinned(),
    };
    (known.replace(entries.clone()).as_ref() != Some(&entries)).then_some(entries)
}

impl Zones {
    /// Until then a sync could end a drain that an earlier agent has begun.
    pub const fn is_known(&self) -> bool {
        self.atlas.is_some() && self.demands.is_some()
    }

    pub fn hear(&mut self, name: &str, reading: Reading, cluster: &mut Cluster, maps: &Maps) {
        if matches!(reading, Reading::Forbidden)
            && !std::mem::replace(&mut self.was_forbidden, true)
        {
            warn!(
                "may not read the ConfigMaps {0}/{1} and {0}/{2}, so it does not follow zone drains, regions or measured demand (apply this release's manifest)",
                atlas::NAMESPACE,
                atlas::ZONES,
                atlas::DEMAND
            );
        }
        let is_zones = name == atlas::ZONES;
        let known = if is_zones { &mut self.atlas } else { &mut self.demands };
        let Some(entries) =
            news(known, reading, || maps.recall(is_zones.into()).unwrap_or_default())
        else {
            return;
        };
        if let Err(error) = maps.memorise(is_zones.into(), &entries) {
            warn!(
                "the next agent will not know the ConfigMap {name} until it has read it: {error:#}"
            );
        }
        let faults = if is_zones {
            let (atlas, faults) = read_atlas(&entries, Timestamp::now());
            set_atlas(cluster, atlas, maps);
            faults
        } else {
            let (demands, faults) = read_demands(&entries);
            cluster.set_demands(demands);
            faults
        };
        let (faults, reported): (BTreeSet<_>, _) =
            (faults.into_iter().collect(), &mut self.reported[usize::from(is_zones)]);
        faults.difference(reported).for_each(|fault| warn!("{fault}"));
        *reported = faults;
        let _ = maps.set_notices(
            NoticeKind::IGNORED,
            self.reported.iter().flatten().collect::<Vec<_>>().into_iter(),
        );
    }
}

fn set_atlas(cluster: &mut Cluster, atlas: Atlas, maps: &Maps) {
    for zone in cluster.atlas().drained().symmetric_difference(atlas.drained()) {
        info!(
            "zone {zone} is {}",
            if atlas.drained().contains(zone) { "drained" } else { "in service again" }
        );
    }
    let _ = maps.set_notices(NoticeKind::DRAINED, atlas.drained().iter());
    cluster.set_atlas(atlas);
}

/// Ends the drains whose time has come, and returns whether there was one.
pub fn end_drains(cluster: &mut Cluster, maps: &Maps) -> bool {
    let now = Timestamp::now();
    let is_due = cluster.atlas().next_change().is_some_and(|at| at <= now);
    if is_due {
        set_atlas(cluster, cluster.atlas().at(now), maps);
    }
    is_due
}

pub fn next_due(cluster: &Cluster) -> Option<Instant> {
    let left = cluster.atlas().next_change()?.duration_since(Timestamp::now());
    Some(Instant::now() + Duration::try_from(left).unwrap_or_default().min(CLOCK_CHECK))
}

/// The API server's own Service.
pub fn api_service() -> ObjectName {
    ObjectName::new("default", "kubernetes")
}

/// Where the API servers are that this node's pods prefer, if they prefer any.
pub fn near_api_servers(cluster: &Cluster) -> Vec<IpNet> {
    let (name, here, mut near) = (api_service(), cluster.viewpoint(), Vec::new());
    let steering = cluster.steering(&name);
    for port in cluster.service(&name).iter().flat_map(|it| &it.ports) {
        let selections =
            Family::ALL.map(|family| select(port, family, cluster.slices(&name), here, &steering));
        let narrowed =
            selections.iter().filter(|it| it.course.tier.is_some_and(|it| it != Tier::All));
        near.extend(
            narrowed.flat_map(|selection| &selection.cluster).map(|it| IpNet::from(it.endpoint.ip)),
        );
    }
    // The agent may know a server by another address than the one that it advertises.
    let own = here
        .zone
        .filter(|zone| steering.prefers(Tier::Zone) && steering.atlas.drain(Some(zone)).is_none());
    near.extend(
        own.and_then(|zone| steering.atlas.zones().get(zone)).iter().flat_map(|it| &it.ranges),
    );
    near
}
