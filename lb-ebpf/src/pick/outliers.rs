//! Outlier detection: learns which backends leave SYNs unanswered, and says who is to skip them.

use bytemuck::Zeroable;
use lb_common::{
    Addr, Algorithm, BackendHealth, ClientBackend, Endpoint, Frontend, Origin, Port, Protocol,
    Unanswered,
};

use crate::sys::{
    atomic,
    global::global,
    kernel,
    map::{Map, Value},
    maps::{self, BACKEND_HEALTH, OUTSIDE_UNANSWERED, UNANSWERED},
};

/// A client, as far as outlier detection is concerned.
#[derive(Clone, Copy)]
pub struct Caller {
    /// Zeros for the node's sockets.
    pub addr: Addr,
    /// Tells a pod from the others, whatever addresses it uses.
    pub link: u32,
    pub origin: Origin,
    pub protocol: Protocol,
    /// Whether it goes by an ejection for the whole node. One with a session to lose does not, as
    /// the others may only be denied by a policy.
    pub trusts_others: bool,
}

/// Whether a frontend's clients skip ejected backends.
#[inline(always)]
pub fn are_skipped(frontend: &Frontend) -> bool {
    frontend.algorithm == Algorithm::ADAPTIVE || maps::settings().is_some_and(|it| it.fails_over())
}

impl Caller {
    #[inline(always)]
    pub const fn node(protocol: Protocol) -> Self {
        Self { addr: Addr([0; 4]), link: 0, origin: Origin::NODE, protocol, trusts_others: true }
    }

    #[inline(always)]
    fn unanswered(&self) -> &'static Map<ClientBackend, Unanswered> {
        if self.origin == Origin::OUTSIDE { &OUTSIDE_UNANSWERED } else { &UNANSWERED }
    }

    /// Does something for the backend's port, and then for its address.
    #[inline(always)]
    fn for_both(&self, backend: &Endpoint, each: impl Fn(&ClientBackend)) {
        let mut key = ClientBackend { backend: *backend, client: self.addr };
        each(&key);
        key.backend.port = Port(0);
        each(&key);
    }

    #[inline(always)]
    fn key(&self, backend: &Endpoint) -> ClientBackend {
        let port = if self.protocol == Protocol::TCP { backend.port } else { Port(0) };
        ClientBackend { backend: Endpoint::new(backend.addr, port), client: self.addr }
    }
}

#[inline(always)]
fn health(backend: &Endpoint) -> Option<Value<BackendHealth>> {
    BACKEND_HEALTH.get_or(backend, &Zeroable::zeroed())
}

global!(
    pub fn note_syn(caller: &Caller, backend: &Endpoint) {
        caller.for_both(backend, |key| {
            if let Some(mut syns) = caller.unanswered().get_or(key, &Zeroable::zeroed()) {
                syns.lengthen(kernel::now());
            }
        });
    }
);

global!(
    /// Notes the answer to a SYN, even if that is a reset.
    pub fn note_answer(caller: &Caller, backend: &Endpoint) {
        caller.for_both(backend, |key| {
            caller.unanswered().delete(key);
            if let Some(mut health) = health(&key.backend) {
                health.answer(kernel::now());
            }
        });
    }
);

global!(
    /// Notes that the client has had to send again the SYN that it sent at `asked_at`.
    pub fn note_timeout(caller: &Caller, backend: &Endpoint, asked_at: u64) {
        caller.for_both(backend, |key| {
            if caller.origin == Origin::POD
                && let Some(mut health) = health(&key.backend)
            {
                health.report_timeout(caller.link, asked_at, kernel::now());
            }
        });
    }
);

global!(
    /// Whether a backend has been ejected for the client later than `time`.
    pub fn is_ejected_since(caller: &Caller, backend: &Endpoint, time: u64) -> bool {
        let (key, now) = (caller.key(backend), kernel::now());
        let own = caller.unanswered().get(&key).map_or(0, |it| it.skipped_since(now));
        let health = BACKEND_HEALTH.get(&key.backend).filter(|_| caller.trusts_others);
        own.max(health.map_or(0, |it| it.skipped_since(now))) > time
    }
);

/// Whether a new connection is to pass a backend over. Now and then one probes it instead.
#[inline(always)]
pub fn is_skipped(caller: &Caller, backend: &Endpoint) -> bool {
    if !is_ejected_since(caller, backend, 0) {
        return false;
    }
    if caller.protocol != Protocol::TCP {
        return true;
    }
    share_ejection(caller, backend);
    !takes_probe(caller, backend)
}

global!(
    /// Tells the node what a pod has learnt by itself.
    fn share_ejection(caller: &Caller, backend: &Endpoint) {
        caller.for_both(backend, |key| {
            let now = kernel::now();
            if caller.origin == Origin::POD
                && let Some(syns) = UNANSWERED.get(key).filter(|it| it.is_ejected(now))
                && let Some(mut health) = health(&key.backend)
            {
                health.report_timeout(caller.link, syns.last_at, now);
            }
        });
    }
);

global!(
    fn takes_probe(caller: &Caller, backend: &Endpoint) -> bool {
        let (mut key, now) = (caller.key(backend), kernel::now());
        let syns = caller.unanswered().get(&key).filter(|it| it.is_ejected(now));
        let asked_at = syns.map_or(0, |it| it.last_at);
        let Some(mut health) = health(&key.backend) else { return false };
        let seen = atomic::read(&health.probed_at);
        if !(health.is_probe_due(caller.origin, asked_at, now)
            && atomic::replace(&mut health.probed_at, seen, now))
        {
            return false;
        }
        key.backend.port = Port(0);
        if let Some(mut whole) = BACKEND_HEALTH.get(&key.backend) {
            whole.probed_at = now;
        }
        true
    }
);
