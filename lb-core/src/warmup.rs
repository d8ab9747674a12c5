//! Slow start: since when each of a Service's endpoints has been ready, and its weight by that.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use crate::model::Family;

const FIRST_WEIGHT: f64 = 0.1;
/// In so many steps it grows, each of which rewrites the backend set.
const STEPS: u32 = 18;

/// The endpoints of one Service. Times count from any fixed moment.
#[derive(Clone, Debug, Default)]
pub struct Warmup {
    ready: BTreeSet<IpAddr>,
    /// When each became ready, while it is warming up.
    pub began: BTreeMap<IpAddr, Duration>,
    /// The families in which it has ever had one.
    families: BTreeSet<Family>,
}

impl Warmup {
    /// Those that are `ready` when a Service is first seen are warm, unless they have `begun` under an earlier agent.
    pub fn new(ready: BTreeSet<IpAddr>, mut begun: BTreeMap<IpAddr, Duration>) -> Self {
        begun.retain(|it, _| ready.contains(it));
        Self { families: ready.iter().copied().map(Family::of).collect(), ready, began: begun }
    }

    /// Takes in which are ready now. The Service's first ones have nobody to spare them, and are warm.
    pub fn follow(&mut self, ready: BTreeSet<IpAddr>, now: Duration) {
        self.began.retain(|it, _| ready.contains(it));
        let new =
            ready.difference(&self.ready).filter(|it| self.families.contains(&Family::of(**it)));
        self.began.extend(new.map(|it| (*it, now)));
        self.families.extend(ready.iter().copied().map(Family::of));
        self.ready = ready;
    }

    /// The weight of each that is not yet warm, and how long that holds.
    pub fn weights(
        &mut self,
        length: Duration,
        now: Duration,
    ) -> (BTreeMap<IpAddr, f64>, Option<Duration>) {
        self.began.retain(|_, began| now.saturating_sub(*began) < length);
        let weight = |began: Duration| {
            let steps =
                (now.saturating_sub(began).div_duration_f64(length) * f64::from(STEPS)).floor();
            FIRST_WEIGHT + (1.0 - FIRST_WEIGHT) * steps / f64::from(STEPS)
        };
        let step = (length / STEPS).max(Duration::from_millis(100));
        let last = self.began.values().map(|it| (*it + length).saturating_sub(now)).min();
        (
            self.began.iter().map(|(it, began)| (*it, weight(*began))).collect(),
            last.map(|it| it.min(step)),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_endpoint_grows_from_a_tenth_and_a_restart_does_not_begin_again() {
        let ([old, new], at) = ([1, 2].map(|it| IpAddr::from([10, 0, 0, it])), Duration::from_secs);
        let mut warmup = Warmup::default();
        warmup.follow([old].into(), at(99));
        assert_eq!(warmup.weights(at(60), at(100)), (BTreeMap::new(), None));
        warmup.follow([old, new].into(), at(100));
        assert_eq!(warmup.weights(at(60), at(100)).0, [(new, 0.1)].into());
        let mut warmup = Warmup::new([old, new].into(), warmup.began);
        assert!((warmup.weights(at(60), at(130)).0[&new] - 0.55).abs() < 1e-9);
        assert_eq!(warmup.weights(at(60), at(160)), (BTreeMap::new(), None));
    }
}
