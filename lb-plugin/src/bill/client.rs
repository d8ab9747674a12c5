//! `--client`: keeps what some clients exchange.

use std::{fmt, net::IpAddr, str::FromStr};

use anyhow::{Result, ensure};
use lb_core::workload::Workload;

#[derive(Clone, Debug)]
pub(super) enum ClientFilter {
    Address(IpAddr),
    /// A namespace, or `namespace/workload`.
    Name(String),
}

impl FromStr for ClientFilter {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Ok(address) = text.parse() {
            return Ok(Self::Address(address));
        }
        let is_name = |part: &str| {
            !part.is_empty()
                && part.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it))
        };
        ensure!(
            text.splitn(2, '/').all(is_name),
            "expected a namespace, a workload such as batch/job, or a pod's address"
        );
        Ok(Self::Name(text.into()))
    }
}

impl fmt::Display for ClientFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

impl ClientFilter {
    /// A name that no pod has or had must not pass for a client without traffic.
    pub(super) fn check<'a>(&self, mut known: impl Iterator<Item = &'a Workload>) -> Result<()> {
        ensure!(
            matches!(self, Self::Address(_)) || known.any(|it| self.has(&it.to_string(), None)),
            "no pod that can be listed belongs to it"
        );
        Ok(())
    }

    /// Whether it is the client with this name or address.
    pub(super) fn has(&self, name: &str, address: Option<IpAddr>) -> bool {
        match self {
            Self::Address(wanted) => Some(*wanted) == address,
            Self::Name(wanted) => name
                .strip_prefix(wanted)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
        }
    }
}
