//! Picks a connection's backend, and another for a SYN that had no answer or would have none.

use core::ops::ControlFlow;

use bytemuck::Zeroable;
use lb_common::{
    Addr, Algorithm, Backend, BackendKey, Client, Counter, Frontend, Locality, Membership,
    Protocol, SECOND, ServiceBackend, SetRef, Weighting,
};

use super::{
    algorithm::Draw,
    outliers::{self, Caller},
    service,
};
use crate::sys::{
    global::global,
    kernel,
    maps::{BACKENDS, SUSPECTS, VITALS, count},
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
    /// It has been ejected.
    Ejected,
    /// It has left this connection's SYN unanswered.
    Silent,
    /// So has another before it.
    SilentToo,
}

/// The choice of a backend for one connection. It is too large for the stack.
pub struct Choice {
    pub caller: Caller,
    pub draw: Draw,
    pub client: Client,
    /// The one that is chosen, or that is to be passed over.
    pub backend: Backend,
    pub cause: Cause,
    /// The set that is being looked at, and whether it is the client's own.
    set: SetRef,
    is_preferred: bool,
    seed: u32,
    /// The rank of the best so far, above bits that break ties. Zero while there is none.
    score: u32,
    place: BackendKey,
}

global!(
    /// Chooses for the choice's caller, source and client.
    pub fn choose(choice: &mut Choice, frontend: &Frontend) -> bool {
        let protocol = choice.caller.protocol;
        let Some(backend) = service::pick(&mut choice.draw, frontend, choice.client, protocol)
        else {
            return false;
        };
        (choice.backend, choice.caller.trusts_others) = (*backend, !choice.draw.is_bound);
        if frontend.algorithm == Algorithm::ADAPTIVE
            && protocol == Protocol::TCP
            && !choice.draw.is_bound
        {
            note_rank(choice, frontend);
        }
        true
    }
);

global!(
    /// The agent judges the preferred backends by the spare ones too.
    fn note_rank(choice: &Choice, frontend: &Frontend) {
        let key = ServiceBackend::new(frontend.service, choice.backend.endpoint);
        if let Some(mut vitals) = VITALS.get_or(&key, &Zeroable::zeroed()) {
            vitals.is_spare = choice.backend.weighting.contains(Weighting::SPARE).into();
            vitals.is_drawn = (frontend.affinity_seconds == 0).into();
        }
    }
);

/// Replaces the backend that [`choose`] has chosen, if it is ejected and there is another.
#[inline(always)]
pub fn avoid_ejected(choice: &mut Choice, frontend: &Frontend) {
    if outliers::are_skipped(frontend)
        && choice.caller.protocol != Protocol::SCTP
        && outliers::is_skipped(&choice.caller, &choice.backend.endpoint)
    {
        (choice.cause, choice.caller.trusts_others) = (Cause::Ejected, true);
        if choose_another(choice, frontend) {
            count(Counter::Skips);
        }
    }
}

#[inline(always)]
const fn mix(addr: &Addr, seed: u32) -> u32 {
    let word = (addr.0[0] ^ addr.0[1] ^ addr.0[2] ^ addr.0[3] ^ seed).wrapping_mul(0x9e37_79b1);
    (word ^ word >> 15).wrapping_mul(0x85eb_ca6b)
}

/// In order: one that is not ejected, has answered lately, is in the preferred set, does not share
/// the failed one's fate, is in this zone, and is in this region. After a second silence, sharing
/// its fate outweighs being preferred. A first try takes no ejected one, and spreads over the rest.
#[inline(always)]
fn rank(choice: &Choice, backend: &Backend) -> u32 {
    let is_healthy = !outliers::is_ejected_since(&choice.caller, &backend.endpoint, 0);
    let is_first = choice.cause == Cause::Ejected;
    if backend.endpoint == choice.backend.endpoint || is_first && !is_healthy {
        return 0;
    }
    let answers = SUSPECTS.get(&backend.endpoint).is_none_or(|until| *until <= kernel::now());
    let is_apart = backend.domain != choice.backend.domain;
    let is_avoided = backend.weighting.contains(Weighting::AVOIDED);
    let is_usual = !is_avoided && !backend.weighting.contains(Weighting::SPARE);
    let is_preferred =
        choice.is_preferred && is_usual && (is_apart || choice.cause != Cause::SilentToo);
    let is_near = matches!(backend.locality, Locality::SAME_NODE | Locality::SAME_ZONE);
    let is_in_region = backend.membership.contains(Membership::IN_REGION);
    let rank = if is_first && is_preferred {
        u32::MAX
    } else {
        u32::from(is_healthy) << 5
            | u32::from((answers || is_first) && !is_avoided) << 4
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

global!(
    fn weigh(choice: &mut Choice, step: u64) {
        let index = (u64::from(choice.seed) + step * STRIDE) % u64::from(choice.set.len.max(1));
        let place = BackendKey { set: choice.set.id, index: index as u32 };
        let score = BACKENDS.get(&place).map_or(0, |backend| rank(choice, &backend));
        if score > choice.score {
            (choice.score, choice.place) = (score, place);
        }
    }
);

global!(
    /// Replaces the choice's backend for its cause, if the client may have another.
    pub fn choose_another(choice: &mut Choice, frontend: &Frontend) -> bool {
        if choice.cause != Cause::Ejected {
            SUSPECTS.put(&{ choice.backend.endpoint }, &(kernel::now() + SUSPICION));
        }
        // Affinity does not hold outside the preferred set, so such a client always draws the same lots.
        let is_sticky = frontend.affinity_seconds != 0;
        let is_hashed = is_sticky || frontend.algorithm == Algorithm::SOURCE_HASH;
        choice.seed = if is_hashed { mix(&choice.draw.source, 0) } else { kernel::random() };
        (choice.score, choice.place) = (0, BackendKey { set: 0, index: 0 });
        consider(choice, frontend.set(choice.client), true);
        if frontend.policy(choice.client) == Membership::CLUSTER
            && (choice.cause != Cause::Ejected || choice.score == 0)
        {
            consider(choice, frontend.wider, false);
        }
        let Some(backend) = BACKENDS.get(&{ choice.place }) else { return false };
        choice.backend = *backend;
        if is_sticky {
            service::remember_affinity(frontend, &choice.draw.source, &choice.backend.endpoint);
        }
        true
    }
);
