//! The node's own TCP sockets carry a tag from `connect` until they are established. The table's
//! output chain translates them, so no address is ever changed in a socket.

use aya_ebpf::{
    bindings::{BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_TCP_CONNECT_CB},
    helpers::{bpf_get_netns_cookie, bpf_get_socket_cookie, bpf_getsockopt, bpf_setsockopt},
    macros::map,
    programs::SockOpsContext,
};
use lb_common::{
    Addr, Chooser, Client, Counter, Endpoint, Entry, EventKind, Place, Port, Protocol, Role, Tag,
    Tuple,
};

use crate::{
    flow::{
        attribution, events,
        work::{self, Work},
    },
    pick::{failover, outliers::Caller, service},
    sys::{
        global::global,
        map::Map,
        maps::{self, count},
    },
};

const SOL_SOCKET: i32 = 1;
const SO_PRIORITY: i32 = 12;
const AF_INET: u32 = 2;

/// What the owners of tagged sockets had set, by the sockets' cookies.
#[map(name = "priorities")]
static PRIORITIES: Map<u64, u32> = Map::lru(4096);

macro_rules! field {
    ($ctx:ident.$($field:tt)+) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*$ctx.ops).$($field)+).read_volatile() }
    };
}

#[inline(always)]
pub fn handle(ctx: &SockOpsContext) -> Option<()> {
    let is_connecting = ctx.op() == BPF_SOCK_OPS_TCP_CONNECT_CB;
    if !is_connecting && ctx.op() != BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB {
        return None;
    }
    // SAFETY: the context is valid while the program runs.
    let netns = unsafe { bpf_get_netns_cookie(ctx.ops.cast()) };
    let settings = maps::settings().filter(|it| it.netns_cookie == netns)?;
    let mut tag = Tag::NONE;
    if is_connecting && !settings.is_observing() {
        let mut work = work::get(work::Place::Socket)?;
        read_tuple(ctx, &mut work.key);
        let mut entry = work::get(work::Place::Socket)?.part(|it| &mut it.spare);
        if pick_for_socket(&mut work, &mut entry) {
            tag = entry.tag;
        }
    }
    set_tag(ctx, tag);
    Some(())
}

/// Gives the socket a tag, or else its owner's priority back.
#[inline(always)]
fn set_tag(ctx: &SockOpsContext, tag: Tag) {
    let (raw, mut priority) = (ctx.ops.cast(), 0_u32);
    // SAFETY: the context is valid while the program runs, and the option is one word.
    unsafe {
        bpf_getsockopt(raw, SOL_SOCKET, SO_PRIORITY, (&raw mut priority).cast(), 4);
        if !Tag(priority).is_ours() && tag == Tag::NONE {
            return;
        }
        let cookie = bpf_get_socket_cookie(raw);
        if tag == Tag::NONE {
            priority = PRIORITIES.get(&cookie).map_or(0, |it| *it);
            PRIORITIES.delete(&cookie);
        } else {
            if priority != 0 && !Tag(priority).is_ours() {
                PRIORITIES.put(&cookie, &priority);
            }
            priority = tag.0;
        }
        bpf_setsockopt(raw, SOL_SOCKET, SO_PRIORITY, (&raw mut priority).cast(), 4);
    }
}

/// An IPv6 socket has an IPv4 peer's address mapped, which is how the tables hold it anyway.
#[inline(always)]
fn read_tuple(ctx: &SockOpsContext, tuple: &mut Tuple) {
    let (src, dst) = if field!(ctx.family) == AF_INET {
        (Addr::v4(field!(ctx.local_ip4)), Addr::v4(field!(ctx.remote_ip4)))
    } else {
        let src = Addr([
            field!(ctx.local_ip6[0]),
            field!(ctx.local_ip6[1]),
            field!(ctx.local_ip6[2]),
            field!(ctx.local_ip6[3]),
        ]);
        let dst = Addr([
            field!(ctx.remote_ip6[0]),
            field!(ctx.remote_ip6[1]),
            field!(ctx.remote_ip6[2]),
            field!(ctx.remote_ip6[3]),
        ]);
        (if dst.is_v4() { Addr::v4(field!(ctx.local_ip4)) } else { src }, dst)
    };
    let src_port = Port::new(field!(ctx.local_port) as u16);
    let dst_port = Port::new(u32::from_be(field!(ctx.remote_port)) as u16);
    *tuple =
        Tuple::new(&Endpoint::new(src, src_port), &Endpoint::new(dst, dst_port), Protocol::TCP);
}

global!(
    /// Picks for the connection in `work.key`. `entry` describes it as its replies will arrive.
    fn pick_for_socket(work: &mut Work, entry: &mut Entry) -> bool {
        (entry.key, entry.translated) = (work.key.reversed(), work.key.reversed());
        (entry.role, entry.is_local_client, entry.is_attributed) = (Role::BACKEND_ONLY, 1, 0);
        (entry.is_dnat, entry.timed) = (1, 0);
        if !attribution::find_frontend(work, entry) {
            return false;
        }
        entry.service = work.frontend.service;
        if let Some(reason) = service::refusal(&work.frontend, Client::Inside, &work.key.src) {
            events::tell(work, entry, EventKind::REFUSED, reason as u8);
            return false;
        }
        let Work { choice, frontend, key, .. } = work;
        (choice.caller, choice.draw.source) = (Caller::node(Protocol::TCP), key.src);
        choice.client = Client::Inside;
        if !failover::choose(choice, frontend) {
            return false;
        }
        failover::avoid_ejected(choice, frontend);
        announce_socket(work, entry);
        true
    }
);

global!(
    fn announce_socket(work: &mut Work, entry: &mut Entry) {
        let backend = &work.choice.backend;
        (entry.key.src, entry.key.src_port) = (backend.endpoint.addr, backend.endpoint.port);
        (entry.tag, entry.place) = (backend.tag, Place::new(backend.locality, backend.domain));
        // The egress hook counts the connection, unless its packets never leave the node.
        entry.is_new = service::own(&entry.key.src).is_some().into();
        count(Counter::SocketsTranslated);
        attribution::settle(work, entry);
        events::tell(work, entry, EventKind::OPENED, Chooser::ZONELB.0);
    }
);
