//! `lbctl explain`: what a Service asks for, what is in force, why, and the fix. It needs neither
//! privileges nor zonelb, and takes the backends from the agent's own [`select`](lb_core::select).

mod changes;
mod controller;
mod demand;
mod document;
mod effect;
mod fetch;
mod files;
mod findings;
mod lines;
mod node;
mod outlook;
mod report;
mod routing;
mod shift;
mod snapshot;
mod text;
mod wanted;
mod yaml;

use std::{
    collections::BTreeSet,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use clap::Args;
use lb_common::Algorithm;
use serde::{Serialize, Serializer};

use self::{
    changes::Changes,
    demand::{Assumptions, Demands},
    report::Explainer,
    routing::Clients,
    snapshot::Snapshot,
    wanted::Wanted,
};
pub(crate) use self::{
    effect::Effect,
    node::{FromNode, from_node, resolve},
    outlook::{CrossZoneCause, Objects, Outlook},
    shift::Shift,
};
use crate::{
    api::{self, Access},
    fleet::{Roles, Survey},
    output::Format,
    status::{self, Kind},
};

/// What to explain.
#[derive(Clone, Debug, Args)]
pub struct Explain {
    /// The Service: a name, svc/NAME or a ClusterIP [default: an audit of all]
    #[arg(value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    /// Show only the backends that this node uses
    #[arg(long)]
    node: Option<String>,
    /// Read Services, EndpointSlices and Nodes from files or folders, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1.., conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// How to reach the API server [default: as kubectl would]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Look in this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The format
    #[arg(short, long, default_value = "table")]
    output: Format,
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    assumptions: Assumptions,
}

/// How the command was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// An audit covers every namespace.
    Lbctl,
    /// An audit covers the context's namespace, as kubectl's commands do.
    Kubectl,
}

impl Explain {
    fn access(&self) -> Access {
        Access { kubeconfig: self.kubeconfig.clone(), context: self.context.clone() }
    }

    /// None if there is no agent to ask, as with files or in a cluster without zonelb.
    fn ask_agents(&self) -> Option<Roles> {
        let agents = &self.assumptions.agents;
        if agents.addresses.is_empty() && !self.files.is_empty() {
            return None;
        }
        let roles = api::block_on(async {
            let session = agents.addresses.is_empty().then(|| self.access().open()).transpose()?;
            Roles::ask(agents, session.as_ref()).await
        });
        roles.ok()
    }

    /// A note for each outlier of these Services that the agents know of.
    fn outliers(&self, services: &BTreeSet<String>) -> Vec<String> {
        let agents = &self.assumptions.agents;
        let survey = api::block_on(async {
            Survey::take(agents, agents.session(&self.access())?.as_ref()).await
        });
        let mut all = survey.as_ref().map(status::problems).unwrap_or_default();
        all.retain(|it| {
            it.kind == Kind::Zone || it.kind == Kind::Service && services.contains(&it.name)
        });
        let note = |it: &status::Problem| {
            format!(
                "WARNING  Adaptive Services now differ from these shares, as {} is {}: {}.",
                it.subject(),
                it.state.word().to_lowercase(),
                it.detail
            )
        };
        all.iter().map(note).collect()
    }

    /// `-f` takes any number of files, and so also a Service's name that comes after them.
    fn files_and_service(&self) -> (&[PathBuf], Option<&str>) {
        let is_service =
            |word: &&str| *word != "-" && wanted::is_service(word) && !Path::new(word).exists();
        match (self.service.as_deref(), &self.files[..]) {
            (None, [files @ .., last]) if !files.is_empty() => {
                match last.to_str().filter(is_service) {
                    None => (&self.files, None),
                    service => (files, service),
                }
            }
            (service, files) => (files, service),
        }
    }
}

/// Reads the objects, and finds out which of them are meant.
fn read(request: &Explain, caller: Caller) -> Result<(Snapshot, Wanted)> {
    let (files, service) = request.files_and_service();
    let flag = request.namespace.as_deref().filter(|_| !request.all_namespaces);
    let (mut readings, mut snapshot) = (Wanted::readings(flag, service)?, Snapshot::default());
    if files.is_empty() {
        let target = fetch::Target {
            access: &request.access(),
            is_everywhere: request.all_namespaces,
            audits_one_namespace: caller == Caller::Kubectl,
        };
        snapshot = fetch::read(&target, &mut readings)?;
    } else {
        let namespace = readings.last().and_then(|it| it.namespace.as_deref());
        files::read(files, namespace.unwrap_or("default"), &mut snapshot)?;
        ensure!(
            !snapshot.services.is_empty(),
            "the files hold no Service (save them with `{}`)",
            files::EXPORT
        );
    }
    snapshot.place_endpoints();
    let is_found = |wanted: &&Wanted| {
        !wanted.is_single() || snapshot.services.values().any(|it| wanted.has(it))
    };
    let Some(wanted) = readings.iter().find(is_found).cloned() else {
        let place = if files.is_empty() { "the cluster" } else { "the files" };
        bail!("there is no Service {} in {place}", readings.pop().unwrap_or_default());
    };
    Ok((snapshot, wanted))
}

/// Reads the objects, and prints the explanation.
pub fn run(request: &Explain, caller: Caller, out: &mut impl Write) -> Result<()> {
    let (mut snapshot, wanted) = read(request, caller)?;
    let is_steered = snapshot.services.values().any(|it| wanted.has(it) && snapshot.is_steered(it));
    let roles = is_steered.then(|| request.ask_agents()).flatten();
    if roles.is_some_and(|it| it.proxies == 0) {
        snapshot.leave_to_kube_proxy();
    }
    let services: Vec<_> = snapshot.services.values().filter(|it| wanted.has(it)).collect();
    let places = snapshot.places();
    let now = Clients::new(&places, &[])?;
    let demands = Demands::new(&request.assumptions, &request.access(), &now)?;
    let explainer = Explainer {
        demands: &demands,
        snapshot: &snapshot,
        changes: &request.changes,
        now,
        changed: Clients::new(&places, &request.changes.without_zone)?,
        node: request.node.as_deref(),
    };
    if let Some(node) = explainer.node {
        ensure!(
            explainer.changed.has(node),
            "no node is named {node:?}, as far as the Nodes and the endpoints tell"
        );
    }
    let reports = || services.iter().map(|service| explainer.explain(service));
    let (mut notes, assumption) = (explainer.notes(), demands.assumption());
    notes.extend(roles.and_then(Roles::mixture).map(|it| format!("{it}.")));
    let adaptive =
        services.iter().filter(|it| snapshot.steering(it).algorithm == Algorithm::ADAPTIVE);
    let adaptive: BTreeSet<_> = adaptive.map(|it| it.name.to_string()).collect();
    if roles.is_some() && !adaptive.is_empty() {
        notes.extend(request.outliers(&adaptive));
    }
    if request.output == Format::Table {
        notes.push(format!("The predictions assume that {assumption}."));
    }
    match (request.output, wanted.is_single()) {
        (Format::Json, _) => {
            let all = Json { assumption: &assumption, notes: &notes, services: Streamed(reports) };
            serde_json::to_writer_pretty(&mut *out, &all).map_err(std::io::Error::from)?;
            Ok(writeln!(out)?)
        }
        (Format::Table, true) => text::write_each(reports(), &notes, out),
        (Format::Table, false) => text::write_audit(reports(), &notes, out),
    }
}

#[derive(Serialize)]
struct Json<'a, S> {
    assumption: &'a str,
    notes: &'a [String],
    services: S,
}

/// A list that is made as it is written: each report names every node, and there may be thousands.
struct Streamed<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Streamed<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}
