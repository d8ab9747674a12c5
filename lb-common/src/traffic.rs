//! What each Service has carried.

use bytemuck::{Pod, Zeroable};

use crate::{Direction, Locality};

/// Identifies a Service. It is a hash of its namespace and name, so it is the same after a restart.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct ServiceId(pub u64);

impl ServiceId {
    /// The id of traffic that is not a Service's, or is counted at another hook.
    pub const NONE: Self = Self(0);
}

/// The traffic to the backends of one locality.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Tally {
    /// Bytes of IP packets from clients.
    pub request_bytes: u64,
    /// Bytes of IP packets from backends.
    pub reply_bytes: u64,
    /// Flows and sockets that were given a backend.
    pub connections: u64,
}

impl Tally {
    /// The bytes in one direction.
    #[inline]
    pub const fn bytes(&mut self, direction: Direction) -> &mut u64 {
        match direction {
            Direction::Request => &mut self.request_bytes,
            Direction::Reply => &mut self.reply_bytes,
        }
    }
}

/// One Service's traffic, by the code of each [`Locality`]. Each CPU has its own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Traffic(pub [Tally; 4]);

impl Traffic {
    /// For how many Services a node counts.
    pub const SERVICES: u32 = 65_536;

    /// The tally of one locality.
    #[inline]
    pub const fn of(&mut self, locality: Locality) -> &mut Tally {
        &mut self.0[(locality.0 & 3) as usize]
    }
}
