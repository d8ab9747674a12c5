//! `lbctl explain`: what a Service asks for, what is in force, why, and the fix. It needs neither
//! privileges nor zonelb, and takes the backends from the agent's own [`select`](lb_core::select).

mod controller;
mod fetch;
mod files;
mod findings;
mod lines;
mod report;
mod routing;
mod snapshot;
mod text;

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use clap::Args;
use lb_core::{model::Preference, overload::Overload};
use serde::{Serialize, Serializer};

use self::{
    report::Explainer,
    routing::Clients,
    snapshot::{Described, Snapshot},
};
use crate::output::Format;

/// What to explain.
#[derive(Clone, Debug, Args)]
pub struct Explain {
    /// The Service [default: an audit of all]
    #[arg(value_name = "[NAMESPACE/]NAME")]
    pub service: Option<String>,
    /// As this node sees it
    #[arg(long)]
    pub node: Option<String>,
    /// Read Services, EndpointSlices and Nodes from files or folders, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1.., conflicts_with_all = ["kubeconfig", "context"])]
    pub files: Vec<PathBuf>,
    /// How to reach the API server [default: as kubectl would]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// Look in this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// The format
    #[arg(short, long, default_value = "table")]
    pub output: Format,
    /// The changes to try.
    #[command(flatten)]
    pub changes: Changes,
}

/// Changes that nobody has made yet.
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Try a change")]
pub struct Changes {
    /// As if the Service asked for this
    #[arg(long, value_name = "PREFERENCE", ignore_case = true)]
    pub what_if: Option<Preference>,
    /// As if it had this zonelb/max-overload
    #[arg(long, value_name = "TIMES")]
    pub max_overload: Option<Overload>,
    /// As if this zone's nodes were gone, with their endpoints and their clients
    #[arg(long, value_name = "ZONE")]
    pub without_zone: Vec<String>,
}

/// How the command was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// An audit covers every namespace.
    Lbctl,
    /// An audit covers the context's namespace, as kubectl's commands do.
    Kubectl,
}

/// Which Services are meant.
#[derive(Default)]
struct Wanted {
    namespace: Option<String>,
    name: Option<String>,
}

impl Wanted {
    fn new(request: &Explain, service: Option<&str>) -> Result<Self> {
        let flag = request.namespace.as_deref().filter(|_| !request.all_namespaces);
        let (namespace, name) = match service.and_then(|it| it.split_once('/')) {
            Some((namespace, name)) => {
                let is_agreed = flag.is_none_or(|flag| flag == namespace);
                ensure!(
                    is_agreed,
                    "the Service's namespace is {namespace:?}, and --namespace names another"
                );
                (Some(namespace), Some(name))
            }
            None => (flag, service),
        };
        for name in namespace.into_iter().chain(name) {
            ensure!(is_name(name), "{name:?} cannot be the name of a namespace or a Service");
        }
        Ok(Self { namespace: namespace.map(Into::into), name: name.map(Into::into) })
    }

    fn has(&self, service: &Described) -> bool {
        self.namespace.as_deref().is_none_or(|it| it == &*service.name.namespace)
            && self.name.as_deref().is_none_or(|it| it == &*service.name.name)
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')
}

impl Explain {
    /// `-f` takes any number of files, and so also a Service's name that comes after them.
    fn files_and_service(&self) -> (&[PathBuf], Option<&str>) {
        let is_service =
            |word: &&str| *word != "-" && word.split('/').all(is_name) && !Path::new(word).exists();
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

/// Reads the objects, and prints the explanation.
pub fn run(request: &Explain, caller: Caller, out: &mut impl Write) -> Result<()> {
    let (files, service) = request.files_and_service();
    let mut wanted = Wanted::new(request, service)?;
    let mut snapshot = Snapshot::default();
    if files.is_empty() {
        fetch::read(request, caller, &mut wanted, &mut snapshot)?;
    } else {
        files::read(files, wanted.namespace.as_deref().unwrap_or("default"), &mut snapshot)?;
        ensure!(
            !snapshot.services.is_empty(),
            "the files hold no Service (save them with `{}`)",
            files::EXPORT
        );
    }
    let services: Vec<_> = snapshot.services.values().filter(|it| wanted.has(it)).collect();
    if let (Some(name), []) = (&wanted.name, &services[..]) {
        let namespace = wanted.namespace.map(|it| it + "/").unwrap_or_default();
        let place = if files.is_empty() { "the cluster" } else { "the files" };
        bail!("there is no Service named {namespace}{name} in {place}");
    }

    let places = snapshot.places();
    let explainer = Explainer {
        snapshot: &snapshot,
        changes: &request.changes,
        now: Clients::new(&places, &[])?,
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
    let notes = explainer.notes();
    match (request.output, &wanted.name) {
        (Format::Json, _) => {
            let all = Json {
                assumption: routing::ASSUMPTION,
                notes: &notes,
                services: Streamed(reports),
            };
            serde_json::to_writer_pretty(&mut *out, &all).map_err(std::io::Error::from)?;
            Ok(writeln!(out)?)
        }
        (Format::Table, Some(_)) => text::write_each(reports(), &notes, out),
        (Format::Table, None) => text::write_audit(reports(), &notes, out),
    }
}

#[derive(Serialize)]
struct Json<'a, S> {
    assumption: &'static str,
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
