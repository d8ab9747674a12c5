//! What the table's sets hold for one frontend. Pure.
//!
//! A packet's priority is the table's only variable. It holds a backend's tag, or on the way to one:
//!
//! ```text
//! ASK --draws--> how to draw --the draw chain--> a position --draws--> a tag --backends--> a backend
//! ```

use lb_common::{
    Addr, Algorithm, Backend, Endpoint, Frontend, FrontendFlags, FrontendKey, FrontendKind,
    Membership, Protocol, Tag, rendezvous, weighted,
};
use lb_core::{
    model::Family,
    tables::{Served, shares},
};

use super::batch::{Element, Field};
use crate::kernel::netlink::octets;

/// In a priority, it selects the backends for outside clients under the external Local policy.
pub(super) const LOCAL: u32 = 1 << 23;
/// The first position.
pub(super) const POSITION: u32 = Tag::MAGIC;
/// The question how to draw a position.
pub(super) const ASK: u32 = Tag::MAGIC | 1 << 16;
/// The answer that it is so many random bits.
pub(super) const RANDOM: u32 = Tag::MAGIC | 2 << 16;
/// The answer that it is so many bits of the source's hash.
pub(super) const HASHED: u32 = Tag::MAGIC | 3 << 16;
pub(super) const MOST_RANDOM_BITS: u32 = 16;
/// Only even numbers of bits are hashed.
pub(super) const MOST_HASHED_BITS: u32 = 8;
const SOURCE_HASH_BITS: u32 = 6;

/// The table has the same sets and chains for each of these four kinds of frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Template {
    pub is_node_port: bool,
    pub family: Family,
}

impl Template {
    /// Addresses are matched before NodePorts.
    pub(super) const ALL: [Self; 4] = [
        Self { is_node_port: false, family: Family::V4 },
        Self { is_node_port: false, family: Family::V6 },
        Self { is_node_port: true, family: Family::V4 },
        Self { is_node_port: true, family: Family::V6 },
    ];

    pub(super) fn of(key: &FrontendKey) -> Self {
        Self { is_node_port: key.addr.is_unspecified(), family: Family::of(key.addr.into()) }
    }

    /// The template whose key a session is remembered under. `nft` 1.0 cannot load a rule that adds
    /// a key of two IPv6 addresses to a map. Services that share an entry that way fall back on the hash.
    pub(super) fn of_sessions(self) -> Self {
        Self { is_node_port: self.is_node_port || self.family == Family::V6, ..self }
    }

    /// The name of one of its sets or chains.
    pub(super) fn name(self, what: &str) -> String {
        let kind = if self.is_node_port { "nodeport" } else { "address" };
        format!("{what}_{kind}{}", if self.family == Family::V4 { 4 } else { 6 })
    }

    /// The fields that name a frontend, and then these.
    pub(super) fn fields(self, more: &[Field]) -> Vec<Field> {
        let key = [Field::address(self.family), Field::PROTOCOL, Field::PORT];
        [&key[usize::from(self.is_node_port)..], more].concat()
    }
}

/// The sets of each template.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Set {
    Frontends,
    /// Those whose Service has no endpoint.
    Empty,
    /// Those under the external Cluster policy.
    External,
    /// Those under the external Local policy.
    Local,
    /// Those with session affinity.
    Sticky,
    /// Those with source ranges.
    Guarded,
    /// Their ranges.
    Allowed,
    Backends,
    Draws,
    /// The backends that could be their own client.
    Hairpins,
    /// The tag that each client of the fallback has last had.
    Affinity,
}

impl Set {
    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Frontends => "frontends",
            Self::Empty => "empty",
            Self::External => "external",
            Self::Local => "local",
            Self::Sticky => "sticky",
            Self::Guarded => "guarded",
            Self::Allowed => "allowed",
            Self::Backends => "backends",
            Self::Draws => "draws",
            Self::Hairpins => "hairpins",
            Self::Affinity => "affinity",
        }
    }
}

/// An element, less its frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Item {
    Member(Set),
    /// The first and the last address of a range.
    Allowed(Addr, Addr),
    Backend(u32, Endpoint),
    Draw(u32, u32),
    Hairpin(u32, Addr),
    Affinity(Addr, u32),
}

impl Item {
    pub(super) fn element(self, key: &FrontendKey) -> (Set, Element) {
        let ([p0, p1], address) = (key.port.0.to_ne_bytes(), octets(&key.addr));
        let template = Template::of(key);
        let template =
            if matches!(self, Self::Affinity(..)) { template.of_sessions() } else { template };
        let address = if template.is_node_port { &[] } else { address };
        let with =
            |a: &[u8], b: &[u8]| [address, &[key.protocol.0, 0, 0, 0, p0, p1, 0, 0], a, b].concat();
        let (set, key, end, value) = match self {
            Self::Member(set) => (set, with(&[], &[]), Vec::new(), Vec::new()),
            Self::Allowed(first, last) => {
                // The end of an IPv6 range can look like a mapped address.
                let last = &bytemuck::bytes_of(&last)[16 - octets(&first).len()..];
                (Set::Allowed, with(octets(&first), &[]), with(last, &[]), Vec::new())
            }
            Self::Backend(tag, to) => {
                let value = [octets(&to.addr), &to.port.0.to_ne_bytes(), &[0; 2]].concat();
                (Set::Backends, with(&tag.to_ne_bytes(), &[]), Vec::new(), value)
            }
            Self::Draw(from, to) => {
                (Set::Draws, with(&from.to_ne_bytes(), &[]), Vec::new(), to.to_ne_bytes().into())
            }
            Self::Hairpin(tag, addr) => {
                (Set::Hairpins, with(&tag.to_ne_bytes(), octets(&addr)), Vec::new(), Vec::new())
            }
            Self::Affinity(client, tag) => {
                (Set::Affinity, with(octets(&client), &[]), Vec::new(), tag.to_ne_bytes().into())
            }
        };
        (set, Element { key, end, value })
    }
}

