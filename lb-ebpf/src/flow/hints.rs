//! Remembers what the flow index last said of a tuple. That index spreads even a few flows over
//! thousands of pages, and a lookup there mostly waits for memory.
//!
//! A hint may be out of date, or another tuple's. Nothing keeps it right, so its reader checks the
//! record that it leads to.

use aya_ebpf::{macros::map, maps::Array};
use lb_common::{FlowRef, Tuple};

use crate::sys::{atomic, maps::Table};

const PLACE_BITS: u32 = 14;
/// A [`FlowRef`] leaves these bits zero, unless the first release made it. Here they hold more of
/// the tuple's hash, which spares most wrong hints the lookup of a record.
const TAG: u64 = 0xffff_fffc;

#[map(name = "hints")]
static HINTS: Array<u64> = Array::with_max_entries(1 << PLACE_BITS, 0);

#[inline(always)]
fn place_and_tag(tuple: &Tuple) -> (u32, u64) {
    let [a, b, c, d, rest]: &[u64; 5] = bytemuck::cast_ref(tuple);
    let mixed = (a ^ b).rotate_left(32) ^ c ^ d;
    let hash =
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ rest).wrapping_mul(0xd6e8_feb8_6659_fd93);
    ((hash >> (u64::BITS - PLACE_BITS)) as u32, hash >> 16 & TAG)
}

#[inline(always)]
pub fn recall(tuple: &Tuple) -> Option<FlowRef> {
    let (place, tag) = place_and_tag(tuple);
    let hint = atomic::read(HINTS.entry(&place)?) ^ tag;
    (hint & TAG == 0).then(|| bytemuck::cast(hint))
}

#[inline(always)]
pub fn remember(tuple: &Tuple, by: FlowRef) {
    let (place, tag) = place_and_tag(tuple);
    if let Some(hint) = HINTS.entry(&place) {
        atomic::write(hint, bytemuck::cast::<_, u64>(by) ^ tag);
    }
}
