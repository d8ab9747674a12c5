//! The node's own sockets are pointed at a backend before they send, and shown the frontend.

use aya_ebpf::{
    bindings::{BPF_TCP_ESTABLISHED, bpf_sock, bpf_sock_addr},
    helpers::{bpf_get_netns_cookie, bpf_get_socket_cookie, bpf_set_retval},
    programs::{SockAddrContext, SockContext},
};
use lb_common::{
    Account, Addr, AddressFlags, Backend, Chooser, Client, Connection, Counter, Endpoint,
    EventKind, Frontend, FrontendKind, Place, Port, Protocol, Settings, Side, SocketKey,
    SocketPeer, SocketView, Target, Tuple,
};

use crate::{
    flow::{
        events, meter,
        sockets::{self, named},
    },
    packet::trace,
    pick::{
        bystander,
        dark::{self, Caller},
        failover::{Cause, Choice},
        service,
    },
    sys::{
        global::global,
        kernel::{self, OWN_NETNS},
        maps::{self, Table, UDP_CONNECTIONS, UDP_SOCKETS, count},
    },
};

pub const ALLOW: i32 = 1;
const DENY: i32 = 0;
const ECONNREFUSED: i32 = 111;
const IPPROTO_MPTCP: u32 = 262;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Connect,
    /// `sendto` or `sendmsg`, with an address.
    Send,
}

/// The verifier lets each hook touch only its own family's fields, one word at a time. An IPv4
/// address arrives in an IPv6 hook mapped, which is how the tables hold it anyway.
pub trait Hook {
    fn peer(ctx: &SockAddrContext) -> Addr;
    fn set_peer(ctx: &SockAddrContext, addr: &Addr);
    fn bound(ctx: &SockAddrContext) -> Addr;
    fn connected(ctx: &SockAddrContext) -> Addr;
}

macro_rules! read {
    ($ctx:expr, sk.$($field:tt)+) => {
        // SAFETY: the context and its socket are valid while the program runs.
        unsafe { (&raw const (*(*$ctx.sock_addr).__bindgen_anon_1.sk).$($field)+).read_volatile() }
    };
    ($ctx:expr, $($field:tt)+) => {{
        let ctx: *mut bpf_sock_addr = $ctx.sock_addr;
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*ctx).$($field)+).read_volatile() }
    }};
}

macro_rules! write {
    ($ctx:expr, $value:expr => $($field:tt)+) => {{
        let (ctx, value): (*mut bpf_sock_addr, u32) = ($ctx.sock_addr, $value);
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw mut (*ctx).$($field)+).write_volatile(value) }
    }};
}

pub struct Ipv4;
pub struct Ipv6;

impl Hook for Ipv4 {
    #[inline(always)]
    fn peer(ctx: &SockAddrContext) -> Addr {
        Addr::v4(read!(ctx, user_ip4))
    }

    #[inline(always)]
    fn set_peer(ctx: &SockAddrContext, addr: &Addr) {
        write!(ctx, addr.0[3] => user_ip4);
    }

    #[inline(always)]
    fn bound(ctx: &SockAddrContext) -> Addr {
        Addr::v4(read!(ctx, sk.src_ip4))
    }

    #[inline(always)]
    fn connected(ctx: &SockAddrContext) -> Addr {
        Addr::v4(read!(ctx, sk.dst_ip4))
    }
}

impl Hook for Ipv6 {
    #[inline(always)]
    fn peer(ctx: &SockAddrContext) -> Addr {
        Addr([
            read!(ctx, user_ip6[0]),
            read!(ctx, user_ip6[1]),
            read!(ctx, user_ip6[2]),
            read!(ctx, user_ip6[3]),
        ])
    }

    #[inline(always)]
    fn set_peer(ctx: &SockAddrContext, addr: &Addr) {
        write!(ctx, addr.0[0] => user_ip6[0]);
        write!(ctx, addr.0[1] => user_ip6[1]);
        write!(ctx, addr.0[2] => user_ip6[2]);
        write!(ctx, addr.0[3] => user_ip6[3]);
    }

    #[inline(always)]
    fn bound(ctx: &SockAddrContext) -> Addr {
        Addr([
            read!(ctx, sk.src_ip6[0]),
            read!(ctx, sk.src_ip6[1]),
            read!(ctx, sk.src_ip6[2]),
            read!(ctx, sk.src_ip6[3]),
        ])
    }

    #[inline(always)]
    fn connected(ctx: &SockAddrContext) -> Addr {
        Addr([
            read!(ctx, sk.dst_ip6[0]),
            read!(ctx, sk.dst_ip6[1]),
            read!(ctx, sk.dst_ip6[2]),
            read!(ctx, sk.dst_ip6[3]),
        ])
    }
}

