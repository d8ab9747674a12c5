//! Safe wrappers for the kernel helpers that touch neither packets nor maps.

use core::{arch::asm, ffi::c_void, ops::ControlFlow, ptr::NonNull};

use aya_ebpf::helpers::{
    bpf_get_prandom_u32, bpf_jiffies64, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns, bpf_loop,
};
use lb_common::Constants;

use super::atomic;

#[unsafe(no_mangle)]
// SAFETY: it is plain data, of which zeros are valid.
static CONSTANTS: Constants = unsafe { core::mem::zeroed() };

/// One of the values that the agent has fixed. To the verifier it is a constant.
#[inline(always)]
pub fn constant(field: impl FnOnce(&Constants) -> &u32) -> u32 {
    atomic::read(field(&CONSTANTS))
}

/// Checks for null. The compiler cannot add to the result ahead of that check, which the verifier of
/// Linux 6.1 would refuse.
#[inline(always)]
pub fn non_null<T>(pointer: *mut T) -> Option<NonNull<T>> {
    let mut pointer = NonNull::new(pointer)?.as_ptr();
    // SAFETY: it is no instruction, so the pointer is still not null.
    unsafe {
        asm!("/* {} */", inout(reg) pointer, options(nostack, preserves_flags));
        Some(NonNull::new_unchecked(pointer))
    }
}

/// `CLOCK_MONOTONIC`, to within a timer tick.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: it takes no arguments.
    unsafe { bpf_ktime_get_coarse_ns() }
}

/// An exact clock, which wraps around.
#[inline(always)]
pub fn microseconds() -> u32 {
    // SAFETY: it takes no arguments.
    (unsafe { bpf_ktime_get_ns() } / 1000) as u32
}

/// The count of timer ticks. The kernel turns this call into one load.
#[inline(always)]
pub fn tick() -> u64 {
    // SAFETY: it takes no arguments.
    unsafe { bpf_jiffies64() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: it takes no arguments.
    unsafe { bpf_get_prandom_u32() }
}

/// A loop whose body the verifier checks once, not once per round.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> ControlFlow<()>>(rounds: u32, mut body: F) {
    extern "C" fn round<F: FnMut(u32) -> ControlFlow<()>>(index: u32, body: &mut F) -> u64 {
        u64::from(body(index).is_break())
    }
    let callback: extern "C" fn(u32, &mut F) -> u64 = round::<F>;
    // SAFETY: the kernel calls `callback` with `body`, which outlives the call.
    unsafe { bpf_loop(rounds, callback as *mut c_void, (&raw mut body).cast(), 0) };
}
