//! What zonelb's own annotations and the zones' ConfigMap do to a Service.

use lb_common::Algorithm;
use lb_core::{
    force::InForce,
    overload,
    settings::{KEYS, PREFIX, Settings},
    steering::{self, Detour, Tier},
};

use super::{Finding, Subject, info, named, warning};
use crate::explain::routing::Routing;

/// For each of the [`KEYS`].
const BAD: [&str; 5] =
    ["bad_prefer", "bad_max_overload", "bad_demand", "bad_algorithm", "bad_slow_start"];

impl Subject<'_> {
    fn of_unreadable(&self) -> impl Iterator<Item = Finding> {
        KEYS.into_iter().zip(BAD).filter_map(|(key, code)| {
            let text = self.described.settings.get(key)?;
            let error = Settings::default().set(key, text).err()?;
            Some(warning(
                code,
                format!("The annotation {PREFIX}{key} is {text:?}, and is ignored: {error}."),
                "Correct it, or remove it.",
            ))
        })
    }

    fn of_algorithm(&self) -> Option<Finding> {
        let effect = match self.steering.algorithm {
            Algorithm::ADAPTIVE => {
                "Each node takes connections from the backends that it finds dark, failing, lossy or slow, and probes those that it would not use with 2% of its TCP connections"
            }
            Algorithm::LEAST_CONNECTIONS => {
                "Each node favours the backends to which it has the fewest connections open"
            }
            Algorithm::SOURCE_HASH => "A client's address decides which of the backends it gets",
            _ => return None,
        };
        let message = format!(
            "The algorithm is {}. {effect}. kube-proxy does not do that.",
            self.steering.algorithm.name()
        );
        Some(info("algorithm", message, "None is needed. `lbctl dump` shows a node's shares."))
    }

    fn of_observing(&self) -> Option<Finding> {
        let (drains, asked) =
            (self.snapshot.ignored_drains.as_ref()?, self.snapshot.requested(self.described));
        let settings = [
            ("max-overload", asked.cap.is_some()),
            ("prefer", asked.tiers.is_some()),
            ("algorithm", asked.algorithm != Algorithm::RANDOM),
            ("slow-start", asked.slow_start.is_some()),
        ];
        let idle = settings.iter().filter(|it| it.1).map(|it| format!("{PREFIX}{}", it.0));
        let idle: Vec<_> =
            idle.chain(drains.iter().map(|it| format!("the drain of zone {it}"))).collect();
        (!idle.is_empty()).then(|| {
            warning(
                "needs_proxy",
                format!("zonelb only observes, and kube-proxy ignores {}.", named(idle)),
                "That needs zonelb as the proxy: turn the chart's value observe off, and migrate the nodes.",
            )
        })
    }

    pub(super) fn of_annotations(&self) -> Vec<Finding> {
        let unused = (self.service.settings.as_ref().is_some_and(|it| it.demand.value().is_some())
            && self.steering.cap.is_none()
            && self.snapshot.ignored_drains.is_none())
        .then(|| {
            info(
                "demand_unused",
                format!("{} changes no routing without a cap.", steering::DEMAND),
                format!("Set the annotation {} too.", overload::ANNOTATION),
            )
        });
        let strangers = self.steering.demand.iter().flat_map(|it| it.shares()).map(|it| it.0);
        let strangers: Vec<_> = strangers
            .filter(|zone| {
                !self.snapshot.nodes.is_empty()
                    && self.snapshot.nodes.values().all(|it| it.zone.as_deref() != Some(zone))
            })
            .collect();
        let misspelt = (!strangers.is_empty()).then(|| {
            warning(
                "demand_unknown_zone",
                format!("Its demand names a zone that no node is in: {}.", named(&strangers)),
                "Check the spelling. The cap keeps room for those clients.",
            )
        });
        let preferring = self.steering.tiers.map(|tiers| {
            info(
                "prefer",
                format!(
                    "{}: {tiers} takes the place of any hints. kube-proxy does not read it.",
                    steering::PREFER
                ),
                "None is needed.",
            )
        });
        let others = [self.of_observing(), unused, misspelt, preferring, self.of_algorithm()];
        self.of_unreadable().chain(others.into_iter().flatten()).collect()
    }

    pub(super) fn of_steering(&self, routing: &Routing) -> Vec<Finding> {
        let (mut all, zone_config) = (Vec::new(), self.steering.zone_config);
        let has = |detour| {
            routing.views.iter().any(
                |it| matches!(it.in_force, InForce::Steered(_, course) if course.detour == detour),
            )
        };
        let drained = named(zone_config.drained());
        all.extend(has(Detour::Taken).then(|| {
            info(
                "zone_drain",
                format!(
                    "Zone {drained} is drained, so the endpoints there get no new connections."
                ),
                "`kubectl zonelb zone restore` ends a drain.",
            )
        }));
        all.extend(has(Detour::Impossible).then(|| {
            warning("only_drained", format!("Zone {drained} is drained, but the Service goes on using it, as it has no ready endpoint elsewhere."), "If its pods have no state, run a replica in another zone.")
        }));
        let unplaced: Vec<_> = routing
            .endpoints
            .iter()
            .map(|it| it.endpoint)
            .filter(|it| it.ready && it.zone.is_none())
            .collect();
        let goes_by_zone = self.steering.prefers(Tier::Zone)
            || self.steering.prefers(Tier::Region)
            || !zone_config.drained().is_empty();
        all.extend((goes_by_zone && !unplaced.is_empty()).then(|| {
            warning(
                "endpoint_without_zone",
                format!("An endpoint has no zone, so it is neither preferred nor drained: {}.", self.names(unplaced.iter().copied())),
                "Give its address a zone with `kubectl zonelb zone set ZONE --range CIDR`. If it is a Node's or a pod's, `zone discover` finds it too.",
            )
        }));
        let bare: Vec<_> =
            self.clients.zones().filter(|zone| zone_config.region(Some(zone)).is_none()).collect();
        all.extend((self.steering.prefers(Tier::Region) && !bare.is_empty()).then(|| {
            warning(
                "zone_without_region",
                format!("It prefers the region, and none is known for zone {}.", named(&bare)),
                "Run `kubectl zonelb zone discover`, or `zone set ZONE --region REGION`.",
            )
        }));
        all
    }
}
