//! The table of visits. Each connection has one place in it, which it takes from any other, so a
//! visit costs no memory and needs no removal. One that loses its place just takes the stack path.

use aya_ebpf::{macros::map, maps::Array};
use lb_common::{Direction, Protocol, Segment, Tuple, Visit};

use crate::sys::{atomic, layout::rarely, maps::Table};

const PLACE_BITS: u32 = 10;

#[map(name = "visits")]
static PLACES: Array<Place> = Array::with_max_entries(1 << PLACE_BITS, 0);

struct Place {
    /// Nonzero while a CPU works on what follows the tag.
    lock: u64,
    /// That of the visit's tuples, or zero once it has ended. Any CPU may end it.
    tag: u32,
    request: Tuple,
    visit: Visit,
}

#[inline(always)]
fn place_and_tag(tuple: &Tuple) -> Option<(&'static mut Place, u32)> {
    let hash = tuple.hash_of_both_ways();
    Some((PLACES.entry(&(hash >> (u32::BITS - PLACE_BITS)))?, hash | 1))
}

/// The cheap test before [`with`].
#[inline(always)]
pub fn may_have(tuple: &Tuple) -> bool {
    tuple.protocol == Protocol::TCP
        && place_and_tag(tuple).is_some_and(|(place, tag)| atomic::read(&place.tag) == tag)
}

#[inline(always)]
pub fn begin(request: &Tuple, syn: &Segment) {
    let Some((place, tag)) = place_and_tag(request) else { return };
    if atomic::replace(&mut place.lock, 0, 1) {
        place.request = *request;
        place.visit.begin(syn);
        atomic::write(&mut place.tag, tag);
        atomic::publish(&mut place.lock, 0);
    }
}

/// Has `work` deal with a packet of a visit. If it does not, or another CPU is in the way, the
/// visit ends: the stack may then see data, and must see its acknowledgement too.
#[inline(always)]
pub fn with<T>(tuple: &Tuple, work: impl FnOnce(&mut Visit, Direction) -> Option<T>) -> Option<T> {
    let (place, tag) = place_and_tag(tuple)?;
    let mut outcome = None;
    if atomic::replace(&mut place.lock, 0, 1) {
        if atomic::read(&place.tag) == tag {
            outcome = direction(&place.request, tuple).and_then(|it| work(&mut place.visit, it));
        }
        atomic::publish(&mut place.lock, 0);
    }
    if rarely(outcome.is_none()) {
        atomic::write(&mut place.tag, 0);
    }
    outcome
}

#[inline(always)]
#[expect(clippy::needless_bitwise_bool, reason = "each branch doubles the verifier's work")]
fn direction(request: &Tuple, tuple: &Tuple) -> Option<Direction> {
    let ports = [tuple.src_port, tuple.dst_port];
    let is_at = |[client, backend]: [_; 2], [from, to]: [_; 2]| {
        (request.src == client)
            & (request.dst == backend)
            & (request.src_port == from)
            & (request.dst_port == to)
    };
    if is_at([tuple.src, tuple.dst], ports) {
        Some(Direction::Request)
    } else {
        is_at([tuple.dst, tuple.src], [ports[1], ports[0]]).then_some(Direction::Reply)
    }
}
