//! The loop that turns what the watches report into tables, settings and health.

mod checks;

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::{
        Arc,
        atomic::Ordering,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use ipnet::IpNet;
use lb_common::{Addr, NoticeKind, PortId, ServiceId, Settings, SettingsFlags};
use lb_core::{
    checks::Check,
    cluster::{Cluster, Update},
    model::{Family, Node, ObjectName},
    tables::{Tables, UdpChanges, range_key, service_id},
};
use log::{info, warn};
use tokio::sync::watch;

use self::checks::{load_checks, save_checks};
use super::{
    devices::{Wake, Wired},
    health::Health,
    lookout::Sighting,
    metrics::{Metrics, level},
};
use crate::{
    config::{Config, DetectLocal, Switch},
    kernel::{
        datapath::{Maps, TrafficMap, now_seconds},
        node::{
            Sysctls,
            conntrack::{self, Inherited},
            gaps::Gap,
            sockets,
        },
    },
};

const RETRY: Duration = Duration::from_secs(1);

pub enum Input {
    Api(Update),
    Wired(Wired),
    Sighted(Sighting),
    /// The API server is there, and serves every watch.
    Heartbeat,
}

pub struct Reconciler {
    config: Config,
    maps: Arc<Maps>,
    traffic: TrafficMap,
    cluster: Cluster,
    /// None until the first sync, and after a failed one.
    tables: Option<Tables<Arc<Maps>>>,
    settings: Settings,
    /// The Node that the settings were last made from.
    settled: Option<Node>,
    wired: Option<Wired>,
    follower: Sender<Wake>,
    health: watch::Sender<Health>,
    metrics: Arc<Metrics>,
    /// When the causes of the changes that are waiting happened.
    causes: Vec<(Family, jiff::Timestamp)>,
    inherited: Inherited,
    ipsec: Option<Gap>,
    /// Since when no frontend has been added. None while one may be about to be.
    claimed_at: Option<Instant>,
    has_shrunk: bool,
}

impl Reconciler {
    /// Writes the settings that come from flags. Those that come from the API stay as the last
    /// agent left them, until the API has answered.
    pub fn new(
        config: Config,
        node_name: &str,
        maps: Arc<Maps>,
        follower: Sender<Wake>,
        health: watch::Sender<Health>,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let sysctls = Sysctls(config.proc_sys_net.clone());
        conntrack::tune(&sysctls, &config.conntrack);
        let mut settings = maps.read_settings()?;
        settings.netns_cookie = sockets::netns_cookie()?;
        let ports = config.snat_ports.map_or_else(|| sysctls.free_ports(), Ok)?;
        (settings.snat_first, settings.snat_count) = (ports.first, ports.last - ports.first + 1);
        let fast = config.fast_path == Switch::On;
        let fast_tcp = fast
            && conntrack::accept_gaps(&sysctls)
                .inspect_err(|error| warn!("TCP stays on the stack path: {error:#}"))
                .is_ok();
        settings.masquerade_mark = 1 << config.iptables_masquerade_bit;
        settings.timeouts = config.conntrack.timeouts();
        settings.flags.remove(SettingsFlags::SOLE_PROXY);
        settings.flags.set(SettingsFlags::MASQUERADE_ALL, config.masquerade_all);
        settings.flags.set(SettingsFlags::FAILOVER, config.failover_on_retry);
        settings.flags.set(SettingsFlags::SHORTCUT_UDP, fast);
        settings.flags.set(SettingsFlags::SHORTCUT_TCP, fast_tcp);
        maps.settings.put(&0, &settings)?;
        if settings.flags.contains(SettingsFlags::COMPLETE) {
            metrics.fresh_at.store(settings.fresh_at, Ordering::Relaxed);
            let checks = load_checks(&maps)?;
            health.send_modify(|health| health.checks = checks);
        }
        let cluster = Cluster::new(node_name);
        Ok(Self {
            config,
            traffic: maps.traffic()?,
            maps,
            cluster,
            tables: None,
            settings,
            settled: None,
            wired: None,
            follower,
            health,
            metrics,
            causes: Vec::new(),
            inherited: Inherited::default(),
            ipsec: None,
            claimed_at: None,
            has_shrunk: false,
        })
    }

    /// Whatever arrives during one sync is dealt with by the next, so there is no timer to wait for.
    pub fn run(mut self, inputs: &Receiver<Input>) -> Result<()> {
        let mut due: Option<Instant> = None;
        loop {
            let wait =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            let first = match inputs.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                first => first.ok(),
            };
            let mut is_fresh = false;
            for input in first.into_iter().chain(inputs.try_iter()) {
                match input {
                    Input::Api(update) => {
                        self.causes.extend(self.metrics.proxy.arrived(&update, &self.cluster));
                        if matches!(update, Update::Service(_)) {
                            self.claimed_at = None;
                        }
                        self.cluster.apply(update);
                        is_fresh = true;
                    }
                    Input::Heartbeat => is_fresh = true,
                    Input::Wired(wired) => {
                        self.wired = Some(wired);
                        self.publish_gaps();
                    }
                    Input::Sighted(sighting) => self.sighted(sighting),
                }
            }
            due = self.step(is_fresh).unwrap_or_else(|error| {
                warn!("{error:#}; retrying from what the maps hold");
                (self.tables, self.settled) = (None, None);
                Some(Instant::now() + RETRY)
            });
            self.publish_health();
            self.shrink_once();
        }
    }

    /// An earlier release leaves its tables at their full size.
    fn shrink_once(&mut self) {
        let is_ours_alone = self.wired.as_ref().is_some_and(|wired| wired.unattached == 0);
        if is_ours_alone
            && self.tables.is_some()
            && !std::mem::replace(&mut self.has_shrunk, true)
            && let Err(error) = self.maps.shrink()
        {
            warn!("the tables take more memory than they need: {error:#}");
        }
    }

    fn sighted(&mut self, Sighting { at, bypassed, ipsec, is_sole_proxy }: Sighting) {
        self.metrics.warnings.set_bypassed(bypassed.into_iter().collect());
        self.ipsec = ipsec;
        self.publish_gaps();
        // We take every new connection to a frontend, so this holds until one is added.
        if is_sole_proxy && self.claimed_at.is_some_and(|claimed| claimed < at) {
            self.settings.flags.insert(SettingsFlags::SOLE_PROXY);
        }
    }

    fn publish_gaps(&self) {
        let of_links = self.wired.iter().flat_map(|wired| &wired.gaps);
        self.metrics.warnings.set_gaps(of_links.chain(&self.ipsec).cloned().collect());
    }

    fn write_settings(&self) -> Result<()> {
        if self.maps.read_settings()? == self.settings {
            return Ok(());
        }
        self.maps.settings.put(&0, &self.settings)
    }

    /// Returns when there is work to do without further input.
    fn step(&mut self, is_fresh: bool) -> Result<Option<Instant>> {
        if !self.cluster.is_complete() {
            return Ok(None);
        }
        self.follow_node()?;
        // No frontend is published before the hooks have had their chance to attach.
        if self.wired.as_ref().is_none_or(|wired| wired.primary != primary(&self.settings)) {
            return Ok(None);
        }
        // Nobody needs waking for this: probes look when they are asked.
        self.health.send_if_modified(|health| {
            health.waiting_since.get_or_insert_with(Instant::now);
            false
        });
        let (is_first, start) = (self.tables.is_none(), Instant::now());
        let mut tables = if let Some(tables) = self.tables.take() {
            tables
        } else {
            self.cluster.touch_all();
            self.inherit();
            Tables::adopt(Arc::clone(&self.maps), start)?
                .with_failover(self.config.failover_on_retry)
        };
        let touched = self.cluster.take_touched();
        let has_changes = is_first || !touched.is_empty();
        let mut checked: BTreeSet<_> = tables.behind().chain(&touched).cloned().collect();
        let was_left_out = tables.left_out_names().clone();
        let gone = self.counted_and_gone(&touched, is_first)?;
        if self.claimed_at.is_none() {
            self.settings.flags.remove(SettingsFlags::SOLE_PROXY);
            self.write_settings()?;
        }
        let udp = tables.sync(&self.cluster, touched, Instant::now())?;
        checked.extend(tables.behind().cloned());
        self.update_checks(&tables, &checked, is_first)?;
        if is_first || *tables.left_out_names() != was_left_out {
            self.maps.set_notices(NoticeKind::LEFT_OUT, tables.left_out_names().iter())?;
        }
        // A Service that is left out may get its frontends at any sync.
        self.claimed_at =
            self.claimed_at.or_else(|| Some(Instant::now())).filter(|_| tables.left_out() == 0);
        gone.into_iter().try_for_each(|service| self.traffic.forget(service))?;
        if udp.any {
            self.settings.generation = self.settings.generation.wrapping_add(1);
        }
        if is_fresh || is_first {
            self.settings.fresh_at = now_seconds()?;
            self.metrics.fresh_at.store(self.settings.fresh_at, Ordering::Relaxed);
        }
        self.settings.flags.insert(SettingsFlags::COMPLETE);
        self.settings.flags.remove(SettingsFlags::DRAINING);
        self.write_settings()?;
        if is_first {
            // kube-proxy may have opened more while the frontends were being written.
            self.inherit();
            info!("the tables are complete, with {} Services", self.cluster.service_count());
        }
        self.heal(udp)?;

        self.health.send_if_modified(|health| {
            (health.waiting_since, health.last_sync) = (None, jiff::Timestamp::now());
            health.has_synced = true;
            false
        });
        if has_changes {
            self.metrics.proxy.synced(start.elapsed(), is_first);
        }
        self.metrics.proxy.caught_up(self.causes.drain(..));
        self.metrics.set_entries("frontends", tables.used().frontends);
        self.metrics.set_entries("backends", tables.used().backends);
        self.metrics.left_out.set(level(tables.left_out()));
        let due = [self.tables.insert(tables).next_due(), self.inherited.next_due()];
        Ok(due.into_iter().flatten().min())
    }

    /// The Services whose counts are to go. At the first sync, `touched` has all that there are.
    fn counted_and_gone(
        &self,
        touched: &BTreeSet<ObjectName>,
        is_first: bool,
    ) -> Result<Vec<ServiceId>> {
        let (kept, gone): (Vec<_>, Vec<_>) =
            touched.iter().partition(|name| self.cluster.service(name).is_some());
        if !is_first {
            return Ok(gone.into_iter().map(service_id).collect());
        }
        let mut counted = self.traffic.read()?;
        for name in kept {
            counted.remove(&service_id(name));
        }
        Ok(counted.into_keys().collect())
    }

    fn inherit(&mut self) {
        if let Err(error) = self.inherited.adopt(&self.maps) {
            warn!("any UDP flows that kube-proxy has open may change their backends: {error:#}");
        }
    }

    /// Moves the UDP that the programs cannot: kube-proxy's flows, and the node's connected sockets.
    fn heal(&mut self, mut udp: UdpChanges) -> Result<()> {
        udp.frontends.extend(self.inherited.review(&self.maps, udp.any)?);
        if (udp.any || !udp.frontends.is_empty())
            && let Err(error) = sockets::abort_stale(&self.maps, &udp.frontends, &self.inherited)
        {
            warn!("the node's connected UDP sockets may keep a backend that has gone: {error:#}");
        }
        Ok(())
    }

    fn follow_node(&mut self) -> Result<()> {
        let node = self.cluster.node().cloned().unwrap_or_default();
        if self.settled.as_ref() == Some(&node) {
            return Ok(());
        }
        if self.cluster.node().is_none() {
            let name = self.cluster.viewpoint().name;
            warn!(
                "there is no Node named {name}, so this node has no zone (check --hostname-override)"
            );
        }
        let Node { zone, mut addresses, pod_cidrs, eligible } = node.clone();
        if !self.config.bind_address.is_unspecified() {
            addresses.insert(0, self.config.bind_address);
        }
        let (ranges, by_device) = match self.config.detect_local_mode {
            DetectLocal::ClusterCidr => (self.config.cluster_cidr.0.clone(), false),
            DetectLocal::NodeCidr => (pod_cidrs, false),
            DetectLocal::BridgeInterface | DetectLocal::InterfaceNamePrefix => (Vec::new(), true),
        };
        self.set_pod_ranges(&ranges)?;
        let detects = |family| by_device || ranges.iter().any(|it| Family::of(it.addr()) == family);
        let first =
            |family: Family| family.among(&addresses).next().map_or_else(Addr::default, Addr::from);
        (self.settings.node_v4, self.settings.node_v6) = (first(Family::V4), first(Family::V6));
        self.settings.flags.set(SettingsFlags::DETECTS_V4, detects(Family::V4));
        self.settings.flags.set(SettingsFlags::DETECTS_V6, detects(Family::V6));
        self.settings.flags.set(SettingsFlags::ELIGIBLE, eligible);
        self.settings.flags.set(SettingsFlags::HAS_ZONE, zone.is_some());
        self.maps.settings.put(&0, &self.settings)?;
        self.follower.send(Wake::Primary(primary(&self.settings)))?;
        self.settled = Some(node);
        Ok(())
    }

    fn set_pod_ranges(&self, ranges: &[IpNet]) -> Result<()> {
        let wanted: HashSet<_> =
            ranges.iter().map(|range| range_key(PortId::NONE, *range)).collect();
        wanted.iter().try_for_each(|key| self.maps.ranges.put(key, &1))?;
        let held = self.maps.ranges.entries()?.into_iter().map(|(key, _)| key);
        let mut stale = held.filter(|key| key.owner() == PortId::NONE && !wanted.contains(key));
        stale.try_for_each(|key| self.maps.ranges.delete(&key))
    }

    /// At the first sync, checks that an earlier agent left may be for Services that have gone.
    fn update_checks(
        &self,
        tables: &Tables<Arc<Maps>>,
        touched: &BTreeSet<ObjectName>,
        is_first: bool,
    ) -> Result<()> {
        let left: Vec<_> = if is_first {
            self.health.borrow().checks.keys().cloned().collect()
        } else {
            Vec::new()
        };
        let mut changed = is_first;
        for name in touched.iter().chain(&left) {
            let check = Check::of(&self.cluster, tables, name);
            changed |= self.health.send_if_modified(|health| match check {
                Some(check) => health.checks.insert(name.clone(), check.clone()) != Some(check),
                None => health.checks.remove(name).is_some(),
            });
        }
        if changed { save_checks(&self.maps, &self.health.borrow().checks) } else { Ok(()) }
    }

    fn publish_health(&self) {
        let Some(wired) = &self.wired else { return };
        self.metrics.unattached.set(level(wired.unattached));
        self.health.send_if_modified(|health| {
            health.ready = wired.unattached == 0
                && !wired.is_blind
                && self.settings.flags.contains(SettingsFlags::COMPLETE);
            health.eligible = self.settings.flags.contains(SettingsFlags::ELIGIBLE);
            let moved = health.node_port_addresses != wired.node_port_addresses;
            health.node_port_addresses.clone_from(&wired.node_port_addresses);
            moved
        });
    }
}

/// The Node's primary addresses, as last known.
pub fn primary(settings: &Settings) -> Vec<IpAddr> {
    let known = [settings.node_v4, settings.node_v6];
    known.into_iter().filter(|addr| !addr.is_unspecified()).map(IpAddr::from).collect()
}
