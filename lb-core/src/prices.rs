//! What the clouds charge for traffic.

use serde::{Deserialize, Serialize};

use crate::traffic_stats::Nearness;

/// When the providers' price lists were as they are given here.
pub const AS_OF: &str = "2026-12";
/// The currency of those lists.
pub const CURRENCY: &str = "USD";
const GB_IN_A_GIB: f64 = 1.073_741_824;

/// A cloud whose prices are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "each is the cloud of that name")]
pub enum Provider {
    Aws,
    Gcp,
    Azure,
}

/// The classes of traffic that can have a price. Of the internet's, only what is sent there has one.
pub const PRICED: [Nearness; 4] =
    [Nearness::SameZone, Nearness::CrossZone, Nearness::CrossRegion, Nearness::Internet];

impl Provider {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Aws, Self::Gcp, Self::Azure];

    /// The cloud of a Node with this `spec.providerID`.
    pub fn of(provider_id: &str) -> Option<Self> {
        match provider_id.split_once("://")?.0 {
            "aws" => Some(Self::Aws),
            "gce" => Some(Self::Gcp),
            "azure" => Some(Self::Azure),
            _ => None,
        }
    }

    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Aws => "aws",
            Self::Gcp => "gcp",
            Self::Azure => "azure",
        }
    }

    /// What sender and receiver together pay for 10^9 bytes, in North America and Europe.
    pub const fn per_gb(self, class: Nearness) -> f64 {
        match (self, class) {
            (_, Nearness::SameZone | Nearness::SameNode | Nearness::Unknown)
            | (Self::Azure, Nearness::CrossZone) => 0.0,
            (Self::Aws, Nearness::CrossZone) | (Self::Aws | Self::Azure, Nearness::CrossRegion) => {
                0.02
            }
            (Self::Aws, Nearness::Internet) => 0.09,
            (Self::Gcp, Nearness::CrossZone) => 0.01 / GB_IN_A_GIB,
            (Self::Gcp, Nearness::CrossRegion) => 0.02 / GB_IN_A_GIB,
            (Self::Gcp, Nearness::Internet) => 0.12 / GB_IN_A_GIB,
            (Self::Azure, Nearness::Internet) => 0.087,
        }
    }

    /// Those prices, as its list gives them.
    pub const fn terms(self) -> &'static str {
        match self {
            Self::Aws => {
                "AWS charges 0.01 USD for a GB between zones, on each side, 0.02 between regions and 0.09 out to the internet"
            }
            Self::Gcp => {
                "GCP charges the sender 0.01 USD for a GiB between zones, 0.02 between regions and 0.12 out to the internet"
            }
            Self::Azure => {
                "Azure charges nothing between zones, 0.02 USD for a GB between regions and 0.087 out to the internet"
            }
        }
    }
}
