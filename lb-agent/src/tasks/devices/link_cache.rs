//! The node's links as they were last seen, and the tables of addresses that follow from them.

use std::net::IpAddr;

use anyhow::Result;
use lb_common::DeviceFlags;

use crate::kernel::{
    datapath::Maps,
    node::{
        addresses,
        devices::{self, Devices, PodNetwork},
        links::{self, Link, Network},
        node_ports::NodePorts,
        sources::Sources,
    },
};

pub(super) struct LinkCache {
    pods: PodNetwork,
    node_ports: NodePorts,
    /// The Node's primary addresses.
    pub primary: Vec<IpAddr>,
    pub network: Network,
    pub devices: Devices,
    pub node_port_addresses: Vec<IpAddr>,
}

/// What the announcement of a veth comes to.
pub(super) enum LinkEvent {
    /// It is new, or has joined a bridge. These are the devices with it.
    Joined(Devices),
    OfPod,
    OfUplink,
}

impl LinkCache {
    pub(super) fn new(pods: PodNetwork, node_ports: NodePorts, primary: Vec<IpAddr>) -> Self {
        let (network, devices, node_port_addresses) = Default::default();
        Self { pods, node_ports, primary, network, devices, node_port_addresses }
    }

    pub(super) fn sources(&self) -> Sources<'_> {
        Sources::new(&self.network.links, &self.primary)
    }

    /// Takes in a link from the kernel's announcement, ahead of the next scan.
    pub(super) fn note(&mut self, index: u32, link: Link) -> LinkEvent {
        let links = &mut self.network.links;
        match links.get_mut(&index).filter(|known| known.parent_netns.is_some()) {
            Some(known) if link.master.is_none() || link.master == known.master => {
                let device = self.devices.get(&index);
                let is_uplink = device.is_some_and(|it| !it.0.flags.contains(DeviceFlags::POD));
                return if is_uplink { LinkEvent::OfUplink } else { LinkEvent::OfPod };
            }
            Some(known) => known.master = link.master,
            None => drop(links.insert(index, link)),
        }
        LinkEvent::Joined(devices::devices(&self.network, &self.pods, &self.primary))
    }

    pub(super) fn scan(&mut self, maps: &Maps) -> Result<()> {
        let (network, ports, primary) = (links::scan()?, &self.node_ports, &self.primary[..]);
        let singles = addresses::singles(&network, ports, primary);
        maps.addresses.replace_all(&singles)?;
        maps.node_ranges()?.replace_all(&addresses::ranges(&network, ports, primary))?;
        self.node_port_addresses = addresses::listening(&singles, ports, primary);
        self.devices = devices::devices(&network, &self.pods, primary);
        self.network = network;
        Ok(())
    }
}
