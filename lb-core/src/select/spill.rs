//! Applies the cap to a selection.

use std::collections::BTreeMap;

use super::served_zone;
use crate::{
    model::{Candidate, SliceEndpoint, Viewpoint},
    overload::{Loads, real},
    steering::{Steering, Tier},
};

/// What the cap divides the endpoints and the clients into.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unit {
    HintedZone,
    Zone,
    Region,
}

/// The endpoints of a port, for the cap.
pub(super) struct Spill<'a, 's> {
    pub steering: &'s Steering<'s>,
    /// Those that are ready.
    pub ready: &'s [Candidate<'a>],
    /// Those of them that no drain has taken.
    pub usable: &'s [Candidate<'a>],
    /// Those that the node would use without a cap.
    pub near: &'s [Candidate<'a>],
}

impl<'a: 's, 's> Spill<'a, 's> {
    fn unit(&self) -> Option<Unit> {
        match self.steering.tiers {
            None => Some(Unit::HintedZone),
            Some(tiers) => tiers.0.iter().find_map(|tier| match tier {
                Tier::Zone => Some(Unit::Zone),
                Tier::Region => Some(Unit::Region),
                Tier::Node | Tier::All => None,
            }),
        }
    }

    /// The backends and their shares, if the cap has any say for a node in this zone.
    pub(super) fn shares(&self, here: Viewpoint<'s>) -> Option<(Vec<Candidate<'a>>, Vec<f64>)> {
        let (Steering { cap, demand, zone_config, .. }, unit) = (*self.steering, self.unit()?);
        let of_zone = |zone: &'s str| {
            if unit == Unit::Region { zone_config.region(Some(zone)) } else { Some(zone) }
        };
        let zone_of = |it: &'a SliceEndpoint| {
            if unit == Unit::HintedZone { served_zone(it) } else { it.zone.as_deref() }
        };
        let unit_of = |it: &Candidate<'a>| of_zone(zone_of(it.endpoint)?);
        let (cap, own, mut loads) = (cap?, of_zone(here.zone?)?, Loads::default());
        for candidate in self.usable {
            *loads.endpoints.entry(unit_of(candidate)?).or_default() += 1;
        }
        // A drained zone's clients are still there.
        let equal: BTreeMap<_, _> =
            self.ready.iter().filter_map(|it| Some((zone_of(it.endpoint)?, 1.0))).collect();
        for (zone, weight) in demand.map_or(equal, |it| it.shares().collect()) {
            *loads.demand.entry(of_zone(zone).unwrap_or(zone)).or_default() += weight;
        }
        if demand.is_none() && !loads.demand.contains_key(own) {
            return None;
        }
        let stays_in_region = unit == Unit::Zone && self.steering.prefers(Tier::Region);
        let split = cap.divide(&loads, own, |zone| {
            zone_config.region(Some(zone)).filter(|_| stays_in_region)
        })?;
        let is_near =
            |it: &Candidate| self.near.binary_search_by_key(&it.address, |it| it.address).is_ok();
        let share = |candidate: &Candidate<'a>| {
            let kept =
                split.get(own).filter(|_| is_near(candidate)).map(|it| it / real(self.near.len()));
            let other = unit_of(candidate).filter(|other| *other != own);
            let spilt =
                other.and_then(|other| Some(split.get(other)? / real(loads.endpoints[other])));
            Some((*candidate, kept.unwrap_or(0.0) + spilt.unwrap_or(0.0)))
                .filter(|(_, share)| *share > 0.0)
        };
        Some(self.usable.iter().filter_map(share).unzip())
    }
}
