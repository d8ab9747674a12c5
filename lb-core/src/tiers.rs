//! The value of the annotation `zonelb/prefer`.

use std::{fmt, str::FromStr};

use anyhow::{Result, bail, ensure};

/// How near an endpoint is. The codes are pinned in the port table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// On the client's node.
    Node = 1,
    /// In its zone.
    Zone = 2,
    /// In its region.
    Region = 3,
    /// Anywhere, which ends every list.
    All = 4,
}

impl Tier {
    const NAMED: [(Self, &str); 3] =
        [(Self::Node, "node"), (Self::Zone, "zone"), (Self::Region, "region")];
}

/// The tiers to try, in order. There is at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tiers(pub Box<[Tier]>);

impl FromStr for Tiers {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (expected, mut tiers) =
            ("expected a list of node, zone and region, such as zone,region", Vec::new());
        for word in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            let Some((tier, _)) = Tier::NAMED.iter().find(|it| it.1.eq_ignore_ascii_case(word))
            else {
                bail!(expected)
            };
            tiers.extend((!tiers.contains(tier)).then_some(*tier));
        }
        ensure!(!tiers.is_empty(), expected);
        Ok(Self(tiers.into()))
    }
}

impl fmt::Display for Tiers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.iter().filter_map(|tier| Tier::NAMED.iter().find(|it| it.0 == *tier));
        f.write_str(&names.map(|it| it.1).collect::<Vec<_>>().join(","))
    }
}
