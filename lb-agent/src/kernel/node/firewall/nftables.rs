//! Reads nftables' chains and rules.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{
    rules::{Rule, Table, Test, Verdict},
    xtables,
};
use crate::kernel::netlink::{Attributes, Netlink, Raw, attribute, errno};

pub(super) const KUBE_PROXY_TABLE: &str = "kube-proxy";

const GET_CHAINS: u16 = 10 << 8 | 4;
const GET_RULES: u16 = 10 << 8 | 7;
const GET_ELEMENTS: u16 = 10 << 8 | 0x0d;
const GET_GENERATION: u16 = 10 << 8 | 0x10;

/// The priority at which kube-proxy translates.
const DESTINATION_NAT: i32 = -100;
const INVALID: u32 = 1;
const EQUAL: u32 = 0;
const UNEQUAL: u32 = 1;

/// A number that changes with the rules. A kernel without nftables has none.
pub(crate) fn generation() -> Option<u32> {
    let netlink = Netlink::open(NETLINK_NETFILTER).ok()?;
    netlink.request(Raw::<4>::new(GET_GENERATION, &[])).ok()?.first()?.attributes().big_endian(&[1])
}

pub(super) struct Chain {
    family: u8,
    pub table: String,
    pub name: String,
    /// Whether every arriving packet meets it after our hook, and before kube-proxy would translate.
    is_early: bool,
    drops_the_rest: bool,
}

fn family_name(family: u8) -> &'static str {
    match family {
        1 => "inet",
        2 => "ip",
        5 => "netdev",
        7 => "bridge",
        10 => "ip6",
        _ => "other",
    }
}

fn chain(message: &Raw) -> Option<Chain> {
    const INET_INGRESS: u32 = 5;
    let (attributes, family) = (message.attributes(), message.header[0]);
    let priority = attributes.big_endian(&[4, 2]).map(u32::cast_signed);
    // Prerouting is hook 0, and so is a device's ingress.
    let is_early = match (family_name(family), attributes.big_endian(&[4, 1])) {
        ("inet", Some(INET_INGRESS)) | ("netdev" | "bridge", Some(0)) => true,
        ("inet" | "ip" | "ip6", Some(0)) => priority <= Some(DESTINATION_NAT),
        _ => false,
    };
    let drops_the_rest = attributes.big_endian(&[5]) == Some(0);
    Some(Chain {
        family,
        table: attributes.text(&[1])?,
        name: attributes.text(&[3])?,
        is_early,
        drops_the_rest,
    })
}

pub(super) fn chains() -> Result<Vec<Chain>> {
    match Netlink::open(NETLINK_NETFILTER).and_then(|it| it.dump(&Raw::new(GET_CHAINS, &[]))) {
        Err(error)
            if matches!(
                errno(&error),
                Some(libc::EINVAL | libc::EPROTONOSUPPORT | libc::EOPNOTSUPP)
            ) =>
        {
            Ok(Vec::new())
        }
        chains => {
            Ok(chains.context("cannot list nftables' chains")?.iter().filter_map(chain).collect())
        }
    }
}

/// What is reached from each early chain. We do what kube-proxy's own would.
pub(super) fn early_tables() -> Result<Vec<Table>> {
    let early = chains()?.into_iter().filter(|it| it.is_early && it.table != KUBE_PROXY_TABLE);
    let table = |entrance: Chain| {
        let reader = Reader { netlink: Netlink::open(NETLINK_NETFILTER)?, of: &entrance };
        let (mut chains, mut wanted) = (BTreeMap::new(), vec![entrance.name.clone()]);
        while let Some(name) = wanted.pop() {
            if chains.contains_key(&name) {
                continue;
            }
            let mut rules = reader.rules(&name)?;
            for verdict in rules.iter().flat_map(|it| &it.verdicts) {
                if let Verdict::Jump(next) | Verdict::Goto(next) = verdict {
                    wanted.push(next.clone());
                }
            }
            if name == entrance.name && entrance.drops_the_rest {
                rules.push(Rule { tests: Vec::new(), verdicts: vec![Verdict::Drop] });
            }
            chains.insert(name, rules);
        }
        let family = family_name(entrance.family);
        Ok(Table { family, name: entrance.table, entrances: vec![entrance.name], chains })
    };
    early.map(table).collect()
}

/// What an expression has put into a register, for the next to compare.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loaded {
    Protocol,
    /// The start of the destination address.
    Destination {
        is_v4: bool,
    },
    /// Conntrack's state, under a mask.
    State(u32),
    Other,
}

fn verdict(data: Attributes<'_>) -> Option<Verdict> {
    let verdict = data.nested(&[2]);
    match verdict.big_endian(&[1])?.cast_signed() {
        0 => Some(Verdict::Drop),
        1 => Some(Verdict::Accept),
        -3 => verdict.text(&[2]).map(Verdict::Jump),
        -4 => verdict.text(&[2]).map(Verdict::Goto),
        -5 => Some(Verdict::Return),
        _ => None,
    }
}

