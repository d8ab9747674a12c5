//! The shortcut for a connection's first packets on the backend's node. A short connection has no
//! others, and would not earn back what a passage costs.

use lb_common::{Direction, Hop, SettingsFlags, Stage, Visit};

use super::shortcut;
use crate::{
    flow::{passages, visits},
    packet::{
        device,
        parse::Headers,
        skb::{Note, Skb, Verdict},
    },
    sys::{global::global, kernel, maps},
};

global! {
    /// For a SYN that has come out of the stack, and has neither a flow nor a passage.
    pub fn begin[begin_visit](skb: Skb, headers: &Headers) -> () {
        if headers.segment.end == headers.segment.seq.wrapping_add(1) && passages::is_served_here(skb, headers) {
            visits::begin(&headers.tuple, &headers.segment);
        }
    }
}

/// The verdict on an arriving packet, if it is a visit's. Its sequence numbers then show that it
/// belongs to no flow.
#[inline(always)]
pub fn arrive(skb: Skb, headers: &Headers) -> Option<Verdict> {
    if !device::is_inside() && visits::may_have(&headers.tuple) {
        follow(skb, headers)
    } else {
        None
    }
}

global! {
    fn follow[follow_visit](skb: Skb, headers: &Headers) -> Option<Verdict> {
        visits::with(&headers.tuple, |visit, direction| {
            if !(headers.is_plain() && skb.note().is_blank()) {
                return None;
            }
            let note = match visit.follow(direction, &headers.segment)? {
                Stage::Handshake => {
                    shortcut::note_arrival(skb, headers, visit.leg(direction));
                    Note::VISITING
                }
                _ if !is_learnt(visit) => return None,
                Stage::Exchange => return take_shortcut(skb, headers, visit, direction),
                Stage::Close => Note::FINISHED,
            };
            skb.set_note(note);
            Some(Verdict::Next)
        })
    }
}

/// Whether the stack has passed the handshake on unchanged, in both directions.
#[inline(always)]
const fn is_learnt(visit: &Visit) -> bool {
    visit.request.lease_until != 0 && visit.reply.lease_until != 0
}

#[inline(always)]
fn take_shortcut(
    skb: Skb,
    headers: &Headers,
    visit: &mut Visit,
    direction: Direction,
) -> Option<Verdict> {
    let leg = visit.leg(direction);
    let is_open = shortcut::can_redirect(skb)
        && shortcut::is_leased(leg, headers, skb.ifindex(), skb.gso_size(), kernel::now());
    is_open.then(|| shortcut::relay(skb, headers, leg))
}

/// Whether a leaving packet is of a visit's handshake, and has given that a lease. None is renewed.
#[inline(always)]
pub fn leave(skb: Skb, headers: &Headers) -> bool {
    !device::is_inside()
        && skb.note() == Note::VISITING
        && visits::may_have(&headers.tuple)
        && learn(skb, headers)
}

global! {
    fn learn[learn_visit](skb: Skb, headers: &Headers) -> bool {
        let is_allowed = maps::settings().is_some_and(|it| it.flags.contains(SettingsFlags::SHORTCUT_TCP));
        let learn = |visit: &mut Visit, direction: Direction| {
            let answers_from = visit.leg(direction.opposite()).arrives_on.into();
            let leg = visit.leg(direction);
            let is_learnt = is_allowed && shortcut::learn(skb, headers, leg, answers_from, kernel::now());
            // No data can be waiting in the pod's queue.
            if leg.hop == Hop::PEER_QUEUE {
                leg.hop = Hop::PEER;
            }
            is_learnt.then_some(())
        };
        visits::with(&headers.tuple, learn).is_some()
    }
}
