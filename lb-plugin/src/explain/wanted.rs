//! Which Services a command line means.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Result, ensure};

use super::snapshot::Described;

/// What kubectl calls the kind.
const KINDS: [&str; 3] = ["svc", "service", "services"];

#[derive(Clone, Default)]
pub(super) struct Wanted {
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub cluster_ip: Option<IpAddr>,
}

fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| text.parse().ok().map(|it: SocketAddr| it.ip()))
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')
}

/// Whether a word could stand for a Service.
pub(super) fn is_service(word: &str) -> bool {
    word.split('/').all(is_name) || address(word).is_some()
}

impl Wanted {
    /// What a word may mean, in the order in which to try them. `flag` is `--namespace`. There are
    /// two for `svc/NAME`, as a namespace may be called `svc` too.
    pub(super) fn readings(flag: Option<&str>, word: Option<&str>) -> Result<Vec<Self>> {
        let named = |namespace: Option<&str>, name: Option<&str>| {
            for name in namespace.into_iter().chain(name) {
                ensure!(is_name(name), "{name:?} cannot be the name of a namespace or a Service");
            }
            Ok(Self {
                namespace: namespace.map(Into::into),
                name: name.map(Into::into),
                cluster_ip: None,
            })
        };
        if let cluster_ip @ Some(_) = word.and_then(address) {
            return Ok(vec![Self { cluster_ip, ..named(flag, None)? }]);
        }
        let Some((first, name)) = word.and_then(|it| it.split_once('/')) else {
            return Ok(vec![named(flag, word)?]);
        };
        let mut all = Vec::new();
        if flag.is_none_or(|flag| flag == first) {
            all.push(named(Some(first), Some(name))?);
        }
        if KINDS.contains(&&*first.to_lowercase()) {
            all.push(named(flag, Some(name))?);
        }
        ensure!(
            !all.is_empty(),
            "the Service's namespace is {first:?}, and --namespace names another"
        );
        Ok(all)
    }

    /// Whether it means one Service, and not all of some.
    pub(super) const fn is_single(&self) -> bool {
        self.name.is_some() || self.cluster_ip.is_some()
    }

    pub(super) fn has(&self, service: &Described) -> bool {
        let has_address = |ip| service.cluster_ips.contains(&ip);
        self.namespace.as_deref().is_none_or(|it| it == &*service.name.namespace)
            && self.name.as_deref().is_none_or(|it| it == &*service.name.name)
            && self.cluster_ip.is_none_or(has_address)
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.as_deref().unwrap_or_default();
        match (self.cluster_ip, &self.namespace) {
            (Some(ip), Some(namespace)) => write!(f, "of {namespace} with the ClusterIP {ip}"),
            (Some(ip), None) => write!(f, "with the ClusterIP {ip}"),
            (None, Some(namespace)) => write!(f, "named {namespace}/{name}"),
            (None, None) => write!(f, "named {name}"),
        }
    }
}
