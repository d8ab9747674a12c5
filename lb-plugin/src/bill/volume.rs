//! Bytes, or bytes a second, by their class.

use std::ops::AddAssign;

use lb_core::traffic_stats::Nearness;
use serde::Serialize;

/// In both directions. Each byte is in one class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(super) struct Volume {
    pub cross_zone: f64,
    pub same_zone: f64,
    pub same_node: f64,
    pub unknown: f64,
    pub cross_region: f64,
    pub internet: f64,
    /// The part that leaves for the internet, also through a NAT gateway in another zone.
    #[serde(skip)]
    pub sent_to_internet: f64,
}

impl Volume {
    pub(super) fn new(class: Nearness, bytes: f64) -> Self {
        let mut volume = Self::default();
        *volume.class(class) = bytes;
        volume
    }

    const fn class(&mut self, class: Nearness) -> &mut f64 {
        match class {
            Nearness::CrossZone => &mut self.cross_zone,
            Nearness::SameZone => &mut self.same_zone,
            Nearness::SameNode => &mut self.same_node,
            Nearness::Unknown => &mut self.unknown,
            Nearness::CrossRegion => &mut self.cross_region,
            Nearness::Internet => &mut self.internet,
        }
    }

    pub(super) const fn of(mut self, class: Nearness) -> f64 {
        *self.class(class)
    }

    pub(super) fn total(self) -> f64 {
        self.far() + self.same_zone + self.same_node + self.unknown
    }

    /// What is known to leave its zone.
    pub(super) fn far(self) -> f64 {
        self.cross_zone + self.cross_region + self.internet
    }

    /// What crosses zones comes first.
    pub(super) fn order(self, other: Self) -> std::cmp::Ordering {
        let rank = |it: Self| [it.cross_zone, it.far(), it.total()];
        rank(other).partial_cmp(&rank(self)).unwrap_or(std::cmp::Ordering::Equal)
    }
}

impl AddAssign for Volume {
    fn add_assign(&mut self, more: Self) {
        self.cross_zone += more.cross_zone;
        self.same_zone += more.same_zone;
        self.same_node += more.same_node;
        self.unknown += more.unknown;
        self.cross_region += more.cross_region;
        self.internet += more.internet;
        self.sent_to_internet += more.sent_to_internet;
    }
}

impl std::iter::Sum for Volume {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |mut sum, it| {
            sum += it;
            sum
        })
    }
}
