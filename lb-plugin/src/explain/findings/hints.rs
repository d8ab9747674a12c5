//! Why hints are missing, or do not do what was hoped.

use std::collections::BTreeSet;

use lb_core::{
    model::{Policy, Preference, SliceEndpoint},
    select::{Fallback, Scope},
};
use lb_kube::ZONE_LABEL;

use super::{Finding, Subject, info, named, warning};
use crate::{
    explain::{controller::Refusal, routing::Routing, snapshot::OLD_ZONE_LABEL},
    output::shell_word,
};

const RESYNC: &str =
    "The controller writes the slices again at the next change to the Service or its pods.";

fn has_hint(endpoint: &SliceEndpoint) -> bool {
    !endpoint.for_zones.is_empty() || !endpoint.for_nodes.is_empty()
}

impl Subject<'_> {
    pub(super) fn of_hints(&self, routing: &Routing, ready: &[&SliceEndpoint]) -> Vec<Finding> {
        let (preference, is_hinted) =
            (self.service.preference, ready.iter().any(|it| has_hint(it)));
        let is_unused = self.service.internal_policy == Policy::Local;
        if ready.is_empty() || is_unused || (preference == Preference::None && !is_hinted) {
            return Vec::new();
        }
        let mut all = match preference {
            _ if !is_hinted && self.described.selector.is_empty() => Vec::new(),
            Preference::Auto if !is_hinted => self.of_auto(ready),
            _ => self.of_missing(ready, is_hinted).into_iter().collect(),
        };
        all.extend(self.of_zone_labels(ready));
        all.extend(self.of_unnamed(routing, ready));
        let is_moved = |it: &&SliceEndpoint| {
            it.zone.as_ref().is_some_and(|zone| it.for_zones.iter().any(|hint| hint != zone))
        };
        let moved = ready.iter().copied().filter(is_moved).map(|it| {
            format!(
                "{} is in {} and hinted for {}",
                self.name(it),
                it.zone.as_deref().unwrap_or_default(),
                it.for_zones.join(" and ")
            )
        });
        if ready.iter().any(is_moved) {
            all.push(info(
                "hint_for_other_zone",
                format!("A hint points into another zone, so traffic crosses zones: {}.", named(moved)),
                format!("Auto does that to balance load. Spread the pods as the CPUs are spread, or use {}.", self.snapshot.same_zone()),
            ));
        }
        all
    }

    /// Ready endpoints that turn a tier of hints off.
    fn of_missing(&self, ready: &[&SliceEndpoint], is_hinted: bool) -> Option<Finding> {
        let by_node = self.service.preference == Preference::SameNode
            || ready.iter().any(|it| !it.for_nodes.is_empty());
        let by_zone = self.service.preference != Preference::None
            || ready.iter().any(|it| !it.for_zones.is_empty());
        let lacks_zone = |it: &&SliceEndpoint| by_zone && it.for_zones.is_empty();
        let lacking: Vec<_> = ready
            .iter()
            .copied()
            .filter(|it| lacks_zone(it) || (by_node && it.for_nodes.is_empty()))
            .collect();
        let unplaced: BTreeSet<_> = lacking
            .iter()
            .filter(|it| it.zone.is_none())
            .filter_map(|it| it.node.as_deref())
            .collect();
        if !is_hinted && ready.iter().any(|it| it.zone.is_some()) {
            return Some(warning(
                "no_hints_written",
                format!(
                    "It asks for {}, and no ready endpoint has a hint: {}.",
                    self.service.preference.name(),
                    self.names(lacking)
                ),
                "PreferSameZone and PreferSameNode need Kubernetes 1.34, and PreferClose 1.31. See that kube-controller-manager runs.",
            ));
        }
        let (tier, fix) = match (lacking.iter().any(lacks_zone), unplaced.is_empty()) {
            (true, false) => {
                ("zone", format!("Give {} the label {ZONE_LABEL}. {RESYNC}", named(unplaced)))
            }
            (is_zone, _) => (
                if is_zone { "zone" } else { "node" },
                format!("Have every ready endpoint hinted. {RESYNC}"),
            ),
        };
        let message = format!(
            "A ready endpoint without a {tier} hint turns {tier} hints off on every node: {}.",
            self.names(lacking.iter().copied())
        );
        (!lacking.is_empty()).then(|| warning("missing_hint", message, fix))
    }

    fn of_auto(&self, ready: &[&SliceEndpoint]) -> Vec<Finding> {
        if self.snapshot.nodes.is_empty() {
            let message =
                "Auto has written no hints. To tell why, explain would have to read the Nodes.";
            return vec![warning("auto_no_hints", message, "Read the Nodes too.")];
        }
        let use_zones = format!(
            "or remove the annotation and use trafficDistribution: {}",
            self.snapshot.same_zone()
        );
        let finding = |refusal| {
            let (code, reason, fix) = match refusal {
                Refusal::NodesWithoutZone(nodes) => (
                    "auto_node_without_zone",
                    format!("a node has no zone label: {}", named(nodes)),
                    format!("Give it the label {ZONE_LABEL}"),
                ),
                Refusal::NodesWithoutCpu(nodes) => (
                    "auto_node_without_cpu",
                    format!("a node reports no allocatable CPU: {}", named(nodes)),
                    "Repair or remove it".into(),
                ),
                Refusal::TooFewZones(zones) => (
                    "auto_too_few_zones",
                    format!("it needs ready worker nodes in two zones, and they are in {zones}"),
                    "Add nodes in another zone".into(),
                ),
                Refusal::FewerEndpointsThanZones { endpoints, zones } => (
                    "auto_fewer_endpoints_than_zones",
                    format!("there are fewer ready endpoints ({endpoints}) than zones ({zones})"),
                    "If its pods have no state, run more replicas".into(),
                ),
                Refusal::TooFewEndpoints { endpoints, needed, enough } => (
                    "auto_too_few_endpoints",
                    format!(
                        "it would need {needed} endpoints to give every zone enough of its own, with none more than 20% above the mean load, and only {endpoints} are ready"
                    ),
                    format!("If its pods have no state, run {enough} replicas"),
                ),
                Refusal::EndpointsWithoutZone(endpoints) => (
                    "auto_endpoint_without_zone",
                    format!("a ready endpoint has no zone: {}", self.names(endpoints)),
                    format!("Give its node the label {ZONE_LABEL}"),
                ),
            };
            warning(
                code,
                format!("Topology mode Auto writes no hints, because {reason}."),
                format!("{fix}, {use_zones}."),
            )
        };
        let all: Vec<_> = self.clients.auto.refusals(ready).into_iter().map(finding).collect();
        if !all.is_empty() {
            return all;
        }
        let message =
            "Auto has allocated no hints, though the nodes and the endpoints meet its conditions.";
        vec![warning(
            "auto_no_hints",
            message,
            format!("Look for the Service's TopologyAwareHintsDisabled event, {use_zones}."),
        )]
    }

    fn of_zone_labels(&self, ready: &[&SliceEndpoint]) -> Vec<Finding> {
        let (mut all, places) = (Vec::new(), &self.clients.places);
        let unplaced = places.iter().filter(|(_, place)| place.zone.is_none());
        let (old, bare): (Vec<_>, Vec<_>) =
            unplaced.partition(|(_, place)| place.old_zone.is_some());
        if let Some((first, _)) = bare.first() {
            all.push(warning(
                "node_without_zone",
                format!(
                    "A node has no zone label, so zone hints do nothing for its clients: {}.",
                    named(bare.iter().map(|it| it.0))
                ),
                format!("kubectl label node {} {ZONE_LABEL}=ZONE", shell_word(first)),
            ));
        }
        if let Some((first, place)) = old.first() {
            all.push(warning(
                "node_with_old_zone_label",
                format!(
                    "A node has only the old label {OLD_ZONE_LABEL}, which is not read: {}.",
                    named(old.iter().map(|it| it.0))
                ),
                format!(
                    "kubectl label node {} {ZONE_LABEL}={}",
                    shell_word(first),
                    shell_word(place.old_zone.as_deref().unwrap_or_default())
                ),
            ));
        }
        let is_stale = |it: &&SliceEndpoint| {
            let node = it.node.as_deref().and_then(|name| self.snapshot.nodes.get(name));
            node.is_some_and(|node| node.zone.as_deref() != it.zone.as_deref())
        };
        if ready.iter().any(is_stale) && !self.described.selector.is_empty() {
            let stale = self.names(ready.iter().copied().filter(is_stale));
            all.push(warning(
                "stale_zone",
                format!("An endpoint's zone is not its node's label: {stale}."),
                RESYNC,
            ));
        }
        all
    }

    /// Nodes and zones that complete hints do not name.
    fn of_unnamed(&self, routing: &Routing, ready: &[&SliceEndpoint]) -> Vec<Finding> {
        let mut all = Vec::new();
        let unnamed =
            routing.views.iter().filter(|it| it.scope == Scope::Everywhere(Fallback::NoneForZone));
        let zones: BTreeSet<_> = unnamed
            .filter_map(|it| it.zone)
            .filter(|it| !self.steering.zone_config.drained().contains(*it))
            .collect();
        if !zones.is_empty() {
            all.push(warning(
                "no_hint_for_zone",
                format!(
                    "No hint names zone {}, so clients there use every ready endpoint.",
                    named(zones)
                ),
                "Run a ready pod in each zone.",
            ));
        }
        let is_named =
            |node: &&str| ready.iter().any(|it| it.for_nodes.iter().any(|hint| **hint == **node));
        let nodes: Vec<_> = self
            .clients
            .places
            .keys()
            .copied()
            .filter(|it| ready.iter().all(|it| !it.for_nodes.is_empty()) && !is_named(it))
            .collect();
        if !nodes.is_empty() {
            all.push(info(
                "no_hint_for_node",
                format!("No hint names node {}, so clients there use their zone's endpoints, or else all.", named(nodes)),
                "Run a ready pod on each node, as a DaemonSet does.",
            ));
        }
        all
    }
}
