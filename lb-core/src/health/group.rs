//! Judges the backends of one Service port by one another, and weighs them by that. Each node does so
//! alone, once a second, from what its own clients have seen.

use std::{collections::BTreeMap, net::SocketAddr};

use lb_common::Vitals;

use super::evidence::{Ailment, Evidence, Record};
use crate::{overload::real, steering::Health};

/// A backend is slow at so many times its peers' time, and no longer at so many. In between it keeps its weight.
const SLOW: f64 = 3.0;
const RECOVERED: f64 = 2.0;
/// From here on it loses its weight at once. Below, its own load may be the cause.
const FAR_TOO_SLOW: f64 = 5.0;
/// A smaller difference in seconds is no reason to leave a zone.
const NOTICEABLE: f64 = 0.003;
/// A spare backend is farther away, and may take so many seconds longer for that.
const DISTANCE: f64 = 0.01;
/// So many SYNs in a row make a backend dark, while a peer answers this share of its own. Clients that a
/// policy denies get no answer from any.
const DARK: u32 = 10;
const OPEN: f64 = 0.8;
/// For so many seconds, a weight that an earlier agent has left waits for new evidence.
const RESUMING: u32 = 8;
/// What a weight is multiplied by in a second, and what it gains in one.
const SHARP_FALL: f64 = 0.25;
const GENTLE_FALL: f64 = 0.9;
const RISE: f64 = 0.11;
/// Few connections may well lose nothing by chance.
const RISE_AFTER_LOSSES: f64 = 0.08;
/// A backend at so many times its peers' time gains less, as more load may tip it over.
const BUSY: f64 = 1.6;
const SLOW_RISE: f64 = 0.01;
/// An outlier gets about so many connections a second, within these limits of its weight. Losses take more to show.
const PROBING: f64 = 0.25;
const LOSS_PROBING: f64 = 1.5;
const FLOOR: [f64; 2] = [0.001, 0.08];
/// The weight of one whose last probe has gone well, until its mean shows whether that lasts.
const TRIAL: f64 = 0.12;
/// A suspicion raises the probes for two seconds, to this many a second and at most to this share.
const SEARCH_RATE: f64 = 3.0;
const MOST_PROBES: f64 = 0.3;
/// In seconds: a search, and the time from one to the next.
const SEARCH: u32 = 2;
const SEARCH_INTERVAL: u32 = 12;
/// In seconds: how recent a peer's reply must be to count against a backend, and to count at all.
const FRESH: u32 = 4;
const MEMORY: u32 = 60;
/// With no peer to compare with, a time in seconds that is suspicious by itself.
const SUSPICIOUS: f64 = 0.25;

/// What one node knows of a backend.
#[derive(Clone, Copy, Debug)]
pub struct Finding {
    /// What it has done.
    pub evidence: Evidence,
    /// What is wrong with it.
    pub ailment: Option<Ailment>,
    /// Seconds since it last answered a SYN or a request, if it has.
    pub since_answer: Option<u32>,
    /// Seconds since anything was counted for it.
    pub idle: u32,
}

#[derive(Clone, Debug)]
struct Backend {
    record: Record,
    ailment: Option<Ailment>,
    weight: f64,
    /// Whether it has lost packets since it last had its whole weight.
    was_lossy: bool,
    /// For how many more seconds its weight does not rise.
    held: u32,
}

impl Backend {
    fn new(last: Vitals, weight: f64, held: u32) -> Self {
        Self { record: Record::after(last), ailment: None, weight, was_lossy: false, held }
    }

    const fn distance(&self) -> f64 {
        if self.is_spare() { DISTANCE } else { 0.0 }
    }

    /// A denied client that is bound to one backend sends all of its SYNs there.
    const fn is_unheard(&self) -> bool {
        self.record.unheard >= DARK && self.record.last.is_drawn != 0
    }

    fn is_open(&self) -> bool {
        let [syns, answers] = self.record.handshakes;
        answers >= 2.0 && answers >= OPEN * syns && !self.is_unheard()
    }

    /// What can be told without a peer.
    fn fault(&self) -> Option<Ailment> {
        let evidence = self.record.evidence;
        let failing = evidence.failing().map(|_| Ailment::Failing);
        failing.or(evidence.lossy(self.was_lossy).map(|_| Ailment::Lossy))
    }

    /// Its time as a peer. One that has only just become slow must not pass for fast.
    fn peer_time(&self) -> Option<f64> {
        let evidence = self.record.evidence;
        let is_known = evidence.latency().is_some() || evidence.silence > 0.0;
        (is_known && self.fault().is_none()).then(|| evidence.time().max(self.record.latest()))
    }

    const fn is_spare(&self) -> bool {
        self.record.last.is_spare != 0
    }
}

