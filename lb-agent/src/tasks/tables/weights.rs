//! Gives the cluster's picture the weights of slow start and of the backends' health.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::mpsc::Sender,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{Algorithm, Endpoint, Port, ServiceBackend, ServiceId};
use lb_core::{
    cluster::Cluster, model::ObjectName, steering::Steering, tables::service_id, warmup::Warmup,
};
use log::warn;

use crate::{
    kernel::datapath::{self, Maps},
    tasks::backends::Healths,
};

type Begun = BTreeMap<IpAddr, Duration>;

pub(super) struct Weigher {
    warmups: HashMap<ObjectName, Warmup>,
    /// What an earlier agent has left, until the first sync.
    inherited: Option<HashMap<ServiceId, Begun>>,
    /// What the map has of that.
    written: BTreeMap<ServiceBackend, u64>,
    adaptive: HashMap<ObjectName, ServiceId>,
    healths: Healths,
    /// The Services that go by their connections, and who is told when there are new ones.
    counted: BTreeSet<ObjectName>,
    recount: Sender<bool>,
    is_recount_due: bool,
    /// When the weights next change.
    pub due: Option<Instant>,
}

impl Weigher {
    pub(super) fn new(maps: &Maps, recount: Sender<bool>) -> Result<Self> {
        let (written, mut inherited): (BTreeMap<_, _>, HashMap<_, Begun>) =
            (maps.warming.entries()?.into_iter().collect(), HashMap::new());
        for (key, began) in &written {
            inherited
                .entry(key.service)
                .or_default()
                .insert(key.endpoint.addr.into(), Duration::from_nanos(*began));
        }
        let (warmups, adaptive, healths, counted) = Default::default();
        Ok(Self {
            warmups,
            inherited: Some(inherited),
            written,
            adaptive,
            healths,
            counted,
            recount,
            is_recount_due: false,
            due: None,
        })
    }

    pub(super) fn hear(&mut self, healths: Healths) {
        self.healths = healths;
        if !self.adaptive.is_empty() {
            self.due = Some(Instant::now());
        }
    }

    /// Follows the Services that have been touched, and touches those whose weights have changed.
    pub(super) fn step(&mut self, cluster: &mut Cluster, maps: &Maps) -> Result<()> {
        let (now, counted) = (Duration::from_nanos(datapath::now()?), self.counted.len());
        let (mut inherited, mut has_new_count) = (self.inherited.take().unwrap_or_default(), false);
        let said = |name| {
            let Steering { algorithm, slow_start, .. } = cluster.steering(name);
            let is_known = self.adaptive.contains_key(name)
                || self.counted.contains(name)
                || self.warmups.contains_key(name);
            (is_known || algorithm != Algorithm::RANDOM || slow_start.is_some())
                .then(|| (name.clone(), algorithm, slow_start.is_some()))
        };
        for (name, algorithm, is_slow) in
            cluster.touched().iter().filter_map(said).collect::<Vec<_>>()
        {
            if algorithm == Algorithm::ADAPTIVE {
                self.adaptive.insert(name.clone(), service_id(&name));
            } else if self.adaptive.remove(&name).is_some() {
                cluster.set_health(&name, None);
            }
            if algorithm == Algorithm::LEAST_CONNECTIONS {
                has_new_count |= self.counted.insert(name.clone());
            } else {
                self.counted.remove(&name);
            }
            if is_slow {
                let ready = cluster
                    .slices(&name)
                    .flat_map(|it| &it.endpoints)
                    .filter(|it| it.ready)
                    .map(|it| it.ip)
                    .collect();
                if let Some(warmup) = self.warmups.get_mut(&name) {
                    warmup.follow(ready, now);
                } else {
                    let begun = inherited.remove(&service_id(&name)).unwrap_or_default();
                    self.warmups.insert(name, Warmup::new(ready, begun));
                }
            } else if self.warmups.remove(&name).is_some() {
                cluster.set_warming(&name, BTreeMap::new());
            }
        }
        self.is_recount_due |= has_new_count || counted > 0 && self.counted.is_empty();
        for (name, id) in &self.adaptive {
            cluster.set_health(name, self.healths.get(id).cloned());
        }
        self.warm_up(cluster, maps, now);
        Ok(())
    }

    /// A recount goes by the frontends, so it has to wait until those are written.
    pub(super) fn after_sync(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_recount_due) {
            self.recount.send(!self.counted.is_empty())?;
        }
        Ok(())
    }

    fn warm_up(&mut self, cluster: &mut Cluster, maps: &Maps, now: Duration) {
        let (mut wanted, mut soonest) = (BTreeMap::new(), None::<Duration>);
        for (name, warmup) in &mut self.warmups {
            if warmup.began.is_empty() && !cluster.touched().contains(name) {
                continue;
            }
            let (weights, holds) =
                warmup.weights(cluster.steering(name).slow_start.unwrap_or_default(), now);
            cluster.set_warming(name, weights);
            soonest = soonest.into_iter().chain(holds).min();
            let key = |address: IpAddr| {
                ServiceBackend::new(service_id(name), Endpoint::new(address.into(), Port(0)))
            };
            wanted.extend(
                warmup
                    .began
                    .iter()
                    .map(|(it, began)| (key(*it), began.as_nanos().try_into().unwrap_or(0))),
            );
        }
        self.due = soonest.map(|it| Instant::now() + it);
        if wanted != self.written {
            if let Err(error) = maps.warming.replace_all(&wanted) {
                warn!("the next agent will take some new endpoints for warm: {error:#}");
            }
            self.written = wanted;
        }
    }
}
