//! netperf between real pods in kind, with zonelb and kube-proxy side by side.

mod cluster;
mod images;
mod migration;
mod offline;
mod pods;

use std::{fs, path::Path};

use anyhow::Result;
use clap::Args;
use lb_tests::sandbox;

use self::cluster::Cluster;
use crate::{
    cargo,
    report::{self, Report},
    setup,
};

#[derive(Args)]
pub(crate) struct Options {
    /// Use this node image, such as kindest/node:v1.34.3, on the machine's own Docker or Podman
    /// [default: put one together from packages, and run it in a sandbox with no route out]
    #[arg(long)]
    pub image: Option<String>,
    /// How many times each proxy runs each test
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,
    /// Keep the cluster after the table has been printed
    #[arg(long)]
    keep: bool,
}

/// Fetches and builds everything.
pub(crate) fn prepare(options: &Options) -> Result<()> {
    setup::cluster()?;
    setup::helm()?;
    setup::kind()?;
    setup::netperf()?;
    if options.image.is_none() {
        setup::containers()?;
        setup::podman()?;
    }
    cargo::build()
}

fn compare(cluster: &Cluster, options: &Options) -> Result<()> {
    cluster.kubectl("wait --for=condition=Ready nodes --all --timeout=5m")?;
    eprintln!("... loading the images of zonelb and netperf");
    images::load(cluster)?;
    eprintln!("... moving three nodes from kube-proxy to zonelb");
    migration::run(cluster)?;
    eprintln!("... starting the netperf pods");
    let pods = pods::Pods::start(cluster)?;
    let mut report = Report::new(report::versions(&["kind --version", "netperf -V"])?);
    pods.compare(&mut report, options.rounds.into())?;
    println!("\n{}\n{report}", pods.show_zones()?);
    migration::check(cluster)
}

pub(crate) fn run_on_own_engine(options: &Options, image: &str) -> Result<()> {
    let dir = sandbox::target_dir()?.join("kind");
    fs::create_dir_all(&dir)?;
    let cluster = Cluster::create(&dir, image, None)?;
    let outcome = compare(&cluster, options).map_err(|error| cluster.with_state(&error));
    if options.keep {
        println!(
            "\nThe cluster stays until you run `kind delete cluster --name {}`. To use it:\n\n    export KUBECONFIG={}",
            cluster::NAME,
            cluster.kubeconfig().display()
        );
        return outcome;
    }
    outcome.and(cluster.delete())
}

pub(crate) fn run_in_sandbox(options: &Options) -> Result<()> {
    let dir = Path::new(sandbox::RUN).join("kind");
    offline::start_podman(&dir)?;
    eprintln!("... putting a node image together");
    let cluster = Cluster::create(&dir, offline::load_node_image(&dir)?, Some("podman"))?;
    let outcome = offline::connect_pods(&cluster).and_then(|()| compare(&cluster, options));
    let outcome = outcome.map_err(|error| cluster.with_state(&error));
    if options.keep {
        if let Err(error) = outcome {
            eprintln!("{error}");
        }
        println!(
            "\nThe cluster stays until Ctrl-C. To use it, run this in another terminal, as root:\n\n    \
             nsenter --target {} --all {} --kubeconfig {} get pods -A",
            sandbox::outer_pid()?,
            images::program("kubectl")?.display(),
            cluster.kubeconfig().display()
        );
        loop {
            std::thread::park();
        }
    }
    outcome.and(cluster.delete())
}
