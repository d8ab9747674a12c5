//! A snapshot of the node's links, with what netlink says about each.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_route::tc::TcHandle;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::routes::{self, Routing};
use crate::kernel::{
    datapath::{
        clsact::{self, TcRaw},
        site::{Filters, Framing},
    },
    netlink::{Attributes, Netlink, Raw, attribute},
};

type LinkRaw = Raw<16>;
type AddressRaw = Raw<8>;

/// Queueing disciplines that only queue, as a NIC has by default.
const PLAIN_QDISCS: [&str; 8] =
    ["noqueue", "noop", "mq", "pfifo_fast", "pfifo", "bfifo", "fq_codel", "fq"];

const ARPHRD_RAWIP: u16 = 519;
const SKIP_STATISTICS: u32 = 1 << 3;
const VLAN_ID: u16 = 1;
const IPVLAN_MODE: u16 = 1;
const VXLAN_EXTERNAL: u16 = 25;
const GENEVE_EXTERNAL: u16 = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Real or emulated hardware.
    #[default]
    Nic,
    Veth,
    /// Another device that can lead to a pod: netkit or tap.
    PodDevice,
    Bridge,
    Vrf,
    /// macvlan, ipvlan or VLAN 0, whose packets look like the parent's own there.
    Stacked,
    /// Carries no traffic of its own: loopback, dummy or ifb.
    Inert,
    Vlan,
    /// A tunnel, a bond and the like.
    Other,
}

/// One of a link's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub ip: IpAddr,
    /// What it reaches directly: on a point-to-point link, the other end.
    pub subnet: IpNet,
    /// Whether the kernel would choose it as a source: it is global, and not secondary, temporary,
    /// tentative or deprecated.
    pub is_source: bool,
}

#[derive(Clone, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub(crate) struct Link {
    pub name: String,
    pub kind: Kind,
    /// The kernel's name for its kind, which hardware does not have.
    pub kind_name: String,
    /// None for a link layer that the programs cannot read.
    pub framing: Option<Framing>,
    /// The last four bytes of its MAC address.
    pub mac_tail: u32,
    /// Administratively.
    pub is_up: bool,
    /// Whether a frame's addresses and mark are all that it needs to send the frame.
    pub needs_no_route: bool,
    /// Whether it is an ipvlan whose packets the parent's namespace routes.
    pub is_routed_by_parent: bool,
    pub master: Option<u32>,
    /// A veth's peer, or the device that this one is stacked on.
    pub parent: Option<u32>,
    /// The namespace of `parent`, if that is another.
    pub parent_netns: Option<i32>,
    /// In the kernel's order, which puts the preferred source first.
    pub addresses: Vec<Address>,
    /// The IPv4 source that the kernel lends it, if it has none.
    pub borrowed_v4: Option<IpAddr>,
    pub has_route: bool,
    /// Whether a route leads through it to a gateway.
    pub has_gateway: bool,
    /// Whether it has a qdisc that does more than queue.
    pub is_shaped: bool,
    /// Whether the plain ingress qdisc holds the place of a clsact one.
    pub has_ingress_qdisc: bool,
    pub filters: Filters,
}

pub(crate) type Links = BTreeMap<u32, Link>;

/// The node's links, and what its routes say beyond them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Network {
    pub links: Links,
    pub routing: Routing,
}

pub(crate) fn scan() -> Result<Network> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut links = list(&netlink)?;
    let addresses = netlink.dump(&AddressRaw::new(libc::RTM_GETADDR, &[]));
    for message in addresses.context("cannot list the addresses")? {
        if let Some(link) = links.get_mut(&message.word(4)) {
            link.addresses.extend(address(&message));
        }
    }
    let routing = routes::read(&netlink)?;
    for (index, link) in &mut links {
        let has_gateway = routing.through.get(index);
        (link.has_route, link.has_gateway) = (has_gateway.is_some(), has_gateway == Some(&true));
    }
    for qdisc in clsact::qdiscs()? {
        if let Some(link) = links.get_mut(&qdisc.word(4)) {
            add_qdisc(link, &qdisc)?;
        }
    }
    // Only the kernel knows its order of devices. The answer is the same for all that are in no VRF.
    let mut lent = None;
    for (index, link) in links.iter_mut().filter(|(_, link)| link.is_up && link.master.is_none()) {
        if !link.addresses.iter().any(|it| it.ip.is_ipv4()) {
            lent = lent.or_else(|| routes::source_v4(&netlink, *index));
            link.borrowed_v4 = lent;
        }
    }
    Ok(Network { links, routing })
}

/// The links of the socket's namespace, without their addresses, routes and qdiscs.
pub(crate) fn list(netlink: &Netlink) -> Result<Links> {
    // Only with a mask does the kernel make room for its largest link, however many names that has.
    let mask = attribute(libc::IFLA_EXT_MASK, &SKIP_STATISTICS.to_ne_bytes());
    let all = netlink.dump(&LinkRaw::new(libc::RTM_GETLINK, &[mask]));
    Ok(all.context("cannot list the links")?.iter().map(link).collect())
}

/// Whether something has failed because its link is being deleted. The name outlasts the hooks.
pub(crate) fn has_gone(index: u32, error: &anyhow::Error) -> bool {
    let code = error.root_cause().downcast_ref().and_then(std::io::Error::raw_os_error);
    code == Some(libc::ENODEV) || nix::net::if_::if_indextoname(index).is_err()
}

/// What the kernel has announced.
pub(crate) enum Announcement {
    /// A link that may lead to a pod.
    PodLink(u32, Box<Link>),
    /// Any other change to the links, or news that was lost.
    Links,
    /// A route has come or gone, which alone would say this.
    Route {
        is_new: bool,
        routing: Routing,
    },
    Other,
}

