//! Fragments after the first have no ports, so they follow their first.

use lb_common::{
    Counter, Direction, Exit, Flow, FragmentKey, FragmentTarget, Locality, SECOND, ServiceId, Tuple,
};

use super::exit;
use crate::{
    flow::meter,
    packet::{
        parse::Headers,
        rewrite,
        skb::{Skb, Verdict},
        trace::{note, refuse},
    },
    sys::{
        global::global,
        kernel,
        maps::{FRAGMENTS, Table},
    },
};

/// As long as an IPv4 receiver waits for the rest of a datagram.
const TIMEOUT: u64 = 30 * SECOND;

#[inline(always)]
const fn key(headers: &Headers) -> FragmentKey {
    FragmentKey::new(&headers.tuple, headers.fragment_id)
}

#[inline(never)]
pub fn remember(first: &Headers, to: &Tuple, service: ServiceId, locality: Locality, exit: Exit) {
    let target = FragmentTarget {
        expires_at: kernel::now() + TIMEOUT,
        src: to.src,
        dst: to.dst,
        service,
        locality,
        spare: [0; 3],
        exit,
    };
    FRAGMENTS.put(&key(first), &target);
}

global! {
    /// Has the later fragments translated as the flow translates their first.
    pub fn follow[follow_first_fragment](first: &Headers, flow: &Flow, direction: Direction, exit: Exit) -> () {
        let is_counted = direction == meter::direction_at(first.tuple.side);
        let service = if is_counted { flow.service } else { ServiceId::NONE };
        remember(first, &flow.after(first.tuple.side, direction), service, flow.locality, exit);
    }
}

/// A datagram that is left alone may reuse the identification of one that was not.
#[inline(never)]
pub fn forget(first: &Headers) {
    FRAGMENTS.delete(&key(first));
}

global! {
    pub fn translate[translate_fragment](skb: Skb, later: &Headers) -> Verdict {
        let mut skb = skb;
        let Some(to) = FRAGMENTS.entry(&key(later)).filter(|to| to.expires_at > kernel::now()) else {
            return Verdict::Next;
        };
        note(Counter::Fragments, &later.tuple);
        meter::packet(to.service, to.locality, meter::direction_at(later.tuple.side), later);
        match rewrite::addresses(&mut skb, later, &to.src, &to.dst, later.ttl) {
            Some(_) => exit::take(skb, later, to.exit),
            None => refuse(Counter::Failed, &later.tuple),
        }
    }
}
