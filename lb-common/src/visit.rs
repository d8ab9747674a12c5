//! The first moments of another host's TCP connection to an endpoint on this node.

use bytemuck::{Pod, Zeroable};

use crate::{Direction, Leg, Segment, TcpFlags};

/// A connection that is too young for a [`crate::Passage`]. It is followed only for as long as each
/// segment begins where the last one ended, and acknowledges all that the other side has sent. So
/// a segment that belongs to it has no earlier data to overtake, and leaves conntrack none to wait for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Visit {
    /// From the client.
    pub request: Leg,
    /// From the backend.
    pub reply: Leg,
    exchanges: u64,
}

/// What a segment is to its [`Visit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The SYN's answer, or the acknowledgement of that. Neither has data.
    Handshake,
    /// One that conntrack can do without.
    Exchange,
    /// The first FIN, or one that follows it.
    Close,
}

impl Visit {
    /// A connection that goes on for longer is worth a [`crate::Passage`].
    pub const EXCHANGES: u64 = 16;

    /// Starts over, with a SYN that has no data.
    #[inline]
    pub fn begin(&mut self, syn: &Segment) {
        *self = Self::default();
        self.request.sent = syn.seq.wrapping_add(1);
    }

    /// One direction.
    #[inline]
    pub const fn leg(&mut self, direction: Direction) -> &mut Leg {
        match direction {
            Direction::Request => &mut self.request,
            Direction::Reply => &mut self.reply,
        }
    }

    /// Takes note of an arriving segment. After one that has no stage, the visit must end.
    #[inline]
    pub fn follow(&mut self, direction: Direction, segment: &Segment) -> Option<Stage> {
        let (flags, len) = (segment.flags, segment.end.wrapping_sub(segment.seq));
        if segment.ack != self.leg(direction.opposite()).sent {
            return None;
        }
        let stage = if self.reply.confirmed == 0 {
            let is_answer = direction == Direction::Reply && flags == TcpFlags::SYN | TcpFlags::ACK;
            (is_answer && len == 1).then_some(Stage::Handshake)?
        } else if segment.seq != self.leg(direction).sent
            || flags.difference(TcpFlags::FIN) != TcpFlags::ACK
        {
            return None;
        } else if self.request.confirmed == 0 {
            (direction == Direction::Request && len == 0).then_some(Stage::Handshake)?
        } else if flags != TcpFlags::ACK || self.request.finished | self.reply.finished != 0 {
            self.leg(direction).finished = 1;
            Stage::Close
        } else {
            self.exchanges += 1;
            (self.exchanges <= Self::EXCHANGES).then_some(Stage::Exchange)?
        };
        let leg = self.leg(direction);
        (leg.sent, leg.confirmed) = (segment.end, 1);
        Some(stage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Direction::{Reply, Request};

    const ACK: TcpFlags = TcpFlags::ACK;
    const SYN_ACK: TcpFlags = TcpFlags::SYN.union(ACK);
    const FIN_ACK: TcpFlags = TcpFlags::FIN.union(ACK);

    /// Its direction, flags, sequence number, length and acknowledgement.
    type Row = (Direction, TcpFlags, u32, u32, u32);

    /// The client's numbers wrap.
    const WHOLE: [(Row, Stage); 8] = [
        ((Reply, SYN_ACK, 500, 1, u32::MAX), Stage::Handshake),
        ((Request, ACK, u32::MAX, 0, 501), Stage::Handshake),
        ((Request, ACK, u32::MAX, 10, 501), Stage::Exchange),
        ((Reply, ACK, 501, 20, 9), Stage::Exchange),
        ((Reply, FIN_ACK, 521, 1, 9), Stage::Close),
        ((Request, ACK, 9, 5, 522), Stage::Close),
        ((Request, FIN_ACK, 14, 1, 522), Stage::Close),
        ((Reply, ACK, 522, 0, 15), Stage::Close),
    ];

    fn follow(visit: &mut Visit, (direction, flags, seq, len, ack): Row) -> Option<Stage> {
        visit.follow(direction, &Segment { seq, end: seq.wrapping_add(len), ack, flags })
    }

    fn after(segments: usize) -> Visit {
        let mut visit = Visit::default();
        visit.begin(&Segment { seq: u32::MAX - 1, end: u32::MAX, ack: 0, flags: TcpFlags::SYN });
        for (row, stage) in &WHOLE[..segments] {
            assert_eq!(follow(&mut visit, *row), Some(*stage), "{row:?}");
        }
        visit
    }

    #[test]
    fn a_connection_in_step_is_followed_from_its_handshake_to_its_close() {
        assert_eq!(after(WHOLE.len()).reply.sent, 522);
    }

    #[test]
    fn any_segment_out_of_step_ends_the_visit() {
        for (what, segments, row) in [
            ("data before the handshake", 0, (Request, ACK, u32::MAX, 10, 0)),
            ("an answer with data", 0, (Reply, SYN_ACK, 500, 9, u32::MAX)),
            ("an answer to another SYN", 0, (Reply, SYN_ACK, 500, 1, 7)),
            ("an answer that is sent again", 1, WHOLE[0].0),
            ("data in the handshake", 1, WHOLE[2].0),
            ("a backend that does not wait", 1, (Reply, ACK, 501, 0, u32::MAX)),
            ("a retransmission", 3, WHOLE[2].0),
            ("data after a gap", 3, (Request, ACK, 19, 10, 501)),
            ("an old acknowledgement", 3, (Reply, ACK, 501, 0, u32::MAX)),
            ("a reset", 3, (Reply, TcpFlags::RST | ACK, 501, 0, 9)),
        ] {
            assert_eq!(follow(&mut after(segments), row), None, "{what}");
        }
    }

    #[test]
    fn a_busy_connection_is_left_to_a_passage() {
        let mut visit = after(2);
        let stages = (0..100).map_while(|_| follow(&mut visit, WHOLE[1].0));
        assert_eq!(stages.count() as u64, Visit::EXCHANGES);
    }
}
