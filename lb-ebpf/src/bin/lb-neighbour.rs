//! Other owners' programs, for the tests to put beside ours. No agent ever loads them.
//!
//! The two filters guard a pod's link as the AWS network policy agent does: they see what the pod
//! sends and receives, let replies through by what they have noted, and end the chain.

#![no_std]
#![no_main]
#![expect(clippy::needless_pass_by_value, reason = "aya fixes the entry points' signatures")]

use aya_ebpf::{
    bindings::{TC_ACT_OK, TC_ACT_SHOT},
    macros::{cgroup_sock_addr, classifier, map},
    maps::{Array, LruHashMap},
    programs::{SockAddrContext, TcContext},
};

/// The only port that others may connect to, and that the pod may not connect from.
const SERVED: u16 = 8080;

/// One end of a connection: an address, and a port in network byte order.
type End = [u32; 5];

/// The pod's end and the other, of each connection that has been let through.
#[map(name = "noted")]
static NOTED: LruHashMap<[End; 2], u8> = LruHashMap::with_max_entries(4096, 0);

#[map(name = "seen")]
static SEEN: Array<u64> = Array::with_max_entries(1, 0);

/// The source and the destination of TCP or UDP.
#[inline(always)]
#[expect(clippy::inline_always, reason = "a BPF call returns one register")]
fn ends(ctx: &TcContext) -> Option<[End; 2]> {
    let (protocol, src, dst, ports): (u8, [u32; 4], [u32; 4], [u16; 2]) =
        match u16::from_be(ctx.load(12).ok()?) {
            0x0800 => {
                let [src, dst]: [u32; 2] = ctx.load(26).ok()?;
                (ctx.load(23).ok()?, [src, 0, 0, 0], [dst, 0, 0, 0], ctx.load(34).ok()?)
            }
            0x86dd => {
                (ctx.load(20).ok()?, ctx.load(22).ok()?, ctx.load(38).ok()?, ctx.load(54).ok()?)
            }
            _ => return None,
        };
    let end = |[a, b, c, d]: [u32; 4], port: u16| [a, b, c, d, port.into()];
    matches!(protocol, 6 | 17).then_some([end(src, ports[0]), end(dst, ports[1])])
}

fn judge(key: &[End; 2], may_open: bool) -> i32 {
    let is_known = NOTED.get_ptr(key).is_some();
    if is_known || may_open && NOTED.insert(key, 1, 0).is_ok() { TC_ACT_OK } else { TC_ACT_SHOT }
}

#[classifier]
fn from_pod(ctx: TcContext) -> i32 {
    ends(&ctx)
        .map_or(TC_ACT_OK, |[pod, other]| judge(&[pod, other], pod[4] != SERVED.to_be().into()))
}

#[classifier]
fn to_pod(ctx: TcContext) -> i32 {
    ends(&ctx)
        .map_or(TC_ACT_OK, |[other, pod]| judge(&[pod, other], pod[4] == SERVED.to_be().into()))
}

/// Counts each packet, and ends the chain.
#[classifier]
fn count_and_pass(_: TcContext) -> i32 {
    if let Some(seen) = SEEN.get_ptr_mut(0) {
        // SAFETY: an array's entries live as long as the array.
        unsafe { *seen += 1 };
    }
    TC_ACT_OK
}

#[cgroup_sock_addr(connect4)]
fn cil_sock4_conn(_: SockAddrContext) -> i32 {
    1
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