#[inline(always)]
fn peer<H: Hook>(ctx: &SockAddrContext) -> Endpoint {
    Endpoint::new(H::peer(ctx), Port(read!(ctx, user_port) as u16))
}

#[inline(always)]
fn set_peer<H: Hook>(ctx: &SockAddrContext, peer: &Endpoint) {
    H::set_peer(ctx, &peer.addr);
    write!(ctx, peer.port.0.into() => user_port);
}

#[inline(always)]
fn cookie(ctx: &SockAddrContext) -> u64 {
    // SAFETY: the context is valid while the program runs.
    unsafe { bpf_get_socket_cookie(ctx.sock_addr.cast()) }
}

#[inline(always)]
fn udp_key(ctx: &SockAddrContext, peer: &Endpoint, view: SocketView) -> SocketKey {
    SocketKey::new(cookie(ctx), *peer, view)
}

#[inline(always)]
fn connection(ctx: &SockAddrContext, protocol: Protocol) -> Option<&'static mut Connection> {
    if protocol == Protocol::UDP {
        UDP_CONNECTIONS.entry(&cookie(ctx))
    } else {
        maps::tcp_connection(socket(ctx), false)
    }
}

#[inline(always)]
fn socket(ctx: &SockAddrContext) -> *mut bpf_sock {
    read!(ctx, __bindgen_anon_1.sk)
}

#[inline(always)]
fn own_port(ctx: &SockAddrContext) -> Port {
    Port::new(read!(ctx, sk.src_port) as u16)
}

#[inline(always)]
fn is_connected(ctx: &SockAddrContext) -> bool {
    read!(ctx, sk.state) == BPF_TCP_ESTABLISHED
}

/// The settings, if this is a socket of the node itself.
#[inline(always)]
fn of_node(ctx: &SockAddrContext) -> Option<&'static Settings> {
    // SAFETY: the context is valid while the program runs.
    let netns = unsafe { bpf_get_netns_cookie(ctx.sock_addr.cast()) };
    maps::settings().filter(|settings| settings.netns_cookie == netns)
}

#[inline(always)]
fn protocol(ctx: &SockAddrContext) -> Option<Protocol> {
    let protocol = Protocol(u8::try_from(read!(ctx, protocol)).ok()?);
    matches!(protocol, Protocol::TCP | Protocol::UDP).then_some(protocol)
}

/// `connect` and `sendmsg`. Its parts are calls, so that each takes its stack only while it runs.
#[inline(always)]
pub fn to_backend<H: Hook>(ctx: &SockAddrContext, call: Call) -> i32 {
    let (Some(settings), Some(protocol)) = (of_node(ctx), protocol(ctx)) else { return ALLOW };
    let (mut tuple, mut backend) = (Tuple::default(), Endpoint::default());
    tuple.protocol = protocol;
    read_tuple::<H>(ctx, settings, &mut tuple);
    let frontend = frontend(ctx, &tuple);
    if call == Call::Send && settings.is_observing() {
        note_for_proxy(cookie(ctx), &tuple, frontend.is_some());
    }
    if call == Call::Send && frontend.is_some() && keep_connected::<H>(ctx, &tuple) {
        return ALLOW;
    }
    let Some(frontend) = frontend.filter(|_| !settings.is_observing()) else {
        leave_alone(ctx, &tuple, call);
        return ALLOW;
    };
    if !(protocol == Protocol::UDP
        && keep_backend(cookie(ctx), frontend, &tuple, settings, &mut backend))
    {
        match admit(frontend, &tuple, settings) {
            Ok(()) if choose(&tuple, frontend, settings, &mut backend) => {}
            Ok(()) => return refuse(Counter::Failed, &tuple),
            Err(Counter::NoEndpoints) => return refuse(Counter::NoEndpoints, &tuple),
            // The TC hooks drop it, and so the client waits, as it would under kube-proxy.
            Err(_) => return ALLOW,
        }
    }
    remember_backend(ctx, &tuple, &backend, call);
    set_peer::<H>(ctx, &backend);
    ALLOW
}

/// The kernel has not chosen a source yet. Unless the socket is bound, this takes the node's.
#[inline(never)]
fn read_tuple<H: Hook>(ctx: &SockAddrContext, settings: &Settings, tuple: &mut Tuple) {
    let (target, bound) = (peer::<H>(ctx), H::bound(ctx));
    let source = if bound.is_unspecified() { *settings.node_addr(&target.addr) } else { bound };
    *tuple =
        Tuple::new(&Endpoint::new(source, own_port(ctx)), &target, tuple.protocol, Side::EGRESS);
}

