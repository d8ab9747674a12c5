//! Conntrack's entries, over netlink.

use anyhow::{Context, Result};
use lb_common::{Endpoint, Port, Protocol};
use netlink_packet_core::NLA_F_NESTED;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    conntrack::{
        ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP,
        ProtoTuple, Status, Tuple,
    },
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::kernel::netlink::{Netlink, Raw, attribute, errno};

// The crate cannot write a request for a filtered list.
const LIST: u16 = 1 << 8 | 1;
const ORIGINAL: u16 = 1 | NLA_F_NESTED;
const TRANSPORT: u16 = 2 | NLA_F_NESTED;
const PROTOCOL: u16 = 1;
const STATUS: u16 = 3;
const FILTER: u16 = 0x19 | NLA_F_NESTED;
const STATUS_MASK: u16 = 26;
const FILTER_ON_ORIGINAL: u16 = 1;
const BY_PROTOCOL: u32 = 1 << 3;

const ESTABLISHED: u8 = 3;
const TIME_WAIT: u8 = 7;
const CLOSE: u8 = 8;

/// One direction of an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Direction {
    pub from: Endpoint,
    pub to: Endpoint,
}

/// A flow whose destination netfilter translates.
pub(super) struct Translated {
    pub original: Direction,
    pub backend: Endpoint,
    /// It has lasted for more than one exchange.
    pub is_stream: bool,
    /// It is TCP that has been closed, and whose entry lingers.
    pub has_ended: bool,
}

pub(super) struct Conntrack(Netlink);

impl Conntrack {
    pub(super) fn open() -> Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self)
    }

    /// Returns false if there is no such entry.
    fn ask(&self, original: Direction, message: ConntrackMessage) -> Result<bool> {
        let family = if original.from.addr.is_v4() { Family::IPv4 } else { Family::IPv6 };
        match self.0.request(request(family, message)) {
            Err(error) if errno(&error) == Some(libc::ENOENT) => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub(super) fn has(&self, protocol: Protocol, original: Direction) -> Result<bool> {
        self.ask(original, ConntrackMessage::Get(vec![original.to_attribute(protocol)]))
    }

    /// Gives an entry this long to live, if there is one.
    pub(super) fn extend(
        &self,
        protocol: Protocol,
        original: Direction,
        seconds: u32,
    ) -> Result<()> {
        let attributes = vec![original.to_attribute(protocol), Attribute::CtaTimeout(seconds)];
        self.ask(original, ConntrackMessage::New(attributes)).map(drop)
    }

    /// The seconds that the entry of a TCP connection has left, if that is established.
    pub(super) fn established_for(&self, either: Direction) -> Result<Option<u32>> {
        let family = if either.from.addr.is_v4() { Family::IPv4 } else { Family::IPv6 };
        let message = ConntrackMessage::Get(vec![either.to_attribute(Protocol::TCP)]);
        let entries = match self.0.request(request(family, message)) {
            Err(error) if errno(&error) == Some(libc::ENOENT) => return Ok(None),
            entries => entries?,
        };
        let established = entries.iter().filter(|it| tcp_state(it) == Some(ESTABLISHED));
        Ok(established.flat_map(attributes).find_map(|it| match it {
            Attribute::CtaTimeout(seconds) => Some(*seconds),
            _ => None,
        }))
    }

    /// The kernel does the choosing, as the whole table may run to a million entries.
    pub(super) fn translated(&self, protocol: Protocol) -> Result<Vec<Translated>> {
        let protocol = attribute(TRANSPORT, &attribute(PROTOCOL, &[protocol.0]));
        let status = Status::DstNat.bits().to_be_bytes();
        let filter = [
            attribute(STATUS, &status),
            attribute(STATUS_MASK, &status),
            attribute(ORIGINAL, &protocol),
            attribute(FILTER, &attribute(FILTER_ON_ORIGINAL, &BY_PROTOCOL.to_ne_bytes())),
        ];
        let mut all = Vec::new();
        for family in [Family::IPv4, Family::IPv6] {
            let entries = self.0.dump_as(&Raw::<4>::new(LIST, &filter).of_family(family.into()));
            all.extend(
                entries.context("cannot list conntrack's entries")?.iter().filter_map(translated),
            );
        }
        Ok(all)
    }
}

fn request(family: Family, message: ConntrackMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message)
}

impl Direction {
    fn to_attribute(self, protocol: Protocol) -> Attribute {
        let Self { from, to } = self;
        Attribute::CtaTupleOrig(vec![
            Tuple::Ip(vec![
                IPTuple::SourceAddress(from.addr.into()),
                IPTuple::DestinationAddress(to.addr.into()),
            ]),
            Tuple::Proto(vec![
                ProtoTuple::Protocol(protocol.0.into()),
                ProtoTuple::SourcePort(from.port.number()),
                ProtoTuple::DestinationPort(to.port.number()),
            ]),
        ])
    }

    fn of(tuple: &[Tuple]) -> Option<Self> {
        let [Tuple::Ip(addresses), Tuple::Proto(transport), ..] = tuple else { return None };
        let [IPTuple::SourceAddress(from), IPTuple::DestinationAddress(to)] = addresses[..] else {
            return None;
        };
        let [_, ProtoTuple::SourcePort(from_port), ProtoTuple::DestinationPort(to_port)] =
            transport[..]
        else {
            return None;
        };
        let end = |ip: std::net::IpAddr, port| Endpoint::new(ip.into(), Port::new(port));
        Some(Self { from: end(from, from_port), to: end(to, to_port) })
    }
}

fn attributes(entry: &NetfilterMessage) -> &[Attribute] {
    match &entry.inner {
        NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) => attributes,
        _ => &[],
    }
}

fn tcp_state(entry: &NetfilterMessage) -> Option<u8> {
    attributes(entry).iter().find_map(|attribute| {
        let Attribute::CtaProtoInfo(info) = attribute else { return None };
        let [ProtoInfo::TCP(tcp)] = &info[..] else { return None };
        if let [ProtoInfoTCP::State(state), ..] = tcp[..] { Some(state) } else { None }
    })
}

fn translated(entry: &NetfilterMessage) -> Option<Translated> {
    let (mut original, mut reply, mut is_stream) = (None, None, false);
    for attribute in attributes(entry) {
        match attribute {
            Attribute::CtaTupleOrig(tuple) => original = Direction::of(tuple),
            Attribute::CtaTupleReply(tuple) => reply = Direction::of(tuple),
            Attribute::CtaStatus(status) => is_stream = status.contains(Status::Assured),
            _ => {}
        }
    }
    let has_ended = matches!(tcp_state(entry), Some(TIME_WAIT..=CLOSE));
    Some(Translated { original: original?, backend: reply?.from, is_stream, has_ended })
}
