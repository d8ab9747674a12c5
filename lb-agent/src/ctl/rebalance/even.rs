//! `--even`: which connections make way, and the vacancies that their clients' next ones fill.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Result, ensure};
use lb_common::{Algorithm, Protocol, SECOND, ServiceBackend, ServiceId};
use lb_core::even::{Move, Pool};

use super::candidates::{Candidate, Patience};
use crate::kernel::datapath::{self, Maps};

/// A connection that has been silent for this long, and awaits no reply, is idle.
pub(super) const IDLE: Duration = Duration::from_secs(1);
/// How long after a reset its client's new connection is steered.
const STEERING: u64 = 60 * SECOND;

pub(super) fn expect_movable(maps: &Maps, service: ServiceId) -> Result<()> {
    let mut is_bound = false;
    maps.frontends.for_each(|_, it| {
        is_bound |= it.service == service
            && (it.affinity_seconds != 0 || it.algorithm == Algorithm::SOURCE_HASH);
    })?;
    ensure!(
        !is_bound,
        "its clients would return to the same backends, by session affinity or source-hash (leave out --even)"
    );
    Ok(())
}

/// The TCP connections, by the backends that they would choose among.
pub(super) fn pools(all: &[Candidate], patience: Patience) -> Result<Vec<Pool>> {
    let mut pools = BTreeMap::new();
    for it in all.iter().filter(|it| it.flow.connection.protocol() == Protocol::TCP) {
        let pool = pools
            .entry(it.set)
            .or_insert_with(|| Pool { shares: (*it.shares).clone(), ..Pool::default() });
        pool.held.entry(it.backend()).or_default()[usize::from(patience.is_idle(&it.flow)?)] += 1;
    }
    Ok(pools.into_values().collect())
}

/// The moves that have yet to be made, by the backend that they relieve.
pub(super) struct Orders(BTreeMap<SocketAddr, Vec<Move>>);

impl Orders {
    pub(super) fn new(moves: &[Move]) -> Self {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for it in moves {
            all.entry(it.from).or_default().push(*it);
        }
        Self(all)
    }

    /// A move that this connection could make.
    pub(super) fn find(&mut self, candidate: &Candidate) -> Option<&mut Move> {
        let mut moves = self.0.get_mut(&candidate.backend())?.iter_mut();
        moves.find(|it| it.count > 0 && candidate.shares.contains_key(&it.to))
    }

    /// Drops the moves that none of these could make, as others have closed by themselves.
    pub(super) fn keep_to<'a>(&mut self, candidates: impl Iterator<Item = &'a Candidate>) {
        let backends: BTreeSet<_> =
            candidates.filter(|it| self.find(it).is_some()).map(Candidate::backend).collect();
        self.0.retain(|from, _| backends.contains(from));
    }

    pub(super) fn left(&self) -> usize {
        self.0.values().flatten().map(|it| it.count).sum()
    }
}

/// Has this node's next connections to a Service go where the moves lead. One that closes again leaves
/// its vacancy to the next, so short ones use none up.
pub(super) fn leave_vacancies(maps: &Maps, service: ServiceId, moves: &[Move]) -> Result<()> {
    let (now, mut wanted) = (datapath::now()?, BTreeMap::new());
    for (other, until) in maps.evening.entries()? {
        if until + STEERING <= now {
            maps.evening.delete(&other)?;
        }
    }
    // It steers nothing until the first reset, but another Service's run must leave the vacancies alone.
    maps.evening.put(&service, &now)?;
    for (key, _) in maps.vacancies.entries()? {
        if key.service == service || maps.evening.get(&key.service)?.is_none() {
            maps.vacancies.delete(&key)?;
        }
    }
    for Move { to, count, .. } in moves {
        let sum: &mut u32 = wanted.entry(ServiceBackend::new(service, (*to).into())).or_default();
        *sum = sum.saturating_add((*count).try_into()?);
    }
    wanted.iter().try_for_each(|(key, count)| maps.vacancies.put(key, count))
}

pub(super) fn steer(maps: &Maps, service: ServiceId) -> Result<()> {
    maps.evening.put(&service, &(datapath::now()? + STEERING))
}