/// Some backends' times, the shortest first.
struct Peers(Vec<f64>);

impl Peers {
    /// The median. A backend that fails fast looks best, and so must not set the mark. A time that
    /// is `own` is left out.
    fn mark(&self, own: Option<f64>) -> Option<f64> {
        let place = (self.0.len() - usize::from(own.is_some())) / 2;
        let is_past_own = own.is_some_and(|own| self.0.get(place).is_some_and(|it| own <= *it));
        self.0.get(place + usize::from(is_past_own)).copied()
    }
}

fn exceeds(time: f64, times: f64, mark: f64) -> bool {
    time > times * mark && time > mark + NOTICEABLE
}

/// The backends of one port that this node's clients have lately used.
#[derive(Clone, Debug, Default)]
pub struct Group {
    backends: BTreeMap<SocketAddr, Backend>,
    /// For how many seconds in a row one that has its whole weight has looked odd.
    suspicion: u32,
    /// The seconds since a search for healthy peers began, until the next may.
    search: Option<u32>,
    /// The connections since a spare backend was last known to answer.
    unprobed: f64,
}

impl Group {
    fn peers(&self, is_wanted: impl Fn(&Backend) -> bool) -> Peers {
        let mut times: Vec<_> = self
            .backends
            .values()
            .filter(|it| is_wanted(it))
            .filter_map(Backend::peer_time)
            .collect();
        times.sort_by(f64::total_cmp);
        Peers(times)
    }

    /// In a protocol that has none, silence is no sign of anything.
    fn has_replies(&self) -> bool {
        self.backends.values().any(|it| it.record.evidence.latency().is_some())
    }

    /// For each backend, the time that it is held to if it is slow already, and if it is not.
    fn marks(&self) -> Vec<[Option<f64>; 2]> {
        if !self.has_replies() {
            return vec![[None; 2]; self.backends.len()];
        }
        // Peers may have become slow too, so only what they have done since the suspicion began counts.
        let age = self.suspicion.min(FRESH);
        let is_fresh =
            |it: &Backend| it.record.since_reply < age || it.record.evidence.silence > 0.0;
        let is_recent = |it: &Backend| it.record.since_reply <= MEMORY;
        let [recent, fresh] = [self.peers(is_recent), self.peers(is_fresh)];
        let recent_spares = self.peers(|it| it.is_spare() && is_recent(it)).mark(None);
        let fresh_spares = self.peers(|it| it.is_spare() && is_fresh(it)).mark(None);
        let has_searched = self.search.is_some_and(|it| it >= SEARCH);
        let fresh_spares =
            fresh_spares.zip(recent_spares).map(|(a, b)| a.max(b)).filter(|_| has_searched);
        let marks = |it: &Backend| {
            let all = [
                recent.mark(it.peer_time().filter(|_| is_recent(it))),
                fresh.mark(it.peer_time().filter(|_| is_fresh(it))),
            ];
            // The preferred backends may be most of the group, and are slow together when their zone is.
            let spares = if it.is_spare() { [None; 2] } else { [recent_spares, fresh_spares] };
            [0, 1].map(|which| all[which].into_iter().chain(spares[which]).reduce(f64::min))
        };
        self.backends.values().map(marks).collect()
    }

    /// Goes on from the counts and the weight that an earlier agent has left of a backend.
    pub fn resume(&mut self, address: SocketAddr, vitals: Vitals, weight: f64) {
        self.backends.insert(address, Backend::new(vitals, weight, RESUMING));
    }

