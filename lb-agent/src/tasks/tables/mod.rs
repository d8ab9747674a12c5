//! The loop that turns what the watches report into tables. It decides only what happens in which
//! order.

mod checks;
mod nat;
mod reporter;
mod settings;
mod weights;
mod zones;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{SettingsFlags, StatusKind};
use lb_core::{
    cluster::{Cluster, Update},
    model::ObjectName,
    tables::{Capacity, Synced, Tables},
};
use lb_kube::Reading;
use log::{info, warn};

use self::{nat::Nat, weights::Weigher, zones::Zones};
pub(crate) use self::{
    reporter::Reporter,
    settings::{FAST_PATH, Options, PodSources},
};
use super::{
    attribution,
    backends::Healths,
    devices::{DeviceState, Wake},
    mode::Mode,
    stale::Review,
};
use crate::kernel::{
    datapath::{MapStore, Maps, now_seconds},
    nftables::Ruleset,
};

const RETRY: Duration = Duration::from_secs(1);

pub(crate) enum Input {
    Api(Update),
    /// Of the ConfigMap with this name.
    Config(&'static str, Reading),
    Devices(DeviceState),
    Health(Healths),
    /// The API server is there, and serves every watch.
    Heartbeat,
    /// kube-proxy has started, and an observer can leave the node to it.
    Handover,
}

/// The threads that follow the tables.
pub(crate) struct Followers {
    pub devices: Sender<Wake>,
    pub attribution: Sender<attribution::Input>,
    pub stale: Sender<Review>,
    /// Told whether any Service goes by its open connections.
    pub recount: Sender<bool>,
}

pub(crate) struct Reconciler {
    maps: Arc<Maps>,
    followers: Followers,
    mode: Mode,
    cluster: Cluster,
    zones: Zones,
    weigher: Weigher,
    /// None until the first sync, and after a failed one.
    tables: Option<Tables<MapStore>>,
    settings: settings::Writer,
    nat: Nat,
    reporter: Reporter,
    device_state: Option<DeviceState>,
}

impl Reconciler {
    pub(crate) fn new(
        options: Options,
        node_name: &str,
        maps: Arc<Maps>,
        followers: Followers,
        reporter: Reporter,
    ) -> Result<Self> {
        let mode = reporter.health.borrow().mode;
        if options.has_failover && !maps.read_settings()?.fails_over() {
            // So far only samples have been noted there, which miss most answers.
            maps.unanswered.clear().and(maps.outside_unanswered.clear())?;
        }
        let settings = settings::Writer::new(options, Arc::clone(&maps), mode == Mode::Observer)?;
        let pending = (mode == Mode::AwaitingHandover).then_some(Mode::HANDOVER_PENDING);
        maps.report_status(StatusKind::MODE, pending);
        if settings.wanted.flags.contains(SettingsFlags::COMPLETE) {
            let checks = checks::load(&maps)?;
            reporter.health.send_modify(|health| health.checks = checks);
        }
        let (table, rebuilds) = (settings.options.table.clone(), reporter.metrics.rebuilds.clone());
        let (mut nat, flags) = (
            Nat::new(Arc::clone(&maps), table, followers.stale.clone(), rebuilds)?,
            settings.wanted.flags,
        );
        if settings.wanted.is_observing() {
            nat.withdraw()?;
        } else if flags.intersects(SettingsFlags::COMPLETE | SettingsFlags::DRAINING) {
            nat.keep()?;
        }
        reporter.publish(&settings.wanted, None, false);
        let algorithm = settings.options.algorithm;
        maps.report_status(StatusKind::ALGORITHM, [algorithm.name()]);
        let (cluster, zones) = (Cluster::new(node_name), Zones::new(algorithm));
        let weigher = Weigher::new(&maps, followers.recount.clone())?;
        Ok(Self {
            maps,
            followers,
            mode,
            cluster,
            zones,
            weigher,
            tables: None,
            settings,
            nat,
            reporter,
            device_state: None,
        })
    }

    /// The nftables table, if the node has one.
    pub(crate) fn ruleset(&self) -> Option<&Ruleset> {
        self.nat.ruleset()
    }

