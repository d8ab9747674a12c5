//! The order in which source ports are tried. Towards each backend they go round in one shuffled
//! order, so that a port rests for as long as the range allows, and yet the next cannot be guessed.

use bytemuck::{Pod, Zeroable};

use crate::{Addr, Endpoint, Protocol, Worth};

/// A shuffle needs a round for each bit of a port.
const ROUNDS: u32 = 16;

#[inline]
const fn mix(word: u32) -> u32 {
    let word = (word ^ word >> 16).wrapping_mul(0x7feb_352d);
    let word = (word ^ word >> 15).wrapping_mul(0x846c_a68b);
    word ^ word >> 16
}

/// Where `place` goes when `0..count` is shuffled by `key`. Each round pairs the numbers up, and
/// swaps half of the pairs, which is a permutation for any `count`.
#[inline]
pub(crate) const fn shuffled(mut place: u32, count: u32, key: u32) -> u32 {
    let mut round = 0;
    while round < ROUNDS {
        let salt = mix(key.wrapping_add(round.wrapping_mul(0x9e37_79b9)));
        let difference = (((salt >> 16) * count) >> 16).wrapping_sub(place);
        // Masks stand for branches, each of which would double the verifier's work.
        let partner = difference.wrapping_add(count & (difference >> 16));
        let swaps = (mix(salt ^ place.wrapping_mul(partner)) & 1).wrapping_neg();
        place ^= (place ^ partner) & swaps;
        round += 1;
    }
    place
}

/// How far the ports have gone round towards the backends that share this entry.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Rotation {
    /// What the ports are shuffled by. Zero until it is first used.
    pub key: u32,
    /// The place of the next port.
    pub next: u32,
}

impl Rotation {
    /// How many there are.
    pub const COUNT: u32 = 4096;

    /// The one for a backend.
    #[inline]
    pub const fn index(backend: &Endpoint, protocol: Protocol) -> u32 {
        let Addr([a, b, c, d]) = backend.addr;
        let service = (backend.port.0 as u32) << 8 | protocol.0 as u32;
        mix(mix(a ^ b ^ c ^ d) ^ service) % Self::COUNT
    }
}

/// One try for a source port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAttempt {
    /// How far past the flow's first place to look.
    pub offset: u32,
    /// The most that a flow which has that port may be worth, to make way.
    pub evicts: Worth,
}

impl PortAttempt {
    /// With 19 ports in 20 held by established flows, one flow in 100,000 finds none.
    pub const LIMIT: u32 = 256;
    /// The attempts from this one on look anywhere, and so say nothing of where free ports begin.
    pub const SCATTERED: u32 = 33;

    /// The attempt with this number. It depends on nothing but the flow, so two CPUs that work on
    /// one flow agree without a lock.
    #[inline]
    pub const fn number(number: u32, seed: u32) -> Self {
        let (offset, evicts) = match number {
            0..4 => (number, Worth::Nothing),
            4..12 => (number - 4, Worth::Ended),
            // Connections that were opened together, and stay open, hold a long run of places.
            12..25 => (8 << (number - 12), Worth::Ended),
            25..Self::SCATTERED => (number - 25, Worth::Tentative),
            _ => (mix(seed.wrapping_add(number)) >> 8, Worth::Tentative),
        };
        Self { offset, evicts }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_next_port_cannot_be_told_from_the_last() {
        let ports: Vec<_> = (0..2000).map(|place| shuffled(place, 28_976, 7)).collect();
        let steps: BTreeSet<_> = ports.windows(2).map(|it| it[1].wrapping_sub(it[0])).collect();
        assert!(steps.len() > 1800, "{}", steps.len());
        assert!((0..2000).filter(|at| shuffled(*at, 28_976, 8) == ports[*at as usize]).count() < 5);
    }
}
