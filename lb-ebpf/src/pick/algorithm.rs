//! Picks one backend of a set, by the frontend's algorithm.

use core::ops::ControlFlow;

use lb_common::{
    Addr, Algorithm, Backend, BackendKey, Frontend, Protocol, ServiceBackend, ServiceId, SetRef,
    rendezvous, weighted,
};

use crate::sys::{
    global::global,
    kernel,
    layout::rarely,
    map::Value,
    maps::{BACKENDS, EVENING, LOADS, VACANCIES},
};

/// So many are compared for the fewest connections. With all, every node would choose the same one.
const CANDIDATES: u32 = 4;

/// What makes a backend the best.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Merit {
    Hash,
    Idleness,
    Vacancies,
}

/// The state of one pick. It is too large for the stack.
pub struct Draw {
    pub source: Addr,
    /// Whether the client has a backend of its own, by affinity or by its hash.
    pub is_bound: bool,
    merit: Merit,
    service: ServiceId,
    set: SetRef,
    /// Of the best so far. It is zero while there is none.
    score: u64,
    index: u32,
}

/// Whether `rebalance --even` is steering a Service's new connections.
#[inline(always)]
pub fn is_evening(service: ServiceId, protocol: Protocol) -> bool {
    let until = EVENING.get(&service).map_or(0, |it| *it);
    rarely(until != 0) && protocol == Protocol::TCP && until > kernel::now()
}

#[inline(always)]
fn draw_by_shares(set: SetRef) -> Option<(u32, Value<Backend>)> {
    let index = ((u64::from(kernel::random()) * u64::from(set.len)) >> 32) as u32;
    let drawn = BACKENDS.get(&BackendKey { set: set.id, index })?;
    if drawn.diverted == 0 || kernel::random() >= drawn.diverted {
        return Some((index, drawn));
    }
    BACKENDS.get(&BackendKey { set: set.id, index: drawn.alias }).map(|it| (drawn.alias, it))
}

/// A count that two CPUs have changed at once may be below zero.
#[inline(always)]
fn count(count: Option<Value<u32>>) -> u64 {
    count.map_or(0, |it| it.cast_signed().max(0).cast_unsigned().into())
}

global!(
    fn compare(draw: &mut Draw, step: u64) {
        let candidate = if draw.merit == Merit::Idleness {
            draw_by_shares(draw.set)
        } else {
            BACKENDS
                .get(&BackendKey { set: draw.set.id, index: step as u32 })
                .map(|it| (step as u32, it))
        };
        let Some((index, backend)) = candidate else { return };
        let key = ServiceBackend::new(draw.service, backend.endpoint);
        let score = match draw.merit {
            Merit::Hash => weighted(rendezvous(&draw.source, &backend.endpoint), backend.weight),
            // The new connection counts too, so a light backend does not win while all are idle.
            Merit::Idleness => {
                (u64::from(backend.weight.max(1)) << 32) / (count(LOADS.get(&key)) + 1)
            }
            Merit::Vacancies => count(VACANCIES.get(&key)),
        };
        if score > draw.score {
            (draw.score, draw.index) = (score, index);
        }
    }
);

global!(
    fn find_best(draw: &mut Draw) {
        (draw.score, draw.index) = (0, 0);
        let rounds = if draw.merit == Merit::Idleness { CANDIDATES } else { draw.set.len };
        kernel::repeat(rounds, move |step| {
            compare(draw, step.into());
            ControlFlow::Continue(())
        });
    }
);

/// The backend for a new connection from the draw's source.
#[inline(always)]
pub fn pick(
    draw: &mut Draw,
    frontend: &Frontend,
    set: SetRef,
    protocol: Protocol,
) -> Option<Value<Backend>> {
    (draw.service, draw.set) = (frontend.service, set);
    if is_evening(frontend.service, protocol) {
        draw.merit = Merit::Vacancies;
        find_best(draw);
        if draw.score != 0 {
            return BACKENDS.get(&BackendKey { set: set.id, index: draw.index });
        }
    }
    match frontend.algorithm {
        Algorithm::SOURCE_HASH => (draw.merit, draw.is_bound) = (Merit::Hash, true),
        Algorithm::LEAST_CONNECTIONS => draw.merit = Merit::Idleness,
        _ => return draw_by_shares(set).map(|it| it.1),
    }
    find_best(draw);
    BACKENDS.get(&BackendKey { set: set.id, index: draw.index })
}
