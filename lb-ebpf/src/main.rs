//! zonelb's kernel programs. This file names the entry points; `docs/architecture.md` explains them.
//! Each folder uses only those after it:
//!
//! ```text
//! hooks -> flow -> pick -> packet -> sys
//! ```

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "only an intrinsic tells whether an offset is a constant")]
#![expect(
    clippy::inline_always,
    reason = "BPF calls take five registers and return one, and the call chain shares 512 bytes of stack"
)]
#![expect(
    clippy::cast_possible_truncation,
    reason = "offsets and lengths come from 16-bit header fields, and checksums are folded on purpose"
)]
#![expect(unreachable_pub, reason = "a program has no outside that an item could be public to")]
#![expect(clippy::needless_pass_by_value, reason = "aya fixes the entry points' signatures")]

mod flow;
mod hooks;
mod packet;
mod pick;
mod sys;

use aya_ebpf::{
    macros::{cgroup_sock, cgroup_sock_addr, classifier, xdp},
    programs::{SockAddrContext, SockContext, TcContext, XdpContext},
};
use lb_common::Side;

use crate::{
    flow::{hold, life},
    hooks::{
        socket::{self, Call, Ipv4, Ipv6},
        stack,
    },
    packet::{frame::Frame, parse::ETHERNET, skb::Skb},
};

#[classifier]
fn tc_ingress(ctx: TcContext) -> i32 {
    stack::handle(Skb::new(&ctx), Side::INGRESS, ETHERNET) as i32
}

#[classifier]
fn tc_egress(ctx: TcContext) -> i32 {
    stack::handle(Skb::new(&ctx), Side::EGRESS, ETHERNET) as i32
}

// WireGuard, IPIP and tun devices have no Ethernet header.
#[classifier]
fn tc_ingress_ip(ctx: TcContext) -> i32 {
    stack::handle(Skb::new(&ctx), Side::INGRESS, 0) as i32
}

#[classifier]
fn tc_egress_ip(ctx: TcContext) -> i32 {
    stack::handle(Skb::new(&ctx), Side::EGRESS, 0) as i32
}

#[xdp(frags)]
fn xdp_ingress(ctx: XdpContext) -> u32 {
    let verdict = hooks::xdp::handle(Frame::new(&ctx));
    hold::release();
    verdict
}

// Never attached: the agent runs it on a "packet" of flow ids.
#[classifier]
fn reap(ctx: TcContext) -> i32 {
    life::reap(Skb::new(&ctx));
    0
}

#[cgroup_sock_addr(connect4)]
fn sock_connect4(ctx: SockAddrContext) -> i32 {
    socket::to_backend::<Ipv4>(&ctx, Call::Connect)
}

#[cgroup_sock_addr(connect6)]
fn sock_connect6(ctx: SockAddrContext) -> i32 {
    socket::to_backend::<Ipv6>(&ctx, Call::Connect)
}

#[cgroup_sock_addr(sendmsg4)]
fn sock_sendmsg4(ctx: SockAddrContext) -> i32 {
    socket::to_backend::<Ipv4>(&ctx, Call::Send)
}

#[cgroup_sock_addr(sendmsg6)]
fn sock_sendmsg6(ctx: SockAddrContext) -> i32 {
    socket::to_backend::<Ipv6>(&ctx, Call::Send)
}

#[cgroup_sock_addr(recvmsg4)]
fn sock_recvmsg4(ctx: SockAddrContext) -> i32 {
    socket::sender_to_frontend::<Ipv4>(&ctx);
    socket::ALLOW
}

#[cgroup_sock_addr(recvmsg6)]
fn sock_recvmsg6(ctx: SockAddrContext) -> i32 {
    socket::sender_to_frontend::<Ipv6>(&ctx);
    socket::ALLOW
}

#[cgroup_sock_addr(getpeername4)]
fn sock_peername4(ctx: SockAddrContext) -> i32 {
    socket::peer_to_frontend::<Ipv4>(&ctx);
    socket::ALLOW
}

#[cgroup_sock_addr(getpeername6)]
fn sock_peername6(ctx: SockAddrContext) -> i32 {
    socket::peer_to_frontend::<Ipv6>(&ctx);
    socket::ALLOW
}

#[cgroup_sock(sock_release)]
fn sock_release(ctx: SockContext) -> i32 {
    socket::forget(&ctx);
    socket::ALLOW
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

// The verifier rejects an endless loop, so a program that could panic never loads.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
