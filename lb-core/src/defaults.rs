//! The defaults of the `zonelb/` settings, for a namespace or the cluster.

use std::collections::BTreeMap;

use anyhow::ensure;
use lb_common::Algorithm;

use crate::{
    demand::Demand,
    model::{ObjectName, Preference, Service},
    settings::{Setting, Settings},
    steering::Steering,
    text::{Faults, excerpt},
    zone_config::ConfigMapData,
};

/// The defaults' ConfigMap. A key is a setting's name, or for one namespace `NAMESPACE.NAME`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Defaults {
    /// Under the empty name, the cluster's.
    by_namespace: BTreeMap<Box<str>, Settings>,
    /// What this node's flags ask for, which comes last.
    pub algorithm: Algorithm,
}

/// Whether a text can be a namespace's name.
pub fn is_namespace(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-')
}

/// The namespace and the setting that a key of the defaults' ConfigMap names.
pub fn split_key(key: &str) -> (Option<&str>, &str) {
    key.split_once('.').map_or((None, key), |(namespace, name)| (Some(namespace), name))
}

impl Defaults {
    /// With the values that are ignored.
    pub fn read(entries: &ConfigMapData) -> (Self, Faults) {
        let (mut defaults, mut faults) = (Self::default(), Faults::default());
        for (key, text) in &entries.0 {
            let (namespace, name) = split_key(key);
            let mut read = || {
                ensure!(
                    namespace.is_none_or(is_namespace),
                    "expected a key such as prefer or shop.prefer"
                );
                defaults
                    .by_namespace
                    .entry(namespace.unwrap_or_default().into())
                    .or_default()
                    .set(name, text)
            };
            read().unwrap_or_else(|error| {
                faults.add(format_args!("{} {:?}: {error}", excerpt(key), excerpt(text)));
            });
        }
        (defaults, faults)
    }

    /// The first that says anything of a setting, among the Service, its namespace and the cluster.
    fn find<'a, T>(
        &'a self,
        name: &ObjectName,
        service: &'a Service,
        setting: fn(&Settings) -> &Setting<T>,
    ) -> &'a Setting<T> {
        let defaults =
            [&*name.namespace, ""].into_iter().filter_map(|it| self.by_namespace.get(it));
        let mut layers = service.settings.as_deref().into_iter().chain(defaults).map(setting);
        layers.find(|it| !matches!(it, Setting::Unset)).unwrap_or(&Setting::Unset)
    }

    /// What is in force for a Service. Its `measured` demand comes after its own, and before any default.
    pub fn apply<'a>(
        &'a self,
        name: &ObjectName,
        service: &'a Service,
        measured: Option<&'a Demand>,
    ) -> Steering<'a> {
        let own = service.settings.as_deref();
        let demand = self.find(name, service, |it| &it.demand).value();
        Steering {
            tiers: match service.preference {
                Preference::None => self.find(name, service, |it| &it.tiers).value(),
                _ => own.and_then(|it| it.tiers.value()),
            },
            cap: self.find(name, service, |it| &it.cap).value().copied(),
            demand: if own.is_some_and(|it| it.demand != Setting::Unset) {
                demand
            } else {
                measured.or(demand)
            },
            algorithm: match self.find(name, service, |it| &it.algorithm) {
                Setting::Unset => self.algorithm,
                said => said.value().copied().unwrap_or_default(),
            },
            slow_start: self
                .find(name, service, |it| &it.slow_start)
                .value()
                .copied()
                .filter(|it| !it.is_zero()),
            ..Steering::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::overload::Overload;

    #[test]
    fn a_service_comes_before_its_namespace_and_that_before_the_cluster() {
        let entries = [
            ("prefer", "zone\r\n"),
            ("max-overload", "1.25"),
            ("slow-start", "soon"),
            ("shop.max-overload", "none"),
            ("shop.algorithm", "Source-Hash"),
            ("shop.colour", "red"),
            (".prefer", "node"),
        ];
        let (defaults, faults) =
            Defaults::read(&ConfigMapData(entries.map(|(key, it)| (key.into(), it.into())).into()));
        let (defaults, mut own) =
            (Defaults { algorithm: Algorithm::LEAST_CONNECTIONS, ..defaults }, Settings::default());
        assert_eq!(faults.count(), 3);
        for (key, text) in [("prefer", "none"), ("max-overload", "2"), ("algorithm", "none")] {
            own.set(key, text).unwrap();
        }
        assert!(own.set("max-overload", "lots").is_err());
        let shown = |namespace, settings: Option<Settings>, preference| {
            let service =
                Service { settings: settings.map(Box::new), preference, ..Service::default() };
            let it = defaults.apply(&ObjectName::new(namespace, "web"), &service, None);
            (it.tiers.is_some(), it.cap.map(Overload::times), it.algorithm.name())
        };
        assert_eq!(shown("other", None, Preference::None), (true, Some(1.25), "least-connections"));
        assert_eq!(
            shown("other", None, Preference::SameNode),
            (false, Some(1.25), "least-connections")
        );
        assert_eq!(shown("shop", None, Preference::None), (true, None, "source-hash"));
        assert_eq!(shown("shop", Some(own), Preference::None), (false, Some(2.0), "random"));
    }
}
