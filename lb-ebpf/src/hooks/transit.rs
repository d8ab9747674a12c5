//! The shortcut for connections to an endpoint that this node does not translate. On the backend's
//! node, that is all of a Service's traffic.

use lb_common::{Direction, Hop, Passage, Protocol, Role, SettingsFlags, Side};

use super::shortcut;
use crate::{
    flow::meter,
    packet::{
        parse::Headers,
        skb::{Note, Skb, Verdict},
    },
    sys::{global::global, kernel, maps},
};

/// Sends an arriving packet to its next hop, if it has a lease and would overtake none.
#[inline(always)]
pub fn take(
    skb: Skb,
    headers: &Headers,
    passage: &mut Passage,
    direction: Direction,
) -> Option<Verdict> {
    let (now, protocol) = (kernel::now(), headers.tuple.protocol);
    if !(shortcut::is_leased(passage.leg(direction), headers, skb.ifindex(), skb.gso_size(), now)
        && passage.in_stack[direction as usize].is_empty()
        && passage.is_in_mid_stream(protocol)
        && shortcut::can_redirect(skb))
    {
        return None;
    }
    passage.heard_at = now;
    if passage.advance(direction, &headers.segment, protocol)
        && passage.leg(direction).hop == Hop::PEER_QUEUE
    {
        passage.leg(direction).hop = Hop::PEER;
    }
    if passage.counts(direction) {
        meter::bytes(&passage.account, direction, headers.size());
    }
    Some(shortcut::relay(skb, headers, passage.leg(direction)))
}

global! {
    /// Follows a packet into the stack, or learns from one that has come out with the same tuple.
    pub fn watch[watch_transit](skb: Skb, headers: &Headers, passage: &mut Passage, direction: Direction) -> () {
        let Some(settings) = maps::settings().filter(|it| it.flags.contains(SettingsFlags::SHORTCUT_ALL)) else { return };
        let protocol = headers.tuple.protocol;
        if passage.is_proxied != 0 || passage.role == Role::CLIENT || protocol == Protocol::SCTP {
            return;
        }
        if headers.tuple.side == Side::INGRESS {
            passage.advance(direction, &headers.segment, protocol);
            shortcut::note_arrival(skb, headers, passage.leg(direction));
            // Any other note says that it is for a frontend, and so may not come out as it is.
            let serial = passage.in_stack[direction as usize].enter();
            if skb.note().is_blank() {
                skb.set_note(Note::passing(serial));
            }
        } else if let serial @ Some(_) = skb.note().passes() {
            passage.in_stack[direction as usize].leave(serial);
            let answers_from = passage.leg(direction.opposite()).arrives_on.into();
            if passage.is_open()
                && shortcut::may_learn(headers, &passage.request, direction, settings)
                && shortcut::learn(skb, headers, passage.leg(direction), answers_from, kernel::now())
            {
                passage.has_gaps = 1;
            }
        }
    }
}
