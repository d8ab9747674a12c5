//! How a Service's clients are spread over the zones.

use std::{collections::BTreeMap, fmt, str::FromStr};

use anyhow::{Context, Result, ensure};

use crate::{overload::real, text::excerpt};

/// More than any cluster has. Each is looked at for every port on every change.
const MOST_ZONES: usize = 100;
const HEAVIEST: f64 = 1e18;

/// A weight for each zone that has clients. Some are above zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Demand(BTreeMap<Box<str>, f64>);

// No weight is NaN.
impl Eq for Demand {}

impl FromStr for Demand {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut weights = BTreeMap::new();
        for part in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            let pair = part
                .split_once('=')
                .map(|(zone, weight)| (zone.trim(), weight.trim().parse::<f64>()));
            let pair = pair.and_then(|(zone, weight)| Some((zone, weight.ok()?)));
            let (zone, weight) = pair
                .filter(|(zone, weight)| !zone.is_empty() && (0.0..=HEAVIEST).contains(weight))
                .context("expected zones and their weights, such as a=4,b=1,c=1")?;
            let is_first = weights.insert(zone.into(), weight).is_none();
            ensure!(is_first, "zone {:?} has two weights", excerpt(zone));
            ensure!(weights.len() <= MOST_ZONES, "it names more than {MOST_ZONES} zones");
        }
        Self::new(weights).context("no zone has a weight above zero")
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> =
            self.0.iter().map(|(zone, weight)| format!("{zone}={weight}")).collect();
        f.write_str(&parts.join(","))
    }
}

impl Demand {
    /// None unless a weight is above zero.
    pub fn new(mut weights: BTreeMap<Box<str>, f64>) -> Option<Self> {
        weights.retain(|_, weight| (0.0..=HEAVIEST).contains(weight));
        weights.values().any(|weight| *weight > 0.0).then_some(Self(weights))
    }

    /// Each zone that is named, with its share of all demand.
    pub fn shares(&self) -> impl Iterator<Item = (&str, f64)> + Clone {
        let all: f64 = self.0.values().sum();
        self.0.iter().map(move |(zone, weight)| (&**zone, weight / all))
    }

    /// The same in whole percent, which makes nothing of a stray packet.
    #[must_use]
    pub fn in_percent(&self) -> Self {
        Self::new(
            self.shares().map(|(zone, share)| (zone.into(), (100.0 * share).round())).collect(),
        )
        .unwrap_or_else(|| self.clone())
    }

    /// One zone's share.
    pub fn share(&self, zone: &str) -> f64 {
        self.shares().find(|(name, _)| *name == zone).map_or(0.0, |(_, share)| share)
    }

    /// Whether no other spread of `all` replicas is worth moving them for, given the `count` in each zone.
    pub fn is_met_by(&self, all: usize, count: impl Fn(&str) -> usize) -> bool {
        /// It is worth it if the busiest has more than this many times the load that it need have.
        const NEAR_ENOUGH: f64 = 1.1;
        let hottest = |count: &dyn Fn(&str) -> usize| {
            let busy = self.shares().filter(|it| it.1 > 0.0);
            busy.map(|(zone, share)| share / real(count(zone))).fold(0.0, f64::max)
        };
        let best = self.replicas(all);
        hottest(&count) <= NEAR_ENOUGH * hottest(&|zone| best.get(zone).copied().unwrap_or(0))
    }

    /// How to spread so many replicas, so that the busiest has least to do if all traffic stays in
    /// its zone. Each zone with clients gets one, even if that takes more replicas.
    pub fn replicas(&self, count: usize) -> BTreeMap<&str, usize> {
        let mut zones: Vec<_> = self
            .shares()
            .filter(|(_, share)| *share > 0.0)
            .map(|(zone, share)| (zone, share, 1))
            .collect();
        for _ in zones.len()..count {
            let busiest = zones
                .iter_mut()
                .rev()
                .max_by(|a, b| (a.1 / real(a.2)).total_cmp(&(b.1 / real(b.2))));
            if let Some(zone) = busiest {
                zone.2 += 1;
            }
        }
        zones.into_iter().map(|(zone, _, replicas)| (zone, replicas)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_read_with_any_spaces_and_bad_ones_are_refused() {
        let demand: Demand = " a = 4, b=1,\nc=1.0,d=0,".parse().unwrap();
        assert_eq!(demand.to_string(), "a=4,b=1,c=1,d=0");
        assert_eq!(demand.replicas(6), [("a", 4), ("b", 1), ("c", 1)].into());
        assert_eq!(demand.replicas(1).len(), 3);
        for text in ["", "a", "a=", "=1", "a=-1", "a=NaN", "a=inf", "a=0", "a=1,a=2", "a=1;b=2"] {
            assert!(text.parse::<Demand>().is_err(), "{text}");
        }
    }
}
