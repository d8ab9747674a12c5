//! Keeps the Service tables equal to the cluster, one Service at a time.

mod ahead;
mod backlog;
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

use self::{
    backlog::Backlog,
    claims::Claims,
    frontends::{frontend_count, frontends},
    installed::{Installed, Leftovers, NoRoom},
};
pub use self::{
    installed::UdpChanges,
    plan::{Capacity, domain, range_key, service_id},
    shares::shares,
    store::{Entry, Key, Store},
};
use crate::{cluster::Cluster, model::ObjectName};

/// With more backends than this, a Service is written after the others.
const BIG: usize = 1000;

/// The one writer of the Service tables.
pub struct Tables<S> {
    installed: Installed<S>,
    claims: Claims,
    has_failover: bool,
    backlog: Backlog,
}

impl<S: Store> Tables<S> {
    /// Takes over whatever `store` holds. The first sync must name every Service of the cluster.
    pub fn adopt(store: S, now: Instant) -> Result<Self> {
        let installed = Installed::adopt(store, now)?;
        Ok(Self {
            backlog: Backlog { due: installed.services().cloned().collect(), ..Backlog::default() },
            installed,
            claims: Claims::default(),
            has_failover: false,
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
        if !self.backlog.due.is_empty() {
            self.installed.free_retired(now)?;
        }
        touched.append(&mut self.backlog.due);
        let capacity = self.installed.capacity();
        let rivals: Vec<_> = touched
            .iter()
            .flat_map(|name| {
                let service =
                    cluster.service(name).filter(|it| frontend_count(it) <= capacity.frontends);
                self.claims.update(name, service)
            })
            .collect();
        touched.extend(rivals);

        while !touched.is_empty() {
            let mut leftovers = Leftovers::default();
            // A big Service takes milliseconds to write, which the small ones need not wait for.
            let is_big = |name: &ObjectName| self.installed.size(name).backends > BIG;
            let (big, mut names): (Vec<_>, Vec<_>) = touched.into_iter().partition(is_big);
            names.extend(big);
            let (claims, has_failover) = (&self.claims, self.has_failover);
            let plan = |name: &_| plan::plan(cluster, name, claims, capacity, has_failover);
            ahead::plan_and_write(names, plan, |(plan, name)| {
                let outcome = match plan {
                    Some(plan) => self.installed.write(&name, plan, &mut leftovers)?,
                    None => Err(NoRoom::Ever),
                };
                self.backlog.note(cluster, name, outcome, capacity);
                Ok(())
            })?;
            // Nothing is deleted until all is written, so a frontend that changes hands has no gap.
            let made_room = self.installed.prune(leftovers, now)?;
            touched =
                if made_room { std::mem::take(&mut self.backlog.waiting) } else { BTreeSet::new() };
        }
        self.installed.free_retired(now)?;
        Ok(self.installed.take_udp_changes())
    }

    /// When [`Self::sync`] next has work of its own, if ever.
    pub fn next_due(&self) -> Option<Instant> {
        self.installed
            .next_retirement()
            .or_else(|| (!self.backlog.due.is_empty()).then(Instant::now))
    }

    /// The space that is in use.
    pub const fn used(&self) -> Capacity {
        self.installed.used()
    }

    /// How many Services do not fit.
    pub fn left_out(&self) -> usize {
        self.backlog.reported.len()
    }

    /// The Services that do not fit.
    pub const fn left_out_names(&self) -> &BTreeSet<ObjectName> {
        &self.backlog.reported
    }

    /// The Services whose entries are not as the cluster has them, for good or for a moment.
    pub fn behind(&self) -> impl Iterator<Item = &ObjectName> {
        self.backlog.reported.union(&self.backlog.due)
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
            .filter(|_| self.backlog.reported.contains(name) || self.backlog.due.contains(name))?;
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
