//! Smooths one Service's measured demand, and says when it has really changed.

use std::collections::BTreeMap;

use lb_core::demand::Demand;

/// Fewer connections than this say too little, and wait for more.
pub(super) const FEWEST: f64 = 50.0;
/// What each interval leaves of those before it.
const DECAY: f64 = 0.8;
/// How far the first interval after a move counts. If the next agrees, that counts alone.
const FIRST_STEP: f64 = 0.7;
/// No smaller change in a zone's share is worth a write.
const LEAST_CHANGE: f64 = 0.015;

/// Connections by zone.
pub(super) type Counts = BTreeMap<Box<str>, f64>;

fn total(counts: &Counts) -> f64 {
    counts.values().sum()
}

/// Whether some zone's share differs by more than chance would make of so many connections.
fn differs(one: &Counts, other: &Counts, connections: f64, deviations: f64) -> bool {
    let share = |counts: &Counts, zone| counts.get(zone).map_or(0.0, |it| it / total(counts));
    one.keys().chain(other.keys()).any(|zone| {
        let (a, b) = (share(one, zone), share(other, zone));
        let chance = (f64::midpoint(a, b) * (1.0 - f64::midpoint(a, b)) / connections).sqrt();
        (a - b).abs() > LEAST_CHANGE.max(deviations * chance)
    })
}

#[derive(Default)]
pub(super) struct Estimate {
    pending: Counts,
    history: Counts,
    has_moved: bool,
}

impl Estimate {
    /// Takes in an interval, and returns the weights to write in the place of `written`, if any.
    pub(super) fn add(&mut self, counts: Counts, written: Option<&Demand>) -> Option<Demand> {
        for (zone, count) in counts {
            *self.pending.entry(zone).or_default() += count.max(0.0);
        }
        let connections = Some(total(&self.pending)).filter(|it| *it >= FEWEST)?;
        let (new, is_first) = (std::mem::take(&mut self.pending), self.history.is_empty());
        let kept = if std::mem::take(&mut self.has_moved) || is_first {
            0.0
        } else if differs(&new, &self.history, connections, 4.0) {
            self.has_moved = true;
            connections * (1.0 - FIRST_STEP) / FIRST_STEP / total(&self.history)
        } else {
            DECAY
        };
        self.history.values_mut().for_each(|it| *it *= kept);
        for (zone, count) in new {
            *self.history.entry(zone).or_default() += count;
        }
        let written: Option<Counts> =
            written.map(|it| it.shares().map(|(zone, share)| (zone.into(), share)).collect());
        let all = total(&self.history);
        let weights = self
            .history
            .iter()
            .map(|(zone, count)| (zone.clone(), (1000.0 * count / all).round() / 10.0));
        let is_change = written
            .is_none_or(|it| differs(&self.history, &it, all, if kept == 0.0 { 1.0 } else { 3.0 }));
        Demand::new(weights.collect()).filter(|_| is_change)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of zone a that is in force after each interval.
    fn follow(intervals: &[[f64; 2]]) -> Vec<Option<f64>> {
        let (mut estimate, mut written) = (Estimate::default(), None);
        let mut step = |[a, b]: &[f64; 2]| {
            written = estimate
                .add([("a".into(), *a), ("b".into(), *b)].into(), written.as_ref())
                .or(written.take());
            written.as_ref().map(|it| (100.0 * it.share("a")).round())
        };
        intervals.iter().map(&mut step).collect()
    }

    #[test]
    fn noise_changes_nothing_and_a_move_is_followed_in_two_intervals() {
        let (here, there) = ([[800.0, 200.0], [780.0, 220.0], [825.0, 175.0]], [200.0, 800.0]);
        let shares = follow(&[&here[..], &here, &[there; 4]].concat());
        assert_eq!(shares, [80.0, 80.0, 80.0, 80.0, 80.0, 80.0, 38.0, 20.0, 20.0, 20.0].map(Some));
    }

    #[test]
    fn a_few_connections_wait_for_more() {
        assert_eq!(follow(&[[20.0, 0.0], [0.0, 20.0], [0.0, 40.0]]), [None, None, Some(25.0)]);
    }
}
