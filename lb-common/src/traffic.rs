//! What traffic is counted under.

use bytemuck::{Pod, Zeroable};

use crate::{Addr, Direction, Domain, Endpoint, FrontendKey, Locality, Name, Port, Protocol, code};

/// Identifies a Service. It is a hash of its namespace and name, so it is the same after a restart.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct ServiceId(pub u64);

impl ServiceId {
    /// The id of traffic that is not a Service's, or is counted at another hook.
    pub const NONE: Self = Self(0);
}

/// What has been counted under one key.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct TrafficCounters {
    /// Bytes of IP packets from clients.
    pub request_bytes: u64,
    /// Bytes of IP packets from backends.
    pub reply_bytes: u64,
    /// Connections that were opened.
    pub connections: u64,
}

impl core::ops::AddAssign for TrafficCounters {
    #[inline]
    fn add_assign(&mut self, more: Self) {
        self.request_bytes = self.request_bytes.wrapping_add(more.request_bytes);
        self.reply_bytes = self.reply_bytes.wrapping_add(more.reply_bytes);
        self.connections = self.connections.wrapping_add(more.connections);
    }
}

impl TrafficCounters {
    /// What these have more than `part`.
    #[must_use]
    pub const fn beyond(self, part: Self) -> Self {
        Self {
            request_bytes: self.request_bytes.saturating_sub(part.request_bytes),
            reply_bytes: self.reply_bytes.saturating_sub(part.reply_bytes),
            connections: self.connections.saturating_sub(part.connections),
        }
    }

    /// The bytes in one direction.
    #[inline]
    pub const fn bytes(&mut self, direction: Direction) -> &mut u64 {
        match direction {
            Direction::Request => &mut self.request_bytes,
            Direction::Reply => &mut self.reply_bytes,
        }
    }
}

/// Where a backend is, and how its client came to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct Place {
    /// The [`Domain`] of its zone if that is another, else zero.
    pub zone: u16,
    /// Where it is.
    pub locality: Locality,
    /// Nonzero if the client addressed the backend itself, so that no proxy had a choice.
    pub is_direct: u8,
}

impl Place {
    /// Of a backend that a proxy has chosen.
    #[inline]
    pub const fn new(locality: Locality, domain: Domain) -> Self {
        let zone = if locality.0 == Locality::CROSS_ZONE.0 { domain.0 } else { 0 };
        Self { zone, locality, is_direct: 0 }
    }
}

/// A Service, and a place of its backends. As the value for an endpoint's own address, it says what
/// traffic to that address counts for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct Target {
    /// None if no Service may have that traffic.
    pub service: ServiceId,
    /// Where the backend is.
    pub place: Place,
    /// Nonzero, as the value for an endpoint, if that is terminating.
    pub is_terminating: u32,
}

impl Target {
    /// Pairs a Service with a place.
    #[inline]
    pub const fn new(service: ServiceId, place: Place) -> Self {
        Self { service, place, is_terminating: 0 }
    }

    /// The key of one port of an endpoint.
    #[inline]
    pub const fn key(endpoint: &Endpoint, protocol: Protocol) -> FrontendKey {
        FrontendKey::new(endpoint.addr, endpoint.port, protocol)
    }

    /// The key of all its ports, for a headless Service that names none.
    #[inline]
    pub const fn any_port(addr: Addr) -> FrontendKey {
        FrontendKey::new(addr, Port(0), Protocol(0))
    }
}

/// Stands for the addresses that have one zone and one name. It is a hash of those, and two flags.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct PeerId(pub u32);

impl PeerId {
    /// Of addresses whose traffic is not counted.
    pub const NONE: Self = Self(0);
    /// The connections that these addresses open count on the node that they arrive at.
    pub const INBOUND: u32 = 1 << 31;
    /// They count for each pod that they reach.
    pub const BY_POD: u32 = 1 << 30;

    /// Whether it has this flag.
    #[inline]
    pub const fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}

code! {
    /// Which of a node's connections a [`UsageKey`] is for.
    Route {
        /// Those to a Service's frontend.
        PROXIED = 0 "proxied",
        /// Those to the address of one of its endpoints.
        DIRECT = 1 "direct",
        /// All others that the node or its pods have opened, and that leave the node.
        OUTBOUND = 2 "outbound",
        /// Those that a peer has opened.
        INBOUND = 3 "inbound",
    }
}

/// Everything that a packet's bytes are counted under.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct UsageKey {
    /// The [`ServiceId`] or the [`PeerId`], as the route has it.
    pub subject: u64,
    /// The address on this node. Zeros stand for all other hosts, which could else fill the table.
    pub local: Addr,
    /// The link of the pod with that address, or zero. It tells that pod from the address's next one.
    pub link: u32,
    /// The [`Place::zone`] of a Service's backend.
    pub zone: u16,
    /// Where that backend is.
    pub locality: Locality,
    /// Which connections.
    pub route: Route,
}

impl UsageKey {
    /// How many a node keeps apart.
    pub const MOST: u32 = 16_384;
    /// How many more it keeps without their addresses.
    pub const MOST_REST: u32 = 65_536;
    /// The link of those.
    pub const REST: u32 = u32::MAX;
    /// The link of what an earlier release has counted.
    pub const INHERITED: u32 = u32::MAX - 1;

    /// For a Service's traffic.
    #[inline]
    pub const fn of_service(service: ServiceId, place: Place, local: Addr, link: u32) -> Self {
        let Place { zone, locality, is_direct } = place;
        Self { subject: service.0, local, link, zone, locality, route: Route(is_direct) }
    }

    /// For the traffic with a peer.
    #[inline]
    pub const fn of_peer(peer: PeerId, route: Route, local: Addr, link: u32) -> Self {
        Self { subject: peer.0 as u64, local, link, zone: 0, locality: Locality::UNKNOWN, route }
    }

    /// The Service that it is for, if any.
    pub fn service(&self) -> Option<ServiceId> {
        matches!(self.route, Route::PROXIED | Route::DIRECT).then_some(ServiceId(self.subject))
    }
}

/// The name of a Service that has no frontend to be named by. The datapath never reads it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Headless {
    /// Its namespace.
    pub namespace: Name,
    /// Its name.
    pub service: Name,
}