    /// Whatever arrives during one sync is dealt with by the next, so there is no timer to wait for.
    pub(crate) fn run(mut self, inputs: &Receiver<Input>) -> Result<()> {
        let mut due: Option<Instant> = None;
        loop {
            let step_at =
                due.into_iter().chain(zones::next_due(&self.cluster)).chain(self.weigher.due).min();
            let wake_at = step_at.into_iter().chain(self.nat.due).min();
            let first = match inputs.recv_timeout(
                wake_at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now())),
            ) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                first => first.ok(),
            };
            if first.is_some() || step_at.is_some_and(|at| at <= Instant::now()) {
                let mut is_fresh = false;
                for input in first.into_iter().chain(inputs.try_iter()) {
                    is_fresh |= matches!(input, Input::Api(_) | Input::Heartbeat);
                    self.take_in(input);
                }
                due = self.step(is_fresh).unwrap_or_else(|error| {
                    warn!("{error:#}; retrying from what the maps hold");
                    self.tables = None;
                    self.settings.unsettle();
                    self.nat.reconsider();
                    Some(Instant::now() + RETRY)
                });
            }
            self.nat.poll();
            self.reporter.publish(
                &self.settings.wanted,
                self.device_state.as_ref(),
                self.nat.failure.is_some(),
            );
        }
    }

    fn take_in(&mut self, input: Input) {
        match input {
            Input::Api(update) => {
                self.reporter.arrived(&update, &self.cluster);
                self.cluster.apply(update);
            }
            Input::Config(name, reading) => {
                self.zones.hear(name, reading, &mut self.cluster, &self.maps);
            }
            Input::Health(all) => self.weigher.hear(all),
            Input::Heartbeat => {}
            Input::Handover => self.mode = Mode::Observer,
            Input::Devices(device_state) => {
                let before = self.device_state.as_ref().map(|it| &it.open_beside_ipvs);
                if before != Some(&device_state.open_beside_ipvs) {
                    self.nat.reconsider();
                }
                self.reporter.devices_changed(self.device_state.insert(device_state));
            }
        }
    }

    /// Returns when there is work to do without further input.
    fn step(&mut self, is_fresh: bool) -> Result<Option<Instant>> {
        if self.reporter.health.borrow().mode != self.mode {
            self.settings.observe();
            self.settings.write()?;
            self.nat.withdraw()?;
            self.maps.report_status(StatusKind::MODE, None::<&str>);
            self.reporter.health.send_modify(|health| health.mode = self.mode);
        }
        // Drains and weights go by the last whole picture, even while a list waits for the API server.
        let is_due = self.weigher.due.take_if(|at| *at <= Instant::now()).is_some();
        let is_timed =
            (zones::end_drains(&mut self.cluster, &self.maps) || is_due) && self.tables.is_some();
        let has_queue = self.tables.as_ref().is_some_and(Tables::has_queue);
        if !(self.cluster.is_complete() && self.zones.is_known() || is_timed || has_queue) {
            return Ok(None);
        }
        let has_changed = self.settings.follow_node(&self.cluster)?;
        let primary: Vec<_> = self.settings.wanted.primary_addresses().collect();
        if has_changed {
            self.followers.devices.send(Wake::Primary(primary.clone()))?;
            self.nat.reconsider();
        }
        // No frontend is published before the hooks have had their chance to attach.
        if self.device_state.as_ref().is_none_or(|device_state| device_state.primary != primary) {
            return Ok(None);
        }
        self.reporter.sync_begins();
        let (mut tables, is_first) = match self.tables.take() {
            Some(tables) => (tables, false),
            None => (self.adopt()?, true),
        };
        self.weigher.step(&mut self.cluster, &self.maps)?;
        let touched = self.cluster.take_touched();
        let outcome = self.sync(&mut tables, &touched, is_first, is_fresh);
        if is_first || !touched.is_empty() {
            let changes = attribution::Changes::of(&self.cluster, touched);
            self.followers.attribution.send(attribution::Input::Services(changes))?;
        }
        outcome?;
        self.weigher.after_sync()?;
        Ok(self.tables.insert(tables).next_due())
    }

    fn adopt(&mut self) -> Result<Tables<MapStore>> {
        self.cluster.touch_all();
        let tables = Tables::adopt(MapStore(Arc::clone(&self.maps)), Instant::now())?;
        Ok(tables.with_failover(self.settings.options.has_failover))
    }

    fn sync(
        &mut self,
        tables: &mut Tables<MapStore>,
        touched: &BTreeSet<ObjectName>,
        is_first: bool,
        is_fresh: bool,
    ) -> Result<()> {
        let (start, was_left_out) = (Instant::now(), tables.left_out().clone());
        self.nat.expect_changes()?;
        let makes_table = is_first && self.mode != Mode::Observer;
        if makes_table && self.nat.due.is_none() && tables.used() == Capacity::default() {
            self.nat.begin_draft()?;
        }
        let Synced { services, changes } =
            tables.sync_telling(&self.cluster, touched, Instant::now(), |it| {
                self.nat.add_to_draft(it);
            })?;
        self.nat.follow(&changes)?;
        if makes_table {
            self.nat.keep()?;
        }
        let has_changes = is_first || !services.is_empty();
        let checked = services.into_iter().chain(touched.iter().cloned()).collect();
        checks::update(&self.reporter.health, &self.cluster, tables, checked, is_first)?;
        if is_first || *tables.left_out() != was_left_out {
            self.maps.report_status(StatusKind::LEFT_OUT, tables.left_out());
        }
        let settings = &mut self.settings.wanted;
        if is_fresh || is_first {
            settings.fresh_at = now_seconds()?;
        }
        settings.flags.insert(SettingsFlags::COMPLETE);
        settings.flags.remove(SettingsFlags::DRAINING);
        // An observer's tables were complete already, so a proxy takes over only here.
        settings.flags.set(SettingsFlags::OBSERVING, self.mode == Mode::Observer);
        self.settings.write()?;
        if is_first {
            info!("the tables are complete, with {} Services", self.cluster.service_count());
        }
        if touched.contains(&zones::api_service()) {
            self.reporter.prefer(zones::near_api_servers(&self.cluster));
        }
        self.reporter.sync_ends(tables, has_changes.then(|| start.elapsed()), is_first);
        Ok(())
    }
}
