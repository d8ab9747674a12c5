//! Makes the lines of `lbctl trace` from the programs' events, and from those that fail to come.

use std::{
    collections::HashMap,
    fmt,
    net::SocketAddr,
    time::{Duration, Instant},
};

use lb_common::{Counter, Endpoint, Event, EventKind, Protocol};
use serde::{Deserialize, Serialize};

use crate::text::printable;

/// It outlasts one retransmission of a SYN.
pub const PATIENCE: Duration = Duration::from_millis(1500);
/// Beyond this many, new connections are shown and not waited for.
const MOST_WAITING: usize = 100_000;

/// What a line says has happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TraceEvent {
    /// The connection has a backend.
    Opened,
    /// The client was told that it cannot connect.
    Refused,
    /// The client was told nothing.
    Dropped,
    /// A packet was handed to this node's stack, and never came out.
    LostInStack,
    /// The request has left, and nothing has come back.
    Unanswered,
    /// The connection has another backend.
    FailedOver,
    /// It has ended.
    Closed,
    /// One side keeps sending the same data, and the other does not acknowledge it.
    Stalled,
}

impl TraceEvent {
    /// Whether the client has not got through.
    pub const fn is_failure(self) -> bool {
        matches!(
            self,
            Self::Refused | Self::Dropped | Self::LostInStack | Self::Unanswered | Self::Stalled
        )
    }
}

/// Why a connection was refused, dropped or closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "`why` says what each means")]
pub enum Reason {
    NoEndpoints,
    NoLocalEndpoints,
    SourceRange,
    BackendReset,
    ClientReset,
    Finished,
    #[serde(other)]
    Error,
}

impl Reason {
    fn of_counter(number: u8) -> Self {
        match Counter::in_slot(number.into()) {
            Some(Counter::NoEndpoints) => Self::NoEndpoints,
            Some(Counter::NoLocalEndpoints) => Self::NoLocalEndpoints,
            Some(Counter::SourceDenied) => Self::SourceRange,
            _ => Self::Error,
        }
    }

    /// It, for people.
    pub const fn why(self) -> &'static str {
        match self {
            Self::NoEndpoints => "the Service has no ready endpoint",
            Self::NoLocalEndpoints => "the traffic policy is Local, and this node has no endpoint",
            Self::SourceRange => "the client is outside the allowed source ranges",
            Self::BackendReset => "the backend has sent a reset",
            Self::ClientReset => "the client has sent a reset",
            Self::Finished => "both sides have finished",
            Self::Error => "the packet could not be translated",
        }
    }
}

/// One line, as JSON has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// When it was printed.
    pub time: String,
    /// What has happened.
    pub event: TraceEvent,
    /// `namespace/name`.
    pub service: Option<String>,
    /// The transport protocol.
    pub protocol: String,
    /// The client.
    pub client: SocketAddr,
    /// What the client has addressed.
    pub frontend: SocketAddr,
    /// The backend, if there is one.
    pub backend: Option<SocketAddr>,
    /// The backend that it has failed over from.
    #[serde(default)]
    pub previous_backend: Option<SocketAddr>,
    /// Where `backend` is.
    pub locality: Option<String>,
    /// Why it was refused, dropped or closed.
    pub reason: Option<Reason>,
    /// For people.
    pub why: String,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time, protocol, client, frontend, why, .. } = self;
        let (clock, service) = (
            time.split_once('T').map_or(&**time, |it| it.1),
            self.service.as_deref().unwrap_or("-"),
        );
        let backend = self
            .backend
            .map(|it| format!(" -> {it} ({})", self.locality.as_deref().unwrap_or_default()))
            .unwrap_or_default();
        // A unit variant is written as its name.
        let event = fmt::from_fn(|f| self.event.serialize(f)).to_string();
        f.write_str(&printable(&format!(
            "{clock}  {event:<13}  {service}  {protocol} {client} -> {frontend}{backend}: {why}"
        )))
    }
}

/// A line that has no names yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// What has happened.
    pub kind: TraceEvent,
    /// Why, where there is a choice.
    pub reason: Option<Reason>,
    /// To which connection.
    pub event: Event,
    /// The backend that it has failed over from.
    pub previous: Option<Endpoint>,
}

impl Step {
    /// One that needs no more words.
    pub const fn new(kind: TraceEvent, event: Event) -> Self {
        Self { kind, reason: None, event, previous: None }
    }
}

type Key = (Protocol, Endpoint, Endpoint);

struct Waiting {
    event: Event,
    since: Instant,
    has_left: bool,
}

