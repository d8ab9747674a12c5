//! Another backend for a SYN that had no answer.

use core::ops::ControlFlow;

use lb_common::{
    Addr, Backend, BackendKey, Flow, Frontend, Locality, Membership, Route, SECOND, SetRef,
};

use super::service;
use crate::sys::{
    kernel,
    maps::{BACKENDS, SUSPECTS, Table, View},
};

/// How long a backend that left a SYN unanswered is the last choice for other retries.
const SUSPICION: u64 = 30 * SECOND;
/// Of a larger set, only this many are looked at.
const SAMPLE: u32 = 64;
/// A prime, so that steps of this size meet every place of a smaller set once.
const STRIDE: u64 = 104_729;

/// The best backend so far.
struct Choice<'a> {
    failed: &'a Flow,
    seed: u32,
    /// Its rank, above bits that break ties. Zero while there is none.
    score: u32,
    place: BackendKey,
}

#[inline(always)]
const fn mix(addr: &Addr, seed: u32) -> u32 {
    let word = (addr.0[0] ^ addr.0[1] ^ addr.0[2] ^ addr.0[3] ^ seed).wrapping_mul(0x9e37_79b1);
    (word ^ word >> 15).wrapping_mul(0x85eb_ca6b)
}

impl Choice<'_> {
    /// In order: one that answers, is in the preferred set, does not share the failed one's fate,
    /// and is in this zone. After a second silence, sharing its fate outweighs being preferred.
    #[inline(always)]
    fn rank(&self, backend: &Backend, is_preferred: bool) -> u32 {
        let answers = SUSPECTS.entry(&backend.endpoint).is_none_or(|until| *until <= kernel::now());
        let is_apart = backend.domain != self.failed.domain;
        let is_preferred = is_preferred && (is_apart || self.failed.failed_over == 0);
        let is_near = matches!(backend.locality, Locality::SAME_NODE | Locality::SAME_ZONE);
        u32::from(answers) << 3
            | u32::from(is_preferred) << 2
            | u32::from(is_apart) << 1
            | u32::from(is_near)
    }

    #[inline(always)]
    fn consider(&mut self, set: SetRef, is_preferred: bool) {
        kernel::repeat(set.len.min(SAMPLE), |step| {
            let index =
                (u64::from(self.seed) + u64::from(step) * STRIDE) % u64::from(set.len.max(1));
            let place = BackendKey { set: set.id, index: index as u32 };
            if let Some(backend) = BACKENDS.entry(&place)
                && backend.endpoint != self.failed.backend
            {
                let lot = mix(&backend.endpoint.addr, self.seed) >> 4 | 1;
                let score = self.rank(backend, is_preferred) << 28 | lot;
                if score > self.score {
                    (self.score, self.place) = (score, place);
                }
            }
            ControlFlow::Continue(())
        });
    }
}

/// The backend to try instead of that of `failed`, if the route has another.
#[inline(always)]
pub fn pick(frontend: &Frontend, route: Route, failed: &Flow) -> Option<&'static Backend> {
    SUSPECTS.put(&{ failed.backend }, &(kernel::now() + SUSPICION));
    // Affinity does not hold outside the preferred set, so such a client always draws the same lots.
    let is_sticky = frontend.affinity_seconds != 0;
    let seed = if is_sticky { mix(&failed.client.addr, 0) } else { kernel::random() };
    let mut choice = Choice { failed, seed, score: 0, place: BackendKey { set: 0, index: 0 } };
    choice.consider(frontend.set(route), true);
    if route.set == Membership::CLUSTER {
        choice.consider(frontend.wider, false);
    }
    let backend = BACKENDS.entry(&choice.place)?;
    if is_sticky {
        service::stick(frontend, &failed.client.addr, backend);
    }
    Some(backend)
}
