//! What the sieve says of a packet.

/// What a packet's two ends could be: two bits for its destination, and two for its source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ends(u8);

pub const ENDPOINT: u8 = 1;
pub const FRONTEND: u8 = 2;

impl Ends {
    pub const FOREIGN: Self = Self(0);
    pub const ANY: Self = Self(0xf);

    #[inline(always)]
    pub const fn new(destination: u8, source: u8) -> Self {
        Self(destination | source << 2)
    }

    #[inline(always)]
    pub const fn may_be_to_frontend(self) -> bool {
        self.0 & FRONTEND != 0
    }

    #[inline(always)]
    pub const fn may_be_from_frontend(self) -> bool {
        self.0 >> 2 & FRONTEND != 0
    }

    /// Whether the destination could be a frontend or an endpoint.
    #[inline(always)]
    pub const fn may_be_to_service(self) -> bool {
        self.0 & (ENDPOINT | FRONTEND) != 0
    }

    #[inline(always)]
    pub const fn may_be_from_service(self) -> bool {
        self.0 >> 2 != 0
    }
}
