//! BPF's atomic instructions, which `core` does not offer on this target. Those that return a value
//! are full memory barriers too.

use core::arch::asm;

#[inline(always)]
pub fn read<T: Copy>(place: &T) -> T {
    // SAFETY: a read through a reference.
    unsafe { core::ptr::from_ref(place).read_volatile() }
}

#[inline(always)]
pub fn write<T: Copy>(place: &mut T, value: T) {
    // SAFETY: a write through a reference.
    unsafe { core::ptr::from_mut(place).write_volatile(value) }
}

/// Writes `value` after all that came before, and before all that comes after.
#[inline(always)]
pub fn publish(place: &mut u64, value: u64) {
    // SAFETY: it touches only `place`.
    unsafe { asm!("r0 = xchg_64({} + 0, r0)", in(reg) place, inout("r0") value => _) };
}

/// Writes `new` if `place` holds `old`, and returns whether it did.
#[inline(always)]
pub fn replace(place: &mut u64, old: u64, new: u64) -> bool {
    let found: u64;
    // SAFETY: it touches only `place`.
    unsafe {
        asm!("r0 = cmpxchg_64({} + 0, r0, {})", in(reg) place, in(reg) new, inout("r0") old => found);
    }
    found == old
}

/// Returns what `place` held before.
#[inline(always)]
pub fn swap(place: &mut u32, new: u32) -> u32 {
    let old: u32;
    // SAFETY: it touches only `place`.
    unsafe { asm!("w0 = xchg32_32({} + 0, w0)", in(reg) place, inout("w0") new => old) };
    old
}

/// Returns what `place` held before.
#[inline(always)]
pub fn add(place: &mut u32, amount: u32) -> u32 {
    let old: u32;
    // SAFETY: it touches only `place`.
    unsafe {
        asm!("w0 = atomic_fetch_add((u32 *)({} + 0), w0)", in(reg) place, inout("w0") amount => old);
    }
    old
}
