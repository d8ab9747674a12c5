//! Set-up, demo, tests and benchmarks. Run as `cargo xtask`.

mod bench;
mod cargo;
mod demo;
mod dist;
mod lint;
mod manifests;
mod release;
mod setup;
mod vm;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use lb_tests::sandbox;

/// Set-up, demo, tests and benchmarks for zonelb
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Install what building and testing need
    Setup,
    /// Show where connections land, on four nodes in three zones
    Demo {
        /// Hold the cluster open until Ctrl-C
        #[arg(long)]
        keep: bool,
    },
    /// Run every test
    Test {
        /// Passed on to the tests: a part of a name runs only those
        #[arg(allow_hyphen_values = true)]
        filter: Vec<String>,
    },
    /// Run tests on Linux 6.1 and 6.12 under QEMU: on arm64, and on x86_64 with real NIC drivers
    Vm(vm::Options),
    /// Run rustfmt and clippy, and check the layers, the released API, the stack, the licences, the workflows and the manifests
    Lint,
    /// Render the one-file manifests from the chart
    Manifests,
    /// Build a release into target/dist: tarballs, images, the plugin, checksums and an SBOM
    Dist(dist::Options),
    /// Measure zonelb beside kube-proxy
    Bench(bench::Options),
}

/// What the sandbox's first process does.
fn inside(task: &Task) -> Result<()> {
    match task {
        Task::Demo { keep } => demo::run(*keep),
        Task::Bench(options) => bench::measure(options),
        Task::Vm(options) => vm::run(options),
        _ => anyhow::bail!("this task does not run in a sandbox"),
    }
}

fn in_sandbox() -> Result<()> {
    let status = sandbox::run("xtask")?;
    ensure!(status.success() || sandbox::was_interrupted(), "the cluster ended with {status}");
    Ok(())
}

fn run(task: &Task) -> Result<()> {
    if sandbox::job()?.is_some() {
        return inside(task);
    }
    // Everything has been built by then, and root's cargo must not touch it.
    if sandbox::is_through_sudo() {
        return in_sandbox();
    }
    match task {
        Task::Setup => {
            setup::cluster()?;
            setup::containers()?;
            setup::prometheus()?;
            setup::helm().map(drop)
        }
        Task::Manifests => manifests::write(),
        Task::Dist(options) => dist::build(options),
        Task::Vm(options) => {
            setup::cluster()?;
            vm::prepare(options)?;
            if options.build_only { Ok(()) } else { in_sandbox() }
        }
        Task::Lint => {
            setup::compilers().and_then(|()| lint::run_all()).and_then(|()| manifests::check())
        }
        Task::Test { filter } => {
            run(&Task::Setup)?;
            release::build()?;
            cargo::test(filter)
        }
        Task::Demo { .. } => {
            setup::cluster()?;
            cargo::build()?;
            in_sandbox()
        }
        Task::Bench(options) => {
            setup::cluster()?;
            setup::benchmarks()?;
            bench::prepare(options)?;
            in_sandbox()
        }
    }
}

fn main() -> ExitCode {
    match run(&Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
