//! ICMP errors belong to the flow whose packet they quote, and travel in the other direction.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use bytemuck::Pod;
use lb_common::{Counter, Direction, Exit, Protocol, Side, Tuple};

use super::exit;
use crate::{
    flow::flows,
    packet::{
        bytes::{Packet, Zero},
        checksum::Sum,
        parse::{Family, Headers, Part},
        rewrite::{self, rewrite_any},
        skb::{Skb, Verdict},
        trace::{note, refuse},
    },
    sys::{global::global, maps::Table},
};

pub const HEADER_LEN: usize = 8;
const CHECKSUM: usize = 2;

/// The quoted packet. What is written to it is summed, as the ICMP checksum covers it.
struct Quote {
    skb: Skb,
    change: Sum,
}

impl Packet for Quote {
    const IS_QUOTE: bool = true;

    #[inline(always)]
    fn len(&self) -> usize {
        self.skb.len()
    }

    #[inline(always)]
    fn load<T: Pod>(&self, offset: usize) -> Option<T> {
        self.skb.load(offset)
    }

    #[inline(never)]
    fn store<T: Pod>(&mut self, offset: usize, value: &T) -> Option<()> {
        let sum = |value: &T| {
            let halves = bytemuck::try_cast_slice(core::slice::from_ref(value)).ok()?.iter();
            Some(halves.fold(Sum::default(), |sum, half| sum + Sum::of_half(*half)))
        };
        self.change = self.change - sum(&self.skb.load(offset)?)?;
        self.change = self.change + sum(value)?;
        self.skb.store(offset, value)
    }
}

/// Unreachable, too big, time exceeded and parameter problem. A redirect is about the route to the
/// backend, and would mislead if it seemed to be about the frontend.
#[inline(always)]
const fn is_error(family: Family, kind: u8) -> bool {
    matches!((family, kind), (Family::V4, 3 | 11 | 12) | (Family::V6, 1..=4))
}

/// What is known of the error at hand. There is no room for it on the stack.
struct Error {
    quoted: Headers,
    /// The tuple that the quoted packet is to have.
    to: Tuple,
    exit: Exit,
}

#[map(name = "quoted")]
static ERROR: PerCpuArray<Error> = PerCpuArray::with_max_entries(1, 0);

/// Calls that follow each other take less stack than one that does it all.
#[inline(always)]
pub fn translate(skb: Skb, outer: &Headers) -> Verdict {
    if examine(skb, outer) && follow_flow(skb) { apply(skb, outer) } else { Verdict::Next }
}

global! {
    /// Whether the packet is an error, with a quote that can be read.
    fn examine[examine_icmp](skb: Skb, outer: &Headers) -> bool {
        if outer.part != Part::Whole || !skb.load(outer.l4).is_some_and(|kind| is_error(outer.family, kind))
        {
            return false;
        }
        let Some(error) = ERROR.entry(&0) else { return false };
        error.quoted = Headers::new(outer.tuple.side, outer.family, outer.l4 + HEADER_LEN);
        read_quote(skb, outer, &mut error.quoted).is_some()
    }
}

global! {
    /// Whether the quoted packet is of one of our flows, in which the error travels the other way.
    fn follow_flow[follow_quoted_flow](skb: Skb) -> bool {
        let Some(error) = ERROR.entry(&0) else { return false };
        let side = error.quoted.tuple.side;
        let Some(flows::Found { flow, direction, .. }) = flows::find(&error.quoted.tuple.reversed(side)) else {
            return false;
        };
        if side == Side::EGRESS && direction == Direction::Request && flow.has_source == 0 {
            return false;
        }
        note(Counter::IcmpErrors, &error.quoted.tuple);
        error.to = flow.after(side, direction).reversed(side);
        error.exit = exit::of(skb, side, flow, direction);
        true
    }
}

global! {
    fn apply[translate_icmp](skb: Skb, outer: &Headers) -> Verdict {
        let Some(Error { quoted, to, exit }) = ERROR.entry(&0) else { return Verdict::Next };
        match rewrite_both(skb, outer, quoted, to) {
            Some(()) => exit::take(skb, outer, *exit),
            None => refuse(Counter::Failed, &quoted.tuple),
        }
    }
}

#[inline(always)]
fn read_quote(skb: Skb, outer: &Headers, quoted: &mut Headers) -> Option<()> {
    quoted.read_quoted_ip(&skb)?;
    // An error goes to the sender of what it quotes, and quotes eight bytes past the IP header.
    if quoted.part == Part::Later
        || quoted.tuple.src != outer.tuple.dst
        || quoted.l4 + 8 > outer.end as usize
    {
        return None;
    }
    [quoted.tuple.src_port, quoted.tuple.dst_port] = skb.load(quoted.l4)?;
    Some(())
}

#[inline(always)]
fn rewrite_both(mut skb: Skb, outer: &Headers, quoted: &Headers, to: &Tuple) -> Option<()> {
    let mut quote = Quote { skb, change: Sum::default() };
    // The checksum comes last, and a short quote of TCP ends before it.
    let short =
        quoted.tuple.protocol == Protocol::TCP && quoted.l4 + rewrite::TCP_CHECKSUM + 2 > skb.len();
    if rewrite_any(&mut quote, quoted, to).is_none() && !short {
        return None;
    }
    // Like netfilter, hide the sender behind the translated address even if it was a router.
    let sender = if to.dst == quoted.tuple.dst { &outer.tuple.src } else { &to.dst };
    let pseudo = rewrite::addresses(&mut skb, outer, sender, &to.src, outer.ttl)?;
    let pseudo = if outer.family == Family::V6 { pseudo } else { Sum::default() };
    skb.adjust_checksum(outer.l4 + CHECKSUM, pseudo, quote.change, Zero::IsASum)
}
