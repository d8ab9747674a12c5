//! A translated connection, and its tuples at each hook.

mod life;
mod order;
mod room;

use bytemuck::{Pod, Zeroable};

pub use self::{
    life::{FlowState, Timeouts},
    order::{InStack, PastXdp, Turns},
    room::{Share, Shares, Worth},
};
use crate::{
    Addr, Client, Domain, Endpoint, Locality, Port, PortId, Protocol, ServiceId, Side, Tuple, code,
    flags,
};

/// Which way a packet travels in its flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client.
    Request,
    /// From the backend.
    Reply,
}

impl Direction {
    /// The other way.
    #[inline]
    #[must_use]
    pub const fn opposite(self) -> Self {
        match self {
            Self::Request => Self::Reply,
            Self::Reply => Self::Request,
        }
    }
}

/// The key of a [`Flow`]: a random number that also says which of the two tables holds it.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowId(u64);

const OUTSIDE_BIT: u64 = 1;
const REPLY_BIT: u64 = 2;

impl FlowId {
    /// An id made from a random number.
    #[inline]
    pub const fn new(random: u64, outside: bool) -> Self {
        Self(random & !(OUTSIDE_BIT | REPLY_BIT) | outside as u64)
    }

    /// The id of one of a table's [`Self::slots`].
    #[inline]
    pub const fn in_slot(slot: u32, outside: bool) -> Self {
        Self::new((slot as u64 + 1) << 32, outside)
    }

    /// How many ids the flows of a table draw from. They are so few that trying some at random
    /// samples the table, which a hash map has no other way to do, and so many that half are free.
    #[inline]
    pub const fn slots(capacity: u32) -> u32 {
        2 * capacity
    }

    /// Whether the flow comes out of the budget for outside traffic.
    #[inline]
    pub const fn is_outside(self) -> bool {
        self.0 & OUTSIDE_BIT != 0
    }

