//! Counts each Service's bytes and connections.

use lb_common::{Direction, Locality, ServiceId, Side, Tally, Traffic};

use crate::{
    packet::parse::Headers,
    sys::maps::{TRAFFIC, Table},
};

static NOTHING: Traffic = Traffic([Tally { request_bytes: 0, reply_bytes: 0, connections: 0 }; 4]);

/// The direction that a hook counts on the stack path: the one that faces the client there. The
/// other hook misses what the CNI masquerades, and what a backend on the node itself sends.
#[inline(always)]
pub fn direction_at(side: Side) -> Direction {
    if side == Side::INGRESS { Direction::Request } else { Direction::Reply }
}

/// Only this adds an entry, so a flow that outlives its Service does not bring that back.
#[inline(never)]
pub fn connection(service: ServiceId, locality: Locality) {
    let traffic = TRAFFIC.entry(&service).or_else(|| {
        // Another CPU may have been quicker.
        let _ = TRAFFIC.add(&service, &NOTHING);
        TRAFFIC.entry(&service)
    });
    if let Some(traffic) = traffic {
        let tally = traffic.of(locality);
        tally.connections = tally.connections.wrapping_add(1);
    }
}

#[inline(always)]
pub fn packet(service: ServiceId, locality: Locality, direction: Direction, headers: &Headers) {
    if let Some(traffic) = TRAFFIC.entry(&service) {
        let bytes = traffic.of(locality).bytes(direction);
        *bytes = bytes.wrapping_add(u64::from(headers.end).wrapping_sub(headers.l3 as u64));
    }
}