/// A connected socket hears only from the backend that it is connected to, and so sends there too.
#[inline(never)]
fn keep_connected<H: Hook>(ctx: &SockAddrContext, tuple: &Tuple) -> bool {
    let backend = Endpoint::new(H::connected(ctx), Port(read!(ctx, sk.dst_port)));
    let is_kept = is_connected(ctx)
        && stands_for(ctx, &backend).is_some_and(|named| *named == tuple.destination());
    if is_kept {
        set_peer::<H>(ctx, &backend);
    }
    is_kept
}

#[inline(never)]
fn admit(frontend: &Frontend, tuple: &Tuple, settings: &Settings) -> Result<(), Counter> {
    service::admit(frontend, Client::Node, &tuple.src, settings).map(drop)
}

#[inline(always)]
fn choose(tuple: &Tuple, frontend: &Frontend, settings: &Settings, chosen: &mut Endpoint) -> bool {
    let Some(backend) = service::pick(frontend, frontend.route(Client::Node, false), &tuple.src)
    else {
        return false;
    };
    if !(settings.fails_over() && avoid_dark(tuple, frontend, backend, chosen)) {
        *chosen = backend.endpoint;
        announce(tuple, frontend, backend);
    }
    true
}

global! {
    /// Returns whether it has chosen another backend.
    fn avoid_dark[skip_socket_backend](tuple: &Tuple, frontend: &Frontend, backend: &Backend, chosen: &mut Endpoint) -> bool {
        let mut choice = Choice::new(Caller::node(tuple.protocol), backend.endpoint, backend.domain, Cause::Skipped);
        if !dark::is_skipped(&choice.caller, &backend.endpoint) {
            return false;
        }
        let Some(other) = choice.pick(frontend, frontend.route(Client::Node, false), &tuple.src) else { return false };
        count(Counter::Skips);
        *chosen = other.endpoint;
        announce(tuple, frontend, other);
        true
    }
}

global! {
    fn announce[announce_socket](tuple: &Tuple, frontend: &Frontend, backend: &Backend) -> () {
        count(Counter::SocketsTranslated);
        let target = Target::new(frontend.service, Place::new(backend.locality, backend.domain));
        meter::open(&Account { target, client: tuple.src }, 1);
        // A UDP socket may connect and never send.
        if tuple.protocol == Protocol::TCP {
            events::tell(EventKind::OPENED, tuple, |event| {
                (event.service, event.detail) = (frontend.service, Chooser::SOCKET.0);
                (event.backend, event.locality) = (backend.endpoint, backend.locality);
            });
        }
    }
}

/// An unconnected socket's packet does not show what it addressed, once netfilter has translated it.
#[inline(never)]
fn note_for_proxy(cookie: u64, tuple: &Tuple, is_frontend: bool) {
    let key = sockets::last_named(cookie);
    if is_frontend {
        remember(&key, &tuple.destination());
    } else if UDP_SOCKETS.entry(&key).is_some() {
        UDP_SOCKETS.delete(&key);
    }
}

#[inline(never)]
fn frontend(ctx: &SockAddrContext, tuple: &Tuple) -> Option<&'static Frontend> {
    const LOCALHOST: u32 = u32::from_ne_bytes([127, 0, 0, 1]);
    let mut target = tuple.destination();
    if target.addr.is_v4() && target.addr.0[3].to_ne_bytes()[0] == 127 {
        target.addr = Addr::v4(LOCALHOST);
    }
    let frontend = service::find(&target, tuple.protocol, AddressFlags::NODE_PORTS)?;
    let is_exempt = if frontend.kind == FrontendKind::CLUSTER_IP {
        service::is_served_by_node(ctx.sock_addr.cast(), frontend, tuple, OWN_NETNS)
    } else {
        bystander::is_owed_by_node(tuple)
    };
    (!is_exempt).then_some(frontend)
}

/// An unconnected socket stays with its backend, as a flow would, while that serves.
#[inline(never)]
fn keep_backend(
    cookie: u64,
    frontend: &Frontend,
    tuple: &Tuple,
    settings: &Settings,
    backend: &mut Endpoint,
) -> bool {
    let Some(last) =
        UDP_SOCKETS.entry(&SocketKey::new(cookie, tuple.destination(), SocketView::FORWARD))
    else {
        return false;
    };
    *backend = last.peer;
    last.expires_at > kernel::now()
        && service::keeps(frontend, backend, Client::Node)
        && !(settings.fails_over() && dark::is_dark_since(&Caller::node(Protocol::UDP), backend, 0))
}

