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

/// [`replace`], for a word.
#[inline(always)]
pub fn replace_word(place: &mut u32, old: u32, new: u32) -> bool {
    let found: u32;
    // SAFETY: it touches only `place`.
    unsafe {
        asm!("w0 = cmpxchg32_32({} + 0, w0, w1)", in(reg) place, in("w1") new, inout("w0") old => found);
    }
    found == old
}

/// Keeps the compiler from moving a read or a write past this point.
#[inline(always)]
pub fn compiler_fence() {
    // SAFETY: it is no instruction.
    unsafe { asm!("", options(nostack, preserves_flags)) };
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

/// [`add`], for a double word.
#[inline(always)]
pub fn add_double(place: &mut u64, amount: u64) {
    // SAFETY: it touches only `place`.
    unsafe { asm!("lock *(u64 *)({} + 0) += {}", in(reg) place, in(reg) amount) };
}
