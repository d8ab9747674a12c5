//! Replies that must not go where the stack has sent them.

use lb_common::{DeviceFlags, Direction, Endpoint, Exit, Flow, Side};

use crate::{
    packet::{
        device,
        parse::{ETHERNET, Headers},
        route::{Query, Via},
        skb::{Note, Skb, Verdict},
    },
    sys::global::global,
};

/// Where a flow's packet goes from this hook, once it is translated.
#[inline(always)]
pub fn of(skb: Skb, side: Side, flow: &Flow, direction: Direction) -> Exit {
    if side == Side::INGRESS || direction == Direction::Request || device::is_inside() {
        Exit::AHEAD
    } else if flow.turned != 0 {
        Exit::HOME
    } else if flow.id.is_outside() && flow.request.arrives_on != skb.ifindex() {
        by_frontend(skb, flow)
    } else {
        Exit::AHEAD
    }
}

global! {
    /// A node that routes pods by their addresses, as the AWS VPC CNI does, marks the connections
    /// to its own addresses so that their replies escape that. It never sees ours addressed so, and
    /// such a reply is sent where one from the frontend would go.
    fn by_frontend[route_by_frontend](skb: Skb, flow: &Flow) -> Exit {
        let Some(here) = device::of(skb).filter(|it| it.flags.contains(DeviceFlags::MARKED_ROUTES)) else {
            return Exit::AHEAD;
        };
        // Otherwise something else than the backend's address chose this device.
        if device_from(skb, flow, &flow.backend) != here.routed_as {
            return Exit::AHEAD;
        }
        Some(device_from(skb, flow, &flow.frontend)).filter(|it| *it != here.routed_as).map_or(Exit::AHEAD, Exit)
    }
}

/// The device for a reply with this source, or zero if there is none.
#[inline(never)]
fn device_from(skb: Skb, flow: &Flow, source: &Endpoint) -> u32 {
    let arrived_on = Some(skb.ingress_ifindex()).filter(|it| *it != 0).unwrap_or(skb.ifindex());
    let route = Query::ask(skb, source, &flow.client, flow.protocol, Via::ArrivedOn(arrived_on));
    route.map_or(0, |route| route.device())
}

#[inline(always)]
pub fn take(skb: Skb, headers: &Headers, exit: Exit) -> Verdict {
    if exit == Exit::AHEAD { Verdict::Next } else { divert(skb, headers, exit) }
}

global! {
    fn divert[divert_packet](skb: Skb, headers: &Headers, exit: Exit) -> Verdict {
        let is_framed = headers.l3 == ETHERNET;
        let note = match exit {
            Exit::TURN => Note::TURNED,
            Exit::HOME => Note::FINISHED,
            Exit(device) => return skb.transmit_by_route(device, if is_framed { 0 } else { ETHERNET }),
        };
        if is_framed && skb.swap_macs().is_none() { Verdict::Drop } else { skb.receive_again(note) }
    }
}
