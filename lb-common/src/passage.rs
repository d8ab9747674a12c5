//! A connection to a Service's endpoint that this node does not translate: one that kube-proxy does,
//! one of the node's own sockets, or one to the endpoint's own address.

use bytemuck::{Pod, Zeroable};

use crate::{
    Account, Addr, Direction, InStack, Leg, Port, Protocol, SECOND, Segment, Side, TcpFlags, Tuple,
    Turns, code,
};

code! {
    /// What this node is to a passage. Only the client's node counts it.
    Role {
        /// The backend is here, and the client is not.
        SERVER = 0 "server",
        /// The client is a pod here, or has arrived at one of this node's frontends.
        FORWARDER = 1 "forwarder",
        /// The client is a socket of the node.
        CLIENT = 2 "client",
    }
}

/// Nothing depends on it but the counts and the shortcut, so it can be made in mid-stream, and can be done without.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Passage {
    /// When its last packet came.
    pub heard_at: u64,
    /// What it is counted under.
    pub account: Account,
    /// From the client.
    pub request: Leg,
    /// From the backend.
    pub reply: Leg,
    /// The bytes in each direction that wait until the backend is known.
    pub unplaced: [u32; 2],
    /// The [`Self::period`] in which the account was last looked up.
    pub reviewed_in: u32,
    /// What this node is to it.
    pub role: Role,
    /// Nonzero if the client is the destination in its [`Self::key`].
    pub is_swapped: u8,
    /// Nonzero if the client has addressed a frontend, which another proxy translates.
    pub is_proxied: u8,
    /// Nonzero once the account says where the backend is.
    pub is_placed: u8,
    /// Nonzero until it has been counted as a connection, if its beginning was seen.
    pub is_new: u8,
    /// Nonzero if both ends are endpoints and nothing says which began. Each node then counts
    /// what its own end sends.
    pub is_mutual: u8,
    /// Nonzero once a request has come out of the stack.
    pub has_left: u8,
    /// Nonzero after a reset: one if the client sent it, and two if the backend did.
    pub reset: u8,
    /// For each direction, the last packet that was handed to the stack.
    pub in_stack: [InStack; 2],
    /// For UDP.
    pub turns: Turns,
    /// Nonzero once it has had a lease, so that conntrack may not have seen all of it.
    pub has_gaps: u8,
}

#[inline]
const fn rank(Addr([a, b, c, d]): &Addr, port: Port) -> u64 {
    (port.0 as u64) << 32 | (*a ^ *b ^ *c ^ *d) as u64
}

impl Passage {
    /// How many a node keeps.
    pub const MOST: u32 = 65_536;

    /// The key for both directions at both hooks, and whether it has the tuple's ends swapped.
    #[inline]
    pub const fn key(tuple: &Tuple) -> (Tuple, bool) {
        if rank(&tuple.src, tuple.src_port) > rank(&tuple.dst, tuple.dst_port) {
            (tuple.reversed(Side::INGRESS), true)
        } else {
            (
                Tuple::new(&tuple.source(), &tuple.destination(), tuple.protocol, Side::INGRESS),
                false,
            )
        }
    }

    /// The number of about a second, which is never zero.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "it lasts for 146 years")]
    pub const fn period(now: u64) -> u32 {
        (now >> 30) as u32 + 1
    }

    /// The direction of a packet whose key [`Self::key`] has swapped, or has not.
    #[inline]
    pub const fn direction(&self, is_swapped: bool) -> Direction {
        if is_swapped == (self.is_swapped != 0) { Direction::Request } else { Direction::Reply }
    }

    /// One direction.
    #[inline]
    pub const fn leg(&mut self, direction: Direction) -> &mut Leg {
        match direction {
            Direction::Request => &mut self.request,
            Direction::Reply => &mut self.reply,
        }
    }

    /// Whether this node counts one direction.
    #[inline]
    pub fn counts(&self, direction: Direction) -> bool {
        self.role != Role::SERVER && (direction == Direction::Request || self.is_mutual == 0)
    }

    /// Whether a packet on the stack path is counted at this hook, which is the one nearest to the client.
    #[inline]
    pub fn counts_at(&self, side: Side, direction: Direction) -> bool {
        self.counts(direction)
            && (side == Side::INGRESS)
                == ((direction == Direction::Request) == (self.role == Role::FORWARDER))
    }

    /// Whether neither side has sent a FIN or a reset.
    #[inline]
    pub const fn is_open(&self) -> bool {
        self.reset | self.request.finished | self.reply.finished == 0
    }

    /// Whether conntrack can do without its packets.
    #[inline]
    pub fn is_in_mid_stream(&self, protocol: Protocol) -> bool {
        self.is_open() && (protocol == Protocol::UDP || self.request.confirmed != 0)
    }

    /// Takes note of an arriving packet, and returns whether its receiver has had all before it.
    #[inline]
    pub fn advance(&mut self, direction: Direction, segment: &Segment, protocol: Protocol) -> bool {
        if protocol == Protocol::UDP {
            self.turns.count(direction);
            return self.turns.are_taken();
        }
        let leg = self.leg(direction);
        let is_latest = leg.sent == 0 || segment.end.wrapping_sub(leg.sent).cast_signed() >= 0;
        if is_latest {
            leg.sent = segment.end;
        }
        leg.acked = segment.ack;
        is_latest && self.leg(direction.opposite()).acked == segment.seq
    }

    /// Whether both sides have sent a FIN, or one a reset.
    #[inline]
    pub const fn is_closed(&self) -> bool {
        self.reset | self.request.finished & self.reply.finished != 0
    }

    /// Takes note of a packet. Seeing the same one at both hooks does no harm.
    #[inline]
    pub fn observe(&mut self, direction: Direction, segment: &Segment, now: u64) {
        if segment.opens() && (self.is_closed() || self.reply.confirmed != 0) {
            (self.request, self.reply) = (Leg::default(), Leg::default());
            (self.reviewed_in, self.is_placed, self.is_new) = (0, 0, 1);
            (self.has_left, self.reset) = (0, 0);
        }
        self.heard_at = now;
        if segment.flags.contains(TcpFlags::RST) {
            self.reset = 1 + direction as u8;
        } else if direction == Direction::Reply || self.reply.confirmed != 0 {
            // Its supposed sender carries on, so the reset was another's.
            self.reset *= u8::from(self.reset != 1 + direction as u8);
            self.leg(direction).confirmed = 1;
        }
        if segment.flags.contains(TcpFlags::FIN) {
            self.leg(direction).finished = 1;
        }
    }

    /// Whether it can be forgotten. In a crowded table that is sooner.
    pub fn is_over(&self, protocol: Protocol, now: u64, is_crowded: bool) -> bool {
        let seconds = match protocol {
            _ if self.is_closed() => 1,
            _ if is_crowded => 2,
            // `lbctl rebalance` knows the node's own connections only by these.
            Protocol::TCP if self.request.confirmed != 0 && self.role == Role::CLIENT => 24 * 3600,
            Protocol::TCP if self.request.confirmed != 0 && self.role == Role::FORWARDER => 600,
            _ => 30,
        };
        now.saturating_sub(self.heard_at) > seconds * SECOND
    }
}
