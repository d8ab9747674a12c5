//! Which connections to move, so that each backend carries its share of a Service's.

use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::overload::real;

/// Keeps two backends that differ by exactly one connection from swapping it.
const NOISE: f64 = 1e-6;

/// A node's connections that chose, or would choose, among the same backends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    /// Each backend's share of such new connections.
    pub shares: BTreeMap<SocketAddr, f64>,
    /// How many busy and how many idle ones each backend has.
    pub held: BTreeMap<SocketAddr, [usize; 2]>,
}

/// So many connections go from one backend to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    /// Where they are.
    pub from: SocketAddr,
    /// Where they are to land.
    pub to: SocketAddr,
    /// How many.
    pub count: usize,
}

struct Planner<'a> {
    pools: &'a [Pool],
    /// How many connections each backend has beyond its share.
    excess: BTreeMap<SocketAddr, f64>,
    moves: Vec<BTreeMap<(SocketAddr, SocketAddr), usize>>,
}

impl Planner<'_> {
    /// Moves one connection to its pool's shortest backend, if that is shorter by more than `margin`.
    fn move_one(&mut self, pool: usize, from: SocketAddr, margin: f64) -> bool {
        let others = self.pools[pool].shares.keys().filter(|it| **it != from);
        let shortest = others.min_by(|a, b| self.excess[*a].total_cmp(&self.excess[*b]));
        let Some(&to) = shortest.filter(|to| self.excess[&from] - self.excess[*to] > margin) else {
            return false;
        };
        *self.excess.entry(from).or_default() -= 1.0;
        *self.excess.entry(to).or_default() += 1.0;
        *self.moves[pool].entry((from, to)).or_default() += 1;
        true
    }
}

/// The moves for each pool. A connection to a backend that its pool would not choose always moves.
/// Any other does only if that makes the whole more even, and the idle ones go first.
pub fn plan(pools: &[Pool]) -> Vec<Vec<Move>> {
    let mut planner =
        Planner { pools, excess: BTreeMap::new(), moves: vec![BTreeMap::new(); pools.len()] };
    for pool in pools {
        let (all, whole) =
            (real(pool.held.values().flatten().sum()), pool.shares.values().sum::<f64>());
        let due = pool.shares.iter().map(|(backend, share)| (backend, -all * share / whole));
        let held = pool.held.iter().map(|(backend, counts)| (backend, real(counts.iter().sum())));
        for (backend, count) in due.chain(held) {
            *planner.excess.entry(*backend).or_default() += count;
        }
    }
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for (kind, (number, pool)) in
        [0, 1].into_iter().flat_map(|kind| pools.iter().enumerate().map(move |it| (kind, it)))
    {
        for (&backend, counts) in pool.held.iter().filter(|it| it.1[kind] > 0) {
            if pool.shares.contains_key(&backend) {
                holders.entry(backend).or_default().push((number, counts[kind]));
            } else {
                (0..counts[kind])
                    .for_each(|_| _ = planner.move_one(number, backend, f64::NEG_INFINITY));
            }
        }
    }
    loop {
        let fullest =
            holders.iter_mut().max_by(|a, b| planner.excess[a.0].total_cmp(&planner.excess[b.0]));
        let Some((&from, left)) = fullest else { break };
        match left.pop() {
            Some((pool, count)) if planner.move_one(pool, from, 1.0 + NOISE) => {
                left.extend((count > 1).then_some((pool, count - 1)));
            }
            Some(_) => {}
            None => _ = holders.remove(&from),
        }
    }
    let listed = |moves: BTreeMap<_, _>| {
        moves.into_iter().map(|((from, to), count)| Move { from, to, count }).collect()
    };
    planner.moves.into_iter().map(listed).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn backend(number: u8) -> SocketAddr {
        ([10, 0, 0, number], 80).into()
    }

    fn pool(backends: u8, held: &[(u8, [usize; 2])]) -> Pool {
        Pool {
            shares: (0..backends).map(|it| (backend(it), 1.0 / f64::from(backends))).collect(),
            held: held.iter().map(|(number, counts)| (backend(*number), *counts)).collect(),
        }
    }

    #[test]
    fn nodes_with_one_connection_each_are_evened_out_together_and_the_idle_ones_move() {
        let pools = [[0, 1], [1, 0], [0, 1]].map(|counts| pool(3, &[(0, counts)]));
        assert_eq!(plan(&pools[..1]), [[]]);
        let to = |number| vec![Move { from: backend(0), to: backend(number), count: 1 }];
        assert_eq!(plan(&pools), [to(2), vec![], to(1)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(24), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_backends_end_within_one_of_each_other_and_none_both_loses_and_gains(
            backends in 1..6_u8,
            held in prop::collection::vec((0..6_u8, [0..20_usize, 0..20_usize]), 0..8),
        ) {
            let pools: Vec<_> = held.iter().map(|it| pool(backends, &[*it])).collect();
            let (moves, mut counts) = (plan(&pools).concat(), BTreeMap::<_, usize>::new());
            for (number, held) in &held {
                *counts.entry(backend(*number)).or_default() += held.iter().sum::<usize>();
            }
            for it in &moves {
                *counts.entry(it.from).or_default() -= it.count;
                *counts.entry(it.to).or_default() += it.count;
                prop_assert!(moves.iter().all(|other| other.to != it.from));
            }
            let ends: Vec<_> = (0..backends).map(|it| counts.remove(&backend(it)).unwrap_or(0)).collect();
            prop_assert!(ends.iter().max().unwrap() - ends.iter().min().unwrap() <= 1);
            prop_assert!(counts.values().all(|it| *it == 0));
        }
    }
}
