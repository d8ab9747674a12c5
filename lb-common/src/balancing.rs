//! How a Service's backends are picked, and what they have done.

use bytemuck::{Pod, Zeroable};

use crate::{Addr, Endpoint, ServiceId, code, flags};

code! {
    /// How a new connection's backend is picked from a set.
    Algorithm {
        /// By the shares.
        RANDOM = 0 "random",
        /// By the shares, which the agent sets by how the backends respond.
        ADAPTIVE = 1 "adaptive",
        /// Of a few that are drawn, the one with the fewest open connections for its share.
        LEAST_CONNECTIONS = 2 "least-connections",
        /// By the client's address.
        SOURCE_HASH = 3 "source-hash",
    }
}

impl Algorithm {
    /// Each of them.
    pub const ALL: [Self; 4] =
        [Self::RANDOM, Self::ADAPTIVE, Self::LEAST_CONNECTIONS, Self::SOURCE_HASH];
}

flags! {
    /// Why a backend has another share than hints, `zonelb/prefer` and the cap would give it.
    Weighting: u16 {
        /// Those would give it none. It gets probes, and what outliers lose.
        const SPARE = 1;
        /// It is an outlier.
        const AVOIDED = 1 << 1;
        /// It is in its slow start.
        const WARMING = 1 << 2;
    }
}

/// A client goes to the backend for which this is greatest (rendezvous hashing), so no other
/// backend's coming or going moves it. All nodes and releases must agree on it.
#[inline]
pub const fn rendezvous(client: &Addr, backend: &Endpoint) -> u64 {
    #[inline]
    const fn mix(sum: u64, high: u32, low: u32) -> u64 {
        let mixed = (sum ^ ((high as u64) << 32 | low as u64)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29).wrapping_mul(0xd6e8_feb8_6659_fd93).rotate_left(32)
    }
    let (from, to) = (client.0, backend.addr.0);
    let sum = mix(mix(0, from[0], from[1]), from[2], from[3]);
    // The port has no say, so that all of a Service's ports lead to the same pod.
    mix(mix(mix(sum, to[0], to[1]), to[2], to[3]), 0, 0)
}

/// What a [`rendezvous`] hash is worth to a backend of this weight. Each backend then wins its share of
/// the clients, and a change of one weight moves clients only to that backend or from it.
#[inline]
pub const fn weighted(hash: u64, weight: u16) -> u64 {
    const ONE: u64 = 1 << 32;
    const LN_2: u64 = 0xb172_17f8;
    // It is the weight over minus the logarithm of the hash, taken as a fraction.
    let fraction = hash >> 32 | 1;
    let halvings = (fraction.leading_zeros() - 32) as u64;
    let rest = fraction << halvings;
    let logarithm = halvings * LN_2 + ((ONE - rest) << 32) / (ONE + rest) * 2;
    (((weight as u64 + 1) << 47) - 1) / (logarithm / 16 + 1)
}

/// One backend of a Service.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct ServiceBackend {
    /// The Service.
    pub service: ServiceId,
    /// The backend.
    pub endpoint: Endpoint,
    pad: u32,
}

impl ServiceBackend {
    /// Pairs them.
    #[inline]
    pub const fn new(service: ServiceId, endpoint: Endpoint) -> Self {
        Self { service, endpoint, pad: 0 }
    }
}

/// What this node's clients have seen of a backend over TCP. The counts wrap around.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Vitals {
    /// Connections that were opened.
    pub syns: u32,
    /// Those that it has accepted.
    pub accepted: u32,
    /// Times that a client has sent data after the backend had.
    pub requests: u32,
    /// Times that it has then sent data.
    pub replies: u32,
    /// The sum of the [`Self::logarithm`] of each reply's delay.
    pub logarithms: u32,
    /// Connections that it has refused, or has ended before it had sent any data.
    pub failed: u32,
    /// Requests that needed no reply, such as a goodbye.
    pub ended: u32,
    /// Requests, and SYNs that were accepted in the end, which a client had to send again.
    pub retransmitted: u32,
    /// It is no count: one if the backend was last drawn as a [`Weighting::SPARE`].
    pub is_spare: u16,
    /// Nor is this: one if its Service is adaptive and has no affinity, so that any client may draw it.
    pub is_drawn: u16,
}

