//! What operators have said about the zones: their regions, their addresses and their drains.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use jiff::Timestamp;

use crate::model::Slice;

/// Where the ConfigMaps are.
pub const NAMESPACE: &str = "kube-system";
/// The ConfigMap that has a key for each zone.
pub const ZONES: &str = "zonelb-zones";
/// The one in which `lbctl balance` has a key for each capped Service.
pub const DEMAND: &str = "zonelb-demand";
/// The one that `zone discover --watch` keeps, with the keys of [`ZONES`]. It bears only on counting.
pub const RANGES: &str = "zonelb-ranges";
/// The one with the [defaults](crate::defaults::Defaults) of the `zonelb/` settings.
pub const DEFAULTS: &str = "zonelb-defaults";
/// The key in [`RANGES`] for the Nodes that have no zone. No label has this value.
pub const NO_ZONE: &str = "_none";

/// A ConfigMap's data.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ConfigMapData(pub BTreeMap<String, String>);

/// An order to send a zone no new connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Drain {
    /// When it ends. The latest time that there is stands for never.
    pub until: Timestamp,
    /// Whether the zone's nodes fail `/healthz` meanwhile.
    pub fails_health_checks: bool,
}

/// One zone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Zone {
    /// Its region.
    pub region: Option<Box<str>>,
    /// The addresses that were given by hand, each with its name if it has one.
    pub given_ranges: BTreeMap<IpNet, Option<Box<str>>>,
    /// The addresses of its Nodes and their pods.
    pub node_ranges: Vec<IpNet>,
    /// The zone of the NAT gateway through which it reaches the internet.
    pub nat_gateway: Option<Box<str>>,
    /// Its last drain, which may have ended.
    pub drain: Option<Drain>,
}

impl Zone {
    /// All of its addresses.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.node_ranges.iter().chain(self.given_ranges.keys()).copied()
    }
}

/// All zones, at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ZoneConfig {
    zones: BTreeMap<Arc<str>, Zone>,
    ranges: BTreeMap<IpNet, Arc<str>>,
    lengths: BTreeSet<u8>,
    drained: BTreeSet<Arc<str>>,
    drains_all: bool,
}

/// The zone config of a cluster where nothing has been said.
pub static EMPTY: ZoneConfig = ZoneConfig {
    zones: BTreeMap::new(),
    ranges: BTreeMap::new(),
    lengths: BTreeSet::new(),
    drained: BTreeSet::new(),
    drains_all: false,
};

impl ZoneConfig {
    /// A range that two zones have goes to the first.
    pub fn new(zones: BTreeMap<Arc<str>, Zone>, now: Timestamp) -> Self {
        let ranges: BTreeMap<_, _> = zones
            .iter()
            .rev()
            .flat_map(|(name, it)| it.ranges().map(|range| (range, Arc::clone(name))))
            .collect();
        let is_drained = |zone: &Zone| zone.drain.is_some_and(|it| it.until > now);
        let drains_all = !zones.is_empty() && zones.values().all(is_drained);
        let drained = zones
            .iter()
            .filter(|(_, it)| is_drained(it) && !drains_all)
            .map(|(name, _)| Arc::clone(name))
            .collect();
        Self {
            lengths: ranges.keys().map(IpNet::prefix_len).collect(),
            zones,
            ranges,
            drained,
            drains_all,
        }
    }

    /// The same at another time.
    #[must_use]
    pub fn at(&self, now: Timestamp) -> Self {
        Self::new(self.zones.clone(), now)
    }

    /// The zones that are listed.
    pub const fn zones(&self) -> &BTreeMap<Arc<str>, Zone> {
        &self.zones
    }

    /// The zones that get no new connections.
    pub const fn drained(&self) -> &BTreeSet<Arc<str>> {
        &self.drained
    }

    /// Whether every zone is said to be drained, so that none is.
    pub const fn drains_all(&self) -> bool {
        self.drains_all
    }

    /// A zone's drain, if it is in force.
    pub fn drain(&self, zone: Option<&str>) -> Option<Drain> {
        self.zones.get(zone.filter(|it| self.drained.contains(*it))?)?.drain
    }

    /// When this next ceases to be true.
    pub fn next_change(&self) -> Option<Timestamp> {
        let current =
            self.zones.iter().filter(|(name, _)| self.drains_all || self.drained.contains(*name));
        current.filter_map(|(_, it)| Some(it.drain?.until)).min().filter(|it| *it != Timestamp::MAX)
    }

    /// A zone's region.
    pub fn region(&self, zone: Option<&str>) -> Option<&str> {
        self.zones.get(zone?)?.region.as_deref()
    }

    /// The zone with the narrowest range that has this address.
    pub fn zone_of(&self, ip: IpAddr) -> Option<&Arc<str>> {
        self.zone_of_range(ip.into())
    }

    /// The zone with the narrowest range that has all of these addresses.
    pub fn zone_of_range(&self, range: IpNet) -> Option<&Arc<str>> {
        let lengths = self.lengths.range(..=range.prefix_len());
        lengths.rev().find_map(|it| self.ranges.get(&IpNet::new(range.addr(), *it).ok()?.trunc()))
    }

    /// Gives each endpoint whose slice names no zone the zone of its address.
    pub fn infer_zones(&self, slice: &mut Slice) {
        for endpoint in &mut slice.endpoints {
            if endpoint.zone.is_none() || endpoint.is_zone_inferred {
                endpoint.zone = self.zone_of(endpoint.ip).cloned();
                endpoint.is_zone_inferred = endpoint.zone.is_some();
            }
        }
    }
}
