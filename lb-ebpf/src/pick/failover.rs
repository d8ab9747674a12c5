//! Another backend, for a SYN that had no answer or would have none.

use core::ops::ControlFlow;

use lb_common::{
    Addr, Backend, BackendKey, Domain, Endpoint, Frontend, Locality, Membership, Route, SECOND,
    SetRef,
};

use super::{
    dark::{self, Caller},
    service,
};
use crate::sys::{
    global::global,
    kernel,
    maps::{BACKENDS, SUSPECTS, Table, View},
};

/// How long a backend that left a SYN unanswered is the last choice for other retries.
const SUSPICION: u64 = 30 * SECOND;
/// Of a larger set, only this many are looked at.
const SAMPLE: u32 = 64;
/// A prime, so that steps of this size meet every place of a smaller set once.
const STRIDE: u64 = 104_729;

/// Why a backend is passed over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// It is known to be dark.
    Skipped,
    /// It has left this connection's SYN unanswered.
    Silent,
    /// So has another before it.
    SilentToo,
}

/// The search for a backend in the place of another.
pub struct Choice {
    pub caller: Caller,
    failed: Endpoint,
    domain: Domain,
    cause: Cause,
    is_preferred: bool,
    /// The set that is being looked at, which `is_preferred` is about.
    set: SetRef,
    seed: u32,
    /// The rank of the best so far, above bits that break ties. Zero while there is none.
    score: u32,
    place: BackendKey,
}

#[inline(always)]
const fn mix(addr: &Addr, seed: u32) -> u32 {
    let word = (addr.0[0] ^ addr.0[1] ^ addr.0[2] ^ addr.0[3] ^ seed).wrapping_mul(0x9e37_79b1);
    (word ^ word >> 15).wrapping_mul(0x85eb_ca6b)
}

/// In order: one that is not dark, has answered lately, is in the preferred set, does not share
/// the failed one's fate, is in this zone, and is in this region. After a second silence, sharing
/// its fate outweighs being preferred. A first try takes no dark one, and spreads over the rest.
#[inline(always)]
fn rank(choice: &Choice, backend: &Backend) -> u32 {
    let (is_lit, is_first) =
        (dark::darkness(&choice.caller, &backend.endpoint) == 0, choice.cause == Cause::Skipped);
    if backend.endpoint == choice.failed || is_first && !is_lit {
        return 0;
    }
    let answers = SUSPECTS.entry(&backend.endpoint).is_none_or(|until| *until <= kernel::now());
    let is_apart = backend.domain != choice.domain;
    let is_preferred = choice.is_preferred && (is_apart || choice.cause != Cause::SilentToo);
    let is_near = matches!(backend.locality, Locality::SAME_NODE | Locality::SAME_ZONE);
    let is_in_region = backend.membership.contains(Membership::IN_REGION);
    let rank = if is_first && is_preferred {
        u32::MAX
    } else {
        u32::from(is_lit) << 5
            | u32::from(answers || is_first) << 4
            | u32::from(is_preferred) << 3
            | u32::from(is_apart && !is_first) << 2
            | u32::from(is_near) << 1
            | u32::from(is_in_region)
    };
    rank << 26 | mix(&backend.endpoint.addr, choice.seed) >> 6 | 1
}

#[inline(always)]
fn consider(choice: &mut Choice, set: SetRef, is_preferred: bool) {
    (choice.set, choice.is_preferred) = (set, is_preferred);
    kernel::repeat(set.len.min(SAMPLE), move |step| {
        weigh(choice, step.into());
        ControlFlow::Continue(())
    });
}

global! {
    fn weigh[weigh_backend](choice: &mut Choice, step: u64) -> () {
        let index = (u64::from(choice.seed) + step * STRIDE) % u64::from(choice.set.len.max(1));
        let place = BackendKey { set: choice.set.id, index: index as u32 };
        let score = BACKENDS.entry(&place).map_or(0, |backend| rank(choice, backend));
        if score > choice.score {
            (choice.score, choice.place) = (score, place);
        }
    }
}

impl Choice {
    #[inline(always)]
    pub const fn new(caller: Caller, failed: Endpoint, domain: Domain, cause: Cause) -> Self {
        Self {
            caller,
            failed,
            domain,
            cause,
            is_preferred: false,
            set: SetRef { id: 0, len: 0 },
            seed: 0,
            score: 0,
            place: BackendKey { set: 0, index: 0 },
        }
    }

    /// The backend to try instead, if the route has another. `source` is the client's address.
    #[inline(always)]
    pub fn pick(
        &mut self,
        frontend: &Frontend,
        route: Route,
        source: &Addr,
    ) -> Option<&'static Backend> {
        if self.cause != Cause::Skipped {
            SUSPECTS.put(&self.failed, &(kernel::now() + SUSPICION));
        }
        // Affinity does not hold outside the preferred set, so such a client always draws the same lots.
        let is_sticky = frontend.affinity_seconds != 0;
        self.seed = if is_sticky { mix(source, 0) } else { kernel::random() };
        consider(self, frontend.set(route), true);
        if route.set == Membership::CLUSTER && (self.cause != Cause::Skipped || self.score == 0) {
            consider(self, frontend.wider, false);
        }
        let backend = BACKENDS.entry(&self.place)?;
        if is_sticky {
            service::stick(frontend, source, backend);
        }
        Some(backend)
    }
}
