//! Reads a table of the old iptables.

use std::{collections::BTreeMap, fs, os::fd::AsRawFd};

use anyhow::{Context, Result};
use lb_core::model::Family;
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

use super::{
    rules::{Rule, Table, Test, Verdict},
    xtables,
};
use crate::kernel::netlink::c_text;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// Where the settings of a match or a target begin, after its size and its name.
const SETTINGS: usize = 32;
const NOT_DESTINATION: u8 = 0x10;
const NOT_PROTOCOL: u8 = 0x40;

/// Where the fields of an `ipt_entry` or an `ip6t_entry` are.
struct Layout {
    address_len: usize,
    protocol: usize,
    /// The flags that invert follow these.
    flags: usize,
    goto_flag: u8,
    /// The offset of the target, and then that of the next entry.
    offsets: usize,
    matches: usize,
}

const V4: Layout =
    Layout { address_len: 4, protocol: 80, flags: 82, goto_flag: 2, offsets: 88, matches: 112 };
const V6: Layout =
    Layout { address_len: 16, protocol: 128, flags: 131, goto_flag: 4, offsets: 140, matches: 168 };

fn half(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The name and the settings of a match or a target.
fn extension(bytes: &[u8]) -> Option<(String, &[u8])> {
    Some((c_text(bytes.get(2..SETTINGS - 1)?), bytes.get(SETTINGS..half(bytes, 0)?)?))
}

impl Layout {
    /// Each entry, with its offset.
    fn entries<'a>(&self, table: &'a [u8]) -> impl Iterator<Item = (usize, &'a [u8])> {
        let entry_at = move |at: usize| {
            let len = half(table, at + self.offsets + 2).filter(|len| *len > self.matches)?;
            Some((at, table.get(at..at + len)?))
        };
        std::iter::successors(entry_at(0), move |(at, entry)| entry_at(at + entry.len()))
    }

    fn target<'a>(&self, entry: &'a [u8]) -> Option<(String, &'a [u8])> {
        extension(entry.get(half(entry, self.offsets)?..)?)
    }

    /// `starts` has the name of the chain that begins at each offset.
    fn rule(&self, entry: &[u8], starts: &BTreeMap<usize, String>) -> Option<Rule> {
        let (len, mut rule) = (self.address_len, Rule::default());
        let (flags, inverted) = (entry[self.flags], entry[self.flags + 1]);
        if entry[3 * len..4 * len].iter().any(|mask| *mask != 0) {
            let is_inverted = inverted & NOT_DESTINATION != 0;
            let start = if is_inverted { &[] } else { &entry[len..2 * len] };
            rule.tests.push(Test::of_destination(len == 4, start));
        }
        let protocol = half(entry, self.protocol)?.try_into().ok()?;
        rule.tests.extend(Test::of_protocol(protocol).filter(|_| inverted & NOT_PROTOCOL == 0));
        let mut matches = entry.get(self.matches..half(entry, self.offsets)?)?;
        while let Some((name, settings)) = extension(matches) {
            rule.tests.extend(xtables::test(&name, settings));
            matches = &matches[SETTINGS + settings.len()..];
        }
        let (target, settings) = self.target(entry)?;
        rule.verdicts.extend(if target.is_empty() {
            match word(settings, 0)?.cast_signed() {
                -1 => Some(Verdict::Drop),
                -2 => Some(Verdict::Accept),
                -5 => Some(Verdict::Return),
                to => {
                    let next = usize::try_from(to).ok().and_then(|to| starts.get(&to)).cloned();
                    next.map(if flags & self.goto_flag == 0 {
                        Verdict::Jump
                    } else {
                        Verdict::Goto
                    })
                }
            }
        } else {
            xtables::verdict(&target)
        });
        Some(rule)
    }

    fn chains(&self, info: &[u8], table: &[u8]) -> BTreeMap<String, Vec<Rule>> {
        let hooked = word(info, 32).unwrap_or(0);
        let built_in = HOOKS.iter().enumerate().filter(|(hook, _)| hooked >> hook & 1 != 0);
        let mut starts: BTreeMap<_, _> = built_in
            .filter_map(|(hook, name)| {
                Some((word(info, 36 + 4 * hook)? as usize, (*name).to_owned()))
            })
            .collect();
        // A chain of the user's comes after an entry that holds its name.
        for (at, entry) in self.entries(table) {
            if let Some((_, name)) = self.target(entry).filter(|(target, _)| target == "ERROR") {
                starts.insert(at + entry.len(), c_text(name));
            }
        }
        let mut chains = BTreeMap::<_, Vec<_>>::new();
        for (at, entry) in self.entries(table) {
            if let Some((_, name)) = starts.range(..=at).next_back() {
                chains.entry(name.clone()).or_default().extend(self.rule(entry, &starts));
            }
        }
        chains
    }
}

/// The table with this name, if the node has one.
pub(super) fn table(family: Family, name: &str) -> Result<Option<Table>> {
    let (prefix, tool, domain, level, layout) = match family {
        Family::V4 => ("ip", "iptables-legacy", Domain::IPV4, libc::SOL_IP, V4),
        Family::V6 => ("ip6", "ip6tables-legacy", Domain::IPV6, libc::SOL_IPV6, V6),
    };
    // Asking for a table would create it.
    let tables = fs::read_to_string(format!("/proc/net/{prefix}_tables_names"));
    if !tables.is_ok_and(|names| names.lines().any(|it| it == name)) {
        return Ok(None);
    }
    let socket = Socket::new(domain, Type::DGRAM, None)?;
    let ask = |option, buffer: &mut [u8]| {
        buffer[..name.len()].copy_from_slice(name.as_bytes());
        let mut len = buffer.len().try_into().or(Err(Errno::E2BIG))?;
        let to = buffer.as_mut_ptr().cast();
        // SAFETY: `to` has room for `len` bytes.
        Errno::result(unsafe {
            libc::getsockopt(socket.as_raw_fd(), level, option, to, &raw mut len)
        })
    };
    // `ipt_getinfo` ends with the size of the rules. `ipt_get_entries` has it after the name.
    let read = || {
        let mut info = [0; 84];
        ask(GET_INFO, &mut info)?;
        let mut entries = vec![0; 40 + word(&info, 80).unwrap_or(0) as usize];
        entries[32..36].copy_from_slice(&info[80..]);
        ask(GET_ENTRIES, &mut entries)?;
        Ok(layout.chains(&info, &entries[40..]))
    };
    // The table may be replaced between the two questions.
    let chains = std::iter::repeat_with(read).take(10).find(|it| !matches!(it, Err(Errno::EAGAIN)));
    let chains = chains
        .unwrap_or(Err(Errno::EAGAIN))
        .with_context(|| format!("cannot read {tool}'s {name} table"))?;
    Ok(Some(Table { family: tool, name: name.into(), entrances: vec![HOOKS[0].into()], chains }))
}
