//! Leases: which packets one covers, and what the egress hook learns one from.

use lb_common::{
    DeviceFlags, Entry, Lease, Protocol, Role, ServiceId, SettingsFlags, TcpFlags, TrackedStatus,
    Transmit,
};

use super::{cache, work::Work};
use crate::{
    packet::{bytes::Packet, parse::Headers, skb::Skb},
    sys::{global::global, maps},
};

/// Linux does not believe in a smaller path MTU.
const FITS_ANY_PATH: usize = 552;

/// The size that an MTU applies to: of a GSO packet, that of one segment.
#[inline(always)]
fn wire_size(headers: &Headers, gso_size: u32) -> usize {
    if gso_size == 0 {
        headers.size as usize
    } else {
        headers.l4 - headers.l3 + usize::from(headers.l4_len) + gso_size as usize
    }
}

/// How and when a packet has arrived.
pub struct Arrival {
    pub ifindex: u32,
    pub gso_size: u32,
    pub now: u64,
    pub epoch: u32,
}

/// Whether the stack has lately passed a packet like this one from the same device, and holds none
/// that it would overtake.
#[inline(always)]
pub fn covers(entry: &Entry, headers: &Headers, arrival: &Arrival) -> bool {
    entry.lease.until > arrival.now
        && entry.epoch == arrival.epoch
        && entry.arrives_on == arrival.ifindex
        && entry.in_stack.is_empty()
        && headers.segment.flags == TcpFlags::ACK
        && entry.sequence.is_near(&headers.segment)
        && wire_size(headers, arrival.gso_size) <= usize::from(entry.lease.largest)
        && headers.ttl > 1
        && headers.is_plain()
        && entry.key == headers.tuple
}

/// Remembers what is handed to the stack, for [`grant`] to compare with what comes out.
#[inline(always)]
pub fn note_arrival(skb: Skb, headers: &Headers, entry: &mut Entry) {
    if entry.arrives_on != skb.ifindex() {
        // The stack may not accept the connection from this device: its source could be forged.
        (entry.lease.until, entry.arrives_on) = (0, skb.ifindex());
    }
    if entry.lease.transmit == Transmit::PEER {
        entry.lease.transmit = Transmit::PEER_QUEUE;
    }
    (entry.ttl, entry.class) = (headers.ttl, headers.class);
}

global!(
    /// Whether a packet that has come out of the stack could begin a lease for the entry that it
    /// arrived with. `answers` is the entry of the other direction. Only a lapsed lease is renewed,
    /// so that a busy connection cannot keep its own alive past a change to the firewall.
    pub fn is_lease_due(skb: Skb, work: &Work, entry: &mut Entry, answers: &Entry) -> bool {
        let (headers, ifindex) = (&work.headers, skb.ifindex());
        if entry.lease.until > work.now {
            if entry.lease.device == ifindex {
                entry.lease.largest = entry.lease.largest.max(largest(skb, headers));
            }
            return false;
        }
        if permitted_until(entry.progress.is_answered | answers.progress.is_answered != 0)
            <= work.now
        {
            return false;
        }
        let settings = maps::settings().map(|it| it.flags).unwrap_or_default();
        let is_allowed = match headers.tuple.protocol {
            // A single exchange would only keep others out of the cache.
            Protocol::UDP => settings.contains(SettingsFlags::FAST_UDP) && entry.turns.sent != 1,
            Protocol::TCP => {
                settings.contains(SettingsFlags::FAST_TCP)
                    && headers.segment.flags.contains(TcpFlags::ACK)
            }
            _ => false,
        };
        let is_unchanged = entry.ttl.wrapping_sub(headers.ttl) <= 1
            && entry.class == headers.class
            && entry.translated == headers.tuple;
        if !(is_allowed
            && is_unchanged
            && headers.is_plain()
            && entry.progress.is_open()
            && entry.is_tracked & answers.is_tracked != 0
            && entry.sequence.is_astray == 0)
        {
            return false;
        }
        let (from, to) = (maps::device(entry.arrives_on), maps::device(ifindex));
        // A flooded frame leaves through every port of a bridge, the bystanders' too.
        let is_flooded = to.contains(DeviceFlags::BRIDGE_PORT) && answers.arrives_on != ifindex;
        let client = if entry.role == Role::CLIENT { &*entry } else { answers };
        let is_services = client.service != ServiceId::NONE;
        let is_in_scope = if settings.contains(SettingsFlags::FAST_ALL) {
            is_services || (from | to).contains(DeviceFlags::POD)
        } else {
            is_services && client.is_dnat != 0 && !(from | to).contains(DeviceFlags::BARE)
        };
        (from & to).contains(DeviceFlags::FAST_PATH) && !is_flooded && is_in_scope
    }
);

