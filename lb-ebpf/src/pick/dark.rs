//! Learns which backends leave SYNs unanswered, and says whether a client is to skip one.

use aya_ebpf::{macros::map, maps::LruHashMap};
use lb_common::{Addr, Asker, Endpoint, Pairing, Port, Protocol, Silence, Standing};

use crate::sys::{atomic, global::global, kernel, maps::Table};

#[map(name = "standings")]
static STANDINGS: LruHashMap<Endpoint, Standing> = LruHashMap::with_max_entries(1, 0);
#[map(name = "silences")]
static SILENCES: LruHashMap<Pairing, Silence> = LruHashMap::with_max_entries(1, 0);
/// Forged sources must not push the pods' entries out.
#[map(name = "outside_silences")]
static OUTSIDE_SILENCES: LruHashMap<Pairing, Silence> = LruHashMap::with_max_entries(1, 0);

static NO_SILENCE: Silence = Silence { since: 0, second_at: 0, last_at: 0 };
static NO_STANDING: Standing = Standing {
    answered_at: 0,
    probed_at: 0,
    dark_since: 0,
    accused_at: 0,
    witness: 0,
    accusations: 0,
    is_seconded: 0,
};

/// A client, as far as dark backends are concerned.
#[derive(Clone, Copy)]
pub struct Caller {
    /// Zeros for the node's sockets.
    pub addr: Addr,
    /// Tells a pod from the others, whatever addresses it uses.
    pub link: u32,
    pub asker: Asker,
    pub protocol: Protocol,
}

impl Caller {
    #[inline(always)]
    pub const fn node(protocol: Protocol) -> Self {
        Self { addr: Addr([0; 4]), link: 0, asker: Asker::NODE, protocol }
    }

    #[inline(always)]
    fn silences(&self) -> &'static LruHashMap<Pairing, Silence> {
        if self.asker == Asker::OUTSIDE { &OUTSIDE_SILENCES } else { &SILENCES }
    }

    /// Does something for the backend's port, and then for its address.
    #[inline(always)]
    fn for_both(&self, backend: &Endpoint, each: impl Fn(&Pairing)) {
        let mut key = Pairing { backend: *backend, client: self.addr };
        each(&key);
        key.backend.port = Port(0);
        each(&key);
    }
}

#[inline(always)]
fn standing(backend: &Endpoint) -> Option<&'static mut Standing> {
    STANDINGS.entry_or(backend, &NO_STANDING)
}

global! {
    /// Notes a SYN.
    pub fn asked[note_syn](caller: &Caller, backend: &Endpoint) -> () {
        caller.for_both(backend, |key| {
            if let Some(silence) = caller.silences().entry_or(key, &NO_SILENCE) {
                silence.lengthen(kernel::now());
            }
        });
    }
}

global! {
    /// Notes the answer to one, even if that is a reset.
    pub fn answered[note_answer](caller: &Caller, backend: &Endpoint) -> () {
        caller.for_both(backend, |key| {
            caller.silences().delete(key);
            if let Some(standing) = standing(&key.backend) {
                standing.answer(kernel::now());
            }
        });
    }
}

global! {
    /// Notes that the client has had to send again the SYN that it sent at `asked_at`.
    pub fn unanswered[note_silence](caller: &Caller, backend: &Endpoint, asked_at: u64) -> () {
        caller.for_both(backend, |key| {
            if caller.asker == Asker::POD && let Some(standing) = standing(&key.backend) {
                standing.accuse(caller.link, asked_at, kernel::now());
            }
        });
    }
}

#[inline(always)]
fn key(caller: &Caller, backend: &Endpoint) -> Pairing {
    let port = if caller.protocol == Protocol::TCP { backend.port } else { Port(0) };
    Pairing { backend: Endpoint::new(backend.addr, port), client: caller.addr }
}

/// Since when a backend is dark for the client, or zero.
#[inline(always)]
pub fn darkness(caller: &Caller, backend: &Endpoint) -> u64 {
    let (key, now) = (key(caller, backend), kernel::now());
    let own = caller.silences().entry(&key).map_or(0, |it| it.skipped_since(now));
    own.max(STANDINGS.entry(&key.backend).map_or(0, |it| it.skipped_since(now)))
}

global! {
    /// Whether a backend has become dark for the client later than `time`.
    pub fn is_dark_since[check_darkness](caller: &Caller, backend: &Endpoint, time: u64) -> bool {
        darkness(caller, backend) > time
    }
}

#[inline(always)]
pub fn is_skipped(caller: &Caller, backend: &Endpoint) -> bool {
    if !is_dark_since(caller, backend, 0) {
        return false;
    }
    if caller.protocol != Protocol::TCP {
        return true;
    }
    testify(caller, backend);
    !takes_probe(caller, backend)
}

global! {
    /// Tells the node what a pod has learnt by itself.
    fn testify[report_darkness](caller: &Caller, backend: &Endpoint) -> () {
        caller.for_both(backend, |key| {
            let now = kernel::now();
            if caller.asker == Asker::POD
                && let Some(silence) = SILENCES.entry(key).filter(|it| it.is_dark(now))
                && let Some(standing) = standing(&key.backend)
            {
                standing.accuse(caller.link, silence.last_at, now);
            }
        });
    }
}

global! {
    fn takes_probe[claim_probe](caller: &Caller, backend: &Endpoint) -> bool {
        let (mut key, now) = (key(caller, backend), kernel::now());
        let asked_at = caller.silences().entry(&key).filter(|it| it.is_dark(now)).map_or(0, |it| it.last_at);
        let Some(standing) = standing(&key.backend) else { return false };
        let seen = atomic::read(&standing.probed_at);
        if !(standing.is_probe_due(caller.asker, asked_at, now) && atomic::replace(&mut standing.probed_at, seen, now)) {
            return false;
        }
        key.backend.port = Port(0);
        if let Some(whole) = STANDINGS.entry(&key.backend) {
            whole.probed_at = now;
        }
        true
    }
}
