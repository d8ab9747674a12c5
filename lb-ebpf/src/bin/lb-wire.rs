//! The two ends of the forwarding benchmark's wire. No agent ever loads them.

#![no_std]
#![no_main]
#![expect(clippy::needless_pass_by_value, reason = "aya fixes the entry points' signatures")]

use aya_ebpf::{
    Global,
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    helpers::bpf_redirect,
    macros::{map, xdp},
    maps::Array,
    programs::XdpContext,
};

const DISCARD: u16 = 9;
/// Where the destination port is, behind Ethernet and IPv4.
const PORT_OFFSET: usize = 36;

/// The switch's end of the node's link.
#[unsafe(no_mangle)]
static PORT: Global<u32> = Global::new(0);

#[map(name = "received")]
static RECEIVED: Array<u64> = Array::with_max_entries(1, 0);

/// Takes each frame out of its socket buffer, and sends it to the node.
#[xdp]
fn relay(_: XdpContext) -> u32 {
    // SAFETY: it only records the target, which the kernel checks later.
    u32::try_from(unsafe { bpf_redirect(PORT.load(), 0) }).unwrap_or(XDP_DROP)
}

/// Counts and drops what the node has translated.
#[xdp]
fn sink(ctx: XdpContext) -> u32 {
    let port = ctx.data() + PORT_OFFSET;
    let (true, Some(received)) = (port + 2 <= ctx.data_end(), RECEIVED.get_ptr_mut(0)) else {
        return XDP_PASS;
    };
    // SAFETY: the bounds are checked above, and an array's entries live as long as the array.
    unsafe {
        if *(port as *const u16) != DISCARD.to_be() {
            return XDP_PASS;
        }
        *received += 1;
    }
    XDP_DROP
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
