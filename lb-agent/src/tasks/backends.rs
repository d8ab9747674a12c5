//! The thread that judges the backends by what the programs measure, and keeps the counts of their
//! open connections true.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{Algorithm, FrontendKey, Protocol, ServiceBackend, ServiceId, TcpState, Weighting};
use lb_core::{
    health::{Finding, Group},
    overload::real,
    steering::Health,
    tables::shares,
};
use log::warn;
use nix::time::ClockId;

use crate::kernel::{
    datapath::{self, Maps},
    flows,
    node::conntrack::Connection,
};

const TICK: Duration = Duration::from_secs(1);
/// Reading conntrack takes no more than one part in this many of a CPU.
const SHARE: u32 = 50;
/// How long the programs count by backend after somebody has asked for that.
const MEASURING: Duration = Duration::from_secs(30);

/// The backends that are compared: those of a Service with one port number, in IPv4 or not.
type GroupKey = (ServiceId, u16, bool);

fn group_of(backend: &ServiceBackend) -> GroupKey {
    let address = SocketAddr::from(backend.endpoint);
    (backend.service, address.port(), address.is_ipv4())
}

/// The health of each Service that has anything wrong with it.
pub(crate) type Healths = HashMap<ServiceId, Health>;

/// What this thread shares with the one that serves the metrics.
#[derive(Default)]
pub(crate) struct Backends {
    groups: Mutex<HashMap<GroupKey, Group>>,
    measured_at: Mutex<Option<Instant>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Backends {
    /// What is known of each backend that has lately been used.
    pub(crate) fn findings(&self) -> Vec<(ServiceBackend, Finding)> {
        let mut all = Vec::new();
        for ((service, ..), group) in &*lock(&self.groups) {
            all.extend(
                group
                    .findings()
                    .map(|(address, it)| (ServiceBackend::new(*service, address.into()), it)),
            );
        }
        all
    }

    /// Has the programs count each backend's bytes for a while, which costs a lookup for each packet.
    pub(crate) fn measure(&self, maps: &Maps) -> Result<()> {
        *lock(&self.measured_at) = Some(Instant::now());
        maps.measuring.put(&0, &1)
    }

    fn end_measuring(&self, maps: &Maps) -> Result<()> {
        let mut asked_at = lock(&self.measured_at);
        if asked_at.is_none_or(|at| at.elapsed() > MEASURING) && maps.measuring.get(&0)? != Some(0)
        {
            maps.measuring.put(&0, &0)?;
            maps.backend_bytes.clear()?;
            *asked_at = None;
        }
        Ok(())
    }

    /// Goes on from the shares that the last agent has left, so that a restart gives no outlier its own back.
    pub(crate) fn resume(&self, maps: &Maps) -> Result<Healths> {
        let (mut sets, mut weights) = (HashMap::new(), HashMap::new());
        maps.frontends.for_each(|_, it| {
            let own = [it.cluster, it.local].map(|set| (set.id, (it.service, set)));
            sets.extend(own.into_iter().filter(|_| it.algorithm == Algorithm::ADAPTIVE));
        })?;
        for (service, set) in sets.into_values() {
            let set = maps.set(set)?;
            let usual =
                real(set.iter().filter(|it| !it.weighting.contains(Weighting::SPARE)).count());
            let all = set.iter().zip(shares(&set));
            for (it, share) in all.filter(|it| it.0.weighting.contains(Weighting::AVOIDED)) {
                weights.insert(ServiceBackend::new(service, it.endpoint), (share * usual).min(1.0));
            }
        }
        let (mut groups, mut all) = (lock(&self.groups), Healths::new());
        maps.vitals.for_each(|key, vitals| {
            let (group, weight) = (groups.entry(group_of(key)), weights.get(key));
            group.or_default().resume(key.endpoint.into(), *vitals, weight.map_or(1.0, |it| *it));
        })?;
        for ((service, ..), group) in &*groups {
            group.add_to(all.entry(*service).or_insert(Health::GOOD));
        }
        Ok(all)
    }

    fn judge(&self, maps: &Maps) -> Result<Healths> {
        let mut read = HashMap::<GroupKey, Vec<_>>::new();
        maps.vitals.for_each(|key, vitals| {
            read.entry(group_of(key)).or_default().push((key.endpoint.into(), *vitals));
        })?;
        let (mut groups, mut all) = (lock(&self.groups), Healths::new());
        groups.retain(|key, _| read.contains_key(key));
        for (key @ (service, ..), backends) in read {
            let group = groups.entry(key).or_default();
            group.observe(backends);
            group.add_to(all.entry(service).or_insert(Health::GOOD));
            group
                .forgotten()
                .try_for_each(|it| maps.vitals.delete(&ServiceBackend::new(service, it.into())))?;
        }
        all.retain(|_, it| *it != Health::GOOD);
        Ok(all)
    }

    /// `recounts` says whether any Service goes by its connections. It runs until that sender has gone.
    pub(crate) fn run(&self, maps: &Maps, recounts: &Receiver<bool>, tell: impl Fn(Healths)) {
        let (mut told, mut due, mut recount_at, mut is_counting) =
            (None, Instant::now() + TICK, None, false);
        let complain = |error: anyhow::Error| {
            warn!("the backends' health and load may be out of date: {error:#}");
        };
        loop {
            match recounts.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(is_wanted) => (is_counting, recount_at) = (is_wanted, Some(Instant::now())),
                Err(RecvTimeoutError::Timeout) => {
                    due = Instant::now() + TICK;
                    match self.end_measuring(maps).and_then(|()| self.judge(maps)) {
                        Ok(all) if Some(&all) == told.as_ref() => {}
                        Ok(all) => {
                            told = Some(all.clone());
                            tell(all);
                        }
                        Err(error) => complain(error),
                    }
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let start = Instant::now();
            if recount_at.is_some_and(|at| at <= start) {
                let worked = || {
                    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
                };
                let before = worked();
                recount(maps).unwrap_or_else(complain);
                recount_at = is_counting.then(|| start + worked().saturating_sub(before) * SHARE);
            }
        }
    }
}

/// The programs miss the ends of connections that expire, and all of those that are older than their
/// Service's algorithm.
fn recount(maps: &Maps) -> Result<()> {
    let (before, now): (HashMap<_, _>, _) =
        (maps.loads.entries()?.into_iter().collect(), datapath::now()?);
    let mut open: HashMap<_, _> = before.keys().map(|it| (*it, 0_u32)).collect();
    let mut counted = HashSet::new();
    maps.frontends.for_each(|key, it| {
        counted.extend((it.algorithm == Algorithm::LEAST_CONNECTIONS).then_some(*key));
    })?;
    let is_wanted = |it: &Connection| {
        let (to, protocol) = (it.frontend(), it.protocol());
        let has = |addr| counted.contains(&FrontendKey::new(addr, to.port, protocol));
        (protocol != Protocol::TCP || it.state < TcpState::LAST_ACK)
            && (has(to.addr) || has(to.addr.unspecified()))
    };
    flows::for_each_wanted(maps, is_wanted, |flow| {
        if let Some(frontend) =
            flow.frontend.filter(|it| it.algorithm == Algorithm::LEAST_CONNECTIONS)
            && flow.is_open(now)
            && flow.opened_at() <= now
        {
            *open
                .entry(ServiceBackend::new(frontend.service, flow.connection.backend()))
                .or_default() += 1;
        }
        Ok(())
    })?;
    for (key, open) in open {
        // The programs have gone on counting meanwhile.
        let held = maps.loads.get(&key)?.unwrap_or(0);
        match open.wrapping_add(held.wrapping_sub(before.get(&key).copied().unwrap_or(0))) {
            0 => maps.loads.delete(&key)?,
            open if open != held => maps.loads.put(&key, &open)?,
            _ => {}
        }
    }
    Ok(())
}
