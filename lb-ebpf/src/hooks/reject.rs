//! Turns a packet that nobody will take into its own refusal, and sends it back.

use bytemuck::Pod;
use lb_common::{Counter, Protocol, Side, TcpFlags, Tuple};

use super::icmp;
use crate::{
    packet::{
        bytes::{Packet, Zero},
        checksum::Sum,
        device,
        parse::{ETHERNET, Family, Headers, Ipv4Header, Ipv6Header, Part},
        rewrite::{TCP_CHECKSUM, UDP_CHECKSUM, rewrite},
        skb::{Note, Skb, Verdict},
        trace::note,
    },
    sys::global::global,
};

const TTL: u8 = 64;

global! {
    pub fn reject[reject_packet](skb: Skb, headers: &Headers) -> Verdict {
        note(if headers.may_open() { Counter::NoEndpoints } else { Counter::StraysReset }, &headers.tuple);
        let answered = if headers.tuple.protocol == Protocol::TCP {
            reset(skb, headers)
        } else {
            port_unreachable(skb, headers)
        };
        if answered.is_none() {
            return Verdict::Drop;
        }
        // A packet that was turned round is already addressed to the node.
        if skb.note() == Note::TURNED {
            return skb.receive_again(Note::FINISHED);
        }
        if headers.l3 == ETHERNET && skb.swap_macs().is_none() {
            return Verdict::Drop;
        }
        // Inside a pod, the two hooks have changed places.
        if (headers.tuple.side == Side::INGRESS) == device::is_inside() {
            skb.receive_again(Note::FINISHED)
        } else {
            skb.transmit(skb.ifindex())
        }
    }
}

/// A reset, not an ICMP error: over a veth the answer arrives while `connect` still holds the
/// socket, and Linux then puts an ICMP error off until the first retransmission.
#[inline(never)]
fn reset(mut skb: Skb, refused: &Headers) -> Option<()> {
    if refused.part != Part::Whole {
        return None;
    }
    // Sequence number, acknowledgement, and the word of header length, flags and window.
    let old: [u32; 3] = skb.load(refused.l4 + 4)?;
    let control =
        |flags: TcpFlags| u32::from_ne_bytes([old[2].to_ne_bytes()[0], flags.bits(), 0, 0]);
    let new = if refused.segment.opens() {
        [0, refused.segment.end.to_be(), control(TcpFlags::RST | TcpFlags::ACK)]
    } else {
        [old[1], 0, control(TcpFlags::RST)]
    };
    skb.store(refused.l4 + 4, &new)?;
    let change = Sum::of(&new) - Sum::of(&old);
    skb.adjust_checksum(refused.l4 + TCP_CHECKSUM, Sum::default(), change, Zero::IsASum)?;
    rewrite(&mut skb, refused, &refused.tuple.reversed(refused.tuple.side), TTL)
}

/// Writes the error over the packet. It quotes the IP header, less any options, and eight bytes.
#[inline(never)]
fn port_unreachable(mut skb: Skb, headers: &Headers) -> Option<()> {
    let (tuple, family) = (&headers.tuple, headers.family);
    let transport: [u32; 2] = skb.load(headers.l4)?;
    let start = headers.l3 + family.header_len();
    let quote = start + icmp::HEADER_LEN;
    let len = icmp::HEADER_LEN + family.header_len() + size_of_val(&transport);
    skb.resize(start + len)?;
    let quoted = write_ip(&mut skb, quote, family, tuple, headers.transport_len())?;
    skb.store_unbalanced(quote + family.header_len(), &transport)?;

    let mut back = tuple.reversed(tuple.side);
    back.protocol = family.icmp();
    write_ip(&mut skb, headers.l3, family, &back, len)?;
    let (kind, pseudo) = match family {
        Family::V4 => ([3, 3], Sum::default()),
        Family::V6 => ([1, 4], Sum::of_pseudo_header(&back, back.protocol, len)),
    };
    // If the sender left its UDP checksum for a NIC to finish, a device may yet store a sum where
    // that field was, in this header's unused half. With this value there, it stores the same again.
    let unfinished = bytemuck::cast::<_, [u16; 4]>(transport)[UDP_CHECKSUM / 2]
        == Sum::of_pseudo_header(tuple, Protocol::UDP, headers.transport_len()).fold();
    let unused = if unfinished { pseudo.fold() } else { 0 };
    let kind = u16::from_ne_bytes(kind);
    let sum = pseudo + Sum::of_half(kind) + Sum::of_half(unused) + quoted + Sum::of(&transport);
    skb.store_unbalanced(start, &[kind, sum.checksum(), 0, unused])
}

/// Writes an IP header for `len` bytes of payload, and returns its sum.
#[inline(always)]
fn write_ip(skb: &mut Skb, at: usize, family: Family, tuple: &Tuple, len: usize) -> Option<Sum> {
    match family {
        Family::V4 => {
            let mut header = Ipv4Header {
                version_and_len: 0x45,
                class: 0,
                total_len: ((family.header_len() + len) as u16).to_be(),
                id: 0,
                fragment: 0,
                ttl: TTL,
                protocol: tuple.protocol,
                checksum: 0,
                src: tuple.src.0[3],
                dst: tuple.dst.0[3],
            };
            header.checksum = Sum::of::<5>(&bytemuck::cast(header)).checksum();
            write_words::<_, 5>(skb, at, header)
        }
        Family::V6 => {
            let header = Ipv6Header {
                version_class_and_label: (6_u32 << 28).to_be(),
                payload_len: (len as u16).to_be(),
                protocol: tuple.protocol,
                ttl: TTL,
                src: tuple.src,
                dst: tuple.dst,
            };
            write_words::<_, 10>(skb, at, header)
        }
    }
}

#[inline(always)]
fn write_words<T: Pod, const N: usize>(skb: &mut Skb, at: usize, header: T) -> Option<Sum> {
    let words: [u32; N] = bytemuck::cast(header);
    skb.store_unbalanced(at, &words)?;
    Some(Sum::of(&words))
}
