//! The flow cache. It has one entry for each direction of each connection, keyed by the tuple with
//! which that direction's packets arrive. The same entry sees the other direction's packets leave.

mod order;
mod tcp;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

pub use self::{
    order::{InStack, PastXdp, Turns},
    tcp::{Credence, Segment, Sequence, TcpFlags},
};
use crate::{
    Addr, Awaited, Domain, Endpoint, EventKind, PeerId, Place, Protocol, Route, SECOND,
    ServiceBackend, ServiceId, Tag, Tally, Tuple, UsageKey, code,
};

/// A live backend answers a SYN with an acknowledgement, but Linux does so only twice a second.
const SYN_INTERVAL: u64 = 3 * SECOND / 4;
/// Conntrack's default for unanswered UDP.
const UDP_SILENCE: u64 = 30 * SECOND;

/// Which way a packet travels in its connection.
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

code! {
    /// Whose packets arrive with an entry's key. Each connection is counted by one of its entries.
    Role {
        /// That is not known yet.
        UNKNOWN = 0 "unknown",
        /// The client's. This entry counts the connection.
        CLIENT = 1 "client",
        /// The backend's. This entry counts only what it forwards on the fast path.
        BACKEND = 2 "backend",
        /// The backend's, for a client whose packets arrive by no hook, such as a socket of the
        /// node. This entry counts the connection.
        BACKEND_ONLY = 3 "backend_only",
    }
}

code! {
    /// How the fast path reaches the next hop.
    Transmit {
        /// On the device, from TC.
        DEVICE = 0 "device",
        /// Straight to the pod at the other end of the veth.
        PEER = 1 "peer",
        /// On the device, from TC or XDP.
        WIRE = 2 "wire",
        /// On the pod's veth, behind earlier packets that may still be queued there.
        PEER_QUEUE = 3 "peer_queue",
        /// On a device that has no link header.
        BARE = 4 "bare",
        /// The same, where the device takes its peer from the route.
        ROUTED = 5 "routed",
        /// By the stack. The ingress hook only counts, and leaves the egress hook nothing to do.
        STACK = 6 "stack",
    }
}

/// How the stack has last sent a direction's packets on. The fast path repeats that until it lapses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Lease {
    /// When it lapses.
    pub until: u64,
    /// The device that they left by.
    pub device: u32,
    /// The firewall mark that they left with.
    pub mark: u32,
    /// The destination and source MAC addresses that they left with.
    pub macs: [u32; 3],
    /// The largest packet, or segment of a GSO packet, that the stack has passed during the lease.
    pub largest: u16,
    /// What the stack took off the TTL: one if it routed, and zero if it bridged.
    pub ttl_cost: u8,
    /// How to reach `device`.
    pub transmit: Transmit,
}

impl Lease {
    /// How long the firewall, the routes and the neighbours go unasked.
    pub const TERM: u64 = SECOND;
    /// That of one which only counts. A real one has to wait for it to lapse.
    pub const COUNTING_TERM: u64 = SECOND / 10;
}

/// How far a connection has come. Each fact has a byte of its own, as two CPUs may write at once.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Progress {
    /// Nonzero once a request has come out of the stack.
    pub has_left: u8,
    /// Nonzero once the backend has been heard from.
    pub is_answered: u8,
    /// Nonzero once the client has sent a FIN.
    pub client_finished: u8,
    /// Nonzero once the backend has.
    pub backend_finished: u8,
    /// One after a reset by the client, and two after one by the backend.
    pub reset: u8,
    /// How many SYNs the client has sent since the answered connection was last heard from.
    pub syns: u8,
}

impl Progress {
    /// Whether neither side has sent a FIN or a reset.
    #[inline]
    pub const fn is_open(&self) -> bool {
        self.reset | self.client_finished | self.backend_finished == 0
    }

    /// Whether both sides have sent a FIN, or one a reset.
    #[inline]
    pub const fn is_closed(&self) -> bool {
        self.reset | self.client_finished & self.backend_finished != 0
    }
}