/// Whether any connection could get a lease.
#[inline(always)]
pub fn is_on_offer(now: u64) -> bool {
    let any = SettingsFlags::FAST_TCP | SettingsFlags::FAST_UDP;
    permitted_until(true) > now && maps::settings().is_some_and(|it| it.flags.intersects(any))
}

#[inline(always)]
fn permitted_until(is_answered: bool) -> u64 {
    maps::PERMIT.get(&0).map_or(0, |it| if is_answered { it.established } else { it.unanswered })
}

#[inline(always)]
fn largest(skb: Skb, headers: &Headers) -> u16 {
    wire_size(headers, skb.gso_size()).clamp(FITS_ANY_PATH, u16::MAX.into()) as u16
}

/// Under a lease, each direction's entry counts its own packets.
#[inline(always)]
fn share_attribution(entry: &mut Entry, answers: &Entry) {
    if entry.role == Role::BACKEND {
        (entry.service, entry.place, entry.peer) = (answers.service, answers.place, answers.peer);
        (entry.is_local_client, entry.is_attributed) = (answers.is_local_client, 1);
    }
}

global!(
    /// Where no real lease is on offer, lets the packets that follow this one pass one hook and not two.
    pub fn grant_for_counting(skb: Skb, work: &Work, entry: &mut Entry, answers: &Entry) {
        let client = if entry.role == Role::CLIENT { &*entry } else { answers };
        let is_settled = client.role == Role::CLIENT
            && client.progress.is_answered & client.is_attributed & entry.is_tracked != 0
            && entry.progress.is_open();
        // A single exchange would only keep others out of the cache.
        if is_settled && entry.turns.sent != 1 {
            share_attribution(entry, answers);
            let (until, device) = (work.now + Lease::COUNTING_TERM, skb.ifindex());
            cache::change(entry, |entry| {
                let lease = &mut entry.lease;
                (lease.until, lease.device) = (until, device);
                (lease.largest, lease.transmit) = (u16::MAX, Transmit::STACK);
            });
        }
    }
);

global!(
    /// Notes where the stack has sent a packet, as the way for those that follow it.
    pub fn grant(skb: Skb, work: &Work, entry: &mut Entry, answers: &mut Entry) {
        let (headers, device) = (&work.headers, maps::device(skb.ifindex()));
        let Some(macs) = skb.load(0) else { return };
        let transmit = if device.contains(DeviceFlags::PEER) {
            Transmit::PEER_QUEUE
        } else if device.contains(DeviceFlags::NEEDS_ROUTE) {
            Transmit::ROUTED
        } else if device.contains(DeviceFlags::BARE) {
            Transmit::BARE
        } else if device.contains(DeviceFlags::XDP) {
            Transmit::WIRE
        } else {
            Transmit::DEVICE
        };
        share_attribution(entry, answers);
        let has_gaps = u8::from(headers.tuple.protocol == Protocol::TCP);
        (entry.has_gaps, answers.has_gaps) = (has_gaps, has_gaps);
        entry.past_xdp.age();
        let lease = Lease {
            until: (work.now + Lease::TERM)
                .min(permitted_until(work.tracked.status.contains(TrackedStatus::SEEN_REPLY))),
            device: skb.ifindex(),
            mark: skb.mark(),
            macs,
            largest: largest(skb, headers),
            ttl_cost: entry.ttl.wrapping_sub(headers.ttl),
            transmit,
        };
        cache::change(entry, |entry| {
            if entry.translated == headers.tuple {
                entry.lease = lease;
            }
        });
    }
);
