//! Keeps the tables that say what traffic counts for, and forgets the counts of Services that have gone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use lb_common::{FrontendKey, Headless, Name, ServiceId, Sieve, Target};
use lb_core::{cluster::Cluster, model::ObjectName, tables::service_id, targets::Targets};

use crate::kernel::datapath::{Maps, Table, TrafficMap};

pub struct Bookkeeper {
    traffic: TrafficMap,
    table: Table<FrontendKey, Target>,
    headless: Table<ServiceId, Headless>,
    zones: Table<u32, Name>,
    targets: Targets,
    /// The names of zones that have been written. None before the first update.
    written: Option<BTreeMap<u32, Name>>,
}

impl Bookkeeper {
    pub fn new(maps: &Maps) -> Result<Self> {
        let missing = "a table for counting is not pinned";
        Ok(Self {
            traffic: maps.traffic()?,
            table: maps.targets()?.context(missing)?,
            headless: maps.headless()?.context(missing)?,
            zones: maps.zones()?.context(missing)?,
            targets: Targets::default(),
            written: None,
        })
    }

    /// The first time, `touched` must have every Service.
    pub fn update(
        &mut self,
        maps: &Maps,
        cluster: &Cluster,
        touched: &BTreeSet<ObjectName>,
    ) -> Result<()> {
        let mut gone = Vec::new();
        for name in touched {
            let (id, listed) = (service_id(name), cluster.service(name));
            gone.extend(listed.is_none().then_some(id));
            if listed.is_some_and(lb_core::model::Service::is_headless) {
                self.headless.put(
                    &id,
                    &Headless {
                        namespace: Name::new(&name.namespace),
                        service: Name::new(&name.name),
                    },
                )?;
            } else {
                self.headless.delete(&id)?;
            }
            for (key, target) in self.targets.update(cluster, name) {
                target.map_or_else(
                    || self.table.delete(&key),
                    |it| {
                        maps.admit(Sieve::for_endpoint(&key.endpoint()))
                            .and_then(|()| self.table.put(&key, &it))
                    },
                )?;
            }
        }
        if self.written.is_none() {
            gone = self.clear_leftovers(cluster, touched)?;
        }
        self.traffic.forget_all(gone)?;
        let zones = self.targets.zones().iter().map(|(code, name)| (u32::from(*code), &**name));
        let own = cluster.viewpoint().zone.map(|zone| (Maps::OWN_ZONE, zone));
        let zones = zones.chain(own).map(|(code, name)| (code, Name::new(name))).collect();
        if self.written.as_ref() != Some(&zones) {
            self.zones.replace_all(&zones)?;
            self.written = Some(zones);
        }
        Ok(())
    }

    /// Deletes what an earlier agent has written for Services that have gone, and returns those.
    fn clear_leftovers(
        &self,
        cluster: &Cluster,
        all: &BTreeSet<ObjectName>,
    ) -> Result<Vec<ServiceId>> {
        let mut stale = Vec::new();
        self.table.for_each(|key, _| {
            stale.extend((!self.targets.entries(key.addr).contains_key(key)).then_some(*key));
        })?;
        stale.iter().try_for_each(|key| self.table.delete(key))?;
        let mut gone: BTreeSet<_> = self.traffic.read()?.into_keys().collect();
        self.headless.for_each(|id, _| _ = gone.insert(*id))?;
        for name in all.iter().filter(|name| cluster.service(name).is_some()) {
            gone.remove(&service_id(name));
        }
        gone.iter().try_for_each(|id| self.headless.delete(id))?;
        Ok(gone.into_iter().collect())
    }
}
