//! The one writer of the programs' settings: those from the flags, from the Node, and about the tables.

use std::{collections::HashSet, net::IpAddr, sync::Arc};

use anyhow::Result;
use ipnet::IpNet;
use lb_common::{Addr, PortId, Settings, SettingsFlags};
use lb_core::{
    cluster::Cluster,
    model::{Family, Node},
    tables::range_key,
};
use log::warn;

use crate::kernel::{
    datapath::Maps,
    nftables,
    node::{
        Sysctls,
        conntrack::{self, Tuning},
        sockets,
    },
};

pub(crate) const FAST_PATH: SettingsFlags =
    SettingsFlags::FAST_TCP.union(SettingsFlags::FAST_UDP).union(SettingsFlags::FAST_ALL);

#[derive(Clone)]
pub(crate) struct Options {
    pub sysctls: Sysctls,
    pub conntrack: Tuning,
    /// Some of [`FAST_PATH`].
    pub fast_path: SettingsFlags,
    pub table: nftables::Options,
    pub has_failover: bool,
    /// For the Services for which nothing else names one.
    pub algorithm: lb_common::Algorithm,
    /// It replaces the Node's primary address in its family.
    pub primary_address: Option<IpAddr>,
    pub pod_sources: PodSources,
}

/// How pods' traffic is told from the rest.
#[derive(Clone)]
pub(crate) enum PodSources {
    Within(Vec<IpNet>),
    /// By the Node's own ranges.
    OfNode,
    ByDevice,
}

pub(super) struct Writer {
    pub options: Options,
    maps: Arc<Maps>,
    /// What [`Self::write`] writes.
    pub wanted: Settings,
    /// The Node that the settings were last made from.
    settled: Option<Node>,
}

impl Writer {
    /// Writes the settings that come from flags. Those that come from the API stay as the last
    /// agent left them, until the API has answered.
    pub(super) fn new(options: Options, maps: Arc<Maps>, is_observer: bool) -> Result<Self> {
        let sysctls = &options.sysctls;
        if !is_observer {
            conntrack::tune(sysctls, &options.conntrack);
        }
        let mut wanted = maps.read_settings()?;
        wanted.netns_cookie = sockets::netns_cookie()?;
        let fast_tcp = options.fast_path.contains(SettingsFlags::FAST_TCP)
            && !is_observer
            && conntrack::be_liberal(sysctls)
                .inspect_err(|error| warn!("TCP stays on the stack path: {error:#}"))
                .is_ok();
        wanted.masquerade_mark = options.table.masquerade_mark;
        if fast_tcp {
            // Conntrack stays liberal whatever a later agent is told, so this stays too.
            wanted.flags.insert(SettingsFlags::CHECKS_RESETS);
        }
        wanted.flags.set(SettingsFlags::FAILOVER, options.has_failover);
        wanted.flags = (wanted.flags - FAST_PATH) | options.fast_path;
        wanted.flags.set(SettingsFlags::FAST_TCP, fast_tcp);
        let mut writer = Self { options, maps, wanted, settled: None };
        if is_observer {
            writer.observe();
        }
        writer.write().map(|()| writer)
    }

    /// Leaves new connections to another proxy, and every packet to the stack.
    pub(super) fn observe(&mut self) {
        let unwanted = FAST_PATH | SettingsFlags::FAILOVER;
        self.wanted.flags = (self.wanted.flags - unwanted) | SettingsFlags::OBSERVING;
    }

    pub(super) fn write(&self) -> Result<()> {
        let held = self.maps.read_settings()?;
        if held != self.wanted {
            self.maps.settings.put(&0, &self.wanted)?;
        }
        if self.wanted.flags.contains(held.flags & FAST_PATH) {
            Ok(())
        } else {
            self.maps.revoke_leases()
        }
    }

    /// Has the next [`Self::follow_node`] write everything.
    pub(super) fn unsettle(&mut self) {
        self.settled = None;
    }

    /// Returns whether the Node has changed.
    pub(super) fn follow_node(&mut self, cluster: &Cluster) -> Result<bool> {
        let mut node = cluster.node().cloned().unwrap_or_default();
        node.eligible &= !cluster
            .zone_config()
            .drain(node.zone.as_deref())
            .is_some_and(|it| it.fails_health_checks);
        if self.settled.as_ref() == Some(&node) {
            return Ok(false);
        }
        if cluster.node().is_none() {
            let name = cluster.viewpoint().name;
            warn!(
                "there is no Node named {name}, so this node has no zone (check --hostname-override)"
            );
        }
        let addresses: Vec<_> =
            self.options.primary_address.iter().chain(&node.addresses).copied().collect();
        self.set_pod_ranges(match &self.options.pod_sources {
            PodSources::Within(ranges) => ranges,
            PodSources::OfNode => &node.pod_cidrs,
            PodSources::ByDevice => &[],
        })?;
        let first =
            |family: Family| family.among(&addresses).next().map_or_else(Addr::default, Addr::from);
        (self.wanted.node_v4, self.wanted.node_v6) = (first(Family::V4), first(Family::V6));
        self.wanted.flags.set(SettingsFlags::ELIGIBLE, node.eligible);
        self.wanted.flags.set(SettingsFlags::HAS_ZONE, node.zone.is_some());
        self.write()?;
        self.settled = Some(node);
        Ok(true)
    }

    fn set_pod_ranges(&self, ranges: &[IpNet]) -> Result<()> {
        let wanted: HashSet<_> =
            ranges.iter().map(|range| range_key(PortId::NONE, *range)).collect();
        wanted.iter().try_for_each(|key| self.maps.ranges.put(key, &1))?;
        let held = self.maps.ranges.entries()?.into_iter().map(|(key, _)| key);
        let mut stale = held.filter(|key| key.owner() == PortId::NONE && !wanted.contains(key));
        stale.try_for_each(|key| self.maps.ranges.delete(&key))
    }
}
