//! The loop that turns what the watches report into tables. It decides only what happens in which
//! order.

mod checks;
mod reporter;
mod settings;
mod stale_udp;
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
    tables::{Synced, Tables},
};
use lb_kube::Reading;
use log::{info, warn};

pub(crate) use self::{
    reporter::Reporter,
    settings::{FAST_PATH, Options, PodSources},
};
use self::{stale_udp::StaleUdp, zones::Zones};
use super::{
    attribution,
    devices::{DeviceState, Wake},
    mode::Mode,
    node_monitor::NodeState,
};
use crate::kernel::datapath::{MapStore, Maps, now_seconds};

const RETRY: Duration = Duration::from_secs(1);

pub(crate) enum Input {
    Api(Update),
    /// Of the ConfigMap with this name.
    Config(&'static str, Reading),
    Devices(DeviceState),
    Node(NodeState),
    /// The API server is there, and serves every watch.
    Heartbeat,
    /// kube-proxy has started, and an observer can leave the node to it.
    Handover,
}

pub(crate) struct Reconciler {
    maps: Arc<Maps>,
    attribution: Sender<attribution::Changes>,
    mode: Mode,
    cluster: Cluster,
    zones: Zones,
    /// None until the first sync, and after a failed one.
    tables: Option<Tables<MapStore>>,
    settings: settings::Writer,
    stale_udp: StaleUdp,
    reporter: Reporter,
    devices: Sender<Wake>,
    device_state: Option<DeviceState>,
    /// Since when no frontend has been added. None while one may be about to be.
    claimed_at: Option<Instant>,
    has_shrunk: bool,
}

impl Reconciler {
    pub(crate) fn new(
        options: Options,
        node_name: &str,
        maps: Arc<Maps>,
        devices: Sender<Wake>,
        attribution: Sender<attribution::Changes>,
        reporter: Reporter,
    ) -> Result<Self> {
        let mode = reporter.health.borrow().mode;
        let settings = settings::Writer::new(options, Arc::clone(&maps), mode == Mode::Observer)?;
        let pending = (mode == Mode::AwaitingHandover).then_some(Mode::HANDOVER_PENDING);
        maps.report_status(StatusKind::MODE, pending);
        if settings.wanted.flags.contains(SettingsFlags::COMPLETE) {
            let checks = checks::load(&maps)?;
            reporter.health.send_modify(|health| health.checks = checks);
        }
        reporter.publish(&settings.wanted, None);
        Ok(Self {
            attribution,
            mode,
            maps,
            cluster: Cluster::new(node_name),
            zones: Zones::default(),
            tables: None,
            settings,
            stale_udp: StaleUdp::default(),
            reporter,
            devices,
            device_state: None,
            claimed_at: None,
            has_shrunk: false,
        })
    }

    /// Whatever arrives during one sync is dealt with by the next, so there is no timer to wait for.
    pub(crate) fn run(mut self, inputs: &Receiver<Input>) -> Result<()> {
        let mut due: Option<Instant> = None;
        loop {
            let wait = due
                .into_iter()
                .chain(zones::next_due(&self.cluster))
                .min()
                .map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            let first = match inputs.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                first => first.ok(),
            };
            let mut is_fresh = false;
            for input in first.into_iter().chain(inputs.try_iter()) {
                is_fresh |= matches!(input, Input::Api(_) | Input::Heartbeat);
                self.take_in(input);
            }
            due = self.step(is_fresh).unwrap_or_else(|error| {
                warn!("{error:#}; retrying from what the maps hold");
                self.tables = None;
                self.settings.unsettle();
                Some(Instant::now() + RETRY)
            });
            self.reporter.publish(&self.settings.wanted, self.device_state.as_ref());
            self.shrink_once();
        }
    }

    fn take_in(&mut self, input: Input) {
        match input {
            Input::Api(update) => {
                self.reporter.arrived(&update, &self.cluster);
                if matches!(update, Update::Service(_)) {
                    self.claimed_at = None;
                }
                self.cluster.apply(update);
            }
            Input::Config(name, reading) => {
                self.zones.hear(name, reading, &mut self.cluster, &self.maps);
            }
            Input::Heartbeat => {}
            Input::Handover => self.mode = Mode::Observer,
            Input::Devices(device_state) => {
                self.reporter.devices_changed(self.device_state.insert(device_state));
            }
            Input::Node(node_state) => {
                // We take every new connection to a frontend, so this holds until one is added.
                if node_state.is_sole_proxy
                    && self.mode == Mode::Proxy
                    && self.claimed_at.is_some_and(|at| at < node_state.at)
                {
                    self.settings.wanted.flags.insert(SettingsFlags::SOLE_PROXY);
                }
                self.reporter.node_changed(node_state, self.mode);
            }
        }
    }

