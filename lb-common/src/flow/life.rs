//! A flow's state, and how long it lives without a packet.

use bytemuck::{Pod, Zeroable};

use super::{Direction, Flow, Segment, TcpFlags};
use crate::{PortId, Protocol, SECOND, Volume};

/// How far a reset's sequence number may lie outside the data in flight.
const RESET_SLACK: u32 = 1 << 16;
/// These two are conntrack's.
const AFTER_RESET: u64 = 10 * SECOND;
const UNACKNOWLEDGED: u64 = 300 * SECOND;
/// A live backend answers a SYN with an acknowledgement, but Linux does so only twice a second.
const DOUBT_INTERVAL: u64 = 3 * SECOND / 4;
const DOUBTS: u8 = 2;
/// [`Flow::heard_at`] counts in units of this many bits of nanoseconds: about a millisecond.
const COARSE: u32 = 20;

/// Where a flow is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowState {
    /// The handshake is not complete, or a UDP exchange is still young.
    Opening,
    /// Open in both directions.
    Established,
    /// One side has sent a FIN.
    Closing,
    /// Both sides have, or one has sent a reset.
    Closed,
}

impl FlowState {
    /// The name that users see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Opening => "opening",
            Self::Established => "established",
            Self::Closing => "closing",
            Self::Closed => "closed",
        }
    }

    /// How long a silent flow is kept by default. The open states have conntrack's times under
    /// kube-proxy.
    #[inline]
    pub fn timeout(self, protocol: Protocol) -> u64 {
        Timeouts::default().of(self, protocol)
    }
}

/// The timeouts that users can set, in seconds. Zero stands for the default.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Timeouts {
    /// Of an established TCP connection.
    pub tcp_established: u32,
    /// Of one that is half closed.
    pub tcp_closing: u32,
    /// Of young or unanswered UDP.
    pub udp: u32,
    /// Of a UDP stream.
    pub udp_stream: u32,
}

impl Timeouts {
    /// How long a silent flow is kept.
    #[inline]
    pub fn of(&self, state: FlowState, protocol: Protocol) -> u64 {
        let (set, default) = match (state, protocol) {
            (FlowState::Established, Protocol::UDP) => (self.udp_stream, 120),
            (_, Protocol::UDP) => (self.udp, 30),
            (FlowState::Opening | FlowState::Closed, _) => (0, 20),
            (FlowState::Established, Protocol::TCP) => (self.tcp_established, 24 * 3600),
            (FlowState::Established, _) => (0, 24 * 3600),
            (FlowState::Closing, _) => (self.tcp_closing, 3600),
        };
        SECOND * u64::from(if set == 0 { default } else { set })
    }
}

/// Whether a sequence number lies after another.
#[inline]
const fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "only differences are used")]
const fn coarse(time: u64) -> u32 {
    (time >> COARSE) as u32 | 1
}

impl Flow {
    /// Where the flow is in its life.
    #[inline]
    pub const fn state(&self) -> FlowState {
        let finished = self.request.finished + self.reply.finished;
        if self.reset != 0 || finished > 1 {
            FlowState::Closed
        } else if self.request.confirmed == 0 {
            FlowState::Opening
        } else if finished == 1 {
            FlowState::Closing
        } else {
            FlowState::Established
        }
    }

    /// Whether it is an open connection, whole or half. No such flow is ever evicted.
    #[inline]
    pub const fn is_established(&self) -> bool {
        matches!(self.state(), FlowState::Established | FlowState::Closing)
    }

    /// How long ago its last packet came.
    #[inline]
    pub fn silence(&self, now: u64) -> u64 {
        if self.heard_at == 0 {
            let timeout = self.state().timeout(self.protocol);
            return now.saturating_sub(self.expires_at.saturating_sub(timeout));
        }
        // Another CPU may have read the clock a moment later.
        let units = coarse(now).wrapping_sub(self.heard_at).cast_signed().max(0);
        u64::from(units.cast_unsigned()) << COARSE
    }

    /// Notes that a packet has come.
    #[inline]
    pub const fn hear(&mut self, now: u64) {
        self.heard_at = coarse(now);
    }

    /// Whether a SYN from the client begins another connection, with a backend of its own.
    #[inline]
    pub const fn is_superseded_by(&self, syn: &Segment) -> bool {
        match self.state() {
            FlowState::Opening => syn.end != self.request.sent,
            // The backend will say whether the old connection is still there.
            FlowState::Established => false,
            FlowState::Closing | FlowState::Closed => true,
        }
    }

