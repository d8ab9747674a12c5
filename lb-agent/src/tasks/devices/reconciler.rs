//! One look at the links, which leaves the hooks and the table of devices in step with them.

use std::{net::IpAddr, path::PathBuf, sync::Arc};

use anyhow::Result;

use super::{
    attachment::Attacher,
    link_cache::{LinkCache, LinkEvent},
    wakes::{Urgency, Wake},
    xdp::{Xdp, XdpChoice},
};
use crate::kernel::{
    datapath::{Attached, Hooks, Maps, pin_guard::PinState},
    node::{
        devices::PodNetwork,
        links::Announcement,
        node_ports::NodePorts,
        unsupported::{self, UnsupportedDevice},
    },
};

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub netns_dir: PathBuf,
    pub xdp: XdpChoice,
    pub pods: PodNetwork,
    pub node_ports: NodePorts,
}

/// The result of a look.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DeviceState {
    /// The primary addresses that it went by.
    pub primary: Vec<IpAddr>,
    /// Where health check ports listen. The unspecified address stands for all of its family.
    pub node_port_addresses: Vec<IpAddr>,
    /// How many devices lack their hooks.
    pub unattached: usize,
    pub unsupported: Vec<UnsupportedDevice>,
    /// Whether the looks since this one have been failing for a while.
    pub is_blind: bool,
    pub pins: PinState,
}

pub(crate) struct DeviceReconciler {
    attacher: Attacher,
    xdp: Xdp,
    maps: Arc<Maps>,
    link_cache: LinkCache,
    /// Whether the links have changed since pods were last looked for. An ipvlan pod's link is in
    /// the pod alone, and all that we hear of it is a change to its parent.
    may_have_guests: bool,
}

impl DeviceReconciler {
    pub(crate) fn new(hooks: Hooks, maps: Arc<Maps>, options: Options) -> Result<Self> {
        let primary = maps.primary_addresses()?;
        Ok(Self {
            attacher: Attacher::new(hooks, Arc::clone(&maps), options.netns_dir)?,
            xdp: Xdp::new(options.xdp),
            maps,
            link_cache: LinkCache::new(options.pods, options.node_ports, primary),
            may_have_guests: false,
        })
    }

    /// Puts the programs on every device that there is now.
    pub(crate) fn attach_all(mut self) -> Result<Attached> {
        self.look(true, true)?;
        Ok(Attached { outdated: self.attacher.outdated() })
    }

    /// Does what cannot wait for the next look, and says when that is due.
    pub(super) fn hear(&mut self, wake: Wake) -> Urgency {
        match wake {
            Wake::Primary(primary) => self.link_cache.primary = primary,
            Wake::Kernel(Announcement::PodLink(index, link)) => {
                match self.link_cache.note(index, *link) {
                    LinkEvent::Joined(devices) => {
                        let (links, sources) =
                            (&self.link_cache.network.links, self.link_cache.sources());
                        // The look that follows does the same, and reports what fails.
                        drop(self.attacher.greet(index, links, &devices, &sources));
                    }
                    LinkEvent::OfUplink => self.may_have_guests = true,
                    LinkEvent::OfPod => {}
                }
            }
            Wake::Kernel(Announcement::Links) => self.may_have_guests = true,
            Wake::Kernel(Announcement::Route { is_new, routing }) if routing.local.is_empty() => {
                // A routing daemon changes many routes, and hardly ever what they say of a link.
                let known = &self.link_cache.network.routing.through;
                let is_news = routing
                    .through
                    .iter()
                    .any(|(link, has_gateway)| known.get(link) < Some(has_gateway));
                return match (is_new, is_news) {
                    (true, true) => Urgency::Now,
                    (true, false) => Urgency::Never,
                    (false, _) => Urgency::Later,
                };
            }
            Wake::Kernel(Announcement::Route { .. } | Announcement::Other) => {}
        }
        Urgency::Now
    }

    pub(super) fn look(&mut self, rescan: bool, is_poll: bool) -> Result<DeviceState> {
        if rescan {
            self.link_cache.scan(&self.maps)?;
        }
        let LinkCache { network, devices, primary, node_port_addresses, .. } = &self.link_cache;
        let (links, sources) = (&network.links, self.link_cache.sources());
        // Entering namespaces takes a while, so on a node without guests that waits for the poll.
        let search =
            (is_poll || self.attacher.has_guests()) && std::mem::take(&mut self.may_have_guests);
        let mut attachments = self.attacher.place(links, devices, &sources, search)?;
        if rescan || search {
            self.attacher.retain(devices)?;
            self.maps
                .sources()?
                .replace_all(&sources.table(attachments.table.values().copied()))?;
            self.xdp.apply(&mut self.attacher.hooks, links, &attachments.table);
        }
        self.xdp.flag(&mut attachments.table);
        self.maps.devices.replace_all(&attachments.table)?;
        Ok(DeviceState {
            primary: primary.clone(),
            node_port_addresses: node_port_addresses.clone(),
            unattached: attachments.unattached,
            unsupported: attachments
                .unsupported
                .into_iter()
                .chain(unsupported::of_links(links))
                .collect(),
            is_blind: false,
            pins: PinState::Whole,
        })
    }
}
