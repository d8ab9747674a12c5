//! The kernel settings that the datapath depends on.

use std::{fs, path::PathBuf, str::FromStr};

use anyhow::{Context, Result};

/// A range of ports that is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    /// The first port, which is not zero.
    pub first: u16,
    /// The last port.
    pub last: u16,
}

impl FromStr for PortRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let ends = text.split_once('-').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let ends = ends.filter(|(first, last)| 0 < *first && first <= last);
        let (first, last) = ends.context("expected two ports in order, such as 1024-29999")?;
        Ok(Self { first, last })
    }
}

const EPHEMERAL_PORTS: &str = "ipv4/ip_local_port_range";
const NODE_PORTS: (u32, u32) = (30_000, 32_767);
const UNPRIVILEGED: PortRange = PortRange { first: 1024, last: u16::MAX };
/// With fewer ports than this, sharing the node's own is the lesser evil.
const FEWEST_SNAT_PORTS: u32 = 4096;

/// The node's `/proc/sys/net`, wherever that is mounted.
#[derive(Clone)]
pub(crate) struct Sysctls(pub PathBuf);

impl Sysctls {
    fn get(&self, name: &str) -> Result<String> {
        let path = self.0.join(name);
        let text = fs::read_to_string(&path);
        Ok(text.with_context(|| format!("cannot read {}", path.display()))?.trim().to_owned())
    }

    pub(crate) fn number(&self, name: &str) -> Result<u64> {
        self.get(name)?.parse().with_context(|| format!("cannot make sense of {name}"))
    }

    /// Succeeds where the setting is read-only, if it already has that value.
    pub(crate) fn set(&self, name: &str, value: u64) -> Result<()> {
        if self.number(name)? == value {
            return Ok(());
        }
        let path = self.0.join(name);
        fs::write(&path, value.to_string())
            .with_context(|| format!("cannot set {} to {value}", path.display()))
    }

    /// The source ports that are least likely to be wanted by anything else on the node.
    pub(crate) fn free_ports(&self) -> Result<PortRange> {
        let text = self.get(EPHEMERAL_PORTS)?;
        let mut ends = text.split_whitespace().filter_map(|port| port.parse().ok());
        let ephemeral = ends.next().zip(ends.next());
        Ok(widest_gap(
            ephemeral.with_context(|| format!("cannot make sense of {EPHEMERAL_PORTS}"))?,
        ))
    }
}

fn widest_gap(ephemeral: (u32, u32)) -> PortRange {
    let mut taken = [ephemeral, NODE_PORTS, (1 << 16, 1 << 16)];
    taken.sort_unstable();
    let (mut from, mut widest) = (u32::from(UNPRIVILEGED.first), 0..0);
    for (first, last) in taken {
        if (from..first).len() > widest.len() {
            widest = from..first;
        }
        from = from.max(last + 1);
    }
    match (u16::try_from(widest.start), u16::try_from(widest.end.saturating_sub(1))) {
        (Ok(first), Ok(last)) if widest.end - widest.start >= FEWEST_SNAT_PORTS => {
            PortRange { first, last }
        }
        _ => UNPRIVILEGED,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snat_ports_avoid_the_nodes_own_where_there_is_room() {
        for (ephemeral, expected) in [
            ((32_768, 60_999), "1024-29999"),
            ((10_000, 40_000), "40001-65535"),
            ((1024, 65_535), "1024-65535"),
            ((2000, 65_000), "1024-65535"),
        ] {
            assert_eq!(widest_gap(ephemeral), expected.parse().unwrap(), "{ephemeral:?}");
        }
    }
}
