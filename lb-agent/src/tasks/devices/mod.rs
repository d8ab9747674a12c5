//! Keeps the hooks, and the tables of devices and addresses, in step with the node's links.

pub mod placement;
mod xdp;

use std::{
    net::IpAddr,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_common::DeviceFlags;
use log::warn;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use self::{placement::Placer, xdp::Xdp};
use crate::{
    config::{Config, Switch, XdpChoice},
    kernel::{
        datapath::{Attached, Hooks, Maps},
        node::{
            addresses,
            devices::{self, Devices},
            gaps::{self, Gap},
            links::{self, Announcement, Link, Network},
            sources::Sources,
        },
    },
};

/// The kernel announces neither another owner's TCX program nor a device's XDP features.
const POLL: Duration = Duration::from_millis(500);
/// After this long without a whole look, new devices and addresses may be going unserved.
const PATIENCE: Duration = Duration::from_secs(10);

/// A reason to look at the links again.
pub enum Wake {
    Kernel(Announcement),
    /// The Node has these primary addresses.
    Primary(Vec<IpAddr>),
}

/// The result of a look.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wired {
    /// The primary addresses that it went by.
    pub primary: Vec<IpAddr>,
    /// Where health check ports listen. The unspecified address stands for all of its family.
    pub node_port_addresses: Vec<IpAddr>,
    /// How many devices lack their hooks.
    pub unattached: usize,
    pub gaps: Vec<Gap>,
    /// Whether the looks since this one have been failing for a while.
    pub is_blind: bool,
}

pub struct Follower {
    placer: Placer,
    xdp: Xdp,
    maps: Arc<Maps>,
    config: Config,
    primary: Vec<IpAddr>,
    network: Network,
    devices: Devices,
    node_port_addresses: Vec<IpAddr>,
    /// Whether the links have changed since pods were last looked for. An ipvlan pod's link is in
    /// the pod alone, and all that we hear of it is a change to its parent.
    may_have_guests: bool,
}

impl Follower {
    pub fn new(
        hooks: Hooks,
        maps: Arc<Maps>,
        config: Config,
        primary: Vec<IpAddr>,
    ) -> Result<Self> {
        Ok(Self {
            placer: Placer::new(hooks, Arc::clone(&maps), config.netns.dir.clone())?,
            xdp: Xdp::new(if config.fast_path == Switch::Off {
                XdpChoice::Off
            } else {
                config.xdp
            }),
            maps,
            config,
            primary,
            network: Network::default(),
            devices: Devices::new(),
            node_port_addresses: Vec::new(),
            may_have_guests: false,
        })
    }

    /// Subscribes to the kernel's announcements, and returns the loop that passes them on. Each
    /// leads to a scan, so losing some to an overflow only costs time.
    pub fn subscribe(wake: Sender<Wake>) -> Result<impl FnOnce() -> Result<()>> {
        let mut socket = Socket::new(NETLINK_ROUTE).context("cannot open a netlink socket")?;
        socket.bind_auto()?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
        ] {
            socket.add_membership(group).context("cannot follow the node's links")?;
        }
        Ok(move || {
            loop {
                let announcement = match socket.recv_from_full() {
                    Ok((bytes, _)) => links::announced(&bytes),
                    Err(error)
                        if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EINTR)) =>
                    {
                        Announcement::Links
                    }
                    Err(error) => return Err(error).context("cannot follow the node's links"),
                };
                wake.send(Wake::Kernel(announcement))?;
            }
        })
    }

    pub fn run(mut self, wakes: &Receiver<Wake>, report: impl Fn(Wired)) -> Result<()> {
        let (mut stale, mut last, mut failing_since) = (true, None::<Wired>, None);
        let mut next_poll = Instant::now();
        loop {
            let is_poll = next_poll <= Instant::now();
            if is_poll {
                next_poll = Instant::now() + POLL;
            }
            let wired = match self.look(stale, is_poll) {
                Ok(wired) => {
                    (stale, failing_since) = (wired.unattached > 0, None);
                    Some(wired)
                }
                Err(error) => {
                    warn!("{error:#}; retrying");
                    stale = true;
                    let is_blind =
                        failing_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
                    last.clone().map(|last| Wired { is_blind, ..last })
                }
            };
            if wired != last {
                last.clone_from(&wired);
                wired.into_iter().for_each(&report);
            }
            let first =
                match wakes.recv_timeout(next_poll.saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    first => first.ok(),
                };
            for wake in first.into_iter().chain(wakes.try_iter()) {
                stale = true;
                match wake {
                    Wake::Primary(primary) => self.primary = primary,
                    // The scan that follows does the same, and reports what fails.
                    Wake::Kernel(Announcement::PodLink(index, link)) => {
                        drop(self.greet(index, *link));
                    }
                    Wake::Kernel(Announcement::Links) => self.may_have_guests = true,
                    Wake::Kernel(Announcement::Other) => {}
                }
            }
        }
    }

    /// Puts the programs on every device that there is now.
    pub fn attach_all(mut self) -> Result<Attached> {
        self.look(true, true)?;
        Ok(Attached { outdated: self.placer.outdated() })
    }

    fn greet(&mut self, index: u32, link: Link) -> Result<()> {
        let links = &mut self.network.links;
        match links.get_mut(&index).filter(|known| known.parent_netns.is_some()) {
            Some(known) if link.master.is_none() || link.master == known.master => {
                // An uplink can be a veth too.
                let device = self.devices.get(&index);
                self.may_have_guests |=
                    device.is_some_and(|it| !it.0.flags.contains(DeviceFlags::POD));
                return Ok(());
            }
            Some(known) => known.master = link.master,
            None => drop(links.insert(index, link)),
        }
        let devices = devices::devices(&self.network, &self.config, &self.primary);
        let links = &self.network.links;
        self.placer.greet(index, links, &devices, &Sources::new(links, &self.primary))
    }

    fn scan(&mut self) -> Result<()> {
        let (network, config, primary) = (links::scan()?, &self.config, &self.primary[..]);
        let singles = addresses::singles(&network, config, primary);
        self.maps.addresses.replace_all(&singles)?;
        self.maps.node_ranges()?.replace_all(&addresses::ranges(&network, config, primary))?;
        self.node_port_addresses = addresses::listening(&singles, config, primary);
        self.devices = devices::devices(&network, config, primary);
        self.network = network;
        Ok(())
    }

    fn look(&mut self, rescan: bool, is_poll: bool) -> Result<Wired> {
        if rescan {
            self.scan()?;
        }
        let links = &self.network.links;
        let sources = Sources::new(links, &self.primary);
        // Entering namespaces takes a while, so on a node without guests that waits for the poll.
        let search =
            (is_poll || self.placer.has_guests()) && std::mem::take(&mut self.may_have_guests);
        let mut placed = self.placer.place(links, &self.devices, &sources, search)?;
        if rescan || search {
            self.placer.retain(&self.devices)?;
            self.maps.sources()?.replace_all(&sources.table(placed.table.values().copied()))?;
            self.xdp.apply(&mut self.placer.hooks, links, &placed.table);
        }
        self.xdp.flag(&mut placed.table);
        self.maps.devices.replace_all(&placed.table)?;
        Ok(Wired {
            primary: self.primary.clone(),
            node_port_addresses: self.node_port_addresses.clone(),
            unattached: placed.unattached,
            gaps: placed.gaps.into_iter().chain(gaps::of_links(links)).collect(),
            is_blind: false,
        })
    }
}
