//! The shortcut: replay, for a second at a time, what the stack did with a connection's last packet.

use lb_common::{
    Counter, DeviceFlags, Direction, Flow, Hop, Leg, Protocol, SECOND, Settings, SettingsFlags,
    Side, TcpFlags,
};

use crate::{
    flow::{flows::Found, meter},
    packet::{
        bytes::Packet,
        device,
        parse::{ETHERNET, Headers},
        rewrite::{lower_ttl, rewrite},
        skb::{Skb, Verdict},
        trace::{note, refuse},
    },
    sys::{
        atomic,
        global::global,
        maps::{self, DEVICES, Table},
    },
};

/// How long the firewall, the routes and the neighbours go unasked.
const LEASE: u64 = SECOND;
/// Linux does not believe in a smaller path MTU.
const FITS_ANY_PATH: usize = 552;

/// The size that an MTU applies to: of a GSO packet, that of one segment.
#[inline(always)]
fn wire_size(headers: &Headers, gso_size: u32) -> usize {
    if gso_size == 0 {
        headers.end as usize - headers.l3
    } else {
        headers.l4 - headers.l3 + usize::from(headers.l4_len) + gso_size as usize
    }
}

/// Whether the stack has lately passed a packet like this one, from the same device. Conntrack has
/// to see a connection's beginning and its end.
#[inline(always)]
pub fn is_leased(leg: &Leg, headers: &Headers, ifindex: u32, gso_size: u32, now: u64) -> bool {
    leg.lease_until > now
        && headers.segment.flags.difference(TcpFlags::ACK).is_empty()
        && leg.arrives_on == ifindex
        && wire_size(headers, gso_size) <= usize::from(leg.largest)
        && headers.ttl > 1
        && headers.is_plain()
}

/// Whether a flow's packet has a lease, and the stack holds none that it would overtake.
#[inline(always)]
pub fn covers(found: &mut Found, headers: &Headers, ifindex: u32, gso_size: u32) -> bool {
    let flow = &mut *found.flow;
    flow.stack_only == 0
        && (flow.protocol == Protocol::UDP || flow.request.confirmed != 0)
        && flow.in_stack[found.direction as usize].is_empty()
        && is_leased(flow.leg(found.direction), headers, ifindex, gso_size, found.now)
}

/// The stack would take a priority tag off, and a redirect would not.
#[inline(always)]
pub fn can_redirect(skb: Skb) -> bool {
    !device::is_inside() && skb.vlan_present() == 0
}

#[inline(always)]
pub fn is_open(skb: Skb, headers: &Headers, found: &mut Found) -> bool {
    can_redirect(skb) && covers(found, headers, skb.ifindex(), skb.gso_size())
}

/// Does the work of both hooks and of the stack between them, but for the link layer.
#[inline(always)]
pub fn replay<P: Packet>(
    packet: &mut P,
    headers: &Headers,
    flow: &mut Flow,
    direction: Direction,
) -> Option<()> {
    let to = flow.after(Side::EGRESS, direction);
    rewrite(packet, headers, &to, headers.ttl - flow.leg(direction).ttl_cost)
}

global! {
    pub fn take[take_shortcut](skb: Skb, headers: &Headers, flow: &mut Flow, direction: Direction) -> Verdict {
        meter::add_flow_bytes(flow, direction, headers.size());
        if replay(&mut { skb }, headers, flow, direction).is_none() {
            return refuse(Counter::Failed, &headers.tuple);
        }
        if flow.leg(direction).hop == Hop::PEER_QUEUE && flow.has_delivered_all_before(direction, &headers.segment) {
            flow.leg(direction).hop = Hop::PEER;
        }
        send(skb, headers, flow.leg(direction))
    }
}

/// Does the stack's work for a packet that is not translated, and sends it on.
#[inline(always)]
pub fn relay(mut skb: Skb, headers: &Headers, leg: &Leg) -> Verdict {
    match lower_ttl(&mut skb, headers, leg.ttl_cost) {
        Some(()) => send(skb, headers, leg),
        None => refuse(Counter::Failed, &headers.tuple),
    }
}

