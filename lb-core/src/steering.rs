//! What selection takes into account beyond kube-proxy's rules, and what that has changed.

use lb_common::PortInfo;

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
    /// The zones.
    pub zone_config: &'a ZoneConfig,
}

impl Default for Steering<'_> {
    fn default() -> Self {
        Self { cap: None, demand: None, tiers: None, zone_config: &EMPTY }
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
}

impl Course {
    /// For [`PortInfo::spare`].
    pub fn codes(self) -> [u8; 6] {
        [self.tier.map_or(0, |it| it as u8), self.detour as u8, 0, 0, 0, 0]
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
        }
    }

    /// The reason, for scripts and for people, where it is not that of the scope.
    pub const fn reason(self, is_capped: bool) -> Option<(&'static str, &'static str)> {
        Some(match (self.detour, self.tier) {
            (Detour::Taken, _) => ("zone_drain", "a drained zone is left out"),
            (Detour::Impossible, _) => ("only_drained", "only a drained zone has endpoints"),
            (Detour::None, None) => return None,
            _ if is_capped => return None,
            (_, Some(Tier::Node)) => ("prefer_node", "zonelb/prefer, and this node has one"),
            (_, Some(Tier::Zone)) => ("prefer_zone", "zonelb/prefer, and this zone has one"),
            (_, Some(Tier::Region)) => ("prefer_region", "zonelb/prefer, and this region has one"),
            (_, Some(Tier::All)) => ("prefer_none_near", "zonelb/prefer, and none is near"),
        })
    }
}
