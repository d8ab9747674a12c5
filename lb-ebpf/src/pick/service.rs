//! The Service tables: which frontend an address is, and which of its backends a client gets.

use core::ops::ControlFlow;

use lb_common::{
    Addr, AddressFlags, Affinity, AffinityKey, Backend, BackendKey, Client, Counter, DeviceFlags,
    Endpoint, Frontend, FrontendFlags, FrontendKey, FrontendKind, MemberKey, PortId, Protocol,
    RangeKey, SECOND, SetRef, Target,
};

use super::algorithm::{self, Draw};
use crate::sys::{
    global::global,
    kernel,
    map::Value,
    maps::{ADDRESSES, AFFINITY, BACKENDS, FRONTENDS, MEMBERS, NODE_RANGES, RANGES, TARGETS},
};

/// What an address is open for, if it is one of the node's own.
#[inline(always)]
pub fn own(addr: &Addr) -> Option<AddressFlags> {
    let key = RangeKey::in_list(AddressFlags::LOCAL_RANGES, *addr, 128);
    ADDRESSES.get(key.addr()).map(|it| *it).or_else(|| NODE_RANGES.get(&key).map(|it| *it))
}

/// The frontend at `target`, or else the NodePort, if the address is `open_for` them.
#[inline(always)]
pub fn find(
    target: &Endpoint,
    protocol: Protocol,
    open_for: AddressFlags,
) -> Option<Value<Frontend>> {
    let mut key = FrontendKey::new(target.addr, target.port, protocol);
    // The unspecified address is a NodePort's key, not its address.
    FRONTENDS.get(&key).filter(|it| it.kind != FrontendKind::NODE_PORT).or_else(|| {
        key.addr = target.addr.unspecified();
        FRONTENDS.get(&key).filter(|_| own(&target.addr).is_some_and(|it| it.contains(open_for)))
    })
}

#[inline(always)]
fn in_range(owner: PortId, addr: &Addr) -> bool {
    RANGES.get(&RangeKey::new(owner, *addr, 128)).is_some()
}

/// The table's rule for telling pods from outside clients.
#[inline(always)]
pub fn client(source: &Addr, device: DeviceFlags) -> Client {
    let is_pod = device.contains(DeviceFlags::DETECTED) || in_range(PortId::NONE, source);
    if is_pod { Client::Inside } else { Client::Outside }
}

/// Why the table will refuse a connection, if it will.
#[inline(always)]
pub fn refusal(frontend: &Frontend, client: Client, source: &Addr) -> Option<Counter> {
    if frontend.flags.contains(FrontendFlags::GUARDED) && !in_range(frontend.port, source) {
        Some(Counter::SourceDenied)
    } else if !frontend.flags.contains(FrontendFlags::HAS_ENDPOINTS) {
        Some(Counter::NoEndpoints)
    } else {
        (frontend.set(client).len == 0).then_some(Counter::NoLocalEndpoints)
    }
}

/// Whether a client on another host, or in a pod, may open connections to NodePorts.
#[inline(always)]
pub fn may_reach_node_ports(client: &Addr) -> bool {
    let key = RangeKey::in_list(AddressFlags::NODE_PORT_CLIENTS, *client, 128);
    NODE_RANGES.get(&key).is_none_or(|flags| !flags.is_empty())
}

/// The endpoint, if it still serves a port that has UDP or session affinity.
#[inline(always)]
pub fn member(port: PortId, endpoint: &Endpoint) -> Option<Value<Backend>> {
    MEMBERS.get(&MemberKey::new(port, *endpoint))
}

global!(
    /// Whether a set has this endpoint. It takes a lookup for each place.
    pub fn set_contains(set: &SetRef, endpoint: &Endpoint) -> bool {
        let mut is_there = false;
        kernel::repeat(set.len, |index| {
            let backend = BACKENDS.get(&BackendKey { set: set.id, index });
            is_there = backend.is_some_and(|it| it.endpoint == *endpoint);
            if is_there { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        is_there
    }
);

/// The backend for a new connection from the draw's source.
#[inline(always)]
pub fn pick(
    draw: &mut Draw,
    frontend: &Frontend,
    client: Client,
    protocol: Protocol,
) -> Option<Value<Backend>> {
    draw.is_bound = false;
    if frontend.affinity_seconds != 0
        && let Some(mut last) =
            AFFINITY.get(&AffinityKey { port: frontend.port, client: draw.source })
        && let now = kernel::now()
        && last.used_at + u64::from(frontend.affinity_seconds) * SECOND > now
        && let Some(backend) = member(frontend.port, &last.backend)
        && backend.membership.intersects(frontend.policy(client))
    {
        (last.used_at, draw.is_bound) = (now, true);
        return Some(backend);
    }
    let backend = algorithm::pick(draw, frontend, frontend.set(client), protocol)?;
    if frontend.affinity_seconds != 0 {
        remember_affinity(frontend, &draw.source, &backend.endpoint);
    }
    Some(backend)
}

global!(
    pub fn remember_affinity(frontend: &Frontend, source: &Addr, backend: &Endpoint) {
        let affinity = Affinity { used_at: kernel::now(), backend: *backend, spare: 0 };
        AFFINITY.put(&AffinityKey { port: frontend.port, client: *source }, &affinity);
    }
);

/// What traffic to this very port of an endpoint counts for.
#[inline(always)]
pub fn target(endpoint: &Endpoint, protocol: Protocol) -> Option<Value<Target>> {
    TARGETS.get(&Target::key(endpoint, protocol))
}

/// [`target`], or else that of an endpoint of a headless Service that names no ports.
#[inline(always)]
pub fn direct_target(endpoint: &Endpoint, protocol: Protocol) -> Option<Value<Target>> {
    target(endpoint, protocol).or_else(|| TARGETS.get(&Target::any_port(endpoint.addr)))
}
