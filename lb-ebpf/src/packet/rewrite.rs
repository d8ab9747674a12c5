//! The one routine that changes a packet's addresses and ports, in TC, in XDP and inside ICMP errors.

use core::hint::cold_path;

use lb_common::{Addr, Protocol, Tuple};

use super::{
    bytes::{Form, Packet, Zero},
    checksum::{Sum, crc32c_change},
    parse::{Family, Headers, Part},
};

pub const TCP_CHECKSUM: usize = 16;
pub const UDP_CHECKSUM: usize = 6;
const SCTP_CHECKSUM: usize = 8;

/// Gives a TCP or UDP packet the tuple `to` and the TTL `ttl`, and keeps every checksum right.
#[inline(always)]
pub fn rewrite<P: Packet>(packet: &mut P, from: &Headers, to: &Tuple, ttl: u8) -> Option<()> {
    let pseudo = addresses(packet, from, &to.src, &to.dst, ttl)?;
    let change = Sum::of(&[ports(to)]) - Sum::of(&[ports(&from.tuple)]);
    packet.store(from.l4, &ports(to))?;
    if from.tuple.protocol == Protocol::TCP {
        packet.adjust_checksum(from.l4 + TCP_CHECKSUM, pseudo, change, Zero::IsASum)
    } else {
        let at = from.l4 + UDP_CHECKSUM;
        let known = udp_checksum(packet, from, pseudo, change).unwrap_or(0);
        // The kernel still has to hear of the addresses, for a sum that a NIC has handed over.
        let rest = if known == 0 { change } else { Sum::default() };
        packet.adjust_checksum(at, pseudo, rest, Zero::IsAbsent)?;
        if known == 0 { Some(()) } else { packet.store(at, &known) }
    }
}

/// The new checksum, where the kernel's note on the old one may mislead it. A tunnel's is whole
/// while the note is about the inner packet's. A batch's is partial, and has no note if the device
/// could not finish it.
#[inline(always)]
fn udp_checksum<P: Packet>(packet: &P, from: &Headers, pseudo: Sum, rest: Sum) -> Option<u16> {
    let form = packet.form()?;
    let old = packet.load(from.l4 + UDP_CHECKSUM).filter(|old| *old != 0)?;
    match (form, has_partial_checksum(packet, from)?) {
        (Form::Single, false) => {
            Some((pseudo + rest).applied_to(old)).map(|new| if new == 0 { u16::MAX } else { new })
        }
        (Form::OwnBatch, true) => Some((Sum::of_half(old) + pseudo).fold()),
        _ => None,
    }
}

/// Whether the checksum was left for a NIC to finish, and so holds just the pseudo-header's sum.
#[inline(always)]
pub fn has_partial_checksum<P: Packet>(packet: &P, headers: &Headers) -> Option<bool> {
    let protocol = headers.tuple.protocol;
    let field: u16 = if protocol == Protocol::TCP {
        packet.load(headers.l4 + TCP_CHECKSUM)?
    } else {
        packet.load(headers.l4 + UDP_CHECKSUM)?
    };
    Some(field == Sum::of_pseudo_header(&headers.tuple, protocol, headers.transport_len()).fold())
}

/// [`rewrite`], for SCTP too. That takes stack space which most callers cannot spare.
#[inline(always)]
pub fn rewrite_any<P: Packet>(packet: &mut P, from: &Headers, to: &Tuple) -> Option<()> {
    if from.tuple.protocol != Protocol::SCTP {
        return rewrite(packet, from, to, from.ttl);
    }
    cold_path();
    addresses(packet, from, &to.src, &to.dst, from.ttl)?;
    sctp_ports(packet, from, ports(&from.tuple), ports(to))
}

#[inline(always)]
fn ports(tuple: &Tuple) -> u32 {
    bytemuck::cast([tuple.src_port, tuple.dst_port])
}

/// Takes `cost` off the TTL, and changes nothing else.
#[inline(always)]
pub fn lower_ttl<P: Packet>(packet: &mut P, from: &Headers, cost: u8) -> Option<()> {
    let ttl = from.ttl - cost;
    match from.family {
        Family::V4 => packet.store(from.l3 + 8, &ttl_and_checksum(from, ttl, Sum::default())),
        Family::V6 if cost == 0 => Some(()),
        Family::V6 => packet.store_unbalanced(from.l3 + 7, &ttl),
    }
}

/// The third word of an IPv4 header, whose addresses change by this much.
#[inline(always)]
fn ttl_and_checksum(from: &Headers, ttl: u8, addresses: Sum) -> u32 {
    let word = |ttl| u16::from_ne_bytes([ttl, from.tuple.protocol.0]);
    let change = addresses + Sum::of_half(word(ttl)) + Sum::of_half(!word(from.ttl));
    bytemuck::cast([word(ttl), change.applied_to(from.ipv4_checksum)])
}

/// Rewrites the IP header alone, and returns the change to the pseudo-header.
#[inline(always)]
pub fn addresses<P: Packet>(
    packet: &mut P,
    from: &Headers,
    src: &Addr,
    dst: &Addr,
    ttl: u8,
) -> Option<Sum> {
    let change = Sum::of_addresses(src, dst) - Sum::of_addresses(&from.tuple.src, &from.tuple.dst);
    match from.family {
        Family::V4 => {
            packet
                .store(from.l3 + 8, &[ttl_and_checksum(from, ttl, change), src.0[3], dst.0[3]])?;
        }
        Family::V6 => {
            if ttl != from.ttl {
                packet.store_unbalanced(from.l3 + 7, &ttl)?;
            }
            for (offset, old, new) in [(8, &from.tuple.src, src), (24, &from.tuple.dst, dst)] {
                if old != new {
                    packet.store_unbalanced(from.l3 + offset, new)?;
                }
            }
        }
    }
    Some(change)
}

/// SCTP's checksum covers the ports but not the addresses.
#[inline(always)]
fn sctp_ports<P: Packet>(packet: &mut P, from: &Headers, old: u32, new: u32) -> Option<()> {
    if old == new {
        return Some(());
    }
    packet.store_unbalanced(from.l4, &new)?;
    // Nobody checks the checksum of a quote, and a first fragment does not say how long its
    // datagram is.
    if P::IS_QUOTE || from.part != Part::Whole {
        return Some(());
    }
    let crc: u32 = packet.load(from.l4 + SCTP_CHECKSUM)?;
    if crc == 0 {
        // It is left for the NIC to fill in.
        return Some(());
    }
    let change = crc32c_change(u32::from_le(old ^ new), from.transport_len() as u32);
    packet.store_unbalanced(from.l4 + SCTP_CHECKSUM, &(crc ^ change.to_le()))
}
