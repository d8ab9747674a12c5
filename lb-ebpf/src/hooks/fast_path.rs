//! The fast path: repeats, for a second at a time, what the stack did with a connection's last packet.

use lb_common::{Counter, Entry, Lease, Protocol, Transmit, Tuple};

use crate::{
    flow::{
        cache,
        lease::{self, Arrival},
        meter, vitals,
    },
    packet::{
        bytes::Packet,
        log::{drop_for, note},
        parse::{ETHERNET, Headers},
        rewrite::rewrite,
        skb::{Skb, Verdict},
    },
    sys::layout::rarely,
};

/// What the stack would do with a packet.
#[derive(Default)]
pub struct Way {
    pub translated: Tuple,
    pub lease: Lease,
}

impl Way {
    /// Does the stack's work, but for the link layer.
    #[inline(always)]
    pub fn rewrite<P: Packet>(&self, packet: &mut P, headers: &Headers) -> Option<()> {
        rewrite(packet, headers, &self.translated, headers.ttl.wrapping_sub(self.lease.ttl_cost))
    }
}

/// Copies the way for a packet, if the entry's lease covers that. Such a packet is followed and counted here.
#[inline(always)]
pub fn take(entry: &mut Entry, headers: &Headers, arrival: &Arrival, way: &mut Way) -> bool {
    let version = cache::version(entry) & !1;
    if !lease::covers(entry, headers, arrival) {
        return false;
    }
    (way.translated, way.lease) = (entry.translated, entry.lease);
    if cache::version(entry) != version || way.lease.transmit == Transmit::STACK {
        return false;
    }
    if rarely(way.lease.transmit == Transmit::PEER_QUEUE) && has_delivered_all(entry, headers) {
        (entry.lease.transmit, way.lease.transmit) = (Transmit::PEER, Transmit::PEER);
    }
    follow(entry, headers, arrival.now);
    true
}

/// Takes note of a packet that a lease covers.
#[inline(always)]
pub fn follow(entry: &mut Entry, headers: &Headers, now: u64) {
    entry.sequence.advance(&headers.segment);
    (entry.heard_at, entry.turns.sent) = (now, entry.turns.sent.wrapping_add(1));
    meter::count_packet(entry, entry.direction(), headers.size);
    vitals::follow(entry, entry.direction(), &headers.segment);
}

/// The stack leaves a packet in a pod's queue, which handing the next to the peer would jump. TCP
/// shows that the pod has had them all by acknowledging them, and UDP by answering each in turn.
#[inline(always)]
fn has_delivered_all(entry: &mut Entry, headers: &Headers) -> bool {
    let Some(answers) = cache::opposite(entry) else { return false };
    if headers.tuple.protocol == Protocol::UDP {
        entry.turns.are_taken(answers.turns)
    } else {
        answers.sequence.acked == headers.segment.seq && entry.sequence.sent == headers.segment.seq
    }
}

/// Rewrites a packet, and sends it to its next hop.
#[inline(always)]
pub fn send(mut skb: Skb, headers: &Headers, way: &Way) -> Verdict {
    let Lease { device, transmit, .. } = way.lease;
    let missing = if headers.l3 == ETHERNET { 0 } else { ETHERNET };
    let is_framed = !matches!(transmit, Transmit::BARE | Transmit::ROUTED);
    if way.rewrite(&mut skb, headers).is_none()
        || is_framed
            && (missing != 0 && skb.frame().is_none() || skb.store(0, &way.lease.macs).is_none())
    {
        return drop_for(Counter::Failed, &headers.tuple);
    }
    note(Counter::FastPathPackets, &headers.tuple);
    if transmit == Transmit::PEER {
        return skb.hand_to_peer(device);
    }
    skb.set_mark(way.lease.mark);
    if transmit == Transmit::ROUTED {
        skb.transmit_by_route(device, missing)
    } else {
        skb.transmit(device)
    }
}
