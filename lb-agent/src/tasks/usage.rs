//! The thread that tells the ledger whose pods have which addresses, and the programs where peers are.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use anyhow::Result;
use ipnet::IpNet;
use jiff::Timestamp;
use lb_common::{Name, PeerId, ServiceId};
use lb_core::{
    model::Node,
    peers::{Knowledge, PeerTable},
    usage::{ServiceName, Watch},
    zone_config::{self, ZoneConfig},
};
use lb_kube::{PodNews, Reading, zones};
use log::warn;

use super::books::Books;
use crate::kernel::{datapath::Maps, node::addresses::in_list};

const TICK: Duration = Duration::from_secs(30);

pub(crate) enum Input {
    Node(Node),
    /// Of the ConfigMap with this name.
    Config(&'static str, Reading),
    Pods(PodNews),
    /// Services that have been deleted, and the names of those that this agent has known.
    Gone(BTreeSet<ServiceId>, HashMap<ServiceId, ServiceName>),
}

#[derive(Default)]
struct Follower {
    cluster_cidr: Vec<IpNet>,
    node: Option<Node>,
    zones: Option<ZoneConfig>,
    discovered: Option<ZoneConfig>,
    are_peers_due: bool,
    pods: Vec<PodNews>,
    was_forbidden: bool,
    gone: BTreeSet<ServiceId>,
    names: HashMap<ServiceId, ServiceName>,
}

impl Follower {
    fn take_in(&mut self, input: Input, maps: &Maps) {
        match input {
            Input::Node(node) => {
                self.are_peers_due |= self.node.as_ref() != Some(&node);
                self.node = Some(node);
            }
            Input::Config(name, reading) => {
                let known = match name {
                    zone_config::ZONES => &mut self.zones,
                    zone_config::RANGES => &mut self.discovered,
                    _ => return,
                };
                let entries = match reading {
                    Reading::Read(entries) => entries,
                    _ if known.is_some() => return,
                    // The last agent's table is better than one without that ConfigMap.
                    Reading::Failed if maps.peers.count().is_ok_and(|it| it > 0) => return,
                    Reading::Failed | Reading::Forbidden => zone_config::ConfigMapData::default(),
                };
                let (config, faults) = zones::read_zone_config(&entries, Timestamp::now());
                if name == zone_config::RANGES {
                    for line in zones::fault_lines(name, &faults) {
                        warn!("{line}");
                    }
                }
                self.are_peers_due |= known.as_ref() != Some(&config);
                *known = Some(config);
            }
            Input::Pods(news) => {
                if matches!(news, PodNews::Forbidden)
                    && !std::mem::replace(&mut self.was_forbidden, true)
                {
                    warn!(
                        "may not watch this node's Pods, so their traffic has no workload (apply this release's manifest, or pass --watch-pods=false)"
                    );
                }
                self.pods.push(news);
            }
            Input::Gone(services, names) => {
                self.gone.extend(services);
                self.names.extend(names);
            }
        }
    }

    fn tell_ledger(&mut self, books: &Books) -> Result<()> {
        if self.pods.is_empty() && self.gone.is_empty() {
            return Ok(());
        }
        books.with_names(std::mem::take(&mut self.names), |ledger, moment| {
            ledger.forget(&std::mem::take(&mut self.gone));
            let mut changes = Vec::new();
            for news in self.pods.drain(..) {
                let watch = match news {
                    PodNews::Change(change) => {
                        changes.push(*change);
                        continue;
                    }
                    PodNews::Forbidden => Watch::Withheld,
                    PodNews::Failed => Watch::Stale,
                };
                ledger.follow_pods(changes.drain(..), moment);
                ledger.lose_pods(watch);
            }
            ledger.follow_pods(changes, moment);
        })
    }

    /// The ledger learns each id before the programs can count under it.
    fn write_peers(&mut self, books: &Books, tell: impl Fn(PeerTable)) -> Result<()> {
        let Self {
            node: Some(node),
            zones: Some(zones),
            discovered: Some(discovered),
            are_peers_due: true,
            ..
        } = self
        else {
            return Ok(());
        };
        let (zone, addresses) = (node.zone.as_deref(), &*node.addresses);
        let knowledge =
            Knowledge { zones, discovered, cluster_cidr: &self.cluster_cidr, zone, addresses };
        let (table, regions) = (knowledge.table(), knowledge.regions());
        zone.map(|it| books.maps.zones.put(&Maps::OWN_ZONE, &Name::new(it))).transpose()?;
        let is_by_pod = books.with(|ledger, _| {
            ledger.provider = node.provider;
            ledger.name_regions(regions);
            ledger.name_peers(&table);
            ledger.is_by_pod
        })?;
        tell(table.clone());
        let id =
            |peer: Option<lb_core::peers::Peer>| peer.map_or(PeerId::NONE, |it| it.id(is_by_pod));
        let entries: BTreeMap<_, _> =
            table.into_iter().map(|(range, it)| (in_list(0, range), id(it))).collect();
        books.maps.peers.replace_all(&entries)?;
        self.are_peers_due = false;
        Ok(())
    }
}

/// Follows the inputs until their sender has gone. What fails is tried again at the next tick.
pub(crate) fn run(
    books: &Books,
    cluster_cidr: Vec<IpNet>,
    inputs: &Receiver<Input>,
    tell: impl Fn(PeerTable),
) {
    let (mut follower, mut due) =
        (Follower { cluster_cidr, ..Follower::default() }, Instant::now() + TICK);
    loop {
        let first = match inputs.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        first.into_iter().chain(inputs.try_iter()).for_each(|it| follower.take_in(it, &books.maps));
        let mut outcome = follower.tell_ledger(books).and(follower.write_peers(books, &tell));
        if due <= Instant::now() {
            (outcome, due) = (outcome.and(books.tidy()), Instant::now() + TICK);
        }
        outcome.unwrap_or_else(|error| warn!("the traffic's counts may be behind: {error:#}"));
    }
}
