//! Inspects, checks and removes the datapath on this node, and explains Services. Under the name
//! `kubectl-zonelb` it is the kubectl plugin.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use lb_agent::{
    completions,
    config::DEFAULT_PIN_DIR,
    ctl::{bpffs, check, dump, rebalance, top, trace, uninstall},
    datapath::Maps,
};
use lb_plugin::{
    Access,
    arguments::command_first,
    deployment,
    explain::{self, Caller, Explain},
    kubectl, program,
    rebalance::Rebalance,
};

/// Inspects, checks and removes zonelb's datapath on this node, and explains Services
#[derive(Parser)]
#[command(name = "lbctl", version, args_override_self = true)]
struct Cli {
    /// Where the agent has pinned its maps
    #[arg(long, global = true, value_name = "DIR", default_value = DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print the kernel's tables. The agent need not be running
    Dump(dump::Dump),
    /// Show each Service's rates on this node or in the cluster, the most cross-zone first
    Top(top::Top),
    /// Show what happens to this node's connections from now on
    Trace(trace::Trace),
    /// Say where a Service's traffic goes, and why. Needs no privileges, and no zonelb
    Explain(Explain),
    #[command(flatten)]
    Shared(kubectl::Shared),
    /// Reset this node's connections to backends that a new connection would no longer go to, or even them out. With --kubeconfig, do so on every node
    Rebalance(Rebalance),
    /// Find out whether zonelb can run here, and whether it does. Changes nothing
    Check(check::Check),
    /// Remove the datapath, once the agent has stopped
    Uninstall {
        #[command(flatten)]
        request: uninstall::Uninstall,
        /// Change nothing, and fail, while a zonelb DaemonSet selects this Node, as its agent may only be restarting
        #[arg(long, value_name = "NODE")]
        unless_deployed_on: Option<String>,
        #[command(flatten)]
        access: Access,
    },
    /// Mount a BPF filesystem on a directory, unless it has one. It never covers another mount, or any file
    MountBpffs {
        #[arg(default_value = "/sys/fs/bpf")]
        dir: PathBuf,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

fn run(Cli { pin_dir, command }: &Cli, out: &mut impl Write) -> Result<ExitCode> {
    match command {
        Command::Dump(request) => dump::write(&Maps::open(pin_dir)?, request, out)?,
        Command::Top(request) => request.run(pin_dir, out)?,
        Command::Trace(request) => trace::run(pin_dir, request, out)?,
        Command::Rebalance(request) if request.is_for_cluster() => request.run_everywhere(out)?,
        Command::Rebalance(request) => rebalance::run(pin_dir, request, out)?,
        Command::Shared(command) => return command.run(out),
        Command::Explain(request) => explain::run(request, Caller::Lbctl, out)?,
        Command::Check(request) => {
            if !check::run(pin_dir, request, out)? {
                return Ok(ExitCode::FAILURE);
            }
        }
        Command::Uninstall { request, unless_deployed_on, access } => {
            if let Some(node) = unless_deployed_on.as_ref().filter(|_| pin_dir.exists()) {
                deployment::expect_none_on(node, access).context("nothing is removed")?;
            }
            uninstall::run(pin_dir, request, out)?;
        }
        Command::MountBpffs { dir } => bpffs::mount(dir, out)?,
        Command::Completions { shell } => out.write_all(&completions(*shell, Cli::command()))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    if env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(kubectl::NAME)) {
        return kubectl::main();
    }
    let cli = Cli::parse_from(command_first(&Cli::command(), env::args_os().collect(), None));
    program::run("lbctl", |out| run(&cli, out))
}
