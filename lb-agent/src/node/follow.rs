//! Keeps the hooks, the device table and the address table in step with the node's links.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_common::{AddressFlags, Device, DeviceFlags};
use log::{info, warn};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::{
    devices,
    links::{self, Kind, Link, Links},
    xdp_features,
};
use crate::{
    config::{Config, Switch, XdpChoice},
    datapath::{Framing, Hooks, Maps, XdpAttachment},
    model::Family,
};

/// The kernel announces neither another owner's TCX program nor a device's XDP features.
const POLL: Duration = Duration::from_millis(500);

/// A reason to look at the links again.
pub enum Wake {
    /// The kernel has announced something: perhaps a link that may lead to a pod.
    Kernel(Option<(u32, Link)>),
    /// The Node has these primary addresses.
    Primary(Vec<IpAddr>),
}

/// The result of a look.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wired {
    /// The primary addresses that it went by.
    pub primary: Vec<IpAddr>,
    /// Where health check ports listen. The unspecified address stands for all of its family.
    pub node_port_addresses: Vec<IpAddr>,
    /// How many devices lack their hooks.
    pub unattached: usize,
}

pub struct Follower {
    hooks: Hooks,
    maps: Arc<Maps>,
    config: Config,
    primary: Vec<IpAddr>,
    links: Links,
    /// What has been said about each device, so that it is said once.
    said: HashMap<(u32, &'static str), String>,
    /// When each device was last asked whether it has another owner's TCX program, and its answer.
    foreign: HashMap<u32, (Instant, bool)>,
    without_xdp: HashSet<u32>,
    knows_transmitters: bool,
}

impl Follower {
    pub fn new(hooks: Hooks, maps: Arc<Maps>, config: Config, primary: Vec<IpAddr>) -> Self {
        let (said, foreign, without_xdp) = Default::default();
        let knows_transmitters = xdp_features::transmitters().is_ok();
        Self {
            hooks,
            maps,
            config,
            primary,
            links: Links::new(),
            said,
            foreign,
            without_xdp,
            knows_transmitters,
        }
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
        ] {
            socket.add_membership(group).context("cannot follow the node's links")?;
        }
        Ok(move || {
            loop {
                match socket.recv_from_full() {
                    Err(error)
                        if !matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EINTR)) =>
                    {
                        return Err(error).context("cannot follow the node's links");
                    }
                    received => {
                        let link = received.ok().and_then(|(bytes, _)| links::announced(&bytes));
                        wake.send(Wake::Kernel(link))?;
                    }
                }
            }
        })
    }

    pub fn run(mut self, wakes: &Receiver<Wake>, report: impl Fn(Wired)) -> Result<()> {
        let (mut stale, mut last) = (true, None);
        loop {
            let next_poll = Instant::now() + POLL;
            match self.look(stale) {
                Ok(wired) => {
                    stale = wired.unattached > 0;
                    if last.replace(wired.clone()).as_ref() != Some(&wired) {
                        report(wired);
                    }
                }
                Err(error) => {
                    warn!("{error:#}; retrying");
                    stale = true;
                }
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
                    Wake::Kernel(Some((index, link))) => drop(self.greet(index, link)),
                    Wake::Kernel(None) => {}
                }
            }
        }
    }

    /// Puts the programs on every device that there is now.
    pub fn attach_all(mut self) -> Result<()> {
        ensure!(self.look(true)?.unattached == 0, "some devices do not take the programs");
        Ok(())
    }

    /// Hooks a pod's link at once. On a full node a scan takes milliseconds, and the pod is waiting.
    fn greet(&mut self, index: u32, link: Link) -> Result<()> {
        match self.links.get_mut(&index).filter(|known| known.parent_netns.is_some()) {
            Some(known) if link.master.is_none() || link.master == known.master => return Ok(()),
            Some(known) => known.master = link.master,
            None => drop(self.links.insert(index, link)),
        }
        let devices = devices::devices(&self.links, &self.config, &self.primary);
        let Some((device, framing)) = devices.get(&index) else { return Ok(()) };
        self.describe(index, device)?;
        self.hooks.attach_tc(index, &self.links[&index].name, *framing)
    }

    /// Tells the programs of a device that is new or has changed, without the flags that take longer.
    fn describe(&self, index: u32, device: &Device) -> Result<()> {
        let plain = |it: &Device| Device {
            flags: it.flags - DeviceFlags::SHORTCUT - DeviceFlags::XDP,
            ..*it
        };
        if self.maps.devices.get(&index)?.as_ref().map(plain) == Some(plain(device)) {
            return Ok(());
        }
        self.maps.devices.put(&index, &plain(device))
    }

    fn look(&mut self, rescan: bool) -> Result<Wired> {
        let links = if rescan { links::scan()? } else { std::mem::take(&mut self.links) };
        let addresses = devices::addresses(&links, &self.config, &self.primary);
        let devices = devices::devices(&links, &self.config, &self.primary);
        let mut unattached = 0;
        if rescan {
            self.maps.addresses.replace_all(&addresses)?;
            // A new pod is waiting, so its hooks go in before anything slower is looked at.
            for (index, (device, framing)) in &devices {
                self.describe(*index, device)?;
                unattached += usize::from(!self.attach(*index, &links[index], *framing));
            }
            self.hooks.retain(|index| devices.contains_key(&index))?;
            self.said.retain(|(index, _), _| devices.contains_key(index));
            self.foreign.retain(|index, _| devices.contains_key(index));
            self.without_xdp.retain(|index| devices.contains_key(index));
        }

        let mut transmitters = None;
        let mut table = BTreeMap::new();
        for (index, (mut device, framing)) in devices {
            let link = &links[&index];
            let ask = || (Instant::now(), self.hooks.has_foreign_tcx(index, &link.name));
            let answer = self.foreign.entry(index).or_insert_with(ask);
            if !rescan || answer.0.elapsed() >= POLL {
                *answer = ask();
            }
            if answer.1 {
                device.flags.remove(DeviceFlags::SHORTCUT);
            }
            let is_uplink =
                framing == Framing::Ethernet && !device.flags.contains(DeviceFlags::POD);
            let can_transmit = match self.set_xdp(index, link, is_uplink, rescan) {
                Some(XdpAttachment::Native) => transmitters
                    .get_or_insert_with(|| xdp_features::transmitters().unwrap_or_default())
                    .contains(&index),
                attachment => attachment.is_some(),
            };
            device.flags.set(DeviceFlags::XDP, can_transmit);
            table.insert(index, device);
        }
        self.maps.devices.replace_all(&table)?;
        self.links = links;

        let open = addresses.iter().filter(|(_, flags)| flags.contains(AddressFlags::NODE_PORTS));
        let open: Vec<IpAddr> = open.map(|(addr, _)| (*addr).into()).collect();
        let mut node_port_addresses = Vec::new();
        for family in [Family::V4, Family::V6] {
            if self.config.node_port_ranges(family, &self.primary).is_empty() {
                node_port_addresses.push(family.unspecified());
            } else {
                node_port_addresses.extend(family.among(&open));
            }
        }
        Ok(Wired { primary: self.primary.clone(), node_port_addresses, unattached })
    }

    fn attach(&mut self, index: u32, link: &Link, framing: Framing) -> bool {
        let Err(error) = self.hooks.attach_tc(index, &link.name, framing) else { return true };
        // One that has gone or been renamed since the scan has been announced, and is no fault.
        if nix::net::if_::if_nametoindex(link.name.as_str()) != Ok(index) {
            return true;
        }
        if self.is_news(index, "tc", format!("{error:#}")) {
            warn!("cannot attach to {:?}, retrying: {error:#}", link.name);
        }
        false
    }

    /// Attaches or detaches XDP as the flags ask, and returns how it is attached.
    fn set_xdp(
        &mut self,
        index: u32,
        link: &Link,
        is_uplink: bool,
        apply: bool,
    ) -> Option<XdpAttachment> {
        let is_wired = is_uplink && matches!(link.kind, Kind::Nic | Kind::Veth);
        let wanted = match self.config.xdp {
            _ if !is_wired || self.config.fast_path == Switch::Off => None,
            XdpChoice::Off => None,
            XdpChoice::Auto if link.kind == Kind::Veth => {
                if self.is_news(index, "xdp", String::new()) {
                    info!(
                        "{:?} stays on TC: it is a veth, where XDP takes GSO from the peer",
                        link.name
                    );
                }
                None
            }
            XdpChoice::Auto if !self.knows_transmitters => {
                if self.is_news(index, "xdp", String::new()) {
                    info!(
                        "{:?} stays on TC: before Linux 6.3 the kernel does not say which devices \
                         can transmit from XDP",
                        link.name
                    );
                }
                None
            }
            XdpChoice::Auto | XdpChoice::Native => Some(XdpAttachment::Native),
            XdpChoice::Generic => Some(XdpAttachment::Generic),
        }
        // Attaching can reset a NIC, so a refusal is not tried again.
        .filter(|_| !self.without_xdp.contains(&index));
        if !apply {
            return wanted;
        }
        match self.hooks.set_xdp(index, wanted) {
            Ok(()) => {
                if let Some(how) =
                    wanted.filter(|how| self.is_news(index, "xdp", format!("{how:?}")))
                {
                    info!("XDP is attached to {:?} ({how:?})", link.name);
                }
                wanted
            }
            Err(error) => {
                if self.without_xdp.insert(index) {
                    warn!("{:?} stays on TC: it does not take XDP: {error:#}", link.name);
                }
                None
            }
        }
    }

    fn is_news(&mut self, index: u32, topic: &'static str, text: String) -> bool {
        let is_news = self.said.get(&(index, topic)) != Some(&text);
        self.said.insert((index, topic), text);
        is_news
    }
}