/// One direction of a connection. Conntrack has the connection itself, so an entry can be made in
/// mid-stream.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Entry {
    /// Odd while a CPU changes `key`, `translated` or `lease`.
    pub version: u32,
    /// The epoch in which it was last compared with conntrack. Another epoch revokes its lease.
    pub epoch: u32,
    /// The tuple with which its packets arrive.
    pub key: Tuple,
    /// When a packet last came.
    pub heard_at: u64,
    /// The device that they arrive on.
    pub arrives_on: u32,
    /// The TTL of the last one that was handed to the stack.
    pub ttl: u8,
    /// Its traffic class.
    pub class: u8,
    /// Whether the stack still has it.
    pub in_stack: InStack,
    /// The packets that XDP has passed up, and TC has not yet seen.
    pub past_xdp: PastXdp,
    /// Their way out.
    pub lease: Lease,
    /// The tuple with which they leave.
    pub translated: Tuple,
    /// For TCP.
    pub sequence: Sequence,
    /// For UDP.
    pub turns: Turns,
    /// Whose packets they are.
    pub role: Role,
    /// The bytes that this entry has counted, or holds until it knows what they count for.
    pub bytes: u64,
    /// The Service that it counts for.
    pub service: ServiceId,
    /// Where the backend is.
    pub place: Place,
    /// Nonzero once `service` and `place` are known.
    pub is_attributed: u8,
    /// Nonzero if the client is on this node, and so has a row of its own in the traffic stats.
    pub is_local_client: u8,
    /// Nonzero if the destination is translated.
    pub is_dnat: u8,
    /// Nonzero if conntrack had an entry with this key at the last look.
    pub is_tracked: u8,
    /// When the connection began, or was first seen.
    pub opened_at: u64,
    /// When it is next compared with conntrack.
    pub review_at: u64,
    /// The backend that was picked for it here.
    pub tag: Tag,
    /// What that backend may fail with.
    pub domain: Domain,
    /// Nonzero if an earlier backend has left the client's SYN unanswered.
    pub has_failed_over: u8,
    /// Nonzero if its beginning was seen, and has not been counted yet.
    pub is_new: u8,
    /// Both directions' progress.
    pub progress: Progress,
    /// Nonzero once either direction has had a lease, so that conntrack may have missed packets.
    pub has_gaps: u8,
    /// Nonzero if its beginning was seen, so that `bytes` and `opened_at` are whole.
    pub is_whole: u8,
    /// What a local client reaches, if that is no Service, or else where the client is.
    pub peer: PeerId,
    /// Nonzero if its requests leave by a pod's link.
    pub stays_on_node: u8,
    /// Where it is counted while it is open.
    pub tally: Tally,
    /// Nonzero while its packets are timed. In a sample, so many more segments of the request are.
    pub timed: u8,
    /// What that waits for.
    pub awaited: Awaited,
    /// Since when, in microseconds.
    pub asked_at: u32,
    /// Where that request ends. For UDP, how far the replies had come at the last review.
    pub asked_up_to: u32,
}

/// The two places that an entry can have.
pub type Bucket = [Entry; 2];

