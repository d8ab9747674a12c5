//! What is worth saying about a Service, each with its fix.

mod hints;
mod request;
mod size;
mod steering;
mod traffic;

use std::collections::{HashMap, HashSet};

use lb_core::{
    demand::Demand,
    model::{Service, SliceEndpoint},
    steering::Steering,
};
use serde::Serialize;

use super::{
    files::EXPORT,
    routing::{Clients, Routing},
    snapshot::{Described, Snapshot, Unproxied},
};
use crate::output::list;

/// A longer list ends with a count.
const MOST_NAMED: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    /// It may well be meant.
    Info,
    /// The Service does not get what it asks for, or loses connections.
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(super) struct Finding {
    pub code: &'static str,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
    /// Lines to paste, where the fix has any.
    pub snippet: Vec<String>,
    #[serde(skip)]
    loses_connections: bool,
}

impl Finding {
    /// The worst comes first: lost connections, then other warnings.
    pub(super) fn rank(&self) -> (bool, bool) {
        (self.severity != Severity::Warning, !self.loses_connections)
    }
}

fn outage(code: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { loses_connections: true, ..warning(code, message, fix) }
}

fn info(code: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding {
        code,
        severity: Severity::Info,
        message: message.into(),
        fix: fix.into(),
        snippet: Vec::new(),
        loses_connections: false,
    }
}

fn warning(code: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { severity: Severity::Warning, ..info(code, message, fix) }
}

fn named<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    list(names, MOST_NAMED)
}

pub(super) fn unproxied(why: &Unproxied) -> Finding {
    match why {
        Unproxied::Headless => info(
            "headless",
            "It is headless: clients get the pods' addresses from DNS, and no proxy or hint plays a part.",
            "For locality, make a Service that has a cluster IP, or have the clients choose.",
        ),
        Unproxied::ExternalName => info(
            "external_name",
            "It is an ExternalName, which is only a DNS alias.",
            "Explain the Service that it names.",
        ),
        Unproxied::Labelled(label, value) => info(
            "other_proxy",
            format!(
                "It has the label {label}={value}, so kube-proxy and zonelb leave it to another proxy."
            ),
            "Look at that proxy's settings, or remove the label.",
        ),
    }
}

pub(super) fn no_slices() -> Finding {
    warning(
        "no_slices_read",
        "The files have none of its EndpointSlices, so its endpoints and hints are not known.",
        format!("Save them too: {EXPORT}"),
    )
}

/// What every port has is said once, in the first one's words. The rest names its port.
pub(super) fn merge(by_port: &[(String, Vec<Finding>)]) -> Vec<Finding> {
    let (mut all, mut ports_with) = (Vec::new(), HashMap::<_, usize>::new());
    for (_, findings) in by_port {
        for code in findings.iter().map(|it| it.code).collect::<HashSet<_>>() {
            *ports_with.entry(code).or_default() += 1;
        }
    }
    for (index, (port, findings)) in by_port.iter().enumerate() {
        for finding in findings {
            if ports_with[finding.code] < by_port.len() {
                all.push(Finding {
                    message: format!("For {port}: {}", finding.message),
                    ..finding.clone()
                });
            } else if index == 0 {
                all.push(finding.clone());
            }
        }
    }
    all
}

/// A Service, after any changes that are being tried.
pub(super) struct Subject<'a> {
    pub described: &'a Described,
    pub service: &'a Service,
    pub snapshot: &'a Snapshot,
    pub clients: &'a Clients<'a>,
    pub steering: Steering<'a>,
    pub demand: Option<&'a Demand>,
    /// The zones that are taken to be gone, if it has had a ready endpoint in any.
    pub lost_zones: &'a [String],
    /// Whether its preference is its own.
    pub is_as_written: bool,
}

impl Subject<'_> {
    pub(super) fn of_routing(&self, routing: &Routing) -> Vec<Finding> {
        let ready: Vec<_> =
            routing.endpoints.iter().map(|it| it.endpoint).filter(|it| it.ready).collect();
        [
            self.of_availability(routing),
            self.of_steering(routing),
            if self.steering.tiers.is_some() { Vec::new() } else { self.of_hints(routing, &ready) },
            self.of_load(routing, &ready),
        ]
        .concat()
    }

    /// An endpoint's address, pod and node.
    fn name(&self, endpoint: &SliceEndpoint) -> String {
        let pod =
            self.snapshot.pod(&self.described.name, endpoint.ip).map(|it| format!("pod {it} "));
        let node = endpoint.node.as_ref().map_or("no node".into(), |it| format!("node {it}"));
        format!("{} ({}on {node})", endpoint.ip, pod.unwrap_or_default())
    }

    fn names<'e>(&self, endpoints: impl IntoIterator<Item = &'e SliceEndpoint>) -> String {
        named(endpoints.into_iter().map(|it| self.name(it)))
    }
}
