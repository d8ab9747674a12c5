//! What selection takes into account beyond kube-proxy's rules, and what that has changed.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use lb_common::{Algorithm, PortInfo, Weighting};

pub use crate::tiers::{Tier, Tiers};
use crate::{
    demand::Demand,
    model::{SliceEndpoint, Viewpoint, is_local},
    overload::Overload,
    zone_config::{EMPTY, ZoneConfig},
};

/// The Service annotation that holds [`Tiers`].
pub const PREFER: &str = "zonelb/prefer";
/// The one that holds a [`Demand`].
pub const DEMAND: &str = "zonelb/demand";

/// The inputs of selection that kube-proxy does not have. By default there are none.
#[derive(Clone, Copy, Debug)]
pub struct Steering<'a> {
    /// The cap on an endpoint's load.
    pub cap: Option<Overload>,
    /// Where the clients are, for the cap.
    pub demand: Option<&'a Demand>,
    /// What takes the place of the hints.
    pub tiers: Option<&'a Tiers>,
    /// How a backend is picked among those that are selected.
    pub algorithm: Algorithm,
    /// How long a new endpoint's share takes to grow.
    pub slow_start: Option<Duration>,
    /// The weight of each endpoint that is in its slow start.
    pub warming: &'a BTreeMap<IpAddr, f64>,
    /// What this node has found out about the backends. Only `adaptive` goes by it.
    pub health: &'a Health,
    /// The zones.
    pub zone_config: &'a ZoneConfig,
}

/// What a node has found out about one Service's backends.
#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    /// The part of its share that each outlier keeps.
    pub weights: BTreeMap<SocketAddr, f64>,
    /// The share of the new TCP connections for the backends that would else get none.
    pub probes: f64,
}

impl Health {
    /// Where nothing is wrong. The probes give the preferred backends something to be compared with.
    pub const GOOD: Self = Self { weights: BTreeMap::new(), probes: 0.02 };
}

impl Default for Steering<'_> {
    fn default() -> Self {
        static WARM: BTreeMap<IpAddr, f64> = BTreeMap::new();
        static UNMEASURED: Health = Health { weights: BTreeMap::new(), probes: 0.0 };
        Self {
            cap: None,
            demand: None,
            tiers: None,
            algorithm: Algorithm::RANDOM,
            slow_start: None,
            warming: &WARM,
            health: &UNMEASURED,
            zone_config: &EMPTY,
        }
    }
}

/// The zone that an endpoint really is in.
pub fn zone_of<'a>(endpoint: &'a SliceEndpoint, here: Viewpoint<'a>) -> Option<&'a str> {
    endpoint.zone.as_deref().or(here.zone.filter(|_| is_local(endpoint, here)))
}

impl Steering<'_> {
    /// Whether an endpoint is in a drained zone.
    pub fn is_drained(&self, endpoint: &SliceEndpoint, here: Viewpoint<'_>) -> bool {
        zone_of(endpoint, here).is_some_and(|zone| self.zone_config.drained().contains(zone))
    }

    /// Whether an endpoint is that near.
    pub fn is_within(&self, tier: Tier, endpoint: &SliceEndpoint, here: Viewpoint<'_>) -> bool {
        let zone = zone_of(endpoint, here);
        match tier {
            Tier::Node => is_local(endpoint, here),
            Tier::Zone => is_local(endpoint, here) || zone.is_some() && zone == here.zone,
            Tier::Region => self
                .zone_config
                .region(zone)
                .is_some_and(|it| Some(it) == self.zone_config.region(here.zone)),
            Tier::All => true,
        }
    }

    /// Whether the Service lists this tier.
    pub fn prefers(&self, tier: Tier) -> bool {
        self.tiers.is_some_and(|it| it.0.contains(&tier))
    }
}

/// What a drain has done to a selection. The codes are pinned in the port table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detour {
    /// Nothing.
    #[default]
    None = 0,
    /// Endpoints that it would have had are left out.
    Taken = 1,
    /// It has no endpoints but those in drained zones, and keeps them.
    Impossible = 2,
}

/// What steering has done to a selection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Course {
    /// The first tier that has a ready endpoint, if the Service lists any.
    pub tier: Option<Tier>,
    /// What a drain has done.
    pub detour: Detour,
    /// Whether any backend is avoided, or is in its slow start.
    pub weighting: Weighting,
}

impl Course {
    /// For [`PortInfo::spare`].
    pub fn codes(self) -> [u8; 6] {
        let [low, high] = self.weighting.bits().to_le_bytes();
        [self.tier.map_or(0, |it| it as u8), self.detour as u8, low, high, 0, 0]
    }

    /// As the port table has it.
    pub fn of(info: &PortInfo) -> Self {
        Self {
            tier: [Tier::Node, Tier::Zone, Tier::Region, Tier::All]
                .into_iter()
                .find(|it| *it as u8 == info.spare[0]),
            detour: [Detour::Taken, Detour::Impossible]
                .into_iter()
                .find(|it| *it as u8 == info.spare[1])
                .unwrap_or_default(),
            weighting: Weighting::from_bits_truncate(u16::from_le_bytes([
                info.spare[2],
                info.spare[3],
            ])),
        }
    }

    /// The reason, for scripts and for people, where it is not that of the scope.
    pub const fn reason(self, is_capped: bool) -> Option<(&'static str, &'static str)> {
        Some(match (self.detour, self.tier) {
            _ if self.weighting.contains(Weighting::AVOIDED) => {
                ("outliers", "adaptive, and outliers are avoided")
            }
            (Detour::Taken, _) => ("zone_drain", "a drained zone is left out"),
            (Detour::Impossible, _) => ("only_drained", "only a drained zone has endpoints"),
            _ if self.weighting.contains(Weighting::WARMING) => {
                ("slow_start", "a new endpoint is in its slow start")
            }
            (Detour::None, None) => return None,
            _ if is_capped => return None,
            (_, Some(Tier::Node)) => ("prefer_node", "zonelb/prefer, and this node has one"),
            (_, Some(Tier::Zone)) => ("prefer_zone", "zonelb/prefer, and this zone has one"),
            (_, Some(Tier::Region)) => ("prefer_region", "zonelb/prefer, and this region has one"),
            (_, Some(Tier::All)) => ("prefer_none_near", "zonelb/prefer, and none is near"),
        })
    }
}
