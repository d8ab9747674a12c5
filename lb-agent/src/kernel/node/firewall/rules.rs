//! Which rules ahead of NAT mean something else under zonelb. Pure.
//!
//! Under kube-proxy such a rule sees the frontend's address and port, and under zonelb the
//! backend's. So a drop is bypassed, or hits the wrong traffic, if it hangs on the destination. One
//! that goes by the source, the device or conntrack's state works as before.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
};

use lb_common::Protocol;
use lb_core::text::printable;

/// One thing that a rule asks of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Test {
    /// Its destination, or something that may have been derived from that, such as a mark.
    Destination,
    ReversePath,
    /// Something that no Service's connection is: INVALID, ICMP, multicast and the like.
    NoService,
}

impl Test {
    /// Of a packet's protocol being this one.
    pub(super) fn of_protocol(number: u8) -> Option<Self> {
        let is_served = [0, Protocol::TCP.0, Protocol::UDP.0, Protocol::SCTP.0].contains(&number);
        (!is_served).then_some(Self::NoService)
    }

    /// Of a packet's destination beginning with these bytes.
    pub(super) fn of_destination(is_v4: bool, start: &[u8]) -> Self {
        match start {
            [127 | 224..=255, ..] if is_v4 => Self::NoService,
            [0xff, ..] | [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1] if !is_v4 => {
                Self::NoService
            }
            _ => Self::Destination,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Drop,
    Accept,
    Return,
    Jump(String),
    Goto(String),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Rule {
    pub tests: Vec<Test>,
    /// Several, if it looks its verdict up in a map.
    pub verdicts: Vec<Verdict>,
}

/// The chains of a table that can be reached from prerouting, ahead of NAT.
#[derive(Debug, Default)]
pub(super) struct Table {
    /// The tool's word for the family: `ip`, `inet` or `iptables-legacy`, say.
    pub family: &'static str,
    pub name: String,
    /// Those that are hooked. A policy of dropping is their last rule.
    pub entrances: Vec<String>,
    pub chains: BTreeMap<String, Vec<Rule>>,
}

/// A chain with a drop that we bypass.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Bypassed {
    pub family: &'static str,
    pub table: String,
    pub chain: String,
    /// The hooked chain that leads to it.
    pub entrance: String,
}

impl Bypassed {
    pub(crate) const MEANING: &str = "can drop Service traffic by its destination ahead of NAT, but zonelb \
                               translates first, so such a rule sees the backend and closes no \
                               NodePort or Service address";
    pub(crate) const REMEDY: &str = "limit who may connect with --nodeport-source-ranges and \
                              loadBalancerSourceRanges, or match the backend in a forward chain";
}

impl fmt::Display for Bypassed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "table {} {}, chain {}", self.family, self.table, self.chain)?;
        if self.entrance != self.chain {
            write!(f, " (from {})", self.entrance)?;
        }
        Ok(())
    }
}

struct Walk<'a> {
    table: &'a Table,
    /// Whether an earlier rule has accepted packets by their destination.
    has_accepted: bool,
    seen: HashSet<(&'a str, bool)>,
    dropping: BTreeSet<&'a str>,
}

impl<'a> Walk<'a> {
    /// `is_sorted` says that the destination has decided which packets get this far.
    fn chain(&mut self, name: &'a str, mut is_sorted: bool) {
        if !self.seen.insert((name, is_sorted || self.has_accepted)) {
            return;
        }
        for Rule { tests, verdicts } in self.table.chains.get(name).into_iter().flatten() {
            let by_destination = tests.contains(&Test::Destination);
            if tests.contains(&Test::ReversePath) {
                // What is left after the good packets have gone on has failed that test.
                if !by_destination
                    && verdicts.iter().any(|it| matches!(it, Verdict::Accept | Verdict::Return))
                {
                    return;
                }
                continue;
            }
            for verdict in verdicts.iter().filter(|_| !tests.contains(&Test::NoService)) {
                match verdict {
                    Verdict::Drop if by_destination || is_sorted || self.has_accepted => {
                        self.dropping.insert(name);
                    }
                    Verdict::Drop => {}
                    Verdict::Accept => self.has_accepted |= by_destination || is_sorted,
                    Verdict::Return => is_sorted |= by_destination,
                    Verdict::Jump(next) => self.chain(next, by_destination || is_sorted),
                    Verdict::Goto(next) => {
                        is_sorted |= by_destination;
                        self.chain(next, is_sorted);
                    }
                }
            }
        }
    }
}

impl Table {
    pub(super) fn bypassed(&self) -> Vec<Bypassed> {
        let from = |entrance: &String| {
            let (seen, dropping) = Default::default();
            let mut walk = Walk { table: self, has_accepted: false, seen, dropping };
            walk.chain(entrance, false);
            let found = walk.dropping.into_iter().map(|chain| Bypassed {
                family: self.family,
                table: printable(&self.name),
                chain: printable(chain),
                entrance: printable(entrance),
            });
            found.collect::<Vec<_>>()
        };
        self.entrances.iter().flat_map(from).collect()
    }
}