/// The connections that have not been answered yet.
#[derive(Default)]
pub struct Correlator {
    waiting: HashMap<Key, Waiting>,
}

impl Correlator {
    /// Takes in an event. A backend that is the node itself can be reached without passing a hook,
    /// so with `is_inside_node` no further event is waited for.
    pub fn hear(&mut self, event: Event, is_inside_node: bool, now: Instant) -> Option<Step> {
        let key = (event.protocol, event.client, event.frontend);
        let step = |kind, reason| Some(Step { reason, ..Step::new(kind, event) });
        match event.kind {
            EventKind::HANDED => {
                self.waiting.entry(key).or_insert(Waiting { event, since: now, has_left: false });
                None
            }
            EventKind::GIVEN_UP => {
                self.waiting.insert(key, Waiting { event, since: now, has_left: true });
                None
            }
            EventKind::OPENED | EventKind::FAILED_OVER => {
                let before = self.waiting.remove(&key);
                if !is_inside_node && self.waiting.len() < MOST_WAITING {
                    self.waiting.insert(key, Waiting { event, since: now, has_left: false });
                }
                Some(if event.kind == EventKind::OPENED {
                    Step::new(TraceEvent::Opened, event)
                } else {
                    Step {
                        previous: before.map(|it| it.event.backend),
                        ..Step::new(TraceEvent::FailedOver, event)
                    }
                })
            }
            EventKind::LEFT => {
                self.waiting.entry(key).and_modify(|it| it.has_left = true);
                None
            }
            EventKind::REFUSED => {
                self.waiting.remove(&key);
                let reason = Reason::of_counter(event.detail);
                step(
                    if reason == Reason::NoEndpoints {
                        TraceEvent::Refused
                    } else {
                        TraceEvent::Dropped
                    },
                    Some(reason),
                )
            }
            EventKind::CLOSED => match (self.waiting.remove(&key), event.detail) {
                (Some(_), 2) => step(TraceEvent::Refused, Some(Reason::BackendReset)),
                (_, 2) => step(TraceEvent::Closed, Some(Reason::BackendReset)),
                (_, 1) => step(TraceEvent::Closed, Some(Reason::ClientReset)),
                _ => step(TraceEvent::Closed, Some(Reason::Finished)),
            },
            _ => {
                self.waiting.remove(&key);
                None
            }
        }
    }

    /// Takes in only what bears on the connections that are waited for.
    pub fn settle(&mut self, event: Event) {
        if ![EventKind::HANDED, EventKind::OPENED].contains(&event.kind) {
            self.hear(event, true, Instant::now());
        }
    }

    /// Whether any connection is waited for.
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The connections that have waited since before `limit`, which are then forgotten.
    pub fn overdue(&mut self, limit: Instant) -> Vec<Step> {
        let mut overdue: Vec<_> =
            self.waiting.extract_if(|_, it| it.since <= limit).map(|(_, it)| it).collect();
        overdue.sort_by_key(|it| it.since);
        let step = |Waiting { event, has_left, .. }| {
            Step::new(
                if has_left { TraceEvent::Unanswered } else { TraceEvent::LostInStack },
                event,
            )
        };
        overdue.into_iter().map(step).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(kind: EventKind, client_port: u16, frontend: u8) -> Event {
        let at = |last, port| Endpoint::from(SocketAddr::from(([10, 0, 0, last], port)));
        let (client, frontend, backend) = (at(1, client_port), at(frontend, 80), at(3, 80));
        Event {
            service: lb_common::ServiceId(1),
            client,
            frontend,
            backend,
            kind,
            protocol: Protocol::TCP,
            ..Event::default()
        }
    }

    #[test]
    fn a_connection_is_blamed_on_the_last_step_that_it_did_not_reach() {
        let (mut correlator, now) = (Correlator::default(), Instant::now());
        let steps = [EventKind::OPENED, EventKind::LEFT, EventKind::ANSWERED];
        for port in 1..=3 {
            for kind in &steps[..port.into()] {
                correlator.hear(
                    event(*kind, port, 2),
                    false,
                    now + Duration::from_millis(port.into()),
                );
            }
        }
        assert!(correlator.overdue(now).is_empty());
        let told: Vec<_> = correlator
            .overdue(now + PATIENCE)
            .iter()
            .map(|it| (it.event.client.port.number(), it.kind))
            .collect();
        assert_eq!(told, [(1, TraceEvent::LostInStack), (2, TraceEvent::Unanswered)]);
        assert!(!correlator.is_waiting());
    }
}