impl Vitals {
    /// What a [`Self::logarithm`] grows by when the delay doubles.
    pub const STEPS: u32 = 16;

    /// Of a delay in microseconds. It is linear between powers of two.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "it is less than a step")]
    pub const fn logarithm(microseconds: u32) -> u32 {
        let whole = (microseconds | 1).ilog2();
        let steps = ((microseconds as u64 | 1) * Self::STEPS as u64) >> whole;
        whole * Self::STEPS + (steps & (Self::STEPS as u64 - 1)) as u32
    }

    /// What has been counted after `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let [now, before]: [[u32; 9]; 2] = [*self, *earlier].map(bytemuck::cast);
        bytemuck::cast::<[u32; 9], _>(core::array::from_fn(|at| now[at].wrapping_sub(before[at])))
    }
}

code! {
    /// What a connection that is timed is waiting for.
    Awaited {
        /// The client's next request.
        NOTHING = 0 "nothing",
        /// The answer to its SYN.
        SYN_ACK = 1 "syn_ack",
        /// The first data of either side.
        FIRST_DATA = 2 "first_data",
        /// The reply to its first request.
        FIRST_REPLY = 3 "first_reply",
        /// The reply to a later one.
        REPLY = 4 "reply",
    }
}

impl Awaited {
    /// Whether a request is outstanding.
    #[inline]
    pub const fn is_reply(self) -> bool {
        self.0 >= Self::FIRST_REPLY.0
    }
}

code! {
    /// Where a connection is counted while it is open.
    Tally {
        /// Nowhere.
        NONE = 0 "none",
        /// In its backend's load, for [`Algorithm::LEAST_CONNECTIONS`].
        LOAD = 1 "load",
        /// Against its backend's vacancies, which `rebalance --even` has left.
        VACANCY = 2 "vacancy",
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, SocketAddr};

    use super::*;

    #[test]
    fn the_hash_spreads_neighbouring_addresses_evenly_and_never_changes() {
        let backends = [3, 4, 5].map(|it| Endpoint::from(SocketAddr::from(([10, 244, 1, it], 80))));
        let mut counts = [0; 3];
        for [high, low] in (0..3000_u16).map(u16::to_be_bytes) {
            let client = Addr::from(IpAddr::from([10, 0, high, low]));
            counts[(0..3).max_by_key(|it| rendezvous(&client, &backends[*it])).unwrap()] += 1;
        }
        assert_eq!(counts, [990, 963, 1047]);
    }

    #[test]
    fn a_weight_moves_clients_only_to_its_own_backend_and_in_proportion() {
        let winner = |client: u32, weights: [u16; 4]| {
            let score = |it: &u8| {
                let backend = SocketAddr::from(([10, 244, 1, *it], 80)).into();
                weighted(rendezvous(&Addr::v4(client), &backend), weights[usize::from(*it)])
            };
            (0..4).max_by_key(score).unwrap()
        };
        let mut light = 0;
        for client in 0..31_000 {
            let [warming, warm] =
                [[6553, u16::MAX, u16::MAX, u16::MAX], [0; 4]].map(|it| winner(client, it));
            assert!(warming == warm || warm == 0, "{client}");
            light += u32::from(warming == 0);
        }
        assert!((900..1100).contains(&light), "{light}");
    }

    #[test]
    fn a_logarithm_is_within_a_tenth_of_the_delay() {
        for delay in [20, 999, 1024, 50_000, 2_000_000, u32::MAX] {
            let read = (f64::from(Vitals::logarithm(delay)) / f64::from(Vitals::STEPS)).exp2();
            assert!((0.9..=1.01).contains(&(read / f64::from(delay))), "{read} for {delay}");
        }
    }
}
