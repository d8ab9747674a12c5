//! Watches what the kernel does not announce to us: the firewall, IPsec and other proxies.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::SettingsFlags;
use log::warn;

use crate::kernel::{
    datapath::Maps,
    node::{
        conntrack,
        firewall::{self, Bypassed, kube_proxy},
        unsupported::{self, UnsupportedDevice},
    },
};

const POLL: Duration = Duration::from_secs(1);
/// With many rules or connections, reading them takes no more than one part in this many of the time.
const SHARE: u32 = 100;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NodeState {
    /// When the look began.
    pub at: Instant,
    pub bypassed: Vec<Bypassed>,
    pub ipsec: Option<UnsupportedDevice>,
    /// Whether it has found that no TCP connection to a frontend can be another proxy's.
    pub is_sole_proxy: bool,
}

/// Puts a costly question off after each time that it is asked.
struct Pace(Instant);

impl Pace {
    fn when_due<T>(&mut self, ask: impl FnOnce() -> T) -> Option<T> {
        let start = Instant::now();
        let answer = (self.0 <= start).then(ask)?;
        self.0 = start + (start.elapsed() * SHARE).min(LONGEST_PAUSE);
        Some(answer)
    }
}

struct NodeMonitor {
    /// The generation at which nftables was last read, and what it held.
    generation: Option<u32>,
    in_nftables: Vec<Bypassed>,
    rules: Pace,
    proxies: Pace,
}

fn is_sole_proxy(maps: &Maps) -> Result<bool> {
    Ok(kube_proxy::places()?.is_empty() && !conntrack::has_inherited_tcp(maps)?)
}

impl NodeMonitor {
    fn look(&mut self, maps: &Maps) -> Result<NodeState> {
        let (at, generation) = (Instant::now(), firewall::generation());
        if generation != self.generation
            && let Some(found) = self.rules.when_due(firewall::bypassed_in_nftables)
        {
            (self.in_nftables, self.generation) = (found?, generation);
        }
        let bypassed = [&self.in_nftables[..], &firewall::bypassed_in_legacy()?].concat();
        // The answer counts only once the frontends are ours.
        let flags = maps.read_settings()?.flags;
        let is_sole_proxy = flags.contains(SettingsFlags::COMPLETE)
            && !flags.contains(SettingsFlags::SOLE_PROXY)
            && self.proxies.when_due(|| is_sole_proxy(maps)).is_some_and(|it| it.unwrap_or(false));
        Ok(NodeState { at, bypassed, ipsec: unsupported::of_ipsec()?, is_sole_proxy })
    }
}

/// Reports each change. It never returns.
pub(crate) fn watch(maps: &Maps, report: impl Fn(NodeState)) -> Result<()> {
    let (rules, proxies) = (Pace(Instant::now()), Pace(Instant::now()));
    let mut node_monitor =
        NodeMonitor { generation: None, in_nftables: Vec::new(), rules, proxies };
    let (mut last, mut said) = ((Vec::new(), None), String::new());
    loop {
        match node_monitor.look(maps).map_err(|error| format!("{error:#}")) {
            Ok(node_state) => {
                let seen = (node_state.bypassed.clone(), node_state.ipsec.clone());
                if std::mem::replace(&mut last, seen) != last || node_state.is_sole_proxy {
                    report(node_state);
                }
            }
            Err(error) if error == said => {}
            Err(error) => {
                warn!("firewall rules that zonelb bypasses may go unnoticed: {error}");
                said = error;
            }
        }
        thread::sleep(POLL);
    }
}
