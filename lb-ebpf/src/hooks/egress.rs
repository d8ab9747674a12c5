//! A packet has come out of the stack. Its way there may become a lease, and conntrack gets the
//! timeout that it would have chosen if it had seen every packet.

use lb_common::{Direction, Entry, EventKind, Outlook, Protocol, Role, Tag, TcpFlags};

use super::progress;
use crate::{
    flow::{
        cache, events, lease, peer, review,
        work::{self, Work},
    },
    packet::skb::{Note, Skb, Verdict},
    sys::{global::global, layout::rarely},
};

#[inline(always)]
pub fn handle(skb: Skb, l3: usize) -> Verdict {
    if skb.note() == Note::FORWARDED {
        return Verdict::Next;
    }
    // The table clears the tag only of a connection's first packet.
    if rarely(Tag(skb.priority()).is_ours()) {
        skb.set_tag(Tag::NONE);
    }
    if let Some(mut work) = work::begin(skb, l3) {
        work.key = work.headers.tuple.reversed();
        if let Some(mut answers) = cache::find_or_place(&mut work) {
            from_stack(skb, &mut work, &mut answers);
        }
    } else {
        peer::count_echo(skb, l3 as u64, 0);
    }
    // A tunnel's packet would inherit the note.
    if skb.note().serial().is_some() {
        skb.set_note(Note::BLANK);
    }
    Verdict::Next
}

global!(
    /// `answers` is the entry of the packets that arrive here in the other direction.
    fn from_stack(skb: Skb, work: &mut Work, answers: &mut Entry) {
        let has_hook_now = answers.role == Role::BACKEND_ONLY && skb.note().serial().is_some();
        if review::is_due(work, answers) || has_hook_now {
            review_departure(skb, work, answers);
        }
        let direction = answers.direction().opposite();
        let Some(mut entry) = cache::opposite(answers) else {
            note_departure(skb, work, answers, direction);
            return progress::follow(work, answers, direction, true);
        };
        entry.in_stack.leave(skb.note().serial());
        if rarely(entry.role == Role::CLIENT && entry.is_attributed == 0) {
            review::after_translation(skb, work, &mut entry);
        }
        note_departure(skb, work, &mut entry, direction);
        progress::follow(work, answers, direction, entry.progress.reset != 0);
        let is_reset = work.headers.segment.flags.contains(TcpFlags::RST);
        if lease::is_on_offer(work.now) || entry.has_gaps | answers.has_gaps != 0 || is_reset {
            keep_and_learn(skb, work, &mut entry, answers);
        } else if work.headers.segment.flags == TcpFlags::ACK && skb.note().serial().is_some() {
            lease::grant_for_counting(skb, work, &mut entry, answers);
        }
    }
);

global!(
    fn review_departure(skb: Skb, work: &mut Work, answers: &mut Entry) {
        review::at_egress(skb, work, answers);
    }
);

#[inline(always)]
fn note_departure(skb: Skb, work: &mut Work, entry: &mut Entry, direction: Direction) {
    if rarely(entry.progress.has_left == 0) && direction == Direction::Request {
        entry.progress.has_left = 1;
        peer::note_departure(skb, entry);
        events::tell(work, entry, EventKind::LEFT, 0);
    }
}

global!(
    /// `entry` is the one that the packet has arrived with.
    fn keep_and_learn(skb: Skb, work: &mut Work, entry: &mut Entry, answers: &mut Entry) {
        let is_due =
            skb.note().serial().is_some() && lease::is_lease_due(skb, work, entry, answers);
        let is_tcp = work.headers.tuple.protocol == Protocol::TCP;
        let is_doubted =
            work.headers.segment.flags.contains(TcpFlags::RST) && entry.progress.reset == 0;
        // Conntrack has seen every FIN, and so has the right timeout while it waits for the last.
        let is_closing = work.headers.segment.flags.contains(TcpFlags::FIN)
            || entry.progress.client_finished & entry.progress.backend_finished != 0;
        let is_kept =
            is_tcp && (is_doubted || entry.has_gaps | answers.has_gaps != 0 && !is_closing);
        if !((is_due || is_kept) && review::read_conntrack(skb, work, &entry.key)) {
            return;
        }
        if is_due && work.tracked.can_miss_packets(is_tcp, entry.direction()) {
            lease::grant(skb, work, entry, answers);
        } else if !is_kept {
            return;
        }
        let outlook = if entry.progress.reset != 0 {
            Outlook::Reset
        } else if entry.sequence.is_retransmitting != 0 && !is_doubted {
            Outlook::Retransmitting
        } else {
            Outlook::Alive
        };
        if let Some(timeout) = work.tracked.correction(outlook) {
            review::set_conntrack_timeout(skb, &entry.key, timeout.into());
        }
        if outlook == Outlook::Retransmitting {
            // Whatever answers it has to cross the stack, to bring the usual timeout back.
            answers.lease.until = 0;
        }
    }
);
