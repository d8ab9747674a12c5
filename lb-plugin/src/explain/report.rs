//! The explanation of one Service. The field names are the JSON that scripts rely on.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use lb_common::Algorithm;
use lb_core::{
    demand::Demand,
    force::InForce,
    model::{Candidate, Family, Policy, Preference, Service, ServicePort, Slice},
    overload::Overload,
    select::{Scope, SlicesByPort},
    steering::{Steering, Tier},
};
use serde::Serialize;

use super::{
    Changes, controller,
    demand::Demands,
    findings::{self, Finding, Subject},
    routing::{Clients, Prediction, Routing, View},
    snapshot::{Described, Snapshot},
};
use crate::output::rounded;

#[derive(Serialize)]
pub(super) struct Report {
    pub service: String,
    pub requested: Requested,
    /// What it is taken to request instead.
    #[serde(skip)]
    pub tried: Vec<String>,
    pub ports: Vec<PortReport>,
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
pub(super) struct Requested {
    /// What the controller makes of the next two.
    pub preference: &'static str,
    pub traffic_distribution: Option<String>,
    pub topology_mode: Option<String>,
    pub internal_traffic_policy: Policy,
    pub external_traffic_policy: Policy,
    pub max_overload: Option<f64>,
    pub prefer: Option<String>,
    /// What the cap goes by: the annotation, or else the measured weights.
    pub demand: Option<String>,
    pub algorithm: &'static str,
    pub slow_start_seconds: Option<f64>,
    /// The settings above that come from the defaults.
    pub by_default: Vec<&'static str>,
}

#[derive(Serialize)]
pub(super) struct PortReport {
    pub name: String,
    pub port: u16,
    pub protocol: &'static str,
    pub family: &'static str,
    pub in_force: Vec<ViewRow>,
    pub endpoints: Vec<EndpointRow>,
    pub prediction: Option<Prediction>,
    /// The prediction without the changes that are being tried, if any are.
    pub before: Option<Prediction>,
    /// With a demand, how to spread the ready endpoints so that each zone can keep its traffic.
    pub replicas_needed: Option<BTreeMap<String, usize>>,
}

#[derive(Serialize)]
pub(super) struct ViewRow {
    pub zone: Option<String>,
    pub nodes: Vec<String>,
    #[serde(flatten)]
    pub in_force: InForce,
    pub backends: Vec<BackendRow>,
    pub cross_zone_share: f64,
    pub unknown_share: f64,
}

#[derive(Serialize)]
pub(super) struct BackendRow {
    pub address: SocketAddr,
    pub share: f64,
}

#[derive(Serialize)]
pub(super) struct EndpointRow {
    pub address: SocketAddr,
    pub pod: Option<String>,
    pub node: Option<Arc<str>>,
    pub zone: Option<Arc<str>>,
    pub for_nodes: Box<[Arc<str>]>,
    pub for_zones: Box<[Arc<str>]>,
    pub used: bool,
    pub why: String,
    /// What was measured, if anything was and no change is being tried. Else what is predicted.
    pub load: f64,
    pub predicted_load: f64,
    pub measured_load: Option<f64>,
}

pub(super) struct Explainer<'a> {
    pub snapshot: &'a Snapshot,
    pub changes: &'a Changes,
    pub demands: &'a Demands,
    pub now: Clients<'a>,
    pub changed: Clients<'a>,
    pub node: Option<&'a str>,
}

