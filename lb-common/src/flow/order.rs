//! What tells whether a packet that takes the shortcut could overtake an earlier one.

use bytemuck::{Pod, Zeroable};

use super::{Direction, Flow, Segment};
use crate::Protocol;

const TOP_BIT: u8 = 0x80;

/// The serial number of the last packet that was handed to the stack, and whether it is still in
/// there. If the stack drops it, the next one follows it in and takes its place.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct InStack(u8);

impl InStack {
    /// Returns the number for the packet to carry.
    #[inline]
    pub const fn enter(&mut self) -> u8 {
        let serial = self.0.wrapping_add(1) | TOP_BIT;
        self.0 = serial;
        serial
    }

    /// A packet has come out. One that has lost its number may be the last.
    #[inline]
    pub fn leave(&mut self, serial: Option<u8>) {
        if serial.is_none_or(|serial| serial == self.0) {
            self.0 &= !TOP_BIT;
        }
    }

    /// Whether the last packet has come out.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 & TOP_BIT == 0
    }
}

/// A count of packets between XDP and TC, where they cannot carry a number.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct PastXdp(u8);

impl PastXdp {
    /// XDP has passed a packet up.
    #[inline]
    pub const fn enter(&mut self) {
        if self.0 & !TOP_BIT != !TOP_BIT {
            self.0 += 1;
        }
    }

    /// TC has seen so many, which GRO may have made into one.
    #[inline]
    pub fn leave(&mut self, packets: u32) {
        if self.0 != 0 {
            let count = u32::from(self.0 & !TOP_BIT);
            self.0 =
                u8::try_from(packets).ok().filter(|_| packets < count).map_or(0, |it| self.0 - it);
        }
    }

    /// Called for each new lease. A count that has not been zero since the last is of lost packets.
    #[inline]
    pub const fn age(&mut self) {
        self.0 = if self.0 == 0 || self.0 & TOP_BIT != 0 { 0 } else { self.0 | TOP_BIT };
    }

    /// Whether TC has seen them all.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// How the two sides of a UDP exchange have been taking turns. A flow keeps it as its `streak`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Turns(u8);

const LAST_WAS_REPLY: u8 = 0x80;
const HAS_GONE_ON: u8 = 0x40;
/// So many datagrams in a row have each followed one from the other side.
const IN_TURN: u8 = 7;

impl Turns {
    /// Notes whose turn a datagram is.
    #[inline]
    pub const fn count(&mut self, direction: Direction) {
        let side = if matches!(direction, Direction::Reply) { LAST_WAS_REPLY } else { 0 };
        let (turns, has_changed) = (self.0 & IN_TURN, self.0 & LAST_WAS_REPLY != side);
        let turns = if has_changed { turns + (turns < IN_TURN) as u8 } else { 0 };
        self.0 = side | self.0 & HAS_GONE_ON | turns;
    }

    /// Whether each datagram has lately been answered before the next was sent.
    #[inline]
    pub const fn are_taken(self) -> bool {
        self.0 & IN_TURN == IN_TURN
    }
}

impl Flow {
    /// Notes whose turn a UDP datagram is. Unlike [`Self::observe`], this is done once for each.
    #[inline]
    pub const fn count_turn(&mut self, direction: Direction) {
        let mut turns = Turns(self.streak);
        turns.count(direction);
        let goes_on = matches!(direction, Direction::Request) && self.reply.confirmed != 0;
        self.streak = turns.0 | if goes_on { HAS_GONE_ON } else { 0 };
    }

    /// Whether this is UDP whose client has had an answer, and has sent nothing since the first.
    #[inline]
    pub fn is_single_exchange(&self) -> bool {
        self.protocol == Protocol::UDP
            && self.reply.confirmed != 0
            && self.streak & HAS_GONE_ON == 0
    }

    /// Whether the receiver has had all that came before this packet, which has been observed. TCP
    /// has then acknowledged it. UDP shows it by answering each datagram before the next is sent.
    #[inline]
    pub fn has_delivered_all_before(&mut self, direction: Direction, segment: &Segment) -> bool {
        if self.protocol == Protocol::UDP {
            return Turns(self.streak).are_taken();
        }
        self.leg(direction.opposite()).acked == segment.seq
            && self.leg(direction).sent == segment.end
    }
}
