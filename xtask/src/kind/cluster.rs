//! The kind cluster, and the programs that talk to it.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, anyhow};
use lb_tests::{
    process::{feed, output},
    sandbox::search_path,
};
use serde_json::Value;

use crate::cargo::{ROOT, run};

/// The name that `manifests/kind.yaml` gives it.
pub(super) const NAME: &str = "zonelb";

pub(super) struct Cluster {
    /// Holds the kubeconfig and the images.
    pub dir: PathBuf,
    /// The container engine, if kind is not to choose one.
    engine: Option<&'static str>,
}

impl Cluster {
    /// kind refuses if a cluster has the name already, and deletes the nodes itself if it fails.
    pub(super) fn create(dir: &Path, image: &str, engine: Option<&'static str>) -> Result<Self> {
        let this = Self { dir: dir.into(), engine };
        run(this.command("kind create cluster --config manifests/kind.yaml --image")?.arg(image))
            .context("cannot create the cluster")?;
        Ok(this)
    }

    pub(super) fn delete(&self) -> Result<()> {
        run(&mut self.command(&format!("kind delete cluster --name {NAME}"))?)
    }

    pub(super) fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// A command that knows this cluster, and none of the user's own.
    pub(super) fn command(&self, line: &str) -> Result<Command> {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().context("an empty command")?);
        command.args(words).current_dir(ROOT).env("PATH", search_path()?);
        command.env("KUBECONFIG", self.kubeconfig()).env("KUBECACHEDIR", self.dir.join("cache"));
        command.envs(self.engine.map(|engine| ("KIND_EXPERIMENTAL_PROVIDER", engine)));
        Ok(command)
    }

    pub(super) fn kubectl(&self, line: &str) -> Result<String> {
        output(&mut self.command(&format!("kubectl {line}"))?)
    }

    /// The objects that `kubectl get` lists.
    pub(super) fn list(&self, what: &str) -> Result<Vec<Value>> {
        let mut list: Value = serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))?)?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    pub(super) fn apply(&self, object: &Value) -> Result<()> {
        feed(&mut self.command("kubectl apply -f -")?, &object.to_string()).map(drop)
    }

    /// Adds what would be lost with the cluster to an error.
    pub(super) fn with_state(&self, error: &anyhow::Error) -> anyhow::Error {
        let seen = [
            "get pods -A -o wide",
            "get events -A --field-selector=type=Warning",
            "-n kube-system logs --selector=app.kubernetes.io/name=zonelb --prefix",
        ];
        let seen = seen.map(|it| self.kubectl(it).unwrap_or_else(|error| error.to_string()));
        anyhow!("{error:#}\n\n{}", seen.join("\n"))
    }
}
