//! Which of the node's addresses have NodePorts, and who may reach them.

use std::{net::IpAddr, str::FromStr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use lb_core::model::Family;

#[derive(Clone, Debug)]
pub(crate) struct NodePorts {
    pub addresses: NodePortAddresses,
    /// Whether 127.0.0.1 may have them.
    pub on_loopback: bool,
    /// None stands for everyone.
    pub clients: Vec<IpNet>,
}

/// A list of ranges, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(pub Vec<IpNet>);

impl FromStr for Ranges {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let ranges = text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(|range| {
            let parsed = range.parse::<IpNet>().ok().map(|range| range.trunc());
            parsed.with_context(|| format!("{range:?} is not a range such as 10.244.0.0/16"))
        });
        ranges.collect::<Result<_>>().map(Self)
    }
}

/// Which of the node's addresses have NodePorts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodePortAddresses {
    /// The Node's primary address in each family.
    Primary,
    /// Those in these ranges.
    Within(Ranges),
}

impl NodePortAddresses {
    /// The ranges that restrict a family. With none, all of its addresses have NodePorts.
    pub fn ranges(&self, family: Family, primary: &[IpAddr]) -> Vec<IpNet> {
        let all = match self {
            Self::Primary => primary.iter().copied().map(IpNet::from).collect(),
            Self::Within(Ranges(ranges)) => ranges.clone(),
        };
        all.into_iter().filter(|range| Family::of(range.addr()) == family).collect()
    }
}

impl FromStr for NodePortAddresses {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim() == "primary" { Ok(Self::Primary) } else { text.parse().map(Self::Within) }
    }
}
