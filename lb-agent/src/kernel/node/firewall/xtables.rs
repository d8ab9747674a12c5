//! iptables' matches and targets, which both of its back ends store alike.

use super::rules::{Test, Verdict};

/// They see the same before and after the destination is translated.
const INDIFFERENT: [&str; 24] = [
    "comment",
    "connlimit",
    "devgroup",
    "dscp",
    "ecn",
    "frag",
    "hashlimit",
    "hl",
    "ipv6header",
    "length",
    "limit",
    "mac",
    "physdev",
    "pkttype",
    "policy",
    "quota",
    "recent",
    "rt",
    "statistic",
    "tcpmss",
    "time",
    "tos",
    "ttl",
    "cpu",
];

fn half(data: &[u8], at: usize) -> Option<u16> {
    data.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

/// What the match with this name and these settings asks. One that is not known may ask anything.
pub(super) fn test(name: &str, data: &[u8]) -> Option<Test> {
    const INVALID: u16 = 1;
    let has_ports = |at| (half(data, at), half(data, at + 2)) != (Some(0), Some(u16::MAX));
    let by_destination = match name {
        "rpfilter" => return Some(Test::ReversePath),
        "icmp" | "icmp6" | "ah" | "esp" => return Some(Test::NoService),
        "state" => return (half(data, 0) == Some(INVALID)).then_some(Test::NoService),
        "conntrack" => {
            const BY_STATE: u16 = 1;
            const ORIGINAL_DESTINATION_OR_REPLY_SOURCE: u16 = 1 << 3 | 1 << 4 | 1 << 9 | 1 << 10;
            let [asked, inverted, states] = [146, 148, 150].map(|at| half(data, at).unwrap_or(0));
            if asked & !inverted & BY_STATE != 0 && states == INVALID {
                return Some(Test::NoService);
            }
            asked & ORIGINAL_DESTINATION_OR_REPLY_SOURCE != 0
        }
        "tcp" | "udp" => has_ports(4),
        "sctp" => has_ports(0),
        // Zero stands for source ports.
        "multiport" => data.first() != Some(&0),
        "addrtype" => half(data, 2) != Some(0),
        "iprange" => data.get(64).is_none_or(|flags| flags & 2 != 0),
        // Each dimension of a set has a bit that makes it the source's.
        "set" => match data {
            [_, _, dimensions, flags, ..] => {
                (1..=(*dimensions).min(7)).any(|it| flags >> it & 1 == 0)
            }
            _ => true,
        },
        _ => !INDIFFERENT.contains(&name),
    };
    by_destination.then_some(Test::Destination)
}

/// The verdict of a target that is not one of the standard ones.
pub(super) fn verdict(target: &str) -> Option<Verdict> {
    matches!(target, "REJECT" | "TARPIT").then_some(Verdict::Drop)
}
