//! The two ends of the forwarding benchmark's wire. No agent ever loads them.

#![no_std]
#![no_main]
#![expect(clippy::needless_pass_by_value, reason = "aya fixes the entry points' signatures")]

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
    macros::{map, xdp},
    maps::Array,
    programs::XdpContext,
};

const FLOWS: u64 = 1000;
const FIRST_PORT: u64 = 10_000;
const DISCARD: u16 = 9;
/// As many packets as a veth's ring holds.
const BURST: u64 = 256;
/// After this many idle runs, what has not come back is taken for lost.
const PATIENCE: u64 = 200_000;

/// An Ethernet, IPv4 and UDP header, in halfwords.
type Headers = [u16; 21];
const SOURCE_PORT: usize = 17;
const DESTINATION_PORT: usize = 18;
const CHECKSUM: usize = 20;

#[repr(C)]
struct Sender {
    sent: u64,
    left_in_burst: u64,
    awaited: u64,
    idle: u64,
}

#[map(name = "received")]
static RECEIVED: Array<u64> = Array::with_max_entries(1, 0);
#[map(name = "sender")]
static SENDER: Array<Sender> = Array::with_max_entries(1, 0);

fn parts(
    ctx: &XdpContext,
) -> Option<(&'static mut Headers, &'static mut u64, &'static mut Sender)> {
    if ctx.data() + size_of::<Headers>() > ctx.data_end() {
        return None;
    }
    // SAFETY: the bounds are checked above, and an array's entries live as long as the array.
    unsafe {
        Some((
            &mut *(ctx.data() as *mut Headers),
            &mut *RECEIVED.get_ptr_mut(0)?,
            &mut *SENDER.get_ptr_mut(0)?,
        ))
    }
}

/// Sends a burst whenever the last one has come back, so the node works in batches and loses none.
#[xdp]
fn generate(ctx: XdpContext) -> u32 {
    let Some((headers, received, sender)) = parts(&ctx) else { return XDP_DROP };
    if sender.left_in_burst == 0 {
        sender.idle += 1;
        if *received < sender.awaited && sender.idle < PATIENCE {
            return XDP_DROP;
        }
        (sender.left_in_burst, sender.awaited, sender.idle) = (BURST, *received + BURST, 0);
    }
    sender.left_in_burst -= 1;
    sender.sent += 1;
    headers[SOURCE_PORT] = u16::try_from(FIRST_PORT + sender.sent % FLOWS).unwrap_or(0).to_be();
    headers[CHECKSUM] = 0;
    XDP_TX
}

#[xdp]
fn sink(ctx: XdpContext) -> u32 {
    match parts(&ctx) {
        Some((headers, received, _)) if headers[DESTINATION_PORT] == DISCARD.to_be() => {
            *received += 1;
            XDP_DROP
        }
        _ => XDP_PASS,
    }
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
