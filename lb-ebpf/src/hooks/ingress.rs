//! A packet arrives. It takes the fast path if it has a lease, and else goes to the stack unchanged,
//! with a tag if it opens a connection to a frontend.

use lb_common::{
    Counter, Credence, Direction, Entry, Protocol, Sequence, SettingsFlags, Tag, TcpFlags, Transmit,
};

use super::{
    fast_path::{self, Way},
    progress,
};
use crate::{
    flow::{
        cache,
        lease::{self, Arrival},
        peer, review,
        work::{self, Work},
    },
    packet::{
        log::{drop_for, note},
        skb::{Note, Skb, Verdict},
    },
    sys::{global::global, maps},
};

#[inline(always)]
pub fn handle(skb: Skb, l3: usize) -> Verdict {
    skb.set_note(Note::BLANK);
    let Some(mut work) = work::begin(skb, l3) else {
        peer::count_echo(skb, l3 as u64, 1);
        return Verdict::Next;
    };
    if let Some(mut entry) = cache::find(&work.headers.tuple) {
        entry.past_xdp.leave(skb.gso_segments().max(1));
        let has_lease = entry.lease.until > work.now;
        if has_lease
            && entry.lease.transmit == Transmit::STACK
            && only_count(skb, &work, &mut entry)
        {
            return Verdict::Next;
        }
        let verdict = if has_lease { try_fast_path(skb, &work, &mut entry) } else { Verdict::Next };
        return if verdict == Verdict::Next {
            to_stack(skb, &mut work, &mut entry)
        } else {
            verdict
        };
    }
    work.key = work.headers.tuple;
    let Some(mut entry) = cache::find_or_place(&mut work) else { return Verdict::Next };
    to_stack(skb, &mut work, &mut entry)
}

#[inline(always)]
fn arrival(skb: Skb, work: &Work) -> Arrival {
    Arrival { ifindex: skb.ifindex(), gso_size: skb.gso_size(), now: work.now, epoch: work.epoch }
}

global!(
    /// Returns whether the entry's counting lease covers the packet.
    fn only_count(skb: Skb, work: &Work, entry: &mut Entry) -> bool {
        let is_covered = lease::covers(entry, &work.headers, &arrival(skb, work));
        if is_covered {
            fast_path::follow(entry, &work.headers, work.now);
            note_stack_packet(work, entry);
            skb.set_note(Note::FORWARDED);
        }
        is_covered
    }
);

#[inline(always)]
fn note_stack_packet(work: &Work, entry: &Entry) {
    if entry.is_dnat != 0 && maps::settings().is_some_and(|it| !it.is_observing()) {
        note(Counter::StackPackets, &work.headers.tuple);
    }
}

global!(
    fn try_fast_path(skb: Skb, work: &Work, entry: &mut Entry) -> Verdict {
        let (headers, arrival) = (&work.headers, arrival(skb, work));
        // The stack would take a VLAN's priority tag off, and a redirect would not.
        let mut way = Way::default();
        if skb.vlan_present() == 0
            && skb.is_linear(headers.l4 + usize::from(headers.l4_len))
            && fast_path::take(entry, headers, &arrival, &mut way)
        {
            return fast_path::send(skb, headers, &way);
        }
        Verdict::Next
    }
);

global!(
    fn to_stack(skb: Skb, work: &mut Work, entry: &mut Entry) -> Verdict {
        if review::is_due(work, entry) {
            review_arrival(skb, work, entry);
        }
        let mut is_believed = true;
        if work.headers.tuple.protocol == Protocol::TCP {
            let segment = &work.headers.segment;
            let credence = if entry.sequence.is_in_step(segment) {
                entry.sequence.follow(segment, &Sequence::default())
            } else {
                check_sequence(work, entry)
            };
            if credence == Credence::Forged && !review::awaits_syn_ack(skb, work, entry) {
                return drop_for(Counter::OutOfWindow, &work.headers.tuple);
            }
            is_believed = credence == Credence::Believed;
        }
        // Until conntrack has the connection, any of its packets may be the one that it translates.
        if entry.is_tracked == 0 && entry.tag != Tag::NONE {
            skb.set_tag(entry.tag);
        }
        entry.turns.sent = entry.turns.sent.wrapping_add(1);
        lease::note_arrival(skb, &work.headers, entry);
        skb.set_note(Note::numbered(entry.in_stack.enter()));
        note_stack_packet(work, entry);
        progress::follow(work, entry, entry.direction(), is_believed);
        Verdict::Next
    }
);

global!(
    fn review_arrival(skb: Skb, work: &mut Work, entry: &mut Entry) {
        review::at_ingress(skb, work, entry);
    }
);

global!(
    /// The fast path has conntrack accept any sequence number, so a forged reset has to stop here.
    fn check_sequence(work: &Work, entry: &mut Entry) -> Credence {
        let (segment, ttl) = (&work.headers.segment, work.headers.ttl);
        let is_reset = segment.flags.contains(TcpFlags::RST);
        let opposite = cache::opposite_or_record(entry);
        let (other, other_syns) =
            opposite.map(|it| (it.sequence, it.progress.syns)).unwrap_or_default();
        let credence = entry.sequence.follow(segment, &other);
        let is_checked = entry.is_tracked != 0
            && maps::settings().is_some_and(|it| it.flags.contains(SettingsFlags::CHECKS_RESETS));
        // A SYN on an open connection may begin another, which the backend may refuse.
        let is_reopening = entry.progress.syns | other_syns != 0
            && (!is_reset || entry.direction() == Direction::Reply);
        // Without a record, conntrack has seen every packet, and knows a real reset itself.
        let is_unknown =
            entry.sequence.is_known | other.is_known == 0 && entry.progress.is_answered != 0;
        let credence = if is_reset && is_unknown { Credence::Doubted } else { credence };
        match credence {
            _ if !is_checked || is_reopening => Credence::Believed,
            // It would cut conntrack's timeout, and never reach the egress hook that mends that.
            Credence::Doubted if ttl <= 1 && is_reset => Credence::Forged,
            _ => credence,
        }
    }
);
