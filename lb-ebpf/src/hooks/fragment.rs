//! Fragments after the first have no ports, so they follow their first.

use bytemuck::Zeroable;
use lb_common::{
    Account, Addr, Counter, Direction, Exit, Flow, FragmentKey, FragmentTarget, Place, SECOND,
    Target, Tuple,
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
pub fn remember(first: &Headers, to: &Tuple, counted: Option<&Flow>, exit: Exit) {
    let mut target = FragmentTarget {
        expires_at: kernel::now() + TIMEOUT,
        src: to.src,
        dst: to.dst,
        exit,
        ..Zeroable::zeroed()
    };
    if let Some(flow) = counted {
        (target.service, target.locality, target.domain) =
            (flow.service, flow.locality, flow.domain);
        target.is_outside = flow.id.is_outside().into();
    }
    FRAGMENTS.put(&key(first), &target);
}

global! {
    /// Has the later fragments translated as the flow translates their first.
    pub fn follow[follow_first_fragment](first: &Headers, flow: &Flow, direction: Direction, exit: Exit) -> () {
        let is_counted = direction == meter::direction_at(first.tuple.side);
        remember(first, &flow.after(first.tuple.side, direction), is_counted.then_some(flow), exit);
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
        let direction = meter::direction_at(later.tuple.side);
        let client = if direction == Direction::Request { later.tuple.src } else { to.dst };
        let account = Account {
            target: Target::new(to.service, Place::new(to.locality, to.domain)),
            client: if to.is_outside == 0 { client } else { Addr::default() },
        };
        meter::bytes(&account, direction, later.size());
        match rewrite::addresses(&mut skb, later, &to.src, &to.dst, later.ttl) {
            Some(_) => exit::take(skb, later, to.exit),
            None => refuse(Counter::Failed, &later.tuple),
        }
    }
}
