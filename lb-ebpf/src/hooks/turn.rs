//! The node's packets that pass no socket hook, such as those of SCTP, raw sockets and tunnels,
//! reach egress with a frontend as their destination. They are turned round into the same device,
//! and become flows like any other host's. So the stack routes them, and minds every MTU.

use lb_common::{Direction, Exit, Settings, Side};

use super::{exit, fragment};
use crate::{
    flow::{flows, sockets},
    packet::{
        bytes::Packet,
        device,
        parse::{ETHERNET, Headers, Part},
        skb::{Skb, Verdict},
    },
    pick::{bystander, service},
    sys::global::global,
};

global! {
    /// Whether a packet that was not forwarded, and has no flow at egress, is one of those.
    pub fn is_due[check_own_packet](skb: Skb, headers: &Headers, settings: &Settings) -> bool {
        let mut arriving = headers.tuple;
        arriving.side = Side::INGRESS;
        if let Some(found) = flows::find(&arriving) {
            return found.flow.turned != 0 && found.direction == Direction::Request;
        }
        headers.may_open()
            && !settings.is_observing()
            && service::at(&arriving.destination(), arriving.protocol).is_some()
            && is_own(skb, headers)
            && !sockets::has_translated(skb, &arriving)
            && !bystander::is_owed_by_node(&arriving)
    }
}

/// The packets of macvlan and ipvlan pods come by unforwarded too. Only ipvlan's, which have the
/// node's MAC address, can be handed to the node.
#[inline(always)]
fn is_own(skb: Skb, headers: &Headers) -> bool {
    service::own(&headers.tuple.src).is_some()
        || headers.l3 == ETHERNET
            && device::of(skb)
                .is_some_and(|device| skb.load(device::SOURCE_TAIL) == Some(device.mac_tail))
}

#[inline(always)]
pub fn round(skb: Skb, headers: &Headers) -> Verdict {
    if headers.part == Part::First {
        fragment::remember(headers, &headers.tuple, None, Exit::TURN);
    }
    exit::take(skb, headers, Exit::TURN)
}