    /// Takes in the counts of all its backends, once a second.
    pub fn observe(&mut self, all: impl IntoIterator<Item = (SocketAddr, Vitals)>) {
        let mut known = std::mem::take(&mut self.backends);
        for (address, vitals) in all {
            let new = || Backend::new(Vitals::default(), 1.0, 0);
            let mut backend = known.remove(&address).unwrap_or_else(new);
            backend.record.add(vitals);
            self.backends.insert(address, backend);
        }
        let has_replies = self.has_replies();
        let is_refuge = |it: &Backend| {
            it.fault().is_none()
                && it.record.evidence.successes > 0.0
                && (it.record.evidence.silence == 0.0 || !has_replies)
                && !it.is_unheard()
        };
        let has_open = self.backends.values().any(Backend::is_open);
        let (has_refuge, marks) = (self.backends.values().any(is_refuge), self.marks());
        let has_answered = |it: &Backend| it.record.since_answer.is_some_and(|it| it <= MEMORY);
        let has_spares = self
            .backends
            .values()
            .any(|it| it.is_spare() && has_answered(it) && it.fault().is_none());
        let preferred = self.backends.values().filter(|it| !it.is_spare()).count();
        let each = self.rate() / real(preferred.max(1));
        self.unprobed = if has_spares { 0.0 } else { self.unprobed + self.rate() };
        let mut is_suspicious = false;
        for (backend, [recent, fresh]) in self.backends.values_mut().zip(marks) {
            let (evidence, was_slow) =
                (backend.record.evidence, backend.ailment == Some(Ailment::Slow));
            let (time, mark) =
                (evidence.time() - backend.distance(), if was_slow { recent } else { fresh });
            let is_beyond = |times| mark.is_some_and(|mark| exceeds(time, times, mark));
            let is_slow =
                evidence.is_telling() && is_beyond(if was_slow { RECOVERED } else { SLOW });
            let is_unheard = backend.is_unheard();
            let dark = (is_unheard && has_open).then_some(Ailment::Dark);
            backend.ailment = dark.or(backend.fault()).or(is_slow.then_some(Ailment::Slow));
            backend.held = backend.held.saturating_sub(1);
            let probing =
                if backend.ailment == Some(Ailment::Lossy) { LOSS_PROBING } else { PROBING };
            // The longer a probe is overdue, the likelier it gets.
            let floor = (probing * (1.0 + f64::from(backend.record.idle) / 2.0) / each)
                .clamp(FLOOR[0], FLOOR[1]);
            let (latest, has_failed) =
                (backend.record.latest() - backend.distance(), backend.record.has_failed);
            let is_quick = evidence.latency().is_some()
                && recent.is_some_and(|mark| !exceeds(latest, RECOVERED, mark));
            let is_mending = !has_failed
                && evidence.silence == 0.0
                && (is_quick || backend.ailment == Some(Ailment::Failing));
            backend.weight = match backend.ailment {
                Some(_) if !has_refuge => 1.0,
                Some(Ailment::Slow | Ailment::Failing) if is_mending && backend.weight <= TRIAL => {
                    TRIAL
                }
                Some(Ailment::Slow) if !is_beyond(SLOW) => backend.weight.max(floor),
                Some(Ailment::Slow) if !is_beyond(FAR_TOO_SLOW) => {
                    (backend.weight * GENTLE_FALL).max(floor)
                }
                Some(_) => (backend.weight * SHARP_FALL).max(floor),
                None if backend.held > 0 => backend.weight,
                // Its peers have become as slow, so it has lost its weight for nothing.
                None if was_slow && time >= SUSPICIOUS => 1.0,
                None if recent.is_some_and(|mark| exceeds(time, BUSY, mark)) => {
                    (backend.weight + SLOW_RISE).min(1.0)
                }
                None if backend.was_lossy => (backend.weight + RISE_AFTER_LOSSES).min(1.0),
                None => (backend.weight + RISE).min(1.0),
            };
            backend.was_lossy = backend.ailment == Some(Ailment::Lossy)
                || backend.was_lossy && backend.weight < 1.0;
            let is_odd = backend.ailment.is_some()
                || is_unheard
                || recent.is_some_and(|mark| exceeds(time, SLOW, mark))
                || time >= SUSPICIOUS && !has_spares;
            is_suspicious |= is_odd
                && (backend.ailment.is_none() || !has_refuge)
                && backend.record.idle <= FRESH;
        }
        self.suspicion = if is_suspicious { self.suspicion.saturating_add(1) } else { 0 };
        let is_due = is_suspicious || self.unprobed * Health::GOOD.probes > 1.5;
        self.search =
            self.search.map(|it| it + 1).filter(|it| *it < SEARCH_INTERVAL).or(is_due.then_some(0));
    }

    fn rate(&self) -> f64 {
        self.backends.values().map(|it| f64::from(it.record.rate)).sum()
    }

    /// Adds what selection is to go by.
    pub fn add_to(&self, health: &mut Health) {
        let lowered = self.backends.iter().filter(|it| it.1.weight < 1.0);
        // Each change of a figure rewrites the backend set.
        let rounded = |share: f64| (share * 1000.0).ceil() / 1000.0;
        health.weights.extend(lowered.map(|(address, it)| (*address, rounded(it.weight))));
        if self.search.is_some_and(|it| it < SEARCH) {
            health.probes =
                health.probes.max(rounded((SEARCH_RATE / self.rate()).min(MOST_PROBES)));
        }
    }

    /// What is known of each.
    pub fn findings(&self) -> impl Iterator<Item = (SocketAddr, Finding)> {
        self.backends.iter().map(|(address, Backend { record, ailment, .. })| {
            let Record { evidence, since_answer, idle, .. } = *record;
            (*address, Finding { evidence, ailment: *ailment, since_answer, idle })
        })
    }

    /// Those that nobody has used for so long that their counts can go.
    pub fn forgotten(&self) -> impl Iterator<Item = SocketAddr> {
        self.backends.iter().filter(|it| it.1.record.idle > MEMORY).map(|it| *it.0)
    }
}
