//! Gives a flow its tuples, with source ports that clash with nothing.

use core::ops::ControlFlow;

use lb_common::{
    AddressFlags, Counter, Direction, Endpoint, Flow, FlowRef, Port, PortAttempt, PortId, Rotation,
    Settings, Side, Tuple, Worth,
};

use super::{
    flows::{self, Claim},
    outcome::Outcome,
    source,
};
use crate::{
    packet::{device, skb::Skb},
    pick::service,
    sys::{
        atomic,
        global::global,
        kernel::{self, Receiver},
        maps::{self, ROTATIONS, Table},
    },
};

#[inline(always)]
pub fn claim(flow: &Flow, side: Side, direction: Direction, evicts: Worth) -> Claim {
    claim_own(flow, side.0.into(), direction, evicts)
}

global! {
    fn claim_own[claim_tuple](flow: &Flow, side: u64, direction: Direction, evicts: Worth) -> Claim {
        flows::claim(&flow.before(Side(side as u8), direction), FlowRef::new(flow.id, direction), evicts)
    }
}

#[inline(always)]
pub const fn outcome(claim: Claim) -> Outcome {
    match claim {
        Claim::Won => Outcome::Opened,
        Claim::Lost => Outcome::Refused(Counter::PortsExhausted),
        Claim::NoMemory => Outcome::Refused(Counter::NoMemory),
    }
}

/// Tries until something other than a clash comes of it.
#[inline(always)]
fn attempts(mut attempt: impl FnMut(u32) -> Claim) -> Outcome {
    let mut claim = Claim::Lost;
    // What a closure borrows takes stack twice.
    let last = &mut claim;
    kernel::repeat(PortAttempt::LIMIT, move |number| {
        *last = attempt(number);
        if *last == Claim::Lost { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    outcome(claim)
}

global! {
    fn port_at[shuffle_port](key: u64, place: u64) -> Port {
        maps::settings().map_or(Port(0), |settings| settings.snat_port(key as u32, place as u32))
    }
}

global! {
    /// We keep no record of a pod's direct connections to the backend, but its socket table does.
    fn is_connected_directly[check_pod_sockets](skb: Skb, flow: &Flow) -> bool {
        let netns = device::of(skb).and_then(device::pod_netns).filter(|_| flow.port != PortId::NONE);
        netns.is_some_and(|netns| {
            kernel::receiver(skb.raw(), &flow.before(Side::EGRESS, Direction::Reply), netns) == Receiver::Connected
        })
    }
}

#[inline(never)]
fn release_stack_reply(flow: &Flow) {
    flows::release(flow, Side::EGRESS, Direction::Reply);
}

/// Claims the tuples that the flow has inside the stack, where conntrack would merge two alike.
#[inline(always)]
pub fn claim_stack_tuples(skb: Skb, flow: &mut Flow) -> Outcome {
    attempts(move |number| {
        if number > 0 {
            flow.stack_port = port_at(flow.opened_at, number.into());
        }
        if is_connected_directly(skb, flow) {
            return Claim::Lost;
        }
        let evicts = PortAttempt::number(number, 0).evicts.max(Worth::RestingPort);
        let reply = claim(flow, Side::EGRESS, Direction::Reply, evicts);
        if reply != Claim::Won {
            return reply;
        }
        let request = claim(flow, Side::EGRESS, Direction::Request, evicts);
        if request != Claim::Won {
            release_stack_reply(flow);
        }
        request
    })
}

#[inline(always)]
fn rotation(flow: &Flow) -> Option<&'static mut Rotation> {
    ROTATIONS.entry(&Rotation::index(&flow.backend, flow.protocol))
}

/// Gives a flow whose source will be translated the next place in its backend's rotation.
#[inline(always)]
pub fn draw(flow: &mut Flow, settings: &Settings) {
    if let Some(rotation) = rotation(flow) {
        if rotation.key == 0 {
            rotation.key = kernel::random() | 1;
        }
        let place = atomic::add(&mut rotation.next, 1);
        flow.first_port = (place % u32::from(settings.snat_count.max(1))) as u16;
    }
}

/// Settles the source that the backend sees, now that the stack has chosen a device.
#[inline(always)]
pub fn settle_source(skb: Skb, flow: &mut Flow) -> Outcome {
    if flow.masquerade == 0 {
        keep_source(flow);
        Outcome::Opened
    } else if settle_address(skb, flow) {
        settle_port(skb, flow)
    } else {
        outcome(Claim::Lost)
    }
}

global! {
    fn keep_source[keep_flow_source](flow: &mut Flow) -> () {
        flow.source = flow.stack_client();
        // Replies need nothing done at ingress, so without this tuple they only miss the shortcut.
        claim(flow, Side::INGRESS, Direction::Reply, Worth::Ended);
        flow.has_source = 1;
    }
}

global! {
    /// Returns whether there is an address.
    fn settle_address[settle_source_address](skb: Skb, flow: &mut Flow) -> bool {
        if flow.port == PortId::NONE || flow.keeps_address != 0 {
            flow.source.addr = flow.client.addr;
        } else {
            source::choose(skb, flow);
        }
        !flow.source.addr.is_unspecified()
    }
}

global! {
    fn settle_port[settle_source_port](skb: Skb, flow: &mut Flow) -> Outcome {
        attempts(move |number| try_source_port(skb, flow, number))
    }
}

#[inline(always)]
fn try_source_port(skb: Skb, flow: &mut Flow, number: u32) -> Claim {
    let Some(rotation) = rotation(flow) else { return Claim::Lost };
    let PortAttempt { offset, evicts } = PortAttempt::number(number, flow.opened_at as u32);
    let port = port_at(rotation.key.into(), (u32::from(flow.first_port) + offset).into());
    if is_nodes_port(skb, flow, port.0.into()) {
        return Claim::Lost;
    }
    let claim = claim_source(flow, port.0.into(), evicts);
    if claim == Claim::Won && offset != 0 && number < PortAttempt::SCATTERED {
        atomic::add(&mut rotation.next, offset);
    }
    claim
}

#[inline(always)]
const fn reply_to(flow: &Flow, port: u64) -> Tuple {
    let source = Endpoint::new(flow.source.addr, Port(port as u16));
    Tuple::new(&flow.backend, &source, flow.protocol, Side::INGRESS)
}

global! {
    /// Whether a frontend or a socket of the node would get the replies.
    fn is_nodes_port[check_source_port](skb: Skb, flow: &Flow, port: u64) -> bool {
        let (Some(device), reply) = (device::of(skb), reply_to(flow, port)) else { return true };
        service::find(&reply.destination(), flow.protocol, AddressFlags::NODE_PORTS_FROM_WIRE).is_some()
            || kernel::receiver(skb.raw(), &reply, device::node_netns(device)) != Receiver::Nobody
    }
}

global! {
    fn claim_source[claim_source_port](flow: &mut Flow, port: u64, evicts: Worth) -> Claim {
        let claim = flows::claim(&reply_to(flow, port), FlowRef::new(flow.id, Direction::Reply), evicts);
        if claim == Claim::Won {
            atomic::write(&mut flow.source.port, Port(port as u16));
            atomic::write(&mut flow.has_source, 1);
        }
        claim
    }
}
