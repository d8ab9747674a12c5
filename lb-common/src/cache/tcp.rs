//! Follows the sequence numbers of one direction of a TCP connection. Conntrack misses the packets
//! on the fast path, and so cannot tell a real reset from a forged one. These numbers can.

use bytemuck::{Pod, Zeroable};

use crate::flags;

/// A segment that begins further than this from what has been sent is not taken at its word.
const NEAR: u32 = 1 << 24;
/// A real reset is this far off at most, as after a loss.
const RESET_SLACK: u32 = 1 << 20;

flags! {
    /// The TCP flags that move a connection's state. SCTP chunks are mapped onto them.
    TcpFlags: u8 {
        /// No more data.
        const FIN = 1;
        /// Opens a connection.
        const SYN = 1 << 1;
        /// Aborts a connection.
        const RST = 1 << 2;
        /// Acknowledges.
        const ACK = 1 << 4;
    }
}

/// What a packet's transport header says about its connection. A datagram passes for an empty ACK.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    /// Its sequence number.
    pub seq: u32,
    /// The sequence number after it.
    pub end: u32,
    /// What it acknowledges.
    pub ack: u32,
    /// Its flags.
    pub flags: TcpFlags,
}

impl Segment {
    /// Whether it asks for a new connection.
    #[inline]
    pub fn opens(&self) -> bool {
        self.flags == TcpFlags::SYN
    }

    /// Whether it carries data.
    #[inline]
    pub fn has_data(&self) -> bool {
        self.end.wrapping_sub(self.seq)
            > u32::from(self.flags.intersects(TcpFlags::SYN | TcpFlags::FIN))
    }

    /// Whether it neither begins nor ends a connection.
    #[inline]
    pub const fn is_ordinary(&self) -> bool {
        self.flags.difference(TcpFlags::ACK).is_empty()
    }
}

/// How far a segment is believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credence {
    /// It is in step with its connection.
    Believed,
    /// It is not, and only its receiver can tell whether it is real.
    Doubted,
    /// It would end the connection, and no real one could have its sequence number.
    Forged,
}

/// What one side has sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Sequence {
    /// The sequence number after its last data.
    pub sent: u32,
    /// Its last acknowledgement.
    pub acked: u32,
    /// Nonzero once those are known.
    pub is_known: u8,
    /// Nonzero if its last segment was far from them.
    pub is_astray: u8,
    /// Nonzero if its last segment on the stack path had only data that it had sent before.
    pub is_retransmitting: u8,
    /// Nonzero if its last news was more than an acknowledgement.
    pub has_last_word: u8,
}

#[inline]
const fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}

/// Whether a number lies from `first` to `last`, or at most `slack` outside.
#[inline]
const fn is_within(number: u32, first: u32, last: u32, slack: u32) -> bool {
    let start = first.wrapping_sub(slack);
    number.wrapping_sub(start) <= last.wrapping_add(slack).wrapping_sub(start)
}

impl Sequence {
    /// Whether a segment is where this side's next could be.
    #[inline]
    pub const fn is_near(&self, segment: &Segment) -> bool {
        is_within(segment.seq, self.sent, self.sent, NEAR)
    }

    /// Whether a segment is believed whatever the other side has sent.
    #[inline]
    pub const fn is_in_step(&self, segment: &Segment) -> bool {
        !segment.flags.contains(TcpFlags::RST) && (self.is_known == 0 || self.is_near(segment))
    }

    /// Takes in a segment that is near.
    #[inline]
    pub const fn advance(&mut self, segment: &Segment) {
        // A keepalive, and the answer to one, say nothing new.
        self.has_last_word &= (segment.ack == self.acked) as u8;
        self.has_last_word |= (segment.end != segment.seq) as u8;
        if is_after(segment.end, self.sent) {
            self.sent = segment.end;
        }
        if segment.flags.contains(TcpFlags::ACK) {
            self.acked = segment.ack;
        }
    }

    /// Takes in any segment, given what the `other` side has sent.
    #[inline]
    pub fn follow(&mut self, segment: &Segment, other: &Self) -> Credence {
        let oldest = if other.is_known == 0 { self.sent } else { other.acked };
        if segment.flags.contains(TcpFlags::RST) {
            let oldest =
                if is_within(oldest, self.sent, self.sent, NEAR) { oldest } else { self.sent };
            let (first, last) =
                if is_after(oldest, self.sent) { (self.sent, oldest) } else { (oldest, self.sent) };
            return if self.is_known == 0 || is_within(segment.seq, first, last, 0) {
                Credence::Believed
            } else if is_within(segment.seq, first, last, RESET_SLACK) {
                Credence::Doubted
            } else {
                Credence::Forged
            };
        }
        if self.is_known != 0 && self.is_near(segment) {
            let has_data = segment.end != segment.seq;
            self.is_retransmitting = u8::from(has_data && !is_after(segment.end, self.sent));
        } else if self.is_known == 0
            || other.is_astray != 0
            || is_within(segment.seq, oldest, oldest, NEAR)
        {
            // Only the two ends together can show that the numbers have moved on unseen.
            (self.sent, self.is_known, self.is_retransmitting) = (segment.end, 1, 0);
        } else {
            self.is_astray = 1;
            let ends = segment.flags.contains(TcpFlags::FIN);
            return if ends { Credence::Forged } else { Credence::Doubted };
        }
        self.is_astray = 0;
        self.advance(segment);
        Credence::Believed
    }
}
