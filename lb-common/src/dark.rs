//! When a backend that leaves SYNs unanswered is skipped: for one client, and for the whole node.

use bytemuck::{Pod, Zeroable};

use crate::{Addr, Endpoint, SECOND, code};

/// A SYN counts as unanswered a little before Linux sends it again.
const PATIENCE: u64 = 9 * SECOND / 10;
/// What one pod has seen is worth this long to another.
const MEMORY: u64 = 30 * SECOND;
/// Between two probes of a backend that has answered neither.
const SPACING: u64 = 2 * SECOND;

code! {
    /// Who connects.
    Asker {
        /// A pod of this node.
        POD = 0 "pod",
        /// Another host, whose address may be forged.
        OUTSIDE = 1 "outside",
        /// A socket of the node. They all count as one client.
        NODE = 2 "node",
    }
}

impl Asker {
    /// How long it waits before it tries a dark backend again. A socket's probe cannot fail over.
    #[inline]
    const fn pause(self) -> u64 {
        if self.0 == Self::NODE.0 { 20 * SECOND } else { 4 * SECOND }
    }
}

/// A client and a backend. Port zero stands for all of the backend's TCP ports, and is what UDP goes by.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Pairing {
    /// The backend.
    pub backend: Endpoint,
    /// Zeros for the node's sockets.
    pub client: Addr,
}

/// The SYNs that a client has sent to a backend since its last answer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Silence {
    /// When the first was sent.
    pub since: u64,
    /// When the second was, or zero.
    pub second_at: u64,
    /// When the last was.
    pub last_at: u64,
}

impl Silence {
    /// Notes another SYN.
    #[inline]
    pub const fn lengthen(&mut self, now: u64) {
        if self.since == 0 {
            self.since = now;
        } else if self.second_at == 0 {
            self.second_at = now;
        }
        self.last_at = now;
    }

    /// Whether two in a row have had no answer.
    #[inline]
    pub const fn is_dark(&self, now: u64) -> bool {
        self.second_at != 0 && now >= self.second_at + PATIENCE
    }
}

/// What the node knows of a backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Standing {
    /// When it last answered anybody.
    pub answered_at: u64,
    /// When it was last given a connection though it was dark.
    pub probed_at: u64,
    /// Since when every client skips it, or zero.
    pub dark_since: u64,
    /// When a pod last found it silent.
    pub accused_at: u64,
    /// The link of the first pod that has, since the last answer.
    pub witness: u32,
    /// How often pods have.
    pub accusations: u16,
    /// Nonzero once a second pod has.
    pub is_seconded: u16,
}

impl Standing {
    /// Notes an answer to any client.
    #[inline]
    pub const fn answer(&mut self, now: u64) {
        (self.answered_at, self.dark_since, self.accusations) = (now, 0, 0);
    }

    /// Notes that a SYN, which the pod on the link `witness` sent at `asked_at`, has had no answer.
    #[inline]
    pub const fn accuse(&mut self, witness: u32, asked_at: u64, now: u64) {
        if asked_at <= self.answered_at || now > asked_at + MEMORY {
            return;
        }
        if self.accusations == 0 || now > self.accused_at + MEMORY {
            (self.witness, self.accusations, self.is_seconded) = (witness, 0, 0);
        }
        (self.accused_at, self.accusations) = (now, self.accusations.saturating_add(1));
        self.is_seconded |= (witness != self.witness) as u16;
        if self.is_seconded != 0 && self.accusations >= 3 && self.dark_since == 0 {
            (self.dark_since, self.probed_at) = (now, now);
        }
    }

    /// Since when the whole node skips it, or zero. Without probes that is soon forgotten.
    #[inline]
    pub const fn skipped_since(&self, now: u64) -> u64 {
        if now < self.probed_at + Asker::NODE.pause() + SPACING { self.dark_since } else { 0 }
    }

    /// Whether a client that finds it dark is to try it all the same. `asked_at` is when that
    /// client last did, if it is dark by the client's own SYNs, and else zero.
    #[inline]
    pub const fn is_probe_due(&self, asker: Asker, asked_at: u64, now: u64) -> bool {
        let spacing = if asker.0 == Asker::NODE.0 { asker.pause() } else { SPACING };
        (asked_at == 0 || now >= asked_at + asker.pause())
            && (self.answered_at > self.probed_at || now >= self.probed_at + spacing)
    }
}

impl Silence {
    /// Since when its client skips the backend, or zero. Without probes that is soon forgotten.
    #[inline]
    pub const fn skipped_since(&self, now: u64) -> u64 {
        if self.is_dark(now) && now < self.last_at + Asker::NODE.pause() + SPACING {
            self.second_at + PATIENCE
        } else {
            0
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1000 * SECOND;

    #[test]
    fn syns_that_are_still_on_their_way_make_nothing_dark() {
        let mut silence = Silence::default();
        silence.lengthen(START);
        assert!(!silence.is_dark(START + 60 * SECOND));
        (0..100).for_each(|_| silence.lengthen(START + SECOND));
        assert!(!silence.is_dark(START + 3 * SECOND / 2) && silence.is_dark(START + 2 * SECOND));
    }

    #[test]
    fn the_node_needs_two_pods_and_no_answer_between_them() {
        let mut standing = Standing::default();
        (0..9).for_each(|_| standing.accuse(1, START, START + SECOND));
        assert_eq!(standing.dark_since, 0);
        standing.answer(START + SECOND);
        for witness in [1, 2, 3] {
            standing.accuse(witness, START, START + 2 * SECOND);
        }
        assert_eq!(standing.dark_since, 0);
        for witness in [1, 1, 2] {
            standing.accuse(witness, START + 2 * SECOND, START + 3 * SECOND);
        }
        assert_eq!(standing.skipped_since(START + 4 * SECOND), START + 3 * SECOND);
        let is_due = |asker, seconds| standing.is_probe_due(asker, 0, START + seconds * SECOND);
        assert_eq!(
            [
                is_due(Asker::POD, 4),
                is_due(Asker::POD, 5),
                is_due(Asker::NODE, 5),
                is_due(Asker::NODE, 23)
            ],
            [false, true, false, true]
        );
    }
}
