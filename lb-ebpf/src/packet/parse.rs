//! Finds the addresses and ports of an IPv4 or IPv6 packet. What does not parse is not ours.

use bytemuck::{Pod, Zeroable};
use lb_common::{Addr, Port, Protocol, Segment, TcpFlags, Tuple};

use super::{bytes::Packet, ends::Ends};
use crate::sys::layout::rarely;

/// The length of an Ethernet header.
pub const ETHERNET: usize = 14;

const MAX_EXTENSION_HEADERS: usize = 6;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv4Header {
    pub version_and_len: u8,
    pub class: u8,
    pub total_len: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: Protocol,
    pub checksum: u16,
    pub src: u32,
    pub dst: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6Header {
    pub version_class_and_label: u32,
    pub payload_len: u16,
    pub protocol: Protocol,
    pub ttl: u8,
    pub src: Addr,
    pub dst: Addr,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExtensionHeader {
    next: Protocol,
    len: u8,
    /// A fragment's offset and flags, or a routing header's type and segments left.
    detail: [u8; 2],
    id: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TcpHeader {
    ports: [Port; 2],
    seq: u32,
    ack: u32,
    data_offset: u8,
    flags: u8,
    rest: [u16; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SctpHeader {
    ports: [Port; 2],
    tag_and_checksum: [u32; 2],
    first_chunk: [u8; 4],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    /// `ether_type` is in network byte order.
    #[inline(always)]
    pub const fn of(ether_type: u16) -> Option<Self> {
        match u16::from_be(ether_type) {
            0x0800 => Some(Self::V4),
            0x86dd => Some(Self::V6),
            _ => None,
        }
    }

    #[inline(always)]
    pub const fn header_len(self) -> usize {
        match self {
            Self::V4 => size_of::<Ipv4Header>(),
            Self::V6 => size_of::<Ipv6Header>(),
        }
    }

    #[inline(always)]
    pub const fn icmp(self) -> Protocol {
        match self {
            Self::V4 => Protocol::ICMP,
            Self::V6 => Protocol::ICMPV6,
        }
    }
}

/// How much of its datagram a packet is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Whole,
    First,
    /// A fragment with no transport header, and so no ports.
    Later,
}

impl Part {
    #[inline(always)]
    const fn of(offset: u16, more: bool) -> Self {
        match (offset, more) {
            (0, false) => Self::Whole,
            (0, true) => Self::First,
            _ => Self::Later,
        }
    }
}

/// What the programs know about a packet. Offsets count from the start of the frame.
pub struct Headers {
    pub tuple: Tuple,
    pub segment: Segment,
    pub l3: usize,
    pub l4: usize,
    /// Where the IP packet ends. Padding may follow.
    pub end: u32,
    pub fragment_id: u32,
    pub ipv4_checksum: u16,
    pub family: Family,
    pub part: Part,
    pub ends: Ends,
    pub ttl: u8,
    /// The traffic class, with its ECN bits.
    pub class: u8,
    /// The length of the TCP or UDP header.
    pub l4_len: u8,
}

impl Headers {
    #[inline(always)]
    pub fn new(tuple_side: lb_common::Side, family: Family, l3: usize) -> Self {
        let mut tuple = Tuple::default();
        tuple.side = tuple_side;
        Self {
            tuple,
            segment: Segment::default(),
            l3,
            l4: l3 + family.header_len(),
            end: 0,
            fragment_id: 0,
            ipv4_checksum: 0,
            family,
            part: Part::Whole,
            ends: Ends::ANY,
            ttl: 0,
            class: 0,
            l4_len: 0,
        }
    }

    /// The length of the IP packet.
    #[inline(always)]
    pub fn size(&self) -> u64 {
        u64::from(self.end).wrapping_sub(self.l3 as u64)
    }

    /// Reads the IP header of a packet that must be there in full.
    #[inline(always)]
    pub fn read_ip<P: Packet>(&mut self, packet: &P) -> Option<()> {
        self.read_quoted_ip(packet)?;
        (self.end as usize <= packet.len()).then_some(())
    }

    /// Reads the IP header of a packet of which only the start may be there.
    #[inline(always)]
    pub fn read_quoted_ip<P: Packet>(&mut self, packet: &P) -> Option<()> {
        match self.family {
            Family::V4 => self.read_ipv4(packet),
            Family::V6 => self.read_ipv6(packet),
        }
    }

    /// BIG TCP leaves the length field zero, as the packet is too long for it.
    #[inline(always)]
    fn set_end<P: Packet>(&mut self, packet: &P, from: usize, len: u16) {
        let big = rarely(len == 0) && packet.len() > usize::from(u16::MAX);
        self.end = if big { packet.len() } else { from + usize::from(u16::from_be(len)) } as u32;
    }

    #[inline(always)]
    fn read_ipv4<P: Packet>(&mut self, packet: &P) -> Option<()> {
        let header: Ipv4Header = packet.load(self.l3)?;
        if rarely(header.version_and_len != 0x45) {
            if !P::VARIABLE_HEADERS || !matches!(header.version_and_len, 0x46..=0x4f) {
                return None;
            }
            self.l4 = self.l3 + usize::from(header.version_and_len & 0xf) * 4;
        }
        self.tuple.src = Addr::v4(header.src);
        self.tuple.dst = Addr::v4(header.dst);
        self.tuple.protocol = header.protocol;
        self.set_end(packet, self.l3, header.total_len);
        let fragment = u16::from_be(header.fragment);
        self.part = Part::of(fragment & 0x1fff, fragment & 0x2000 != 0);
        self.fragment_id = header.id.into();
        self.ipv4_checksum = header.checksum;
        self.ttl = header.ttl;
        self.class = header.class;
        Some(())
    }

    #[inline(always)]
    fn read_ipv6<P: Packet>(&mut self, packet: &P) -> Option<()> {
        let header: Ipv6Header = packet.load(self.l3)?;
        let first_word = u32::from_be(header.version_class_and_label);
        // A mapped address on the wire would pass for an IPv4 one in the tables.
        if first_word >> 28 != 6 || header.src.is_v4() || header.dst.is_v4() {
            return None;
        }
        self.tuple.src = header.src;
        self.tuple.dst = header.dst;
        self.tuple.protocol = header.protocol;
        self.set_end(packet, self.l4, header.payload_len);
        self.ttl = header.ttl;
        self.class = (first_word >> 20) as u8;
        if P::VARIABLE_HEADERS && rarely(self.at_extension_header()) {
            self.skip_extension_headers(packet)?;
        }
        Some(())
    }

    #[inline(always)]
    const fn at_extension_header(&self) -> bool {
        matches!(self.tuple.protocol.0, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)
    }

    #[inline(always)]
    fn skip_extension_headers<P: Packet>(&mut self, packet: &P) -> Option<()> {
        for _ in 0..MAX_EXTENSION_HEADERS {
            let header: ExtensionHeader = packet.load(self.l4)?;
            let kind = self.tuple.protocol.0;
            self.tuple.protocol = header.next;
            if kind == FRAGMENT {
                let fragment = u16::from_be_bytes(header.detail);
                self.part = Part::of(fragment >> 3, fragment & 1 != 0);
                self.fragment_id = header.id;
                self.l4 += 8;
            } else if kind == ROUTING && header.detail[1] != 0 {
                // The destination is only a stop on the way.
                return None;
            } else {
                self.l4 += 8 + usize::from(header.len) * 8;
            }
            if self.part == Part::Later || !self.at_extension_header() {
                return Some(());
            }
        }
        None
    }

    /// Reads the TCP, UDP or SCTP header.
    #[inline(always)]
    pub fn read_transport<P: Packet>(&mut self, packet: &P) -> Option<()> {
        let (ports, len) = match self.tuple.protocol {
            Protocol::TCP => self.read_tcp(packet)?,
            Protocol::UDP => (packet.load::<[[Port; 2]; 2]>(self.l4)?[0], 8),
            Protocol::SCTP if P::VARIABLE_HEADERS => self.read_sctp(packet)?,
            _ => return None,
        };
        [self.tuple.src_port, self.tuple.dst_port] = ports;
        self.l4_len = len;
        (self.l4 + usize::from(len) <= self.end as usize).then_some(())
    }

    #[inline(always)]
    fn read_tcp<P: Packet>(&mut self, packet: &P) -> Option<([Port; 2], u8)> {
        let header: TcpHeader = packet.load(self.l4)?;
        let len = (header.data_offset >> 4) * 4;
        let payload = self.end.wrapping_sub(self.l4 as u32 + u32::from(len));
        let syn_and_fin = u32::from((header.flags & 1) + ((header.flags >> 1) & 1));
        let seq = u32::from_be(header.seq);
        self.segment = Segment {
            seq,
            end: seq.wrapping_add(payload).wrapping_add(syn_and_fin),
            ack: u32::from_be(header.ack),
            flags: TcpFlags::from_bits_truncate(header.flags),
        };
        (usize::from(len) >= size_of::<TcpHeader>()).then_some((header.ports, len))
    }

    #[inline(always)]
    fn read_sctp<P: Packet>(&mut self, packet: &P) -> Option<([Port; 2], u8)> {
        const INIT: u8 = 1;
        const INIT_ACK: u8 = 2;
        const ABORT: u8 = 6;
        const SHUTDOWN_COMPLETE: u8 = 14;
        let header: SctpHeader = packet.load(self.l4)?;
        self.segment.flags = match header.first_chunk[0] {
            INIT => TcpFlags::SYN,
            INIT_ACK => TcpFlags::SYN | TcpFlags::ACK,
            ABORT | SHUTDOWN_COMPLETE => TcpFlags::RST,
            _ => TcpFlags::ACK,
        };
        Some((header.ports, size_of::<SctpHeader>() as u8))
    }

    #[inline(always)]
    pub fn is_icmp(&self) -> bool {
        self.tuple.protocol == self.family.icmp()
    }

    /// Whether this packet may begin a flow. The middle of a connection that we have no flow for is
    /// someone else's: kube-proxy's, perhaps.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        self.tuple.protocol == Protocol::UDP || self.segment.opens()
    }

    /// The length of the transport header and its payload.
    #[inline(always)]
    pub const fn transport_len(&self) -> usize {
        (self.end as usize).wrapping_sub(self.l4)
    }

    /// Whether there are no fragments, options or extension headers for the stack to deal with.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.part == Part::Whole && self.l4 == self.l3 + self.family.header_len()
    }
}