/// Sends a packet to its next hop. The stack leaves one in a pod's queue, which handing the next to
/// the peer would jump, so the caller turns to that only once the pod has had them all.
#[inline(always)]
fn send(mut skb: Skb, headers: &Headers, leg: &Leg) -> Verdict {
    note(Counter::ShortcutPackets, &headers.tuple);
    let (hop, missing) = (leg.hop, if headers.l3 == ETHERNET { 0 } else { ETHERNET });
    if hop != Hop::PEER {
        skb.set_mark(leg.mark);
    }
    if hop == Hop::ROUTED {
        return skb.transmit_by_route(leg.leaves_on, missing);
    }
    if hop != Hop::BARE
        && (missing != 0 && skb.frame().is_none() || skb.store(0, &leg.macs).is_none())
    {
        return refuse(Counter::Failed, &headers.tuple);
    }
    if hop == Hop::PEER { skb.hand_to_peer(leg.leaves_on) } else { skb.transmit(leg.leaves_on) }
}

/// Remembers what was handed to the stack, for [`learn`] to compare with what comes out.
#[inline(always)]
pub fn note_arrival(skb: Skb, headers: &Headers, leg: &mut Leg) {
    let ifindex = if device::is_inside() { 0 } else { skb.ifindex() };
    if leg.arrives_on != ifindex {
        // The stack may not accept the flow from this device: its source could be forged.
        leg.lease_until = 0;
        leg.arrives_on = ifindex;
    }
    if leg.hop == Hop::PEER {
        leg.hop = Hop::PEER_QUEUE;
    }
    leg.ttl = headers.ttl;
    leg.class = headers.class;
}

/// The backend's answer shows the way for replies, but the way for requests is learnt only from the
/// client's acknowledgement of it, which has then passed conntrack.
#[inline(always)]
pub fn may_learn(
    headers: &Headers,
    request: &Leg,
    direction: Direction,
    settings: &Settings,
) -> bool {
    let allowed = match headers.tuple.protocol {
        Protocol::UDP => settings.flags.contains(SettingsFlags::SHORTCUT_UDP),
        Protocol::TCP => {
            settings.flags.contains(SettingsFlags::SHORTCUT_TCP)
                && (direction == Direction::Reply || request.confirmed != 0)
        }
        _ => false,
    };
    allowed && !device::is_inside() && headers.is_plain()
}

global! {
    /// Notes where the stack has sent a packet, and returns whether that begins a lease. Only a lapsed
    /// one is renewed, so that a busy flow cannot keep its own alive past a change to the firewall.
    /// `answers_from` is the device that the other direction arrives on.
    pub fn learn[learn_shortcut](skb: Skb, headers: &Headers, leg: &mut Leg, answers_from: u64, now: u64) -> bool {
        let ifindex = skb.ifindex();
        let size = wire_size(headers, skb.gso_size()).clamp(FITS_ANY_PATH, u16::MAX.into()) as u16;
        if leg.lease_until > now {
            if leg.leaves_on == ifindex {
                leg.largest = leg.largest.max(size);
            }
            return false;
        }
        let ttl_cost = leg.ttl.wrapping_sub(headers.ttl);
        if ttl_cost > 1 || leg.class != headers.class {
            return false;
        }
        let (Some(from), Some(to), Some(settings)) = (DEVICES.entry(&{ leg.arrives_on }), DEVICES.entry(&ifindex), maps::settings()) else {
            return false;
        };
        // A flooded frame leaves through every port of a bridge, the bystanders' too.
        let flooded = to.flags.contains(DeviceFlags::BRIDGE_PORT) && answers_from != ifindex.into();
        let is_in_scope = !(from.flags | to.flags).contains(DeviceFlags::BARE) || settings.flags.contains(SettingsFlags::SHORTCUT_ALL);
        if flooded || !is_in_scope || !(from.flags & to.flags).contains(DeviceFlags::SHORTCUT) {
            return false;
        }
        let Some(macs) = skb.load(0) else { return false };
        leg.hop = if to.flags.contains(DeviceFlags::PEER) {
            Hop::PEER_QUEUE
        } else if to.flags.contains(DeviceFlags::NEEDS_ROUTE) {
            Hop::ROUTED
        } else if to.flags.contains(DeviceFlags::BARE) {
            Hop::BARE
        } else if to.flags.contains(DeviceFlags::XDP) {
            Hop::WIRE
        } else {
            Hop::DEVICE
        };
        (leg.leaves_on, leg.macs, leg.mark) = (ifindex, macs, skb.mark());
        (leg.largest, leg.ttl_cost) = (size, ttl_cost);
        atomic::publish(&mut leg.lease_until, now + LEASE);
        true
    }
}
