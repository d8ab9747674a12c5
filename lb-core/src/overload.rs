//! The cap on overload: how much of a zone's traffic stays there, and where the rest goes. Pure, and
//! the same on every node.

use std::{collections::BTreeMap, fmt, str::FromStr};

use anyhow::{Context, Result};

/// The Service annotation that holds an [`Overload`].
pub const ANNOTATION: &str = "zonelb/max-overload";

/// A zone that is exactly at its cap must not be rounded over it.
const NOISE: f64 = 1e-12;
const ONE: u32 = 1_000_000;
/// Beyond the number of endpoints that a Service has, a larger cap changes nothing.
const LARGEST: f64 = 4000.0;

/// The most that an endpoint may be given, in multiples of the mean. It is at least one, and is held
/// in millionths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overload(u32);

impl FromStr for Overload {
    type Err = anyhow::Error;

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is in range")]
    fn from_str(text: &str) -> Result<Self> {
        let times = text.trim().parse::<f64>().ok().filter(|it| it.is_finite() && *it >= 1.0);
        let times = times.context("expected a number of at least 1, such as 1.2")?;
        Ok(Self((times.min(LARGEST) * f64::from(ONE)).round() as u32))
    }
}

impl fmt::Display for Overload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.times().fmt(f)
    }
}

impl Overload {
    /// As a number.
    pub fn times(self) -> f64 {
        f64::from(self.0) / f64::from(ONE)
    }

    /// The share of the traffic of `zone` that each zone gets, or `None` if it all stays. Every zone
    /// keeps all that it can, so no routing within the cap crosses zones less. An excess fills the
    /// room in its own `region` before any other.
    pub fn divide<'a>(
        self,
        loads: &Loads<'a>,
        zone: &str,
        region: impl Fn(&str) -> Option<&'a str>,
    ) -> Option<BTreeMap<&'a str, f64>> {
        let (endpoints, demand) =
            (real(loads.endpoints.values().sum()), loads.demand.values().sum::<f64>());
        let capacity = |zone: &str| {
            real(loads.endpoints.get(zone).copied().unwrap_or(0)) * self.times() / endpoints
        };
        let wants = |zone: &str| loads.demand.get(zone).map_or(0.0, |it| it / demand);
        if capacity(zone) > 0.0 && wants(zone) <= capacity(zone) * (1.0 + NOISE) {
            return None;
        }
        let room =
            |zone: &str| Some(capacity(zone) - wants(zone)).filter(|it| *it > NOISE).unwrap_or(0.0);
        let mut by_region = BTreeMap::<&str, (f64, f64)>::new();
        for (zone, within) in loads.demand.keys().filter_map(|it| Some((it, region(it)?))) {
            by_region.entry(within).or_default().0 += (wants(zone) - capacity(zone)).max(0.0);
        }
        for (zone, within) in loads.endpoints.keys().filter_map(|it| Some((it, region(it)?))) {
            by_region.entry(within).or_default().1 += room(zone);
        }
        // A region's excess, and its room.
        let totals = |within: Option<&str>| {
            within.and_then(|it| by_region.get(it)).copied().unwrap_or_default()
        };
        let room_left = |zone: &str| {
            let (excess, regions) = totals(region(zone));
            if regions > 0.0 { room(zone) * (1.0 - excess / regions).max(0.0) } else { room(zone) }
        };
        let all_left: f64 = loads.endpoints.keys().map(|it| room_left(it)).sum();
        let (own_excess, own_room) = totals(region(zone));
        let stays_near = if own_room > 0.0 { (own_room / own_excess).min(1.0) } else { 0.0 };
        let kept = if capacity(zone) > 0.0 { capacity(zone) / wants(zone) } else { 0.0 };
        let share = |other: &'a str| {
            let near = if own_room > 0.0 && region(other) == region(zone) {
                room(other) / own_room
            } else {
                0.0
            };
            // With no room anywhere, there is no excess either, but for a zone that was given no weight.
            let far = if all_left > NOISE {
                room_left(other) / all_left
            } else {
                capacity(other) / self.times()
            };
            (
                other,
                (1.0 - kept) * (stays_near * near + (1.0 - stays_near) * far)
                    + if other == zone { kept } else { 0.0 },
            )
        };
        Some(loads.endpoints.keys().copied().map(share).filter(|(_, share)| *share > 0.0).collect())
    }
}

/// What the cap divides.
#[derive(Clone, Debug, Default)]
pub struct Loads<'a> {
    /// How many endpoints each zone has.
    pub endpoints: BTreeMap<&'a str, usize>,
    /// The weight of each zone's clients.
    pub demand: BTreeMap<&'a str, f64>,
}

/// A count, for arithmetic on shares.
#[expect(clippy::cast_precision_loss, reason = "no count comes near 2^52")]
pub const fn real(count: usize) -> f64 {
    count as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_is_a_finite_number_of_at_least_one() {
        for (text, shown) in [("1.2", "1.2"), (" 1 ", "1"), ("2.50", "2.5"), ("1e9", "4000")] {
            assert_eq!(text.parse::<Overload>().unwrap().to_string(), shown);
        }
        for text in ["", "0.99", "-2", "1,2", "120%", "1.2x", "NaN", "inf", "1e999"] {
            assert!(text.parse::<Overload>().is_err(), "{text}");
        }
    }
}
