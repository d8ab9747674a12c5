//! Set-up, demo, tests and benchmarks. Run as `cargo xtask`.

mod bench;
mod cargo;
mod demo;
mod setup;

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
    /// Run rustfmt and clippy, on the eBPF crate too
    Lint,
    /// Measure zonelb beside kube-proxy
    Bench(bench::Options),
}

/// What the sandbox's first process does.
fn inside(task: &Task) -> Result<()> {
    match task {
        Task::Demo { keep } => demo::run(*keep),
        Task::Bench(options) => bench::measure(options),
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
        Task::Setup => setup::everything(),
        Task::Lint => setup::compilers().and_then(|()| cargo::lint()),
        Task::Test { filter } => setup::everything().and_then(|()| cargo::test(filter)),
        Task::Demo { .. } => {
            setup::everything()?;
            cargo::build()?;
            in_sandbox()
        }
        Task::Bench(options) => {
            setup::everything()?;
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
