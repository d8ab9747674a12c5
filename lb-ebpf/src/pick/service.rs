//! The Service tables: which frontend an address is, who may connect, and to which backend.

use core::{ffi::c_void, ops::ControlFlow};

use lb_common::{
    Addr, AddressFlags, Affinity, AffinityKey, Backend, BackendKey, Client, Counter, Endpoint,
    Frontend, FrontendFlags, FrontendKey, FrontendKind, MemberKey, PortId, Protocol, RangeKey,
    Route, SECOND, SetRef, Settings, SettingsFlags, Target, Tuple,
};

use crate::sys::{
    kernel::{self, Receiver},
    maps::{
        ADDRESSES, AFFINITY, BACKENDS, FRONTENDS, MEMBERS, NODE_RANGES, RANGES, TARGETS, Table,
        View,
    },
};

/// What an address is open for, if it is one of the node's own.
#[inline(always)]
pub fn own(addr: &Addr) -> Option<AddressFlags> {
    let key = RangeKey::in_list(AddressFlags::LOCAL_RANGES, *addr, 128);
    ADDRESSES.entry(key.addr()).copied().or_else(|| NODE_RANGES.entry(&key).copied())
}

/// Whether a client on another host, or in a pod, may open connections to NodePorts.
#[inline(always)]
pub fn may_reach_node_ports(client: &Addr) -> bool {
    let key = RangeKey::in_list(AddressFlags::NODE_PORT_CLIENTS, *client, 128);
    NODE_RANGES.entry(&key).is_none_or(|flags| !flags.is_empty())
}

/// The frontend that has this very address, and so is no NodePort.
#[inline(always)]
pub fn at(target: &Endpoint, protocol: Protocol) -> Option<&'static Frontend> {
    let frontend = FRONTENDS.entry(&FrontendKey::new(target.addr, target.port, protocol))?;
    // The unspecified address is a NodePort's key, not its address.
    (frontend.kind != FrontendKind::NODE_PORT).then_some(frontend)
}

/// The frontend at `addr` and `port`, or else the NodePort, if the address is `open_for` them.
#[inline(always)]
pub fn find(
    target: &Endpoint,
    protocol: Protocol,
    open_for: AddressFlags,
) -> Option<&'static Frontend> {
    at(target, protocol).or_else(|| {
        own(&target.addr).filter(|flags| flags.contains(open_for))?;
        let key = FrontendKey::new(target.addr.unspecified(), target.port, protocol);
        FRONTENDS.entry(&key)
    })
}

/// Whether a server on the node holds this very ClusterIP, as a node-local DNS cache does. When the
/// server goes, its clients fall back to the Service.
#[inline(always)]
pub fn is_served_by_node(
    ctx: *mut c_void,
    frontend: &Frontend,
    tuple: &Tuple,
    node_netns: i32,
) -> bool {
    frontend.kind == FrontendKind::CLUSTER_IP
        && own(&tuple.dst).is_some()
        && matches!(kernel::receiver(ctx, tuple, node_netns), Receiver::Bound | Receiver::Connected)
}

#[inline(always)]
pub fn in_range(owner: PortId, addr: &Addr) -> bool {
    RANGES.entry(&RangeKey::new(owner, *addr, 128)).is_some()
}

/// How a new connection is routed, or the counter for why it is not.
#[inline(always)]
pub fn admit(
    frontend: &Frontend,
    client: Client,
    source: &Addr,
    settings: &Settings,
) -> Result<Route, Counter> {
    if frontend.flags.contains(FrontendFlags::GUARDED) && !in_range(frontend.port, source) {
        return Err(Counter::SourceDenied);
    }
    if !frontend.flags.contains(FrontendFlags::HAS_ENDPOINTS) {
        return Err(Counter::NoEndpoints);
    }
    let route = frontend.route(client, settings.flags.contains(SettingsFlags::MASQUERADE_ALL));
    if frontend.set(route).len == 0 { Err(Counter::NoLocalEndpoints) } else { Ok(route) }
}

/// The endpoint, if it still serves a port that has UDP or session affinity.
#[inline(always)]
pub fn member(port: PortId, endpoint: &Endpoint) -> Option<&'static Backend> {
    MEMBERS.entry(&MemberKey::new(port, *endpoint))
}

/// Whether a client's UDP may stay with this endpoint.
#[inline(always)]
pub fn keeps(frontend: &Frontend, endpoint: &Endpoint, client: Client) -> bool {
    member(frontend.port, endpoint).is_some_and(|it| frontend.keeps(it, client))
}

/// Whether a set has this endpoint. It takes a lookup for each place.
#[inline(always)]
pub fn has(set: SetRef, endpoint: &Endpoint) -> bool {
    let mut is_there = false;
    kernel::repeat(set.len, |index| {
        let backend = BACKENDS.entry(&BackendKey { set: set.id, index });
        is_there = backend.is_some_and(|it| it.endpoint == *endpoint);
        if is_there { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    is_there
}

/// The backend for a new connection from `source`.
#[inline(never)]
pub fn pick(frontend: &Frontend, route: Route, source: &Addr) -> Option<&'static Backend> {
    if frontend.affinity_seconds == 0 {
        return pick_at_random(frontend, route);
    }
    let now = kernel::now();
    let key = AffinityKey { port: frontend.port, client: *source };
    if let Some(last) = AFFINITY.entry(&key)
        && last.used_at + u64::from(frontend.affinity_seconds) * SECOND > now
        && let Some(backend) = member(frontend.port, &last.backend)
        && backend.membership.intersects(route.set)
    {
        last.used_at = now;
        return Some(backend);
    }
    let backend = pick_at_random(frontend, route)?;
    AFFINITY.put(&key, &Affinity { used_at: now, backend: backend.endpoint, spare: 0 });
    Some(backend)
}

/// Moves a client's session affinity to another backend.
#[inline(never)]
pub fn stick(frontend: &Frontend, source: &Addr, backend: &Backend) {
    let affinity = Affinity { used_at: kernel::now(), backend: backend.endpoint, spare: 0 };
    AFFINITY.put(&AffinityKey { port: frontend.port, client: *source }, &affinity);
}

#[inline(always)]
fn pick_at_random(frontend: &Frontend, route: Route) -> Option<&'static Backend> {
    let set = frontend.set(route);
    let index = ((u64::from(kernel::random()) * u64::from(set.len)) >> 32) as u32;
    let drawn = BACKENDS.entry(&BackendKey { set: set.id, index })?;
    if drawn.diverted == 0 || kernel::random() >= drawn.diverted {
        return Some(drawn);
    }
    BACKENDS.entry(&BackendKey { set: set.id, index: drawn.alias })
}

/// What traffic to this very port of an endpoint counts for.
#[inline(always)]
pub fn target(endpoint: &Endpoint, protocol: Protocol) -> Option<&'static Target> {
    TARGETS.entry(&Target::key(endpoint, protocol))
}

/// The same for an endpoint of a headless Service that names no ports.
#[inline(always)]
pub fn portless_target(addr: &Addr) -> Option<&'static Target> {
    TARGETS.entry(&Target::any_port(*addr))
}
