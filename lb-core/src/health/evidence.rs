//! What one backend has lately done, from the counts of each second.

use lb_common::Vitals;
use serde::{Deserialize, Serialize};

/// The fewest outcomes that a mean is taken of, where they come seldom.
const FEWEST_KEPT: f64 = 3.0;
/// What a retransmission still weighs a second later, and how many are remembered.
const LOSS_DECAY: f64 = 0.86;
const MOST_LOSSES: f64 = 4.0;

/// What is wrong with a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ailment {
    /// It answers no SYN.
    Dark,
    /// It refuses connections, or ends them without a reply.
    Failing,
    /// Packets to it or from it are lost.
    Lossy,
    /// It replies much later than its peers, or not at all.
    Slow,
}

impl Ailment {
    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Dark => "dark",
            Self::Failing => "failing",
            Self::Lossy => "lossy",
            Self::Slow => "slow",
        }
    }
}

/// Sums in which older events weigh less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    /// Its replies.
    pub replies: f64,
    /// The sum of the binary logarithms of their delays in microseconds.
    pub logarithms: f64,
    /// The least of its mean times in the last three seconds that had any replies.
    pub fastest: f64,
    /// The connections that it has accepted, or its replies if those are more.
    pub successes: f64,
    /// The connections that it has refused, or has ended without a reply.
    pub failures: f64,
    /// Its handshakes and requests.
    pub questions: f64,
    /// Those that were sent again.
    pub losses: f64,
    /// For how many seconds it has left several requests unanswered, and answered none.
    pub silence: f64,
}

impl Evidence {
    /// The geometric mean of its times to reply, in seconds. A stall or two hardly move that.
    pub fn latency(&self) -> Option<f64> {
        (self.replies >= 0.5).then(|| (self.logarithms / self.replies).exp2() / 1e6)
    }

    /// The seconds that a reply takes, as far as is known.
    pub fn time(&self) -> f64 {
        self.latency().unwrap_or(0.0).max(self.silence)
    }

    /// Whether that time is more than chance.
    pub fn is_telling(&self) -> bool {
        self.replies >= 2.0 || self.time() >= 1.0
    }

    /// The share of its outcomes that are failures, if that is alarming.
    pub fn failing(&self) -> Option<f64> {
        Some(self.failures / (self.failures + self.successes))
            .filter(|it| self.failures >= 2.0 && *it >= 0.3)
    }

    /// The share of its questions that were sent again, if that is alarming. Less is, once it `was`.
    pub fn lossy(&self, was: bool) -> Option<f64> {
        let (losses, share) = if was { (0.5, 0.01) } else { (2.5, 0.03) };
        Some((self.losses / self.questions).min(1.0))
            .filter(|it| self.losses >= losses && *it >= share)
    }

    /// With what another node has seen. It is silent only if it is so to both.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self {
            replies: self.replies + other.replies,
            logarithms: self.logarithms + other.logarithms,
            fastest: [self, other]
                .iter()
                .filter(|it| it.replies > 0.0)
                .map(|it| it.fastest)
                .reduce(f64::min)
                .unwrap_or(0.0),
            successes: self.successes + other.successes,
            failures: self.failures + other.failures,
            questions: self.questions + other.questions,
            losses: self.losses + other.losses,
            silence: self.silence.min(other.silence),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Record {
    pub last: Vitals,
    pub evidence: Evidence,
    /// The requests since its last answer, and the seconds since the first of those.
    unanswered: u32,
    waited: u32,
    /// The mean times of the last seconds that had any replies, the latest first.
    latencies: [Option<f64>; 3],
    /// Whether the last second that had any outcomes had failures.
    pub has_failed: bool,
    /// The SYNs since it last answered one, which is none if that was in the last second.
    pub unheard: u32,
    /// Its recent SYNs, and how many of those it has answered.
    pub handshakes: [f64; 2],
    /// New connections in the last second.
    pub rate: u32,
    /// Seconds since its last reply, since it last answered a SYN or a request, and since anything.
    pub since_reply: u32,
    pub since_answer: Option<u32>,
    pub idle: u32,
}

/// What is kept of so many `old` events, when so many `new` ones come.
fn kept(old: f64, new: f64) -> f64 {
    (FEWEST_KEPT.max(new / 2.0) / old).min(1.0)
}

impl Record {
    /// One that takes in only what is counted beyond these.
    pub(super) fn after(last: Vitals) -> Self {
        Self { last, ..Self::default() }
    }

    /// The mean time of the last second that had any replies, or zero.
    pub(super) fn latest(&self) -> f64 {
        self.latencies[0].unwrap_or(0.0)
    }

    /// Takes in its counts, once a second.
    pub(super) fn add(&mut self, vitals: Vitals) {
        let (new, all) =
            (vitals.since(&std::mem::replace(&mut self.last, vitals)), &mut self.evidence);
        let answers = new.replies.saturating_add(new.failed).saturating_add(new.ended);
        (self.unanswered, self.waited) = if answers > 0 || self.unanswered == 0 {
            (new.requests.saturating_sub(answers), 0)
        } else {
            (self.unanswered.saturating_add(new.requests), self.waited + 1)
        };
        // One request may well have no reply.
        all.silence = if self.unanswered >= 2 { self.waited.into() } else { 0.0 };
        let second = Evidence {
            replies: new.replies.into(),
            logarithms: f64::from(new.logarithms) / f64::from(Vitals::STEPS),
            // Some protocols have no replies.
            successes: new.replies.max(new.accepted.saturating_sub(new.failed)).into(),
            failures: new.failed.into(),
            ..Evidence::default()
        };
        if let Some(latency) = second.latency() {
            let kept = kept(all.replies, second.replies);
            all.replies = kept * all.replies + second.replies;
            all.logarithms = kept * all.logarithms + second.logarithms;
            self.latencies = [Some(latency), self.latencies[0], self.latencies[1]];
            all.fastest = self.latencies.into_iter().flatten().fold(latency, f64::min);
        }
        if let outcomes @ 1.0.. = second.successes + second.failures {
            self.has_failed = new.failed > 0;
            let kept = kept(all.successes + all.failures, outcomes);
            all.successes = kept * all.successes + second.successes;
            all.failures = kept * all.failures + second.failures;
        }
        all.losses = LOSS_DECAY * all.losses + f64::from(new.retransmitted);
        all.questions =
            LOSS_DECAY * all.questions + f64::from(new.accepted) + f64::from(new.requests);
        if all.losses > MOST_LOSSES {
            (all.questions, all.losses) = (all.questions * MOST_LOSSES / all.losses, MOST_LOSSES);
        }
        let heard = new.accepted.max(new.failed);
        self.unheard = if heard > 0 { 0 } else { self.unheard.saturating_add(new.syns) };
        self.handshakes = [(0, new.syns), (1, heard)]
            .map(|(at, more)| LOSS_DECAY * self.handshakes[at] + f64::from(more));
        self.rate = new.syns;
        self.since_reply = if new.replies > 0 { 0 } else { self.since_reply.saturating_add(1) };
        self.since_answer = if answers | new.accepted > 0 {
            Some(0)
        } else {
            self.since_answer.map(|it| it.saturating_add(1))
        };
        self.idle = if new == Vitals::default() { self.idle.saturating_add(1) } else { 0 };
    }
}