impl Entry {
    /// The index of a key's bucket, among so many.
    #[inline]
    pub fn bucket(key: &Tuple, buckets: u32) -> u32 {
        let [a, b, c, d, rest]: &[u64; 5] = bytemuck::cast_ref(key);
        let addresses = (a ^ b).rotate_left(32) ^ c ^ d;
        let mixed = addresses.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32) ^ rest;
        let hash = mixed.wrapping_mul(0xd6e8_feb8_6659_fd93) >> 32;
        ((hash * u64::from(buckets)) >> 32) as u32
    }

    /// The direction of the packets that arrive with its key.
    #[inline]
    pub fn direction(&self) -> Direction {
        if self.role == Role::CLIENT { Direction::Request } else { Direction::Reply }
    }

    /// Whether it is the entry that counts its connection on the stack path.
    #[inline]
    pub fn is_counting(&self) -> bool {
        matches!(self.role, Role::CLIENT | Role::BACKEND_ONLY)
    }

    /// The client, as it knows itself.
    #[inline]
    pub fn client(&self) -> Endpoint {
        if self.role == Role::CLIENT { self.key.source() } else { self.translated.destination() }
    }

    /// What the client has addressed.
    #[inline]
    pub fn frontend(&self) -> Endpoint {
        if self.role == Role::CLIENT { self.key.destination() } else { self.translated.source() }
    }

    /// What answers the client.
    #[inline]
    pub fn backend(&self) -> Endpoint {
        if self.role == Role::CLIENT { self.translated.destination() } else { self.key.source() }
    }

    /// What its backend's health and load are counted under.
    #[inline]
    pub fn service_backend(&self) -> ServiceBackend {
        ServiceBackend::new(self.service, self.backend())
    }

    /// The link of a local client, or zero.
    #[inline]
    fn client_link(&self) -> u32 {
        if self.role == Role::CLIENT { self.arrives_on } else { self.lease.device }
    }

    /// What its Service's bytes are counted under.
    #[inline]
    pub fn service_key(&self) -> UsageKey {
        if self.is_local_client == 0 {
            return UsageKey::of_service(self.service, self.place, Addr::default(), 0);
        }
        UsageKey::of_service(self.service, self.place, self.client().addr, self.client_link())
    }

    /// What the bytes that it exchanges with its peer are counted under.
    #[inline]
    pub fn peer_key(&self) -> UsageKey {
        if self.is_local_client == 0 {
            let is_by_pod = self.peer.has(PeerId::BY_POD);
            let local = if is_by_pod { self.backend().addr } else { Addr::default() };
            return UsageKey::of_peer(self.peer, Route::INBOUND, local, 0);
        }
        UsageKey::of_peer(self.peer, Route::OUTBOUND, self.client().addr, self.client_link())
    }

    /// How long ago a packet last came.
    #[inline]
    pub const fn silence(&self, now: u64) -> u64 {
        now.saturating_sub(self.heard_at)
    }

    /// Whether it holds what conntrack cannot give back: the sequence numbers that tell a real reset
    /// from a forged one, or a Service connection's age and bytes.
    #[inline]
    pub fn is_worth_a_record(&self) -> bool {
        self.key.protocol == Protocol::TCP
            && self.progress.is_answered & self.is_tracked != 0
            && !self.progress.is_closed()
            && (self.has_gaps != 0 || self.service != ServiceId::NONE)
    }

    /// Of two entries, the one with less of this makes way. One with a lease never does.
    #[inline]
    pub const fn worth(&self, now: u64) -> u64 {
        if self.lease.until > now {
            u64::MAX
        } else if self.progress.client_finished & self.progress.backend_finished != 0 {
            0
        } else {
            self.heard_at
        }
    }

    /// Whether a packet that could open a connection does so, given that conntrack has none. It may
    /// instead follow one that the firewall has dropped, or that is in a zone which we do not see.
    #[inline]
    pub fn is_superseded_by(&self, segment: &Segment, now: u64) -> bool {
        self.role == Role::UNKNOWN
            || self.is_tracked != 0
            || self.silence(now) > UDP_SILENCE
            || segment.opens() && !self.is_retried_by(segment)
    }

    /// Whether a segment is the connection's first SYN again, which has had no answer.
    #[inline]
    pub fn is_retried_by(&self, segment: &Segment) -> bool {
        segment.opens() && self.is_opening() && segment.end == self.sequence.sent
    }

    /// Whether its connection waits for the backend's first answer.
    #[inline]
    pub fn is_opening(&self) -> bool {
        self.role != Role::UNKNOWN && self.progress.is_answered | self.progress.reset == 0
    }

    /// Whether the client keeps sending SYNs, and neither side anything else. A backend that still
    /// had the connection would have said so.
    #[inline]
    pub const fn is_abandoned(&self, now: u64) -> bool {
        self.silence(now) >= SYN_INTERVAL
            && (self.progress.is_answered == 0 || self.progress.syns >= 2)
    }

    /// Takes note of a packet on the stack path, and returns the step that it is in its connection's
    /// life. A reset that is not believed must not be shown here.
    #[inline]
    pub fn observe(
        &mut self,
        direction: Direction,
        segment: &Segment,
        now: u64,
    ) -> Option<EventKind> {
        if !segment.is_ordinary() {
            self.lease.until = 0;
        }
        let (was_answered, was_closed) = (self.progress.is_answered, self.progress.is_closed());
        if segment.opens() && was_answered != 0 {
            if self.progress.syns == 0 || self.silence(now) >= SYN_INTERVAL {
                (self.progress.syns, self.heard_at) = (self.progress.syns.saturating_add(1), now);
            }
            return None;
        }
        let (progress, sender) = (&mut self.progress, 1 + direction as u8);
        (self.heard_at, progress.syns) = (now, 0);
        if segment.flags.contains(TcpFlags::RST) {
            progress.reset = sender;
        } else {
            // Its supposed sender carries on, so the reset was another's.
            progress.reset *= u8::from(progress.reset != sender);
            let is_last = u8::from(segment.flags.contains(TcpFlags::FIN));
            if direction == Direction::Reply {
                progress.is_answered = 1;
                progress.backend_finished |= is_last;
            } else {
                progress.client_finished |= is_last;
            }
        }
        if progress.is_closed() && !was_closed {
            Some(EventKind::CLOSED)
        } else {
            (progress.is_answered != was_answered).then_some(EventKind::ANSWERED)
        }
    }
}
