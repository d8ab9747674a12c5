//! The shortcut, before the kernel has made a socket buffer.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use lb_common::{Counter, Hop, Protocol, Side};

use super::shortcut::{covers, replay};
use crate::{
    flow::{
        flows::{self, Found},
        life, meter,
    },
    packet::{
        bytes::Packet,
        frame::Frame,
        parse::{ETHERNET, Family, Headers},
        rewrite::has_partial_checksum,
        trace::refuse,
    },
    sys::maps::{self, count},
};

/// Forwards a frame whose flow has a shortcut to a wired device, and passes all else up untouched.
#[inline(always)]
pub fn handle(frame: Frame) -> u32 {
    // A call for each family keeps every offset a constant.
    match frame.load(ETHERNET - 2).and_then(Family::of) {
        Some(Family::V4) => forward(frame, Family::V4),
        Some(Family::V6) => forward(frame, Family::V6),
        None => None,
    }
    .unwrap_or(XDP_PASS)
}

#[inline(always)]
fn forward(mut frame: Frame, family: Family) -> Option<u32> {
    let mut headers = Headers::new(Side::INGRESS, family, ETHERNET);
    headers.read_ip(&frame)?;
    headers.read_transport(&frame)?;
    let key = headers.tuple;
    let mut found = flows::find_again(&key)?;
    if found.flow.is_unchecked(maps::settings()?.generation)
        || found.flow.leg(found.direction).hop != Hop::WIRE
        || !found.flow.past_xdp[found.direction as usize].is_empty()
        || !covers(&mut found, &headers, frame.ifindex(), 0)
        // XDP would lose the note that a virtual device has left the checksum unfinished.
        || has_partial_checksum(&frame, &headers) != Some(false)
    {
        found.flow.past_xdp[found.direction as usize].enter();
        return None;
    }
    let Found { flow, direction, now } = found;
    if flow.protocol == Protocol::UDP {
        flow.count_turn(direction);
    }
    life::track(flow, direction, &{ headers.segment }, now);
    meter::flow_bytes(flow, direction, headers.size());
    if replay(&mut frame, &headers, flow, direction)
        .and_then(|()| frame.store(0, &flow.leg(direction).macs))
        .is_none()
    {
        refuse(Counter::Failed, &key);
        return Some(XDP_DROP);
    }
    count(Counter::XdpPackets);
    Some(frame.transmit(flow.leg(direction).leaves_on))
}
