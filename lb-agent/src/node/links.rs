//! A snapshot of the node's links, with what netlink says about each.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ipnet::IpNet;
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    link::{InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage},
    route::{RouteAttribute, RouteMessage},
    tc::{TcAttribute, TcHandle, TcMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::{
    datapath::{Framing, clsact},
    netlink::Netlink,
};

/// Queueing disciplines that only queue, as a NIC has by default.
const PLAIN_QDISCS: [&str; 8] =
    ["noqueue", "noop", "mq", "pfifo_fast", "pfifo", "bfifo", "fq_codel", "fq"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Real or emulated hardware.
    #[default]
    Nic,
    Veth,
    /// Another device that can lead to a pod: netkit or tap.
    PodDevice,
    Bridge,
    Vrf,
    /// macvlan or ipvlan, whose packets all cross the parent too.
    Stacked,
    /// Carries no traffic of its own: loopback, dummy or ifb.
    Inert,
    /// A tunnel, a VLAN, a bond and the like.
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub name: String,
    pub kind: Kind,
    /// None for a link layer that the programs cannot read.
    pub framing: Option<Framing>,
    pub master: Option<u32>,
    /// A veth's peer, or the device that this one is stacked on.
    pub parent: Option<u32>,
    /// The namespace of `parent`, if that is another.
    pub parent_netns: Option<i32>,
    /// In the kernel's order, which puts the preferred source first.
    pub addresses: Vec<IpNet>,
    /// Whether a route leads through it to a gateway.
    pub has_gateway: bool,
    /// Whether it has a shaping qdisc or another owner's classic TC filter.
    pub has_traffic_control: bool,
}

pub type Links = BTreeMap<u32, Link>;

pub fn scan() -> Result<Links> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut links = Links::new();
    for (what, request) in [
        ("links", Message::GetLink(LinkMessage::default())),
        ("addresses", Message::GetAddress(AddressMessage::default())),
        ("routes", Message::GetRoute(RouteMessage::default())),
        ("qdiscs", Message::GetQueueDiscipline(TcMessage::default())),
    ] {
        for message in netlink.dump(&request).with_context(|| format!("cannot list the {what}"))? {
            match message {
                Message::NewLink(message) => {
                    drop(links.insert(message.header.index, link(message)));
                }
                Message::NewAddress(message) => add_address(&mut links, &message),
                Message::NewRoute(message) => add_route(&mut links, &message.attributes, 0),
                Message::NewQueueDiscipline(message) => add_qdisc(&mut links, &message)?,
                _ => {}
            }
        }
    }
    Ok(links)
}

/// The link in one of the kernel's announcements, if it tells of one that may lead to a pod.
pub fn announced(bytes: &[u8]) -> Option<(u32, Link)> {
    let message = NetlinkMessage::<Message>::deserialize(bytes).ok()?;
    let NetlinkPayload::InnerMessage(Message::NewLink(message)) = message.payload else {
        return None;
    };
    let (index, link) = (message.header.index, link(message));
    (matches!(link.kind, Kind::Veth | Kind::PodDevice) && link.parent_netns.is_some())
        .then_some((index, link))
}

fn link(message: LinkMessage) -> Link {
    use LinkLayerType as Layer;
    let mut link = Link::default();
    match message.header.link_layer_type {
        Layer::Ether => link.framing = Some(Framing::Ethernet),
        Layer::None | Layer::Tunnel | Layer::Tunnel6 | Layer::Sit | Layer::Rawip | Layer::Ppp => {
            link.framing = Some(Framing::Ip);
        }
        Layer::Loopback => link.kind = Kind::Inert,
        _ => {}
    }
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Controller(index) => link.master = Some(index),
            LinkAttribute::Link(index) => link.parent = Some(index),
            LinkAttribute::LinkNetNsId(id) => link.parent_netns = Some(id),
            LinkAttribute::LinkInfo(infos) => {
                for info in infos {
                    if let LinkInfo::Kind(name) = info {
                        link.kind = kind(&name, link.framing);
                    }
                }
            }
            _ => {}
        }
    }
    link
}

fn kind(name: &InfoKind, framing: Option<Framing>) -> Kind {
    match name {
        InfoKind::Veth => Kind::Veth,
        InfoKind::Netkit => Kind::PodDevice,
        InfoKind::Tun if framing == Some(Framing::Ethernet) => Kind::PodDevice,
        InfoKind::Bridge => Kind::Bridge,
        InfoKind::Vrf => Kind::Vrf,
        InfoKind::MacVlan | InfoKind::MacVtap | InfoKind::IpVlan | InfoKind::IpVtap => {
            Kind::Stacked
        }
        InfoKind::Dummy | InfoKind::Ifb => Kind::Inert,
        _ => Kind::Other,
    }
}

fn add_address(links: &mut Links, message: &AddressMessage) {
    let mut ip = None;
    for attribute in &message.attributes {
        match attribute {
            // On a point-to-point link, `Address` is the other end's.
            AddressAttribute::Local(local) => ip = Some(*local),
            AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
            _ => {}
        }
    }
    let address = ip.and_then(|ip| IpNet::new(ip, message.header.prefix_len).ok());
    if let Some(link) = links.get_mut(&message.header.index)
        && !message.header.flags.contains(AddressHeaderFlags::Dadfailed)
    {
        link.addresses.extend(address);
    }
}

fn add_route(links: &mut Links, attributes: &[RouteAttribute], mut device: u32) {
    let mut has_gateway = false;
    for attribute in attributes {
        match attribute {
            RouteAttribute::Oif(index) => device = *index,
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => has_gateway = true,
            RouteAttribute::MultiPath(hops) => {
                for hop in hops {
                    add_route(links, &hop.attributes, hop.interface_index);
                }
            }
            _ => {}
        }
    }
    if let Some(link) = links.get_mut(&device) {
        link.has_gateway |= has_gateway;
    }
}

fn add_qdisc(links: &mut Links, message: &TcMessage) -> Result<()> {
    let Some(link) = links.get_mut(&message.header.index.cast_unsigned()) else { return Ok(()) };
    if message.header.parent == TcHandle::CLSACT {
        link.has_traffic_control |=
            clsact::has_foreign_filters(message.header.index.cast_unsigned())?;
        return Ok(());
    }
    for attribute in &message.attributes {
        if let TcAttribute::Kind(kind) = attribute {
            // A packet handed to a veth's peer passes no queue at all, so there any queue counts.
            let plain = if link.kind == Kind::Veth { &PLAIN_QDISCS[..2] } else { &PLAIN_QDISCS };
            link.has_traffic_control |= !plain.contains(&kind.as_str());
        }
    }
    Ok(())
}