impl Explainer<'_> {
    /// What the reader must know of the whole.
    pub(super) fn notes(&self) -> Vec<String> {
        let Changes { what_if, max_overload, without_zone } = self.changes;
        let mut notes = Vec::new();
        notes.extend(what_if.map(|it| {
            format!(
                "As if the preference were {}, and the controller had written its hints.",
                it.name()
            )
        }));
        notes.extend(
            max_overload.map(|it| format!("As if {} were {it}.", lb_core::overload::ANNOTATION)),
        );
        notes.extend(
            without_zone.iter().map(|it| {
                format!("As if zone {it} were gone, with its endpoints and its clients.")
            }),
        );
        notes.extend_from_slice(&self.snapshot.faults);
        notes.extend(self.snapshot.stray_drains().map(|it| format!("WARNING  {it}.")));
        notes.extend(self.snapshot.zones_without(|_, it| it.is_down).into_iter().map(|zone| {
            format!("WARNING  Zone {zone} is dark, as none of its Nodes is ready. Move no replicas by these figures until it is back.")
        }));
        if self.snapshot.nodes.is_empty() {
            notes.push(
                "No Nodes were read, so only the nodes and zones that have endpoints are known."
                    .into(),
            );
        }
        notes
    }

    /// Where the clients are taken to be: as the command line says, else as the cap takes them to be.
    fn demand<'a>(&'a self, service: &'a Described) -> Option<&'a Demand> {
        self.demands.of(&service.name).or(self.snapshot.steering(service).demand)
    }

    fn has_changes(&self) -> bool {
        let Changes { what_if, max_overload, without_zone } = self.changes;
        what_if.is_some() || max_overload.is_some() || !without_zone.is_empty()
    }

    /// A Service and its slices, as they would be after the changes.
    fn change(
        &self,
        described: &Described,
        service: &Service,
        slices: &[Slice],
    ) -> (Service, Vec<Slice>) {
        let (mut service, mut slices) = (service.clone(), slices.to_vec());
        let Changes { what_if, without_zone, .. } = self.changes;
        service.preference = what_if.unwrap_or(service.preference);
        let is_rewritten = what_if.is_some()
            || (service.preference == Preference::Auto && !without_zone.is_empty());
        let is_rewritten = is_rewritten && !described.selector.is_empty();
        for slice in &mut slices {
            let count = slice.endpoints.len();
            slice.endpoints.retain_mut(|endpoint| {
                let node = endpoint.node.as_deref().and_then(|name| self.now.places.get(name));
                let zone =
                    node.map_or(endpoint.zone.clone(), |it| it.zone.as_deref().map(Into::into));
                let is_lost = |zone: &Option<Arc<str>>| {
                    without_zone.iter().any(|it| Some(&**it) == zone.as_deref())
                };
                let is_kept = !is_lost(&zone) && !is_lost(&endpoint.zone);
                if is_rewritten {
                    endpoint.zone = zone;
                }
                is_kept
            });
            if is_rewritten && slice.endpoints.len() < count {
                controller::clear_hints(slice);
            }
        }
        if is_rewritten {
            controller::write_hints(&mut slices, service.preference, &self.changed.auto);
        }
        (service, slices)
    }

    pub(super) fn explain(&self, described: &Described) -> Report {
        let mut report = Report {
            service: described.name.to_string(),
            requested: requested(described, &self.snapshot.requested(described)),
            tried: [
                self.changes.what_if.map(|it| it.name().into()),
                self.changes.max_overload.map(|it| format!("max-overload: {it}")),
            ]
            .into_iter()
            .flatten()
            .collect(),
            ports: Vec::new(),
            findings: Vec::new(),
        };
        let service = match &described.model {
            Ok(service) => service,
            Err(why) => {
                report.findings.push(findings::unproxied(why));
                return report;
            }
        };
        let slices: Vec<_> = self.snapshot.slices(&described.name).cloned().collect();
        let (changed, changed_slices) = self.change(described, service, &slices);
        let ready = |slices: &[Slice]| {
            slices.iter().flat_map(|it| &it.endpoints).filter(|it| it.ready).count()
        };
        let now = self.snapshot.steering(described);
        let (mut steering, demand) =
            (self.snapshot.steering_of(&described.name, &changed), self.demand(described));
        steering.cap = self.changes.max_overload.or(steering.cap);
        let subject = Subject {
            steering,
            demand,
            described,
            service: &changed,
            snapshot: self.snapshot,
            clients: &self.changed,
            lost_zones: if ready(&changed_slices) < ready(&slices) {
                &self.changes.without_zone
            } else {
                &[]
            },
            is_as_written: self.changes.what_if.is_none(),
        };
        report.findings = subject.of_request();
        if slices.is_empty() && !self.snapshot.has_every_slice {
            report.findings.insert(0, findings::no_slices());
            return report;
        }
        let (slices_now, changed_slices) = (
            SlicesByPort::new(&service.ports, &slices),
            SlicesByPort::new(&service.ports, &changed_slices),
        );
        if let Some(finding) = subject.of_size(&slices_now) {
            report.findings.insert(0, finding);
            return report;
        }
        let mut by_port = Vec::new();
        for family in families(described, &slices) {
            for port in &service.ports {
                let routing = Routing::new(
                    &changed,
                    port,
                    family,
                    &changed_slices,
                    &self.changed,
                    &steering,
                    demand,
                );
                let at = format!("{}/{} over {}", port.port, port.protocol.name(), family.name());
                by_port.push((at, subject.of_routing(&routing)));
                let before = || {
                    Routing::new(service, port, family, &slices_now, &self.now, &now, demand)
                        .prediction
                };
                let before = self.has_changes().then(before).flatten();
                report
                    .ports
                    .push(PortReport { before, ..self.port(described, port, family, &routing) });
            }
        }
        report.findings.extend(findings::merge(&by_port));
        report.findings.sort_by_key(Finding::rank);
        report
    }

    fn port(
        &self,
        described: &Described,
        port: &ServicePort,
        family: Family,
        routing: &Routing,
    ) -> PortReport {
        let views: Vec<_> = routing
            .views
            .iter()
            .filter(|view| self.node.is_none_or(|it| view.nodes.contains(&it)))
            .collect();
        let view_row = |view: &&View| ViewRow {
            zone: view.zone.map(Into::into),
            nodes: self
                .node
                .map_or_else(|| view.nodes.clone(), |node| vec![node])
                .into_iter()
                .map(Into::into)
                .collect(),
            in_force: view.in_force,
            backends: view
                .backends
                .iter()
                .map(|&(address, share)| BackendRow { address, share: rounded(share) })
                .collect(),
            cross_zone_share: rounded(view.cross_zone),
            unknown_share: rounded(view.unknown),
        };
        let is_local = described.model.as_ref().is_ok_and(|it| it.internal_policy == Policy::Local);
        let measured = self.demands.loads(&described.name, &routing.endpoints);
        let endpoint_row = |candidate: &Candidate| {
            let Candidate { address, endpoint } = *candidate;
            let is_in =
                |view: &View| view.backends.binary_search_by_key(&address, |it| it.0).is_ok();
            let used = views.iter().any(|view| is_in(view));
            let deciding = views.iter().filter(|view| is_in(view) == used);
            let reasons: BTreeSet<_> = deciding
                .map(|view| {
                    why(candidate, view, used, is_local, &self.snapshot.steering(described))
                })
                .collect();
            let predicted_load = routing.loads.get(&address).copied().unwrap_or(0.0);
            let measured_load =
                measured.as_ref().map(|it| it.get(&address).copied().unwrap_or(0.0));
            EndpointRow {
                address,
                pod: self.snapshot.pod(&described.name, endpoint.ip).map(Into::into),
                node: endpoint.node.clone(),
                zone: endpoint.zone.clone(),
                for_nodes: endpoint.for_nodes.clone(),
                for_zones: endpoint.for_zones.clone(),
                used,
                why: if views.is_empty() {
                    "no node is known".into()
                } else {
                    Vec::from_iter(reasons).join("; ")
                },
                load: measured_load.filter(|_| !self.has_changes()).unwrap_or(predicted_load),
                predicted_load,
                measured_load,
            }
        };
        PortReport {
            name: port.name.to_string(),
            port: port.port,
            protocol: port.protocol.name(),
            family: family.name(),
            in_force: views.iter().map(view_row).collect(),
            endpoints: routing.endpoints.iter().map(endpoint_row).collect(),
            prediction: routing.prediction.clone(),
            before: None,
            replicas_needed: self.demand(described).map(|demand| {
                let ready = routing.endpoints.iter().filter(|it| it.endpoint.ready).count();
                demand
                    .replicas(ready)
                    .into_iter()
                    .map(|(zone, count)| (zone.into(), count))
                    .collect()
            }),
        }
    }
}

