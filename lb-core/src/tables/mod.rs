//! Keeps the Service tables equal to the cluster, one Service at a time.

mod claims;
mod frontends;
mod installed;
mod plan;
mod shares;
mod store;

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    time::Instant,
};

use anyhow::Result;
use log::{info, warn};

use self::{
    claims::Claims,
    frontends::{frontend_count, frontends},
    installed::{Installed, Leftovers, NoRoom},
};
pub use self::{
    installed::UdpChanges,
    plan::{Capacity, domain, range_key, service_id},
    shares::shares,
    store::{Entry, Key, SharedStore, Store},
};
use crate::{cluster::Cluster, model::ObjectName};

/// With more backends than this, a Service is written after the others.
const BIG: usize = 1000;

/// The one writer of the Service tables.
pub struct Tables<S> {
    installed: Installed<S>,
    claims: Claims,
    has_failover: bool,
    /// Services to look at again in the next sync, touched or not.
    due: BTreeSet<ObjectName>,
    /// Services that do not fit until another one shrinks or goes.
    waiting: BTreeSet<ObjectName>,
    /// Services that have been reported as not fitting.
    reported: BTreeSet<ObjectName>,
}

impl<S: Store> Tables<S> {
    /// Takes over whatever `store` holds. The first sync must name every Service of the cluster.
    pub fn adopt(store: S, now: Instant) -> Result<Self> {
        let installed = Installed::adopt(store, now)?;
        Ok(Self {
            due: installed.services().cloned().collect(),
            installed,
            claims: Claims::default(),
            has_failover: false,
            waiting: BTreeSet::new(),
            reported: BTreeSet::new(),
        })
    }

    /// With this on, TCP and UDP ports list the backends outside their scope too, for failover.
    #[must_use]
    pub fn with_failover(self, has_failover: bool) -> Self {
        Self { has_failover, ..self }
    }

    /// Brings the `touched` Services up to date. After an error, adopt the store again.
    pub fn sync(
        &mut self,
        cluster: &Cluster,
        mut touched: BTreeSet<ObjectName>,
        now: Instant,
    ) -> Result<UdpChanges> {
        // Freeing takes time, so it goes first only if a Service is waiting for the room.
        if !self.due.is_empty() {
            self.installed.free_retired(now)?;
        }
        touched.append(&mut self.due);
        let limit = self.installed.capacity().frontends;
        let rivals: Vec<_> = touched
            .iter()
            .flat_map(|name| {
                let service = cluster.service(name).filter(|it| frontend_count(it) <= limit);
                self.claims.update(name, service)
            })
            .collect();
        touched.extend(rivals);

        while !touched.is_empty() {
            let mut leftovers = Leftovers::default();
            // A big Service takes milliseconds to write, which the small ones need not wait for.
            let is_big = |name: &ObjectName| self.installed.size(name).backends > BIG;
            let (big, small): (Vec<_>, Vec<_>) = touched.into_iter().partition(is_big);
            for name in small.into_iter().chain(big) {
                self.program(cluster, name, &mut leftovers)?;
            }
            // Nothing is deleted until all is written, so a frontend that changes hands has no gap.
            let made_room = self.installed.prune(leftovers, now)?;
            touched = if made_room { std::mem::take(&mut self.waiting) } else { BTreeSet::new() };
        }
        self.installed.free_retired(now)?;
        Ok(self.installed.take_udp_changes())
    }

    fn program(
        &mut self,
        cluster: &Cluster,
        name: ObjectName,
        leftovers: &mut Leftovers,
    ) -> Result<()> {
        self.waiting.remove(&name);
        let capacity = self.installed.capacity();
        let outcome = match plan::plan(cluster, &name, &self.claims, capacity, self.has_failover) {
            Some(plan) => self.installed.write(&name, plan, leftovers)?,
            None => Err(NoRoom::Ever),
        };
        match outcome {
            Ok(()) => {
                if self.reported.remove(&name) && cluster.service(&name).is_some() {
                    info!("Service {name} fits now and is programmed");
                }
            }
            Err(NoRoom::UntilRetiredSetsGo) => {
                self.due.insert(name);
            }
            Err(room) => {
                if self.reported.insert(name.clone()) {
                    let Capacity { frontends, backends } = capacity;
                    warn!(
                        "Service {name} does not fit in the tables and is left as it was until \
                         there is room (raise --max-frontends from {frontends} or --max-backends \
                         from {backends})"
                    );
                }
                if room == NoRoom::Now {
                    self.waiting.insert(name);
                }
            }
        }
        Ok(())
    }

    /// When [`Self::sync`] next has work of its own, if ever.
    pub fn next_due(&self) -> Option<Instant> {
        self.installed.next_retirement().or_else(|| (!self.due.is_empty()).then(Instant::now))
    }

    /// The space that is in use.
    pub const fn used(&self) -> Capacity {
        self.installed.used()
    }

    /// How many Services do not fit.
    pub fn left_out(&self) -> usize {
        self.reported.len()
    }

    /// The Services that do not fit.
    pub const fn left_out_names(&self) -> &BTreeSet<ObjectName> {
        &self.reported
    }

    /// The Services whose entries are not as the cluster has them, for good or for a moment.
    pub fn behind(&self) -> impl Iterator<Item = &ObjectName> {
        self.reported.union(&self.due)
    }

    /// For one that is [`Self::behind`], the addresses of the backends that it has all the same.
    /// While any of its frontends is missing, none counts.
    pub(crate) fn stale_backends(
        &self,
        cluster: &Cluster,
        name: &ObjectName,
    ) -> Option<HashSet<IpAddr>> {
        let service = cluster
            .service(name)
            .filter(|_| self.reported.contains(name) || self.due.contains(name))?;
        let is_whole = service.cluster_ips.iter().all(|ip| {
            let mut wanted = service.ports.iter().flat_map(|port| frontends(service, port, *ip));
            wanted.all(|(key, _)| self.installed.has_frontend(&key))
        });
        let backends = self.installed.backends(name).filter(|_| is_whole);
        Some(backends.map(|backend| backend.endpoint.addr.into()).collect())
    }

    /// The store that it writes to.
    pub const fn store(&self) -> &S {
        self.installed.store()
    }
}