pub(crate) fn announced(bytes: &[u8]) -> Announcement {
    if let Some((is_new, routing)) = routes::announced(bytes) {
        return Announcement::Route { is_new, routing };
    }
    let Ok(NetlinkPayload::InnerMessage(message)) =
        NetlinkMessage::<LinkRaw>::deserialize(bytes).map(|it| it.payload)
    else {
        return Announcement::Other;
    };
    if ![libc::RTM_NEWLINK, libc::RTM_DELLINK].contains(&message.kind) {
        return Announcement::Other;
    }
    let (index, link) = link(&message);
    let leads_away =
        matches!(link.kind, Kind::Veth | Kind::PodDevice) && link.parent_netns.is_some();
    if message.kind == libc::RTM_NEWLINK && leads_away {
        Announcement::PodLink(index, link.into())
    } else {
        Announcement::Links
    }
}

fn link(message: &LinkRaw) -> (u32, Link) {
    let attributes = message.attributes();
    let info = attributes.nested(&[libc::IFLA_LINKINFO]);
    let data = info.nested(&[libc::IFLA_INFO_DATA]);
    let kind_name = info.text(&[libc::IFLA_INFO_KIND]).unwrap_or_default();
    let layer = u16::from_ne_bytes([message.header[2], message.header[3]]);
    let framing = match layer {
        libc::ARPHRD_ETHER => Some(Framing::Ethernet),
        libc::ARPHRD_NONE
        | libc::ARPHRD_TUNNEL
        | libc::ARPHRD_TUNNEL6
        | libc::ARPHRD_SIT
        | libc::ARPHRD_PPP
        | ARPHRD_RAWIP => Some(Framing::Ip),
        _ => None,
    };
    let mac = attributes.array::<6>(&[libc::IFLA_ADDRESS]).unwrap_or_default();
    let link = Link {
        name: attributes.text(&[libc::IFLA_IFNAME]).unwrap_or_default(),
        kind: if layer == libc::ARPHRD_LOOPBACK {
            Kind::Inert
        } else {
            kind(&kind_name, data, framing)
        },
        framing,
        mac_tail: bytemuck::pod_read_unaligned(&mac[2..]),
        is_up: message.word(8) & libc::IFF_UP.cast_unsigned() != 0,
        needs_no_route: match kind_name.as_str() {
            "" | "netkit" => framing == Some(Framing::Ethernet),
            "veth" | "tun" | "bond" | "team" | "vlan" | "wireguard" => true,
            "vxlan" => data.array(&[VXLAN_EXTERNAL]).is_none_or(|[is_on]| is_on == 0),
            "geneve" => data.value(&[GENEVE_EXTERNAL]).is_none(),
            _ => false,
        },
        is_routed_by_parent: kind_name == "ipvlan"
            && data.array(&[IPVLAN_MODE]).is_some_and(|mode| mode != [0, 0]),
        master: attributes.number(&[libc::IFLA_MASTER]),
        parent: attributes.number(&[libc::IFLA_LINK]),
        parent_netns: attributes.number(&[libc::IFLA_LINK_NETNSID]).map(u32::cast_signed),
        kind_name: match layer {
            libc::ARPHRD_INFINIBAND => "InfiniBand".into(),
            _ => kind_name,
        },
        ..Link::default()
    };
    (message.word(4), link)
}

fn kind(name: &str, data: Attributes<'_>, framing: Option<Framing>) -> Kind {
    match name {
        "" => Kind::Nic,
        "veth" => Kind::Veth,
        "netkit" => Kind::PodDevice,
        "tun" if framing == Some(Framing::Ethernet) => Kind::PodDevice,
        "bridge" => Kind::Bridge,
        "vrf" => Kind::Vrf,
        "macvlan" | "macvtap" | "ipvlan" | "ipvtap" => Kind::Stacked,
        "vlan" if data.array(&[VLAN_ID]) == Some([0, 0]) => Kind::Stacked,
        "vlan" => Kind::Vlan,
        "dummy" | "ifb" => Kind::Inert,
        _ => Kind::Other,
    }
}

fn address(message: &AddressRaw) -> Option<Address> {
    const UNFIT: u32 = libc::IFA_F_SECONDARY | libc::IFA_F_TENTATIVE;
    let [_, prefix_len, flags, scope, ..] = message.header;
    // On a point-to-point link, this one is the other end's.
    let reached = message.attributes().ip(&[libc::IFA_ADDRESS]);
    let ip = message.attributes().ip(&[libc::IFA_LOCAL]).or(reached)?;
    let subnet = IpNet::new(reached.unwrap_or(ip), prefix_len).ok()?;
    let unfit = if ip.is_ipv4() { UNFIT } else { UNFIT | libc::IFA_F_DEPRECATED };
    let is_source = scope == libc::RT_SCOPE_UNIVERSE && u32::from(flags) & unfit == 0;
    (u32::from(flags) & libc::IFA_F_DADFAILED == 0).then_some(Address { ip, subnet, is_source })
}

fn add_qdisc(link: &mut Link, qdisc: &TcRaw) -> Result<()> {
    let kind = qdisc.attributes().text(&[libc::TCA_KIND]).unwrap_or_default();
    if qdisc.word(12) == u32::from(TcHandle::CLSACT) {
        link.has_ingress_qdisc = kind != "clsact";
        link.filters = Filters::read(qdisc.word(4))?;
    } else {
        // A packet handed to a veth's peer passes no queue at all, so there any queue counts.
        let plain = if link.kind == Kind::Veth { &PLAIN_QDISCS[..2] } else { &PLAIN_QDISCS };
        link.is_shaped |= !plain.contains(&kind.as_str());
    }
    Ok(())
}