/// What an expression loads, and whether that depends on the destination.
fn load(name: &str, data: Attributes<'_>) -> Option<(Loaded, bool)> {
    const NETWORK: u32 = 1;
    const TRANSPORT: u32 = 2;
    // Without a register to load into, it sets something.
    let number = |kind| data.big_endian(&[kind]);
    Some(match name {
        "payload" if number(1).is_some() => match (number(2)?, number(3)?, number(4)?) {
            (NETWORK, 6 | 9, 1) => (Loaded::Protocol, false),
            (NETWORK, at @ (16 | 24), _) => (Loaded::Destination { is_v4: at == 16 }, true),
            (NETWORK, at, _) => (Loaded::Other, (16..40).contains(&at)),
            (TRANSPORT, at, len) => (Loaded::Other, at < 4 && at.saturating_add(len) > 2),
            _ => (Loaded::Other, false),
        },
        "meta" if number(1).is_some() => match number(2)? {
            16 => (Loaded::Protocol, false),
            key => (Loaded::Other, key == libc::NFT_META_MARK.cast_unsigned()),
        },
        "ct" if number(1).is_some() => match number(2)? {
            0 => (Loaded::State(u32::MAX), false),
            // Its mark, and its addresses and ports.
            key => (Loaded::Other, matches!(key, 3 | 8 | 9 | 11 | 12 | 19..=22)),
        },
        "fib" => (Loaded::Other, number(3)? & 2 != 0),
        "socket" => (Loaded::Other, true),
        _ => return None,
    })
}

struct Reader<'a> {
    netlink: Netlink,
    of: &'a Chain,
}

impl Reader<'_> {
    /// The rules of a chain, or the elements of a set. One that has just gone has none.
    fn dump(&self, kind: u16, name: &str) -> Result<Vec<Raw>> {
        let text = |kind, text: &str| attribute(kind, &[text.as_bytes(), &[0]].concat());
        let request = Raw::new(kind, &[text(1, &self.of.table), text(2, name)]);
        match self.netlink.dump(&request.of_family(self.of.family)) {
            Err(error) if errno(&error) == Some(libc::ENOENT) => Ok(Vec::new()),
            result => result.context("cannot list nftables' rules"),
        }
    }

    fn rules(&self, chain: &str) -> Result<Vec<Rule>> {
        self.dump(GET_RULES, chain)?
            .iter()
            .map(|it| self.rule(it.attributes().nested(&[4])))
            .collect()
    }

    fn rule(&self, expressions: Attributes<'_>) -> Result<Rule> {
        let (mut rule, mut loaded) = (Rule::default(), Loaded::Other);
        for expression in expressions.iter().map(|(_, value)| Attributes(value)) {
            let (name, data) = (expression.text(&[1]).unwrap_or_default(), expression.nested(&[2]));
            if let Some((now, by_destination)) = load(&name, data) {
                loaded = now;
                rule.tests.extend(by_destination.then_some(Test::Destination));
                // The route back to the source is asked for its device, and not for its type.
                let is_reverse =
                    name == "fib" && !by_destination && data.big_endian(&[2]) != Some(3);
                rule.tests.extend(is_reverse.then_some(Test::ReversePath));
                continue;
            }
            match (name.as_str(), loaded) {
                ("bitwise", Loaded::State(_)) => {
                    loaded = Loaded::State(data.number(&[4, 1]).unwrap_or(0));
                }
                ("cmp", _) => {
                    let value = data.value(&[3, 1]).unwrap_or_default();
                    rule.tests.extend(match (loaded, data.big_endian(&[2]), value) {
                        (Loaded::Protocol, Some(EQUAL), [number]) => Test::of_protocol(*number),
                        (Loaded::Destination { is_v4 }, Some(EQUAL), _) => {
                            Some(Test::of_destination(is_v4, value))
                        }
                        (Loaded::State(INVALID), Some(UNEQUAL), [0, 0, 0, 0]) => {
                            Some(Test::NoService)
                        }
                        (Loaded::State(_), Some(EQUAL), _) if value == INVALID.to_ne_bytes() => {
                            Some(Test::NoService)
                        }
                        _ => None,
                    });
                }
                ("immediate", _) => rule.verdicts.extend(verdict(data.nested(&[2]))),
                ("reject", _) => rule.verdicts.push(Verdict::Drop),
                // Register 0 holds the verdict.
                ("lookup", _) if data.big_endian(&[3]) == Some(0) => {
                    let map = data.text(&[1]).unwrap_or_default();
                    rule.verdicts.extend(self.verdicts(&map, matches!(loaded, Loaded::State(_)))?);
                }
                ("match", _) => {
                    let settings = data.value(&[3]).unwrap_or_default();
                    rule.tests
                        .extend(xtables::test(&data.text(&[1]).unwrap_or_default(), settings));
                }
                ("target", _) => {
                    rule.verdicts.extend(data.text(&[1]).and_then(|it| xtables::verdict(&it)));
                }
                _ => {}
            }
        }
        Ok(rule)
    }

    fn verdicts(&self, map: &str, by_state: bool) -> Result<Vec<Verdict>> {
        let mut verdicts = Vec::new();
        for message in self.dump(GET_ELEMENTS, map)? {
            let elements = message.attributes().nested(&[3]).iter().map(|(_, it)| Attributes(it));
            let valid = elements.filter(|it| !by_state || it.number(&[1, 1]) != Some(INVALID));
            verdicts.extend(valid.filter_map(|it| verdict(it.nested(&[2]))));
            verdicts.dedup();
        }
        Ok(verdicts)
    }
}
