//! Which links get our hooks, and what the programs are told about them and the node's addresses.
//! Pure.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use lb_common::{Addr, AddressFlags, Device, DeviceFlags};

use super::links::{Kind, Link, Links};
use crate::{
    config::{Config, DetectLocal},
    datapath::Framing,
    model::Family,
};

/// The devices to attach to. Each packet must cross exactly one of them on its way in, and one on
/// its way out. `primary` is the Node's primary addresses.
pub fn devices(
    links: &Links,
    config: &Config,
    primary: &[IpAddr],
) -> BTreeMap<u32, (Device, Framing)> {
    let device = |(index, link): (&u32, &Link)| {
        let master = link.master.and_then(|master| links.get(&master));
        let framing = link.framing.filter(|_| is_edge(link, master))?;
        let bridge = master.filter(|master| master.kind == Kind::Bridge);
        let is_pod = matches!(link.kind, Kind::Veth | Kind::PodDevice)
            && !is_uplink(link, primary)
            && link.addresses.iter().all(|address| is_pod_gateway(address, config))
            && bridge.is_none_or(|bridge| !is_uplink(bridge, primary));
        let has_stacked = links.values().any(|it| is_stacked_here(it) && it.parent == Some(*index));
        let is_shaped = link.has_traffic_control || bridge.is_some_and(|it| it.has_traffic_control);

        let mut flags = DeviceFlags::empty();
        flags.set(DeviceFlags::POD, is_pod);
        flags.set(DeviceFlags::PEER, is_pod && link.kind == Kind::Veth);
        flags.set(DeviceFlags::DETECTED, is_detected(bridge.unwrap_or(link), config));
        flags.set(DeviceFlags::BRIDGE_PORT, bridge.is_some());
        // A pod's link may be about to join a bridge, and the pod may send before we hear of that.
        flags.set(DeviceFlags::SHARED, bridge.is_some() || has_stacked || is_pod);
        flags
            .set(DeviceFlags::SHORTCUT, framing == Framing::Ethernet && !is_shaped && !has_stacked);
        let source = |family: Family| {
            // A Node's status need not list an address of each family that it has.
            let mut uplinks = links.values().filter(|it| it.has_gateway);
            source_address(bridge.unwrap_or(link), family, primary)
                .or_else(|| family.among(primary).next())
                .or_else(|| uplinks.find_map(|it| source_address(it, family, primary)))
                .map_or_else(Addr::default, Addr::from)
        };
        let device = Device {
            snat_v4: source(Family::V4),
            snat_v6: source(Family::V6),
            flags,
            peer_netns: link.parent_netns.filter(|_| is_pod).unwrap_or(-1),
            spare: [0; 2],
        };
        Some((*index, (device, framing)))
    };
    links.iter().filter_map(device).collect()
}

/// Whether packets enter and leave the node's stack here, and not on a device above or below.
fn is_edge(link: &Link, master: Option<&Link>) -> bool {
    let own_traffic = match link.kind {
        Kind::Bridge | Kind::Vrf | Kind::Inert => false,
        // With both ends here, it is a patch between bridges or a pod's link that is not yet moved.
        Kind::Veth | Kind::Stacked => link.parent_netns.is_some(),
        Kind::Nic | Kind::PodDevice | Kind::Other => true,
    };
    own_traffic && master.is_none_or(|master| matches!(master.kind, Kind::Bridge | Kind::Vrf))
}

fn is_stacked_here(link: &Link) -> bool {
    link.kind == Kind::Stacked && link.parent_netns.is_none()
}

/// A node's own link can be a veth too, as it is in kind.
fn is_uplink(link: &Link, primary: &[IpAddr]) -> bool {
    link.has_gateway || link.addresses.iter().any(|address| primary.contains(&address.addr()))
}

/// Whether a pod's link could have this address. A subnet of another kind means a network of hosts.
fn is_pod_gateway(address: &IpNet, config: &Config) -> bool {
    is_link_local(address.addr())
        || address.prefix_len() == address.max_prefix_len()
        || config.cluster_cidr.0.iter().any(|pods| pods.contains(address))
}

fn is_detected(arrives_on: &Link, config: &Config) -> bool {
    match config.detect_local_mode {
        DetectLocal::BridgeInterface => {
            config.pod_bridge_interface.as_ref() == Some(&arrives_on.name)
        }
        DetectLocal::InterfaceNamePrefix => config
            .pod_interface_name_prefix
            .as_ref()
            .is_some_and(|it| arrives_on.name.starts_with(it)),
        DetectLocal::ClusterCidr | DetectLocal::NodeCidr => false,
    }
}

const fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// The Node's own address if the link has it: any other may be a virtual one that moves away.
fn source_address(link: &Link, family: Family, primary: &[IpAddr]) -> Option<IpAddr> {
    let usable = link.addresses.iter().map(IpNet::addr);
    let usable = usable.filter(|ip| Family::of(*ip) == family && !is_link_local(*ip));
    usable.min_by_key(|ip| !primary.contains(ip))
}

/// The node's own addresses, and which of them have NodePorts.
pub fn addresses(
    links: &Links,
    config: &Config,
    primary: &[IpAddr],
) -> BTreeMap<Addr, AddressFlags> {
    let flags = |ip: IpAddr| {
        let ranges = config.node_port_ranges(Family::of(ip), primary);
        let listed = ranges.is_empty() || ranges.iter().any(|range| range.contains(&ip));
        match ip {
            _ if !listed => AddressFlags::empty(),
            _ if ip.is_loopback() && !config.has_loopback_node_ports() => AddressFlags::empty(),
            IpAddr::V4(_) if ip.is_loopback() => AddressFlags::NODE_PORTS,
            IpAddr::V6(_) if ip.is_loopback() || is_link_local(ip) => AddressFlags::empty(),
            _ => AddressFlags::all(),
        }
    };
    let all = links.values().flat_map(|link| &link.addresses).map(IpNet::addr);
    all.map(|ip| (ip.into(), flags(ip))).collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn link(name: &str, kind: Kind, addresses: &[&str]) -> Link {
        Link {
            name: name.into(),
            kind,
            framing: Some(Framing::Ethernet),
            parent_netns: (kind == Kind::Veth).then_some(7),
            addresses: addresses.iter().map(|text| text.parse().unwrap()).collect(),
            ..Link::default()
        }
    }

    /// The names of the devices that get hooks, each marked if it is a pod's.
    fn hooked(links: impl IntoIterator<Item = Link>) -> Vec<String> {
        let links: Links = (1..).zip(links).collect();
        let config = Config::parse_from(["lb-agent", "--cluster-cidr=10.244.0.0/16"]);
        let devices = devices(&links, &config, &[]);
        let mark =
            |device: &Device| if device.flags.contains(DeviceFlags::POD) { " (pod)" } else { "" };
        devices
            .iter()
            .map(|(index, (it, _))| format!("{}{}", links[index].name, mark(it)))
            .collect()
    }

    #[test]
    fn a_veth_with_a_gateway_or_a_subnet_is_an_uplink() {
        let links = [
            Link { has_gateway: true, ..link("eth0", Kind::Veth, &["172.18.0.2/32"]) },
            link("eth1", Kind::Veth, &["192.168.9.2/24"]),
            link("ptp", Kind::Veth, &["10.244.0.1/32", "fe80::1/64"]),
            link("subnet", Kind::Veth, &["10.244.0.5/30"]),
        ];
        assert_eq!(hooked(links), ["eth0", "eth1", "ptp (pod)", "subnet (pod)"]);
    }

    #[test]
    fn a_link_without_an_address_borrows_the_nodes_or_else_the_uplinks() {
        let uplink = Link { has_gateway: true, ..link("eth0", Kind::Nic, &["192.168.0.2/24"]) };
        let links = Links::from([(1, uplink), (2, link("cali0", Kind::Veth, &[]))]);
        let (node, of_uplink): (IpAddr, IpAddr) = ([10, 0, 0, 9].into(), [192, 168, 0, 2].into());
        for (primary, expected) in [(&[node][..], node), (&[], of_uplink)] {
            let devices = devices(&links, &Config::parse_from(["lb-agent"]), primary);
            assert_eq!(devices[&2].0.snat_v4, expected.into());
        }
    }

    #[test]
    fn a_packet_crosses_one_hook_however_the_devices_are_stacked() {
        let links = [
            link("cni0", Kind::Bridge, &["10.244.0.1/24"]),
            Link { master: Some(1), ..link("port", Kind::Veth, &[]) },
            link("bond0", Kind::Other, &["192.168.0.2/24"]),
            Link { master: Some(3), ..link("slave", Kind::Nic, &[]) },
            Link { parent: Some(3), ..link("macvlan0", Kind::Stacked, &[]) },
            link("nodelocaldns", Kind::Inert, &["10.96.0.10/32"]),
        ];
        assert_eq!(hooked(links), ["port (pod)", "bond0"]);
    }
}
