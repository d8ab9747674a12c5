//! The loop that turns what the watches report into tables, settings and health.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use ipnet::IpNet;
use lb_common::{Addr, PortId, Settings, SettingsFlags};
use log::{info, warn};
use tokio::sync::watch;

use crate::{
    cluster::{Cluster, Update},
    config::{Config, DetectLocal, Switch},
    datapath::Maps,
    health::{Check, Health},
    model::{Family, Node, ObjectName},
    node::{Wake, Wired, conntrack, sockets, sysctl},
    select::{is_local, select},
    tables::{Tables, range_key},
};

const RETRY: Duration = Duration::from_secs(1);

pub enum Input {
    Api(Update),
    Wired(Wired),
}

pub struct Reconciler {
    config: Config,
    maps: Arc<Maps>,
    cluster: Cluster,
    /// None until the first sync, and after a failed one.
    tables: Option<Tables<Arc<Maps>>>,
    settings: Settings,
    /// The Node that the settings were last made from.
    settled: Option<Node>,
    wired: Option<Wired>,
    follower: Sender<Wake>,
    health: watch::Sender<Health>,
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
    ) -> Result<Self> {
        let mut settings = maps.read_settings()?;
        settings.netns_cookie = sockets::netns_cookie()?;
        let ports = config.snat_ports.map_or_else(sysctl::free_ports, Ok)?;
        (settings.snat_first, settings.snat_count) = (ports.first, ports.last - ports.first + 1);
        let fast = config.fast_path == Switch::On;
        let fast_tcp = fast
            && conntrack::accept_gaps()
                .inspect_err(|error| warn!("TCP stays on the stack path: {error:#}"))
                .is_ok();
        settings.flags.set(SettingsFlags::MASQUERADE_ALL, config.masquerade_all);
        settings.flags.set(SettingsFlags::SHORTCUT_UDP, fast);
        settings.flags.set(SettingsFlags::SHORTCUT_TCP, fast_tcp);
        maps.settings.put(&0, &settings)?;
        let cluster = Cluster::new(node_name);
        Ok(Self {
            config,
            maps,
            cluster,
            tables: None,
            settings,
            settled: None,
            wired: None,
            follower,
            health,
        })
    }

    /// The Node's primary addresses, as last known.
    pub fn primary(&self) -> Vec<IpAddr> {
        let known = [self.settings.node_v4, self.settings.node_v6];
        known.into_iter().filter(|addr| !addr.is_unspecified()).map(IpAddr::from).collect()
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
            for input in first.into_iter().chain(inputs.try_iter()) {
                match input {
                    Input::Api(update) => self.cluster.apply(update),
                    Input::Wired(wired) => self.wired = Some(wired),
                }
            }
            due = self.step().unwrap_or_else(|error| {
                warn!("{error:#}; retrying from what the maps hold");
                (self.tables, self.settled) = (None, None);
                Some(Instant::now() + RETRY)
            });
            self.publish_health();
        }
    }

    /// Returns when there is work to do without further input.
    fn step(&mut self) -> Result<Option<Instant>> {
        if !self.cluster.is_complete() {
            return Ok(None);
        }
        self.follow_node()?;
        // No frontend is published before the hooks have had their chance to attach.
        if self.wired.as_ref().is_none_or(|wired| wired.primary != self.primary()) {
            return Ok(None);
        }
        // Nobody needs waking for this: probes look when they are asked.
        self.health.send_if_modified(|health| {
            health.waiting_since.get_or_insert_with(Instant::now);
            false
        });
        let is_first = self.tables.is_none();
        let mut tables = if let Some(tables) = self.tables.take() {
            tables
        } else {
            self.cluster.touch_all();
            Tables::adopt(Arc::clone(&self.maps), Instant::now())?
        };
        let touched = self.cluster.take_touched();
        self.update_checks(&touched);
        let udp = tables.sync(&self.cluster, touched, Instant::now())?;
        if udp.any || is_first {
            self.settings.generation = self.settings.generation.wrapping_add(1);
            self.settings.flags.insert(SettingsFlags::COMPLETE);
            self.maps.settings.put(&0, &self.settings)?;
            if let Err(error) = sockets::abort_stale(&self.maps, &udp.frontends) {
                warn!(
                    "the node's connected UDP sockets may keep a backend that has gone: {error:#}"
                );
            }
        }
        if is_first {
            info!("the tables are complete, with {} Services", self.cluster.service_count());
        }
        self.health.send_if_modified(|health| {
            (health.waiting_since, health.last_sync) = (None, jiff::Timestamp::now());
            false
        });
        Ok(self.tables.insert(tables).next_due())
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
        let Node { addresses, pod_cidrs, eligible, .. } = node.clone();
        let (ranges, by_device) = match self.config.detect_local_mode {
            DetectLocal::ClusterCidr => (self.config.cluster_cidr.0.clone(), false),
            DetectLocal::NodeCidr => (pod_cidrs, false),
            DetectLocal::BridgeInterface | DetectLocal::InterfaceNamePrefix => (Vec::new(), true),
        };
        self.set_pod_ranges(&ranges)?;
        let detects = |family| by_device || ranges.iter().any(|it| Family::of(it.addr()) == family);
        let primary =
            |family: Family| family.among(&addresses).next().map_or_else(Addr::default, Addr::from);
        (self.settings.node_v4, self.settings.node_v6) = (primary(Family::V4), primary(Family::V6));
        self.settings.flags.set(SettingsFlags::DETECTS_V4, detects(Family::V4));
        self.settings.flags.set(SettingsFlags::DETECTS_V6, detects(Family::V6));
        self.settings.flags.set(SettingsFlags::ELIGIBLE, eligible);
        self.maps.settings.put(&0, &self.settings)?;
        self.follower.send(Wake::Primary(self.primary()))?;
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

    fn update_checks(&self, touched: &BTreeSet<ObjectName>) {
        for name in touched {
            let check = self.check(name);
            self.health.send_if_modified(|health| match check {
                Some(check) => health.checks.insert(name.clone(), check.clone()) != Some(check),
                None => health.checks.remove(name).is_some(),
            });
        }
    }

    fn check(&self, name: &ObjectName) -> Option<Check> {
        let service = self.cluster.service(name)?;
        let (port, here) = (service.health_check_port?, self.cluster.viewpoint());
        let count = |family| {
            let ports = service.ports.iter();
            let all =
                ports.flat_map(|port| select(port, family, self.cluster.slices(name), here).all);
            let ready = all.filter(|it| it.endpoint.ready && is_local(it.endpoint, here));
            (family, ready.map(|it| it.endpoint.ip).collect::<HashSet<_>>().len())
        };
        let families = service.cluster_ips.iter().map(|ip| Family::of(*ip));
        Some(Check { port, local_endpoints: families.map(count).collect() })
    }

    fn publish_health(&self) {
        let Some(wired) = &self.wired else { return };
        self.health.send_if_modified(|health| {
            health.ready = wired.attached && self.settings.flags.contains(SettingsFlags::COMPLETE);
            health.eligible = self.settings.flags.contains(SettingsFlags::ELIGIBLE);
            let moved = health.node_port_addresses != wired.node_port_addresses;
            health.node_port_addresses.clone_from(&wired.node_port_addresses);
            moved
        });
    }
}