    /// Random bits that belong to this flow.
    #[inline]
    pub const fn seed(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// A value of the flow index: the flow that a tuple belongs to, and in which direction.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowRef(u64);

impl FlowRef {
    /// Points at one direction of a flow.
    #[inline]
    pub const fn new(id: FlowId, direction: Direction) -> Self {
        match direction {
            Direction::Request => Self(id.0),
            Direction::Reply => Self(id.0 | REPLY_BIT),
        }
    }

    /// The flow.
    #[inline]
    pub const fn id(self) -> FlowId {
        FlowId(self.0 & !REPLY_BIT)
    }

    /// The direction.
    #[inline]
    pub const fn direction(self) -> Direction {
        if self.0 & REPLY_BIT == 0 { Direction::Request } else { Direction::Reply }
    }
}

flags! {
    /// The TCP flags that move a flow's state. SCTP chunks are mapped onto them.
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

/// What a packet's transport header says about its connection. All zeros for UDP.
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
}

code! {
    /// How a shortcut reaches the next hop.
    Hop {
        /// Transmit on the device, from TC.
        DEVICE = 0 "device",
        /// Hand the packet to the pod at the other end of the veth.
        PEER = 1 "peer",
        /// Transmit on the device, from TC or XDP.
        WIRE = 2 "wire",
        /// Transmit on the pod's veth, behind earlier packets that may still be queued there.
        PEER_QUEUE = 3 "peer_queue",
        /// Transmit on a device that has no link header.
        BARE = 4 "bare",
        /// The same, where the device takes its peer from the route.
        ROUTED = 5 "routed",
    }
}

/// One direction of a flow. Each fact has a field of its own, because two CPUs may write at once.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Leg {
    /// When the shortcut lapses.
    pub lease_until: u64,
    /// The highest sequence number sent.
    pub sent: u32,
    /// The last acknowledgement sent.
    pub acked: u32,
    /// The device that packets arrive on.
    pub arrives_on: u32,
    /// The device that the stack sent them out of.
    pub leaves_on: u32,
    /// The firewall mark that they left with.
    pub mark: u32,
    /// The destination and source MAC addresses that they left with.
    pub macs: [u32; 3],
    /// The largest packet, or segment of a GSO packet, that the stack has passed in this lease.
    pub largest: u16,
    /// The TTL of the last packet handed to the stack.
    pub ttl: u8,
    /// Its traffic class.
    pub class: u8,
    /// What the stack took off the TTL: one if it routed, zero if it bridged.
    pub ttl_cost: u8,
    /// How to reach `leaves_on`.
    pub hop: Hop,
    /// Nonzero once this side has taken part: the backend by answering, the client by
    /// acknowledging that answer, or for UDP by still sending two seconds in.
    pub confirmed: u8,
    /// Nonzero once this side has sent a FIN.
    pub finished: u8,
}

/// One translated connection. It holds addresses, not ids, so the Service tables can change under it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Flow {
    /// When the flow is over, unless a packet comes first. An expired flow never revives.
    pub expires_at: u64,
    /// When it began.
    pub opened_at: u64,
    /// Its key.
    pub id: FlowId,
    /// Its Service port, or none for other traffic whose source port had to change.
    pub port: PortId,
    /// The Service that it is counted for.
    pub service: ServiceId,
    /// From the client.
    pub request: Leg,
    /// From the backend.
    pub reply: Leg,
    /// The client, as it knows itself.
    pub client: Endpoint,
    /// What the client connected to.
    pub frontend: Endpoint,
    /// The backend.
    pub backend: Endpoint,
    /// The client, as the backend knows it. Valid once `has_source` is set.
    pub source: Endpoint,
    /// The settings' generation at which a UDP flow last checked its backend. Other flows keep
    /// their [`Self::volume`] here.
    pub generation: u32,
    /// The client's port inside the node's stack: its own, unless that clashed with another flow.
    pub stack_port: Port,
    /// The transport protocol.
    pub protocol: Protocol,
    /// Where the backend is.
    pub locality: Locality,
    /// Nonzero if the source is to be translated.
    pub masquerade: u8,
    /// Nonzero once a request has left the node and `source` is settled.
    pub has_source: u8,
    /// Nonzero after a plausible reset: one if the client sent it, and two if the backend did.
    pub reset: u8,
    /// Nonzero once any FIN or reset, or the loss of a UDP backend, has sent the flow back to the
    /// stack path for good.
    pub stack_only: u8,
    /// What the backend may fail with.
    pub domain: Domain,
    /// Nonzero if an earlier backend has left the client's SYN unanswered.
    pub failed_over: u8,
    /// Nonzero if the node or an ipvlan pod sent the request past every socket hook. Such a request
    /// is turned round at egress, and crosses the stack as if the frontend's address had sent it.
    pub turned: u8,
    /// Nonzero if such a request gets the client's address back as it leaves.
    pub keeps_address: u8,
    /// For TCP, how many SYNs have gone unanswered since the connection was last heard from. For
    /// UDP, how the two sides have been taking turns.
    pub streak: u8,
    /// Where in the backend's rotation of source ports the search for one begins.
    pub first_port: u16,
    /// The share that it counts against, while it is a pod's established flow.
    pub share: Share,
    /// When its last packet came, in a coarse unit that wraps. Zero if layout 1's first release
    /// made the flow, and no packet has come since.
    pub heard_at: u32,
    /// For each direction, the last packet that was handed to the stack.
    pub in_stack: [InStack; 2],
    /// For each direction, the packets that XDP has passed up and TC has not yet seen.
    pub past_xdp: [PastXdp; 2],
}

impl Flow {
    /// One direction of the flow.
    #[inline]
    pub const fn leg(&mut self, direction: Direction) -> &mut Leg {
        match direction {
            Direction::Request => &mut self.request,
            Direction::Reply => &mut self.reply,
        }
    }

    /// Who the client is, as far as the choice between the Local and the Cluster set goes.
    #[inline]
    pub const fn origin(&self) -> Client {
        if self.id.is_outside() { Client::Outside } else { Client::Pod }
    }

    /// The client as the node's stack, and so its firewall, knows it.
    #[inline]
    pub const fn stack_client(&self) -> Endpoint {
        // The stack takes no packet from one of its own addresses for forwarding.
        let poses_as = if self.turned == 0 { &self.client } else { &self.frontend };
        Endpoint::new(poses_as.addr, self.stack_port)
    }

