//! zonelb beside kube-proxy, each on nodes of its own in one cluster. Rounds are interleaved, and a
//! result is the median of the ratios within rounds, so the machine's moods cancel out.

mod chart;
mod churn;
mod control;
mod emulated;
mod etcd;
mod forwarding;
mod idle;
mod netperf;
mod pair;
mod shapes;
mod slow_zone;

use std::{fs, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use lb_tests::{
    cluster::{Cluster, KUBECONFIG, Node, NodeSpec},
    network::Network,
    proxy::Proxy,
    sandbox,
};

use crate::{
    cargo,
    report::{self, Report},
    vm,
};

#[derive(Args)]
pub(crate) struct Options {
    /// Which parts to run [default: all]
    parts: Vec<Part>,
    /// Few rounds and a tenth of the Services: a check that it all runs, not a measurement
    #[arg(long)]
    quick: bool,
    /// Of the parts traffic and shapes, only the rows that have this in their name
    #[arg(long, value_name = "TEXT", default_value = "")]
    rows: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Nanoseconds per packet, verifier counts and map memory
    Programs,
    /// netperf from a pod
    Traffic,
    /// Small packets through a NodePort
    Forwarding,
    /// The time of requests from a zone whose backends are slow
    SlowZone,
    /// netperf through IPIP and against a flowtable, under QEMU
    Emulated,
    /// New flows without the agent, and the memory that they take
    Churn,
    /// The agent's CPU time with 500 veths, and the time to delete them
    Idle,
    /// Changes beside Services whose ports, endpoints and addresses multiply
    Shapes,
    /// Start-up, updates and memory at 5,000 Services
    Control,
    /// The same for zonelb alone at 50,000, and connection set-up there
    Scale,
}

impl Options {
    fn has(&self, part: Part) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }
}

const ZONELB: &str = "zonelb";
/// zonelb without its fast path.
const OFF: &str = "off";
/// zonelb with `--observe`, beside kube-proxy in nftables mode.
const OBSERVE: &str = "observe";
const XDP: &str = "xdp";
const NFTABLES: &str = "nftables";
const IPTABLES: &str = "iptables";
const NO_PROXY: &str = "none";
/// A program that only redirects, which no fast path can beat.
const LIMIT: &str = "limit";
/// Has the backends that are on another node, where that node's work is not measured.
const FAR: &str = "far";

fn node<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Node> {
    cluster
        .nodes
        .iter()
        .find(|node| node.host.name == name)
        .with_context(|| format!("no node named {name}"))
}

fn results_dir() -> Result<PathBuf> {
    Ok(sandbox::target_dir()?.join("bench"))
}

/// Builds everything, and runs the part that needs cargo and no cluster.
pub(crate) fn prepare(options: &Options) -> Result<()> {
    fs::create_dir_all(results_dir()?)?;
    cargo::build()?;
    if options.has(Part::Emulated) {
        vm::prepare_bench()?;
    }
    let mut command =
        cargo::cargo_running_as_root(&format!("bench {} --bench programs", cargo::TESTED))?;
    let figures = if options.has(Part::Programs) { &mut command } else { command.arg("--no-run") };
    let figures = figures.stderr(Stdio::inherit()).output()?;
    anyhow::ensure!(figures.status.success(), "the programs' benchmark failed");
    Ok(fs::write(results_dir()?.join("programs.tsv"), figures.stdout)?)
}

fn versions() -> Result<Vec<String>> {
    report::versions(&["kube-proxy --version", "nft --version", "iptables --version", "netperf -V"])
}

pub(crate) fn measure(options: &Options) -> Result<()> {
    let mut report = Report::new(versions()?);
    for line in fs::read_to_string(results_dir()?.join("programs.tsv"))?.lines() {
        if let [what, value, unit] = line.split('\t').collect::<Vec<_>>()[..] {
            report.figure(what, value.parse()?, unit);
        }
    }
    if options.parts != [Part::Programs] {
        on_cluster(options, &mut report)?;
    }
    println!("\n{report}");
    let (json, svg) = (results_dir()?.join("results.json"), results_dir()?.join("chart.svg"));
    fs::write(&json, serde_json::to_string_pretty(&report)?)?;
    fs::write(&svg, chart::svg(&report)?)?;
    println!("\nWritten: {} and {}", json.display(), svg.display());
    Ok(())
}

fn on_cluster(options: &Options, report: &mut Report) -> Result<()> {
    let specs = [
        (ZONELB, Proxy::Zonelb(&[])),
        (XDP, Proxy::Zonelb(&["--xdp=native"])),
        (NFTABLES, Proxy::KubeProxy("nftables")),
        (IPTABLES, Proxy::KubeProxy("iptables")),
        (NO_PROXY, Proxy::None),
        (FAR, Proxy::None),
        (LIMIT, Proxy::None),
        ("zonelb2", Proxy::Zonelb(&[])),
        ("nft2", Proxy::KubeProxy("nftables")),
        ("none2", Proxy::None),
        ("limit2", Proxy::None),
        (OBSERVE, Proxy::KubeProxy("nftables")),
        ("observe2", Proxy::KubeProxy("nftables")),
        (OFF, Proxy::Zonelb(&["--fast-path=off"])),
        ("off2", Proxy::Zonelb(&["--fast-path=off"])),
    ];
    let specs = specs.map(|(name, proxy)| NodeSpec { name, zone: "a", proxy });
    let cluster = Cluster::start(Network::KIND, &specs, |step| eprintln!("... {step}"))?;
    cluster.stop_controller();
    let (rounds, services) = if options.quick { (3, 500) } else { (60, 5000) };
    // The nodes know each other's ranges, as they do under the chart.
    cluster.switch.run(&format!("lbctl zone discover --kubeconfig {KUBECONFIG}"))?;
    let mut netperf = netperf::Netperf::start(&cluster)?;
    if options.has(Part::Traffic) {
        netperf.compare(report, rounds, &options.rows)?;
    }
    netperf.stop_observers();
    if options.has(Part::Forwarding) {
        forwarding::compare(&cluster, report, rounds.min(21))?;
    }
    if options.has(Part::SlowZone) {
        slow_zone::compare(&cluster, report, if options.quick { 1 } else { 15 })?;
    }
    if options.has(Part::Emulated) {
        emulated::compare(&cluster.switch, report)?;
    }
    if options.has(Part::Churn) {
        churn::measure(&cluster, report, Duration::from_secs(if options.quick { 2 } else { 20 }))?;
    }
    if options.has(Part::Idle) {
        idle::measure(&cluster, report, Duration::from_secs(if options.quick { 2 } else { 60 }))?;
    }
    if [Part::Shapes, Part::Control, Part::Scale].into_iter().any(|part| options.has(part)) {
        let mut load = control::Load::begin(&cluster, report)?;
        if options.has(Part::Shapes) {
            shapes::measure(
                &mut load,
                &cluster.api,
                report,
                if options.quick { 1 } else { 10 },
                &options.rows,
            )?;
        }
        if options.has(Part::Control) {
            load.grow_to(services)?;
            load.compare(report, if options.quick { 1 } else { 3 })?;
        }
        if options.has(Part::Scale) {
            load.grow_to(10 * services)?;
            load.zonelb_alone(report)?;
            netperf.compare_set_up(report, rounds, 10 * services)?;
        }
    }
    Ok(())
}