    /// An earlier release leaves its tables at their full size.
    fn shrink_once(&mut self) {
        let is_ours_alone =
            self.device_state.as_ref().is_some_and(|device_state| device_state.unattached == 0);
        if is_ours_alone
            && self.tables.is_some()
            && !std::mem::replace(&mut self.has_shrunk, true)
            && let Err(error) = self.maps.shrink()
        {
            warn!("the tables take more memory than they need: {error:#}");
        }
    }

    /// Returns when there is work to do without further input.
    fn step(&mut self, is_fresh: bool) -> Result<Option<Instant>> {
        if self.reporter.health.borrow().mode != self.mode {
            self.settings.observe();
            self.settings.write()?;
            self.maps.report_status(StatusKind::MODE, None::<&str>);
            self.reporter.health.send_modify(|health| health.mode = self.mode);
        }
        // A drain ends by the last whole picture, even while a list waits for the API server.
        let is_timed = zones::end_drains(&mut self.cluster, &self.maps) && self.tables.is_some();
        let has_queue = self.tables.as_ref().is_some_and(Tables::has_queue);
        if !(self.cluster.is_complete() && self.zones.is_known() || is_timed || has_queue) {
            return Ok(None);
        }
        let has_changed = self.settings.follow_node(&self.cluster)?;
        let primary: Vec<_> = self.settings.wanted.primary_addresses().collect();
        if has_changed {
            self.devices.send(Wake::Primary(primary.clone()))?;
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
        let touched = self.cluster.take_touched();
        let outcome = self.sync(&mut tables, &touched, is_first, is_fresh);
        if is_first || !touched.is_empty() {
            self.attribution.send(attribution::Changes::of(&self.cluster, touched))?;
        }
        outcome?;
        let due = [self.tables.insert(tables).next_due(), self.stale_udp.next_due()];
        Ok(due.into_iter().flatten().min())
    }

    fn adopt(&mut self) -> Result<Tables<MapStore>> {
        self.cluster.touch_all();
        self.inherit();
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
        if self.claimed_at.is_none() {
            self.settings.wanted.flags.remove(SettingsFlags::SOLE_PROXY);
            self.settings.write()?;
        }
        let Synced { services, mut udp } = tables.sync(&self.cluster, touched, Instant::now())?;
        let has_changes = is_first || !services.is_empty();
        let checked = services.into_iter().chain(touched.iter().cloned()).collect();
        checks::update(&self.reporter.health, &self.cluster, tables, checked, is_first)?;
        if is_first || *tables.left_out() != was_left_out {
            self.maps.report_status(StatusKind::LEFT_OUT, tables.left_out());
        }
        // A Service that is behind may get its frontends at any sync.
        self.claimed_at =
            self.claimed_at.or_else(|| Some(Instant::now())).filter(|_| tables.is_up_to_date());

        let settings = &mut self.settings.wanted;
        settings.generation = settings.generation.wrapping_add(udp.any.into());
        if is_fresh || is_first {
            settings.fresh_at = now_seconds()?;
        }
        settings.flags.insert(SettingsFlags::COMPLETE);
        settings.flags.remove(SettingsFlags::DRAINING);
        // An observer's tables were complete already, so a proxy takes over only here.
        settings.flags.set(SettingsFlags::OBSERVING, self.mode == Mode::Observer);
        if settings.is_observing() {
            udp.frontends.clear();
        }
        self.settings.write()?;
        if is_first {
            // kube-proxy may have opened more while the frontends were being written.
            self.inherit();
            info!("the tables are complete, with {} Services", self.cluster.service_count());
        }
        self.stale_udp.clear(&self.maps, udp)?;
        if touched.contains(&zones::api_service()) {
            self.reporter.prefer(zones::near_api_servers(&self.cluster));
        }
        if has_changes {
            let refreshed = self.maps.refresh_sieve();
            self.settings.wanted.flags.set(SettingsFlags::SIEVED, refreshed.is_ok());
            self.settings.write().and(refreshed)?;
        }
        self.reporter.sync_ends(tables, has_changes.then(|| start.elapsed()), is_first);
        Ok(())
    }

    fn inherit(&mut self) {
        if self.mode != Mode::Observer {
            self.stale_udp.inherit(&self.maps);
        }
    }
}
