//! The shortcut: replay, for a second at a time, what the stack did with a flow's last packet.

use lb_common::{
    Counter, DeviceFlags, Direction, Flow, Hop, Leg, Protocol, SECOND, Settings, SettingsFlags,
    Side, TcpFlags,
};

use crate::{
    flow::{flows::Found, meter},
    packet::{
        bytes::Packet,
        device,
        parse::Headers,
        rewrite::rewrite,
        skb::{Skb, Verdict},
        trace::{note, refuse},
    },
    sys::{
        atomic,
        global::global,
        maps::{DEVICES, Table},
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

/// Whether the stack has lately passed a packet like this one, from the same device, and holds none
/// that this one would overtake.
#[inline(always)]
pub fn covers(found: &mut Found, headers: &Headers, ifindex: u32, gso_size: u32) -> bool {
    let flow = &mut *found.flow;
    // Conntrack has to see a connection's beginning and its end.
    let mid_stream = flow.stack_only == 0
        && (flow.protocol == Protocol::UDP || flow.request.confirmed != 0)
        && headers.segment.flags.difference(TcpFlags::ACK).is_empty();
    let is_next = flow.in_stack[found.direction as usize].is_empty();
    let leg = flow.leg(found.direction);
    mid_stream
        && is_next
        && leg.lease_until > found.now
        && leg.arrives_on == ifindex
        && wire_size(headers, gso_size) <= usize::from(leg.largest)
        && headers.ttl > 1
        && headers.is_plain()
}

#[inline(always)]
pub fn is_open(skb: Skb, headers: &Headers, found: &mut Found) -> bool {
    // The stack would take a priority tag off, and a redirect would not.
    !device::is_inside()
        && skb.vlan_present() == 0
        && covers(found, headers, skb.ifindex(), skb.gso_size())
}

/// Does the work of both hooks and of the stack between them.
#[inline(always)]
pub fn replay<P: Packet>(
    packet: &mut P,
    headers: &Headers,
    flow: &mut Flow,
    direction: Direction,
) -> Option<()> {
    meter::flow_bytes(flow, direction, headers.size());
    let to = flow.after(Side::EGRESS, direction);
    let leg = flow.leg(direction);
    rewrite(packet, headers, &to, headers.ttl - leg.ttl_cost)?;
    packet.store(0, &leg.macs)
}

global! {
    pub fn take[take_shortcut](skb: Skb, headers: &Headers, flow: &mut Flow, direction: Direction) -> Verdict {
        let mut skb = skb;
        if replay(&mut skb, headers, flow, direction).is_none() {
            return refuse(Counter::Failed, &headers.tuple);
        }
        note(Counter::ShortcutPackets, &headers.tuple);
        // The stack leaves a packet in the pod's queue, which handing one to the peer would jump.
        if flow.leg(direction).hop == Hop::PEER_QUEUE
            && flow.has_delivered_all_before(direction, &headers.segment)
        {
            flow.leg(direction).hop = Hop::PEER;
        }
        let leg = flow.leg(direction);
        if leg.hop == Hop::PEER {
            skb.hand_to_peer(leg.leaves_on)
        } else {
            skb.set_mark(leg.mark);
            skb.transmit(leg.leaves_on)
        }
    }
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
    flow: &Flow,
    direction: Direction,
    settings: &Settings,
) -> bool {
    let allowed = match flow.protocol {
        Protocol::UDP => settings.flags.contains(SettingsFlags::SHORTCUT_UDP),
        Protocol::TCP => {
            settings.flags.contains(SettingsFlags::SHORTCUT_TCP)
                && (direction == Direction::Reply || flow.request.confirmed != 0)
        }
        _ => false,
    };
    allowed && !device::is_inside() && flow.stack_only | flow.turned == 0 && headers.is_plain()
}

global! {
    /// Notes where the stack has sent a packet. Only a lapsed lease is renewed, so that a busy flow
    /// cannot keep its own lease alive past a change to the firewall.
    pub fn learn[learn_shortcut](skb: Skb, headers: &Headers, flow: &mut Flow, direction: Direction, now: u64) -> () {
        let ifindex = skb.ifindex();
        let size = wire_size(headers, skb.gso_size()).clamp(FITS_ANY_PATH, u16::MAX.into()) as u16;
        let answers_from = flow.leg(direction.opposite()).arrives_on;
        let leg = flow.leg(direction);
        if leg.lease_until > now {
            if leg.leaves_on == ifindex {
                leg.largest = leg.largest.max(size);
            }
            return;
        }
        let ttl_cost = leg.ttl.wrapping_sub(headers.ttl);
        if ttl_cost > 1 || leg.class != headers.class {
            return;
        }
        let (Some(from), Some(to)) = (DEVICES.entry(&{ leg.arrives_on }), DEVICES.entry(&ifindex)) else {
            return;
        };
        // A flooded frame leaves through every port of a bridge, the bystanders' too.
        let flooded = to.flags.contains(DeviceFlags::BRIDGE_PORT) && answers_from != ifindex;
        if flooded || !(from.flags & to.flags).contains(DeviceFlags::SHORTCUT) {
            return;
        }
        let Some(macs) = skb.load(0) else { return };
        leg.hop = if to.flags.contains(DeviceFlags::PEER) {
            Hop::PEER_QUEUE
        } else if to.flags.contains(DeviceFlags::XDP) {
            Hop::WIRE
        } else {
            Hop::DEVICE
        };
        (leg.leaves_on, leg.macs, leg.mark) = (ifindex, macs, skb.mark());
        (leg.largest, leg.ttl_cost) = (size, ttl_cost);
        atomic::publish(&mut leg.lease_until, now + LEASE);
        flow.past_xdp[direction as usize].age();
    }
}