/// A frontend's elements in order, but for its source ranges.
pub(super) fn items(served: Served<'_>) -> Vec<Item> {
    let Frontend { flags, kind, affinity_seconds, .. } = *served.frontend;
    let (is_external, is_local) =
        (kind != FrontendKind::CLUSTER_IP, flags.contains(FrontendFlags::LOCAL));
    let sets = [
        (Set::Frontends, true),
        (Set::Empty, !flags.contains(FrontendFlags::HAS_ENDPOINTS)),
        (Set::External, is_external && !is_local),
        (Set::Local, is_external && is_local),
        (Set::Sticky, affinity_seconds != 0),
        (Set::Guarded, flags.contains(FrontendFlags::GUARDED)),
    ];
    let mut items: Vec<_> = sets.iter().filter(|it| it.1).map(|it| Item::Member(it.0)).collect();
    let inside = if is_local && !is_external { served.local } else { served.cluster };
    let outside = if is_local && is_external { served.local } else { &[] };
    // Failover's spares have no position, so only a hook's tag reaches them.
    for (list, backends) in [(0, inside), (0, served.wider), (LOCAL, outside)] {
        for backend in backends {
            items.push(Item::Backend(backend.tag.0 | list, backend.endpoint));
            if !backend.membership.contains(Membership::REMOTE) {
                items.push(Item::Hairpin(backend.tag.0 | list, backend.endpoint.addr));
            }
        }
    }
    for (list, backends) in
        [(0, inside), (LOCAL, outside)].into_iter().filter(|it| !it.1.is_empty())
    {
        let (how, places) = positions(served, backends);
        items.push(Item::Draw(ASK | list, how));
        let draws = (POSITION..).zip(places);
        items
            .extend(draws.map(|(position, place)| {
                Item::Draw(position | list, backends[place].tag.0 | list)
            }));
    }
    items.sort_unstable();
    items.dedup();
    items
}

/// How to draw, and the backend at each position. With equal shares each has one position, and a
/// draw that misses is repeated. Otherwise all positions are dealt out by the shares.
fn positions(served: Served<'_>, backends: &[Backend]) -> (u32, Vec<usize>) {
    let bits = backends.len().next_power_of_two().ilog2();
    let (how, bits) = if backends.len() == 1 {
        (RANDOM, 0)
    } else if served.frontend.algorithm == Algorithm::SOURCE_HASH {
        // Each position stands for a client, so that it too keeps its backend when others go.
        let best = |position| {
            let score =
                |it: &Backend| weighted(rendezvous(&Addr::v4(position), &it.endpoint), it.weight);
            (0..backends.len()).max_by_key(|it| score(&backends[*it]))
        };
        return (HASHED | SOURCE_HASH_BITS, (0..1 << SOURCE_HASH_BITS).filter_map(best).collect());
    } else if served.frontend.affinity_seconds != 0 {
        // A hash gives a client the same backend at each frontend of the port.
        (HASHED, (bits + 3).next_multiple_of(2).min(MOST_HASHED_BITS))
    } else if backends.iter().any(|it| it.diverted != 0) {
        // The node's UDP always takes the fallback, and other traffic seldom does.
        let precision = if served.key.protocol == Protocol::UDP { 6 } else { 3 };
        (RANDOM, (bits + precision).min(MOST_RANDOM_BITS))
    } else {
        let bits = bits.min(MOST_RANDOM_BITS);
        return (RANDOM | bits, (0..backends.len().min(1 << bits)).collect());
    };
    let (count, mut dealt, mut places) = (1_u32 << bits, 0.0, Vec::new());
    for (place, share) in shares(backends).into_iter().enumerate() {
        dealt += share * f64::from(count);
        let due = (0..count).skip(places.len()).take_while(|it| f64::from(*it) + 0.5 < dealt);
        places.extend(due.map(|_| place));
    }
    (how | bits, places)
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(20),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_fallback_gives_each_backend_the_share_that_the_hooks_do(
            diverted in prop::collection::vec(prop_oneof![Just(0), any::<u32>()], 1..200),
            is_even in any::<bool>(),
        ) {
            let backend = |(port, diverted): (u16, &u32)| Backend {
                endpoint: SocketAddr::from(([10, 0, 0, 1], port)).into(),
                diverted: if is_even { 0 } else { *diverted },
                ..Backend::default()
            };
            let (frontend, cluster) = (Frontend::default(), (1..).zip(&diverted).map(backend).collect::<Vec<_>>());
            let key = &FrontendKey::new(Addr::default(), lb_common::Port(0), Protocol::UDP);
            let served = Served { key, frontend: &frontend, cluster: &cluster, local: &[], wider: &[] };
            let (how, places) = positions(served, &cluster);
            let count = |places: usize| f64::from(u32::try_from(places).unwrap());
            // At least half of all draws hit.
            prop_assert!((1 << (how & 0xff) >> 1..=1 << (how & 0xff)).contains(&places.len()));
            for (place, share) in shares(&cluster).into_iter().enumerate() {
                let drawn = count(places.iter().filter(|it| **it == place).count()) / count(places.len());
                prop_assert!((drawn - share).abs() * count(cluster.len()) < 0.02, "{} for {}", drawn, share);
            }
        }
    }
}
