//! Where connections are lost, and where they pile up.

use std::collections::BTreeMap;

use lb_core::{
    demand::Demand,
    model::{Policy, Preference, SliceEndpoint},
    overload::ANNOTATION,
    select::served_zone,
    steering::Tier,
};
use lb_kube::ZONE_LABEL;

use super::{Finding, Subject, info, named, outage, warning};
use crate::explain::routing::Routing;

impl Subject<'_> {
    pub(super) fn of_availability(&self, routing: &Routing) -> Vec<Finding> {
        let endpoints = || routing.endpoints.iter().map(|it| it.endpoint);
        let mut all = Vec::new();
        if !endpoints().any(|it| it.ready) {
            let draining: Vec<_> = endpoints().filter(|it| it.serving && it.terminating).collect();
            if draining.is_empty() && !self.lost_zones.is_empty() {
                let message = format!(
                    "All its ready endpoints are in zone {}. Without them it is down, and every connection is refused.",
                    named(self.lost_zones)
                );
                return vec![outage(
                    "no_endpoints",
                    message,
                    "If its pods have no state, run a replica in another zone. Otherwise plan for this outage.",
                )];
            }
            if draining.is_empty() {
                let fix = "See that the selector matches ready pods, and that they have each target port.";
                return vec![outage(
                    "no_endpoints",
                    "No endpoint is ready, so connections are refused.",
                    fix,
                )];
            }
            all.push(warning(
                "only_terminating",
                format!(
                    "Only terminating endpoints are left, and hints do not apply to those: {}.",
                    self.names(draining)
                ),
                "Have new pods ready before the old ones go: look at the rollout's maxUnavailable.",
            ));
        }
        let mut without: Vec<_> =
            routing.views.iter().filter(|it| !it.has_local).flat_map(|it| &it.nodes).collect();
        without.sort_unstable();
        let (is_fine, without) = (without.is_empty(), named(without));
        if self.service.internal_policy == Policy::Local {
            let message = "internalTrafficPolicy is Local, so hints play no part for the ClusterIP";
            all.push(if is_fine {
                info("local_policy", format!("{message}. Every node has an endpoint."), "None is needed.")
            } else {
                outage(
                    "local_policy",
                    format!("{message}, and its connections are dropped on {without}."),
                    "Run a pod on every node, or from Kubernetes 1.34 use trafficDistribution: PreferSameNode, which falls back.",
                )
            });
        }
        if self.service.external_policy == Policy::Local {
            let message = "externalTrafficPolicy is Local, so outside traffic stays on the node that it reaches";
            let end =
                if is_fine { String::new() } else { format!(", and is dropped on {without}") };
            all.push(info(
                "external_local_policy",
                format!("{message}{end}."),
                "Have the load balancer probe the healthCheckNodePort.",
            ));
        }
        all
    }

    pub(super) fn of_load(&self, routing: &Routing, ready: &[&SliceEndpoint]) -> Vec<Finding> {
        let mut all = Vec::new();
        if ready.is_empty() || self.service.internal_policy == Policy::Local {
            return all;
        }
        if let Some(cap) = self.steering.cap {
            let goes_by_zone =
                self.steering.prefers(Tier::Zone) || self.steering.prefers(Tier::Region);
            let is_usable = ready.iter().all(|it| {
                if self.steering.tiers.is_some() {
                    goes_by_zone && it.zone.is_some()
                } else {
                    served_zone(it).is_some()
                }
            });
            // A default is there for the Services that can use it.
            let is_default = !self.described.settings.contains_key("max-overload")
                && self.snapshot.requested(self.described).cap == Some(cap);
            all.extend((!is_usable && !is_default).then(|| {
                warning(
                    "max_overload_unused",
                    format!("{ANNOTATION} has no effect: it needs exactly one zone hint on every ready endpoint, or zonelb/prefer with zone or region and a zone for each."),
                    format!("Use trafficDistribution: {}, with a zone label on every node.", self.snapshot.same_zone()),
                )
            }));
            all.extend((routing.views.iter().any(|it| it.in_force.is_capped())).then(|| {
                let message = format!("{ANNOTATION}: {cap} sends a zone's excess to others. kube-proxy does not read it.");
                info("max_overload", message, "More pods in that zone would keep its traffic there.")
            }));
        }
        all.extend(self.of_spread(ready));
        all
    }

    fn of_demand(&self, demand: &Demand, mut counts: BTreeMap<&str, usize>) -> Option<Finding> {
        let all: usize = counts.values().sum();
        let needed = demand.replicas(all);
        if demand.is_met_by(all, |zone| counts.get(zone).copied().unwrap_or(0)) {
            return None;
        }
        counts.retain(|_, count| *count > 0);
        let spread = |counts: &BTreeMap<&str, usize>| {
            named(counts.iter().map(|(zone, count)| format!("{count} in {zone}")))
        };
        let kind = if self.service.preference == Preference::None { info } else { warning };
        Some(kind(
            "replicas_unlike_demand",
            format!("The ready endpoints are not spread as the clients are: {}.", spread(&counts)),
            format!(
                "For each zone to keep its own traffic, with the most even load that so many replicas allow, run {}. That is only for pods without state.",
                spread(&needed)
            ),
        ))
    }

    fn of_spread(&self, ready: &[&SliceEndpoint]) -> Option<Finding> {
        let mut counts: BTreeMap<_, usize> = self.clients.zones().map(|zone| (zone, 0)).collect();
        for zone in ready.iter().filter_map(|it| it.zone.as_deref()) {
            *counts.entry(zone).or_default() += 1;
        }
        if let Some(demand) = self.demand {
            return self.of_demand(demand, counts);
        }
        let selector = &self.described.selector;
        if counts.values().max()? - counts.values().min()? < 2 || selector.is_empty() {
            return None;
        }
        let kind = if self.service.preference == Preference::None { info } else { warning };
        let counts = named(counts.iter().map(|(zone, count)| format!("{count} in {zone}")));
        let labels = serde_json::to_string(selector).ok()?;
        let finding = kind(
            "uneven_spread",
            format!("The ready endpoints are spread unevenly: {counts}."),
            format!(
                "That is right if the clients are spread the same way, which --demand measured shows. If not, cap the load with the annotation {ANNOTATION}, which needs zonelb as the proxy, or add these topologySpreadConstraints to the pods' spec."
            ),
        );
        let snippet = vec![
            "topologySpreadConstraints:".into(),
            "- maxSkew: 1".into(),
            format!("  topologyKey: {ZONE_LABEL}"),
            "  whenUnsatisfiable: ScheduleAnyway".into(),
            format!("  labelSelector: {{matchLabels: {labels}}}"),
        ];
        Some(Finding { snippet, ..finding })
    }
}
