//! UDP that is sent from a frontend's address and port. Its answers look like requests to that
//! frontend, so they are noted beforehand, as conntrack would note them.

use lb_common::{AddressFlags, Endpoint, FrontendKind, Port, Protocol, Side, Tuple};

use super::service;
use crate::sys::{
    kernel,
    maps::{self, BYSTANDERS, Table},
};

#[inline(always)]
fn is_noted(key: &Tuple) -> bool {
    key.protocol == Protocol::UDP
        && BYSTANDERS.entry(key).is_some_and(|until| *until > kernel::now())
}

#[inline(always)]
fn note(key: &Tuple) {
    BYSTANDERS.put(key, &(kernel::now() + maps::udp_timeout()));
}

/// Notes the answer to a leaving datagram that comes from a frontend, and returns whether it does.
#[inline(always)]
pub fn expect_answer(leaving: &Tuple) -> bool {
    let frontend =
        service::find(&leaving.source(), Protocol::UDP, AddressFlags::NODE_PORTS_FROM_WIRE);
    // No other host has a ClusterIP to send from.
    let is_expected = frontend.is_some_and(|it| {
        it.kind != FrontendKind::CLUSTER_IP || service::own(&leaving.src).is_some()
    });
    if is_expected {
        note(&leaving.reversed(Side::INGRESS));
    }
    is_expected
}

/// Whether an arriving packet is such an answer.
#[inline(always)]
pub fn is_answer(arriving: &Tuple) -> bool {
    is_noted(&{ *arriving })
}

/// A socket that is bound to every address does not know the one that it will answer from.
#[inline(always)]
fn from_any_address(port: Port, peer: &Endpoint) -> Tuple {
    Tuple::new(&Endpoint::new(peer.addr.unspecified(), port), peer, Protocol::UDP, Side::EGRESS)
}

/// Notes the answer to a datagram that a socket of the node has read, if it came from a frontend.
#[inline(always)]
pub fn owe_answer(port: Port, sender: &Endpoint) {
    let frontend = service::find(sender, Protocol::UDP, AddressFlags::NODE_PORTS_FROM_WIRE);
    if frontend.is_some_and(|it| it.kind != FrontendKind::CLUSTER_IP) {
        note(&from_any_address(port, sender));
    }
}

/// Whether what the node sends is such an answer.
#[inline(always)]
pub fn is_owed_by_node(sent: &Tuple) -> bool {
    sent.protocol == Protocol::UDP
        && is_noted(&from_any_address(sent.src_port, &sent.destination()))
}
