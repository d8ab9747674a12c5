//! A filter of the addresses and ports that any frontend, endpoint or flow has. A packet with neither
//! end in it is no Service's. It may hold more than those, and never less.

use crate::{Addr, Endpoint, Port};

/// A place in the filter. It has two bits: the lower for an endpoint, and the higher for a frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sieve {
    /// The word's key.
    pub word: u32,
    /// Where the bits are in it.
    pub shift: u32,
}

const ADDRESS_BITS: u32 = 15;
const PLACES: u32 = u64::BITS / 2;

impl Sieve {
    /// How many words there are: those for addresses, and then a place for each NodePort.
    pub const WORDS: u32 = (1 << ADDRESS_BITS) + (1 << 16) / PLACES;

    /// The place of one port of an address.
    #[inline]
    pub const fn of(Addr([a, b, c, d]): &Addr, port: Port) -> Self {
        let hash = ((*a ^ *b ^ *c ^ *d) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let place =
            ((hash >> 32) as u32).wrapping_add((port.0 as u32).wrapping_mul(0x9e37_79b1) >> 27);
        Self { word: (hash >> (u64::BITS - ADDRESS_BITS)) as u32, shift: place % PLACES * 2 }
    }

    /// The place of a port on whatever address.
    #[inline]
    pub const fn of_port(port: Port) -> Self {
        Self {
            word: (1 << ADDRESS_BITS) + port.number() as u32 / PLACES,
            shift: port.number() as u32 % PLACES * 2,
        }
    }

    /// The word and the bits for a frontend. The unspecified address stands for all.
    pub const fn for_frontend(key: &Endpoint) -> (u32, u64) {
        let place = if key.addr.is_unspecified() {
            Self::of_port(key.port)
        } else {
            Self::of(&key.addr, key.port)
        };
        (place.word, 2 << place.shift)
    }

    /// The same for an endpoint. Port zero stands for all.
    pub const fn for_endpoint(key: &Endpoint) -> (u32, u64) {
        let place = Self::of(&key.addr, key.port);
        (place.word, if key.port.0 == 0 { u64::MAX / 3 } else { 1 << place.shift })
    }
}