    /// Whether the client of an established connection keeps sending SYNs, and neither side
    /// anything else. A backend that still had the connection would have said so.
    #[inline]
    pub fn is_abandoned(&self, now: u64) -> bool {
        self.state() == FlowState::Established
            && self.streak >= DOUBTS
            && self.silence(now) >= DOUBT_INTERVAL
    }

    /// Whether this is TCP to a Service, of which the backend has sent nothing.
    #[inline]
    pub fn is_unanswered(&self) -> bool {
        self.protocol == Protocol::TCP
            && self.port != PortId::NONE
            && self.reply.confirmed | self.reset == 0
    }

    /// Takes note of a packet, and returns whether it renews the flow. Seeing the same one at both
    /// hooks does no harm.
    #[inline]
    pub fn observe(&mut self, direction: Direction, segment: &Segment, now: u64) -> bool {
        let renews = if self.protocol == Protocol::UDP {
            self.observe_datagram(direction, now)
        } else if segment.flags.contains(TcpFlags::RST) {
            self.observe_reset(direction, segment)
        } else if segment.opens() && self.state() == FlowState::Established {
            self.doubt(now);
            false
        } else {
            self.observe_segment(direction, segment)
        };
        if renews {
            if self.heard_at == 0 {
                *self.volume() = Volume::default();
            }
            self.hear(now);
        }
        renews
    }

    /// How long the flow lives on if this packet, which has been observed, is its last.
    #[inline]
    pub fn lifetime(&self, direction: Direction, segment: &Segment, timeouts: &Timeouts) -> u64 {
        let usual = timeouts.of(self.state(), self.protocol);
        let peer = if direction == Direction::Request { &self.reply } else { &self.request };
        if self.reset != 0 {
            AFTER_RESET
        } else if segment.end != segment.seq && is_after(segment.end, peer.acked) {
            // A peer that is there acknowledges it, and so brings back the usual time.
            usual.min(UNACKNOWLEDGED)
        } else {
            usual
        }
    }

    #[inline]
    fn observe_datagram(&mut self, direction: Direction, now: u64) -> bool {
        if self.stack_only != 0 {
            return false;
        }
        if direction == Direction::Reply {
            self.reply.confirmed = 1;
        }
        if self.reply.confirmed != 0 && now > self.opened_at + 2 * SECOND {
            self.request.confirmed = 1;
        }
        true
    }

    /// A stray or forged reset must not shorten the life of an idle connection.
    #[inline]
    fn observe_reset(&mut self, direction: Direction, reset: &Segment) -> bool {
        self.stack_only = 1;
        let oldest = self.leg(direction.opposite()).acked.wrapping_sub(RESET_SLACK);
        let newest = self.leg(direction).sent.wrapping_add(RESET_SLACK);
        let is_plausible = self.request.confirmed == 0
            || reset.seq.wrapping_sub(oldest) <= newest.wrapping_sub(oldest);
        if is_plausible {
            self.reset = 1 + direction as u8;
        }
        is_plausible
    }

    /// Counts a SYN on an established connection.
    #[inline]
    fn doubt(&mut self, now: u64) {
        if self.silence(now) >= DOUBT_INTERVAL {
            self.streak = self.streak.saturating_add(1);
            self.hear(now);
        }
    }

    /// Whether a segment shows that the reset before it has not ended the connection: its supposed
    /// sender carries on, or its receiver challenges it by repeating its last acknowledgement. Any
    /// other segment may have been on its way already.
    #[inline]
    fn refutes_reset(&mut self, direction: Direction, segment: &Segment) -> bool {
        self.reset == 1 + direction as u8
            || segment.flags.contains(TcpFlags::SYN)
            || segment.end == segment.seq && segment.ack == self.leg(direction).acked
    }

    #[inline]
    fn observe_segment(&mut self, direction: Direction, segment: &Segment) -> bool {
        if self.reset != 0 && !self.refutes_reset(direction, segment) {
            return false;
        }
        (self.reset, self.streak) = (0, 0);
        if segment.flags.contains(TcpFlags::FIN) {
            self.stack_only = 1;
            self.leg(direction).finished = 1;
        }
        let answered = self.reply.confirmed != 0;
        let syn = segment.flags.contains(TcpFlags::SYN);
        let leg = self.leg(direction);
        if syn || !is_after(leg.sent, segment.end) {
            leg.sent = segment.end;
        }
        if segment.flags.contains(TcpFlags::ACK) {
            leg.acked = segment.ack;
            if (direction == Direction::Reply && syn) || answered {
                leg.confirmed = 1;
            }
            if syn {
                // The SYN that this answers may have been only counted, as a doubt.
                self.leg(direction.opposite()).sent = segment.ack;
            }
        }
        true
    }
}
