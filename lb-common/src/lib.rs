//! The keys and values of zonelb's eBPF maps, and the pure rules that go with them.
//!
//! The kernel programs and the agent both compile this crate, so they cannot disagree. Pinned maps
//! outlive the agent: a change to any layout here needs a new [`LAYOUT_VERSION`] and a migration.
//! Fields named `spare` are written as zero, so that a later release can give them a meaning
//! without one.

#![cfg_attr(not(test), no_std)]

mod balancing;
mod cache;
mod conntrack;
mod counter;
mod event;
mod net;
mod node;
mod outlier;
mod service;
mod status;
mod tag;
mod traffic;

pub use balancing::{
    Algorithm, Awaited, ServiceBackend, Tally, Vitals, Weighting, rendezvous, weighted,
};
pub use cache::{
    Bucket, Credence, Direction, Entry, InStack, Lease, PastXdp, Progress, Role, Segment, Sequence,
    TcpFlags, Transmit, Turns,
};
pub use conntrack::{
    ConntrackOffsets, Kfunc, Outlook, TcpState, TcpTimeouts, Tracked, TrackedStatus, TupleOffsets,
};
pub use counter::Counter;
pub use event::{Chooser, Event, EventKind, LoggedPacket, Tracer};
pub use net::{Addr, Endpoint, Port, Protocol, Side, Tuple};
pub use node::{AddressFlags, Constants, DeviceFlags, Permit, Settings, SettingsFlags};
pub use outlier::{BackendHealth, ClientBackend, Origin, Unanswered};
pub use service::{
    Affinity, AffinityKey, Backend, BackendKey, Client, Domain, Frontend, FrontendFlags,
    FrontendKey, FrontendKind, HealthCheck, Locality, MemberKey, Membership, Name, PortId,
    PortInfo, RangeKey, SetRef,
};
pub use status::{StatusKind, StatusLine, TextPart};
pub use tag::Tag;
pub use traffic::{Headless, PeerId, Place, Route, ServiceId, Target, TrafficCounters, UsageKey};

/// Names the directory that maps are pinned in.
pub const LAYOUT_VERSION: u32 = 2;

/// One second on the datapath's clock, which is `CLOCK_MONOTONIC` in nanoseconds.
pub const SECOND: u64 = 1_000_000_000;

macro_rules! assert_sizes {
    ($($layout:ty = $size:expr),* $(,)?) => {
        $(const _: () = assert!(size_of::<$layout>() == $size);)*
    };
}

assert_sizes! {
    Affinity = 32,
    AffinityKey = 24,
    Backend = 40,
    BackendHealth = 40,
    BackendKey = 8,
    ClientBackend = 36,
    Endpoint = 20,
    Entry = 224,
    Event = 72,
    Frontend = 64,
    FrontendKey = 20,
    Headless = 128,
    HealthCheck = 136,
    MemberKey = 32,
    PortInfo = 200,
    RangeKey = 28,
    ServiceBackend = 32,
    Settings = 96,
    StatusLine = 256,
    Target = 16,
    TextPart = 2048,
    Tracer = 56,
    Tuple = 40,
    Unanswered = 24,
    UsageKey = 32,
    Vitals = 36,
}

/// Declares a one-byte code with named values. An enum would be undefined behaviour on the first
/// unknown byte read from a map or a packet.
macro_rules! code {
    ($(#[$doc:meta])* $name:ident { $($(#[$vdoc:meta])* $value:ident = $code:literal $text:literal,)* }) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name(pub u8);

        impl $name {
            $($(#[$vdoc])* pub const $value: Self = Self($code);)*

            /// The name that users see.
            pub const fn name(self) -> &'static str {
                match self.0 {
                    $($code => $text,)*
                    _ => "unknown",
                }
            }
        }
    };
}
pub(crate) use code;

/// Declares a set of flags that can be stored in a map.
macro_rules! flags {
    ($(#[$doc:meta])* $name:ident: $bits:ty { $($body:tt)* }) => {
        bitflags::bitflags! {
            $(#[$doc])*
            #[repr(transparent)]
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            #[derive(bytemuck::Pod, bytemuck::Zeroable)]
            pub struct $name: $bits { $($body)* }
        }
    };
}
pub(crate) use flags;
