//! The names of the maps. Each is the name of its pin too.

use std::{fmt, path::Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MapName(pub &'static str);

impl MapName {
    pub(crate) const POD_FLOWS: Self = Self("pod_flows");
    pub(crate) const OUTSIDE_FLOWS: Self = Self("outside_flows");
    pub(crate) const FLOW_INDEX: Self = Self("flow_index");
    pub(crate) const AFFINITY: Self = Self("affinity");

    /// The maps that the programs add flows to.
    pub(crate) const FLOWS: [Self; 3] = [Self::POD_FLOWS, Self::OUTSIDE_FLOWS, Self::FLOW_INDEX];
}

impl AsRef<Path> for MapName {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl fmt::Display for MapName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
