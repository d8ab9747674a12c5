//! Finds the addresses and ports of an IPv4 or IPv6 packet. What does not parse is left to the
//! table's fallback.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};
use lb_common::{Addr, Direction, Port, Protocol, Segment, TcpFlags, Tuple};

use super::bytes::Packet;
use crate::sys::{atomic, layout::rarely};

/// The length of an Ethernet header.
pub const ETHERNET: usize = 14;

const ICMP: Protocol = Protocol(1);
const FRAGMENT: Protocol = Protocol(44);
const ICMPV6: Protocol = Protocol(58);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ipv4Header {
    version_and_len: u8,
    class: u8,
    total_len: u16,
    id: u16,
    fragment: u16,
    ttl: u8,
    protocol: Protocol,
    checksum: u16,
    src: u32,
    dst: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ipv6Header {
    version_class_and_label: u32,
    payload_len: u16,
    protocol: Protocol,
    ttl: u8,
    src: Addr,
    dst: Addr,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FragmentHeader {
    next: Protocol,
    reserved: u8,
    fragment: u16,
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

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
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
}

/// What the programs know about a packet. Offsets count from the start of the frame.
#[derive(Default)]
pub struct Headers {
    pub tuple: Tuple,
    pub segment: Segment,
    pub l3: usize,
    pub l4: usize,
    /// Where the IP packet ends. Padding may follow.
    pub end: u32,
    /// What it counts for. Later fragments have no ports, so UDP's first counts for them all.
    pub size: u32,
    pub ipv4_checksum: u16,
    pub family: Family,
    pub is_first_fragment: bool,
    pub ttl: u8,
    /// The traffic class, with its ECN bits.
    pub class: u8,
    /// The length of the transport header.
    pub l4_len: u8,
}

impl Headers {
    /// Reads a TCP, UDP or SCTP packet whose IP header is at `l3`.
    #[inline(always)]
    pub fn read<P: Packet>(&mut self, packet: &P, family: Family, l3: usize) -> Option<()> {
        self.read_ip(packet, family, l3)?;
        let (ports, len) = match self.tuple.protocol {
            Protocol::TCP => self.read_tcp(packet)?,
            Protocol::UDP => self.read_udp(packet)?,
            Protocol::SCTP if P::VARIABLE_HEADERS => self.read_sctp(packet)?,
            _ => return None,
        };
        let mut tuple = Tuple::default();
        ([tuple.src_port, tuple.dst_port], tuple.protocol) = (ports, self.tuple.protocol);
        self.set_words(&tuple, 4..5);
        self.l4_len = len;
        (self.l4 + usize::from(len) <= self.end as usize && self.end as usize <= packet.len())
            .then_some(())
    }

    /// Reads the addresses and the size of an echo request or reply, and returns which it is.
    #[inline(always)]
    pub fn read_echo<P: Packet>(
        &mut self,
        packet: &P,
        family: Family,
        l3: usize,
    ) -> Option<Direction> {
        self.read_ip(packet, family, l3).filter(|()| self.end as usize <= packet.len())?;
        let [kind, _]: [u8; 2] = packet.load(self.l4)?;
        match (self.tuple.protocol, kind) {
            (ICMP, 8) | (ICMPV6, 128) => Some(Direction::Request),
            (ICMP, 0) | (ICMPV6, 129) => Some(Direction::Reply),
            _ => None,
        }
    }

    #[inline(always)]
    fn read_ip<P: Packet>(&mut self, packet: &P, family: Family, l3: usize) -> Option<()> {
        (self.family, self.l3, self.l4) = (family, l3, l3 + family.header_len());
        match family {
            Family::V4 => self.read_ipv4(packet),
            Family::V6 => self.read_ipv6(packet),
        }?;
        self.size = self.end.wrapping_sub(l3 as u32);
        Some(())
    }

    /// The tuple is hashed by whole words next, and a CPU stalls on a word that was just written in parts.
    #[inline(always)]
    fn set_words(&mut self, from: &Tuple, words: Range<usize>) {
        let (from, to): (&[u64; 5], &mut [u64; 5]) =
            (bytemuck::cast_ref(from), bytemuck::cast_mut(&mut self.tuple));
        words.for_each(|at| atomic::write(&mut to[at], from[at]));
    }

    #[inline(always)]
    fn set_addresses(&mut self, src: Addr, dst: Addr) {
        let mut tuple = Tuple::default();
        (tuple.src, tuple.dst) = (src, dst);
        self.set_words(&tuple, 0..4);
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
        self.set_addresses(Addr::v4(header.src), Addr::v4(header.dst));
        self.tuple.protocol = header.protocol;
        self.set_end(packet, self.l3, header.total_len);
        (self.ipv4_checksum, self.ttl, self.class) = (header.checksum, header.ttl, header.class);
        let fragment = u16::from_be(header.fragment);
        self.is_first_fragment = fragment & 0x2000 != 0;
        (fragment.trailing_zeros() >= 13).then_some(())
    }

    #[inline(always)]
    fn read_ipv6<P: Packet>(&mut self, packet: &P) -> Option<()> {
        let header: Ipv6Header = packet.load(self.l3)?;
        let first_word = u32::from_be(header.version_class_and_label);
        // A mapped address on the wire would pass for an IPv4 one in the tables.
        if first_word >> 28 != 6 || header.src.is_v4() || header.dst.is_v4() {
            return None;
        }
        self.set_addresses(header.src, header.dst);
        self.tuple.protocol = header.protocol;
        self.set_end(packet, self.l4, header.payload_len);
        (self.ttl, self.class) = (header.ttl, (first_word >> 20) as u8);
        self.is_first_fragment = header.protocol == FRAGMENT;
        if P::VARIABLE_HEADERS && rarely(self.is_first_fragment) {
            let header: FragmentHeader = packet.load(self.l4)?;
            (self.tuple.protocol, self.l4) = (header.next, self.l4 + size_of::<FragmentHeader>());
            return (u16::from_be(header.fragment) < 8).then_some(());
        }
        Some(())
    }

    #[inline(always)]
    fn read_udp<P: Packet>(&mut self, packet: &P) -> Option<([Port; 2], u8)> {
        let [src, dst, len, _]: [u16; 4] = packet.load(self.l4)?;
        if rarely(self.is_first_fragment) {
            self.size = self.l4.wrapping_sub(self.l3) as u32 + u32::from(u16::from_be(len));
        }
        self.segment = Segment { flags: TcpFlags::ACK, ..Segment::default() };
        Some(([Port(src), Port(dst)], 8))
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
        let flags = match header.first_chunk[0] {
            INIT => TcpFlags::SYN,
            INIT_ACK => TcpFlags::SYN | TcpFlags::ACK,
            ABORT | SHUTDOWN_COMPLETE => TcpFlags::RST,
            _ => TcpFlags::ACK,
        };
        self.segment = Segment { flags, ..Segment::default() };
        Some((header.ports, size_of::<SctpHeader>() as u8))
    }

    /// Whether this packet may begin a connection.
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
        !self.is_first_fragment && self.l4 == self.l3 + self.family.header_len()
    }
}
