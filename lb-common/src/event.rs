//! What the programs tell `lbctl trace`.

use bytemuck::{Pod, Zeroable};

use crate::{Addr, Endpoint, Locality, Protocol, ServiceId, Tuple, code};

code! {
    /// A step in the life of a connection.
    EventKind {
        /// Its first packet is handed to the stack, for another proxy to translate.
        HANDED = 0 "handed",
        /// It has a backend. The detail is a [`Chooser`].
        OPENED = 1 "opened",
        /// A request has come out of the stack.
        LEFT = 2 "left",
        /// The backend has been heard from.
        ANSWERED = 3 "answered",
        /// The detail is zero, or one or two for a reset by the client or the backend.
        CLOSED = 4 "closed",
        /// It has been given another backend.
        FAILED_OVER = 5 "failed_over",
        /// The detail is the number of a counter.
        REFUSED = 6 "refused",
        /// Its backend has not answered, and it is about to fail over.
        GIVEN_UP = 7 "given_up",
    }
}

code! {
    /// Who chose a backend.
    Chooser {
        /// One of the programs, or the fallback.
        ZONELB = 0 "zonelb",
        /// Another proxy.
        PROXY = 2 "proxy",
        /// The client itself.
        CLIENT = 3 "client",
    }
}

/// One step of one connection.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Event {
    /// None if it is not known at that step.
    pub service: ServiceId,
    /// The client.
    pub client: Endpoint,
    /// What it has addressed.
    pub frontend: Endpoint,
    /// Zeros if it is not known at that step.
    pub backend: Endpoint,
    /// What has happened.
    pub kind: EventKind,
    /// As the kind says.
    pub detail: u8,
    /// The transport protocol.
    pub protocol: Protocol,
    /// Where the backend is.
    pub locality: Locality,
}

/// What one run of `lbctl trace` asks for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Tracer {
    /// It keeps putting this off, so the programs stop soon after it does.
    pub until: u64,
    /// Tells it from the next that has its place.
    pub owner: u64,
    /// None stands for all.
    pub service: ServiceId,
    /// A client's addresses. Zeros stand for all.
    pub clients: [Addr; 2],
}

impl Tracer {
    /// How many can run at once.
    pub const PLACES: u32 = 4;

    /// Whether it is told of an event.
    #[inline]
    pub fn wants(&self, event: &Event) -> bool {
        let [one, other] = &self.clients;
        (self.service == ServiceId::NONE || self.service == event.service)
            && (one.is_unspecified() || *one == event.client.addr || *other == event.client.addr)
    }
}

/// A line of the agent's `--trace`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LoggedPacket {
    /// The packet, as it arrived.
    pub tuple: Tuple,
    /// The slot of the counter that it has moved.
    pub counter: u64,
}