#[inline(never)]
fn remember_backend(ctx: &SockAddrContext, tuple: &Tuple, backend: &Endpoint, call: Call) {
    let connection = Connection { frontend: tuple.destination(), backend: *backend };
    if tuple.protocol == Protocol::UDP {
        remember(&udp_key(ctx, backend, SocketView::REVERSE), &connection.frontend);
    }
    if call == Call::Send {
        remember(&udp_key(ctx, &connection.frontend, SocketView::FORWARD), backend);
    } else if tuple.protocol == Protocol::UDP {
        UDP_CONNECTIONS.put(&cookie(ctx), &connection);
    } else if let Some(kept) = maps::tcp_connection(socket(ctx), true) {
        *kept = connection;
    }
}

/// From now on, answers from this peer are its own and not a Service's.
#[inline(never)]
fn leave_alone(ctx: &SockAddrContext, tuple: &Tuple, call: Call) {
    if tuple.protocol == Protocol::UDP {
        let key = udp_key(ctx, &tuple.destination(), SocketView::REVERSE);
        if UDP_SOCKETS.entry(&key).is_some() {
            UDP_SOCKETS.delete(&key);
        }
    }
    if call == Call::Connect
        && let Some(connection) = connection(ctx, tuple.protocol)
    {
        *connection = Connection::default();
    }
}

#[inline(never)]
fn remember(key: &SocketKey, peer: &Endpoint) {
    let expires_at = kernel::now() + maps::udp_timeout();
    match UDP_SOCKETS.entry(key) {
        Some(known) if known.peer == *peer => known.expires_at = expires_at,
        _ => UDP_SOCKETS.put(key, &SocketPeer { expires_at, peer: *peer, spare: 0 }),
    }
}

#[inline(always)]
fn refuse(reason: Counter, tuple: &Tuple) -> i32 {
    count(reason);
    events::refused(reason, tuple);
    trace::remember_drop(reason as u64, tuple);
    // SAFETY: it only sets the error that the system call returns.
    unsafe { bpf_set_retval(-ECONNREFUSED) };
    DENY
}

/// The frontend that a UDP socket named when it was given this backend. The table of all sockets
/// forgets the longest silent ones, and that of the connected ones does not.
#[inline(never)]
fn stands_for(ctx: &SockAddrContext, backend: &Endpoint) -> Option<&'static Endpoint> {
    if let Some(known) = UDP_SOCKETS.entry(&udp_key(ctx, backend, SocketView::REVERSE)) {
        return Some(&known.peer);
    }
    is_connected(ctx).then(|| named(connection(ctx, Protocol::UDP), backend))?
}

/// Runs as any socket is closed.
#[inline(always)]
pub fn forget(ctx: &SockContext) {
    // SAFETY: the context is valid while the program runs.
    unsafe {
        if (&raw const (*ctx.sock).protocol).read_volatile() == Protocol::UDP.0.into() {
            UDP_CONNECTIONS.delete(&bpf_get_socket_cookie(ctx.sock.cast()));
        }
    }
}

/// `recvmsg`, which has hooks only for UDP.
#[inline(always)]
pub fn sender_to_frontend<H: Hook>(ctx: &SockAddrContext) -> Option<()> {
    of_node(ctx)?;
    let sender = peer::<H>(ctx);
    if let Some(frontend) = stands_for(ctx, &sender) {
        set_peer::<H>(ctx, frontend);
    } else {
        bystander::owe_answer(own_port(ctx), &sender);
    }
    Some(())
}

/// `getpeername`.
#[inline(always)]
pub fn peer_to_frontend<H: Hook>(ctx: &SockAddrContext) -> Option<()> {
    of_node(ctx)?;
    let backend = peer::<H>(ctx);
    let frontend = if read!(ctx, protocol) == IPPROTO_MPTCP {
        // It was the first subflow that went through `connect`.
        let own = Endpoint::new(H::bound(ctx), own_port(ctx));
        let arriving = Tuple::new(&backend, &own, Protocol::TCP, Side::INGRESS);
        kernel::with_tcp_socket(ctx.sock_addr.cast(), &arriving, |it| {
            named(maps::tcp_connection(it, false), &backend).copied()
        })?
    } else if protocol(ctx)? == Protocol::UDP {
        *stands_for(ctx, &backend)?
    } else {
        *named(connection(ctx, Protocol::TCP), &backend)?
    };
    set_peer::<H>(ctx, &frontend);
    Some(())
}