fn requested(described: &Described, steering: &Steering) -> Requested {
    let service = described.model.as_ref().ok();
    let mode = described.annotation.as_ref().map(|(_, value)| value.clone());
    let own = service.and_then(|it| it.settings.as_deref()).cloned().unwrap_or_default();
    let by_default = [
        ("prefer", steering.tiers.is_some() && own.tiers.value().is_none()),
        ("max-overload", steering.cap.is_some() && own.cap.value().is_none()),
        ("algorithm", steering.algorithm != Algorithm::RANDOM && own.algorithm.value().is_none()),
        ("slow-start", steering.slow_start.is_some() && own.slow_start.value().is_none()),
    ];
    Requested {
        preference: Preference::of(
            mode.as_deref(),
            described.distribution.as_deref().unwrap_or_default(),
        )
        .name(),
        traffic_distribution: described.distribution.clone(),
        topology_mode: mode,
        internal_traffic_policy: service.map(|it| it.internal_policy).unwrap_or_default(),
        external_traffic_policy: service.map(|it| it.external_policy).unwrap_or_default(),
        max_overload: steering.cap.map(Overload::times),
        prefer: steering.tiers.map(ToString::to_string),
        algorithm: steering.algorithm.name(),
        slow_start_seconds: steering.slow_start.map(|it| it.as_secs_f64()),
        by_default: by_default
            .into_iter()
            .filter_map(|(key, is_default)| is_default.then_some(key))
            .collect(),
        demand: steering.demand.map(ToString::to_string),
    }
}