    /// The tuple with which packets reach the hook on `side`.
    #[inline]
    pub fn before(&self, side: Side, direction: Direction) -> Tuple {
        let protocol = self.protocol;
        match (side, direction) {
            (Side::INGRESS, Direction::Request) => {
                Tuple::new(&self.client, &self.frontend, protocol, side)
            }
            (Side::INGRESS, Direction::Reply) => {
                Tuple::new(&self.backend, &self.source, protocol, side)
            }
            (_, Direction::Request) => {
                Tuple::new(&self.stack_client(), &self.backend, protocol, side)
            }
            (_, Direction::Reply) => {
                Tuple::new(&self.backend, &self.stack_client(), protocol, side)
            }
        }
    }

    /// The tuple with which packets leave the hook on `side`: the mirror image of how packets in
    /// the other direction reach the other hook.
    #[inline]
    pub fn after(&self, side: Side, direction: Direction) -> Tuple {
        let other = if side == Side::INGRESS { Side::EGRESS } else { Side::INGRESS };
        self.before(other, direction.opposite()).reversed(side)
    }

    /// Whether [`Self::before`] is this tuple, on the tuple's side.
    #[inline(always)]
    #[expect(clippy::inline_always, reason = "every packet asks, and a BPF call is dear")]
    #[expect(clippy::needless_bitwise_bool, reason = "each branch doubles the verifier's work")]
    pub fn has_tuple(&self, tuple: &Tuple, direction: Direction) -> bool {
        let is_between = |src: (&Addr, Port), dst: (&Addr, Port)| {
            (src.1 == tuple.src_port)
                & (dst.1 == tuple.dst_port)
                & (*src.0 == tuple.src)
                & (*dst.0 == tuple.dst)
        };
        let (client, frontend, backend) = (&self.client, &self.frontend, &self.backend);
        let backend = (&backend.addr, backend.port);
        let inner = (if self.turned == 0 { &client.addr } else { &frontend.addr }, self.stack_port);
        self.protocol == tuple.protocol
            && match (tuple.side, direction) {
                (Side::INGRESS, Direction::Request) => {
                    is_between((&client.addr, client.port), (&frontend.addr, frontend.port))
                }
                (Side::INGRESS, Direction::Reply) => {
                    is_between(backend, (&self.source.addr, self.source.port))
                }
                (_, Direction::Request) => is_between(inner, backend),
                (_, Direction::Reply) => is_between(backend, inner),
            }
    }

    /// Whether this is UDP, and the Service tables have changed since it last checked its backend.
    #[inline]
    pub fn is_unchecked(&self, generation: u32) -> bool {
        self.protocol == Protocol::UDP && self.generation != generation
    }
}

/// The datagram that a fragment belongs to, at one hook.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FragmentKey {
    src: Addr,
    dst: Addr,
    id: u32,
    protocol: Protocol,
    side: Side,
    pad: u16,
}

impl FragmentKey {
    /// The key of the datagram with this identification. The tuple's ports play no part.
    #[inline]
    pub const fn new(tuple: &Tuple, id: u32) -> Self {
        let Tuple { src, dst, protocol, side, .. } = *tuple;
        Self { src, dst, id, protocol, side, pad: 0 }
    }
}

/// The addresses that a datagram's first fragment was given.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FragmentTarget {
    /// When the receiver will have given up on the datagram.
    pub expires_at: u64,
    /// The new source.
    pub src: Addr,
    /// The new destination.
    pub dst: Addr,
    /// The Service that its bytes count for at this hook.
    pub service: ServiceId,
    /// Where the backend is.
    pub locality: Locality,
    /// Nonzero if the client is on another host.
    pub is_outside: u8,
    /// What the backend may fail with, which for one in another zone is that zone.
    pub domain: Domain,
    /// Where the first fragment went from this hook.
    pub exit: Exit,
}

/// Where a packet goes from the egress hook. Any value but the constants is the index of another
/// device for it to leave by.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Exit(pub u32);

impl Exit {
    /// On, as the stack meant it to.
    pub const AHEAD: Self = Self(0);
    /// Back into the same device, for the ingress hook to translate.
    pub const TURN: Self = Self(u32::MAX);
    /// Back into the same device, translated, for the node itself.
    pub const HOME: Self = Self(u32::MAX - 1);
}

#[cfg(test)]
mod tests;
