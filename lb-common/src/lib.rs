//! The keys and values of zonelb's eBPF maps, and the pure rules that go with them.
//!
//! The kernel programs and the agent both compile this crate, so they cannot disagree. Pinned maps
//! outlive the agent: a change to any layout here needs a new [`LAYOUT_VERSION`] and a migration.
//! Fields named `spare` are written as zero, so that a later release can give them a meaning
//! without one.

#![cfg_attr(not(test), no_std)]

mod counter;
mod dark;
mod event;
mod flow;
mod net;
mod node;
mod passage;
mod rotation;
mod service;
mod sieve;
mod status;
mod traffic;
mod visit;

pub use counter::Counter;
pub use dark::{Asker, Pairing, Silence, Standing};
pub use event::{Chooser, Event, EventKind, Tracer};
pub use flow::{
    Direction, Exit, Flow, FlowId, FlowRef, FlowState, FragmentKey, FragmentTarget, Hop, InStack,
    Leg, PastXdp, Segment, Share, Shares, TcpFlags, Timeouts, Turns, Worth,
};
pub use net::{Addr, Endpoint, Port, Protocol, Side, Tuple};
pub use node::{
    AddressFlags, Connection, Device, DeviceFlags, Settings, SettingsFlags, SocketKey, SocketPeer,
    SocketView,
};
pub use passage::{Passage, Role};
pub use rotation::{PortAttempt, Rotation};
pub use service::{
    Affinity, AffinityKey, Backend, BackendKey, Client, Domain, Frontend, FrontendFlags,
    FrontendKey, FrontendKind, HealthCheck, Locality, Masquerade, MemberKey, Membership, Name,
    PortId, PortInfo, RangeKey, Route, SetRef,
};
pub use sieve::Sieve;
pub use status::{ConfigMapPart, LastDrop, StatusKind, StatusLine};
pub use traffic::{Account, Headless, Place, ServiceId, Tally, Target, Traffic, Volume};
pub use visit::{Stage, Visit};

/// Names the directory that maps are pinned in.
pub const LAYOUT_VERSION: u32 = 1;

/// One second on the datapath's clock, which is `CLOCK_MONOTONIC` in nanoseconds.
pub const SECOND: u64 = 1_000_000_000;

/// How many flows one run of the `reap` program is handed.
pub const REAP_BATCH: usize = 256;

macro_rules! assert_sizes {
    ($($layout:ty = $size:expr),* $(,)?) => {
        $(const _: () = assert!(size_of::<$layout>() == $size);)*
    };
}

assert_sizes! {
    Affinity = 32, AffinityKey = 24, Backend = 32, BackendKey = 8, Connection = 40, Device = 48, Endpoint = 20,
    Flow = 248, FlowRef = 8, FragmentKey = 40, FragmentTarget = 56, Frontend = 64,
    FrontendKey = 20, HealthCheck = 136, LastDrop = 48, Leg = 48, StatusLine = 256, Rotation = 8,
    MemberKey = 32, PortInfo = 200, RangeKey = 28, Settings = 96,
    SocketKey = 32, SocketPeer = 32, Traffic = 96, Tuple = 40,
    Account = 32, Event = 72, Headless = 128, Passage = 160, Target = 16, Tracer = 56,
    ConfigMapPart = 2048, Pairing = 36, Silence = 24, Standing = 40,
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