/// Those of the Service, else those of its endpoints.
fn families(described: &Described, slices: &[Slice]) -> Vec<Family> {
    described.families.clone().unwrap_or_else(|| {
        let found: BTreeSet<_> =
            slices.iter().flat_map(|it| &it.endpoints).map(|it| Family::of(it.ip)).collect();
        if found.is_empty() { vec![Family::V4] } else { found.into_iter().collect() }
    })
}

/// Why the nodes of a view use an endpoint, or do not.
fn why(
    candidate: &Candidate,
    view: &View,
    used: bool,
    is_local: bool,
    steering: &Steering,
) -> String {
    let endpoint = candidate.endpoint;
    let (zones, nodes) = (endpoint.for_zones.join(", "), endpoint.for_nodes.join(", "));
    let is_draining = !endpoint.ready && endpoint.serving && endpoint.terminating;
    let is_for_zone = endpoint.for_zones.iter().any(|it| Some(&**it) == view.zone);
    let is_there = endpoint.node.as_deref().is_some_and(|it| view.nodes.contains(&it));
    let tier = if let InForce::Steered(_, course) = view.in_force { course.tier } else { None };
    match view.scope {
        _ if is_draining && used => "terminating, and none is ready".into(),
        _ if is_local && used => "the policy is Local, and it is on the client's node".into(),
        _ if !endpoint.ready && !is_draining => "not ready".into(),
        _ if is_draining && (is_there || !is_local) => "terminating, and others are ready".into(),
        _ if is_local => "the policy is Local, and it is not on the client's node".into(),
        _ if !used
            && endpoint
                .zone
                .as_ref()
                .is_some_and(|it| steering.zone_config.drained().contains(it)) =>
        {
            "its zone is drained".into()
        }
        Scope::Capped if tier.is_some() => {
            if used { "within the cap" } else { "others are nearer, or its zone has no room" }
                .into()
        }
        _ if tier.is_some_and(|it| it != Tier::All) => if used {
            "among the nearest, by zonelb/prefer"
        } else {
            "others are nearer, by zonelb/prefer"
        }
        .into(),
        Scope::SameNode => format!("hinted for node {nodes}"),
        Scope::Capped if used && !is_for_zone => {
            format!("takes the excess of zone {}", view.zone.unwrap_or_default())
        }
        Scope::Capped if !used && is_for_zone => format!("hinted for node {nodes}"),
        Scope::Capped if !used => format!("hinted for zone {zones}, which has no room"),
        Scope::SameZone | Scope::Capped => format!("hinted for zone {zones}"),
        _ => format!(
            "every ready endpoint is used ({})",
            view.in_force.words().why.replace("this ", "the client's ")
        ),
    }
}
