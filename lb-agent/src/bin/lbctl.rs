//! Inspects, checks and removes the datapath on this node, and explains Services. Under the name
//! `kubectl-zonelb` it does only the last.

use std::{
    env,
    ffi::OsString,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use lb_agent::{
    completions,
    config::DEFAULT_PIN_DIR,
    ctl::{
        check, dump,
        explain::{self, Caller, Explain},
        top, uninstall,
    },
    datapath::Maps,
};

/// Inspects, checks and removes zonelb's datapath on this node, and explains Services
#[derive(Parser)]
#[command(name = "lbctl", version)]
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
    /// Show each Service's rates on this node, the most cross-zone first
    Top(top::Top),
    /// Say where a Service's traffic goes, and why. Needs no privileges, and no zonelb
    Explain(Explain),
    /// Find out whether zonelb can run here, and whether it does. Changes nothing
    Check(check::Check),
    /// Remove the datapath, once the agent has stopped
    Uninstall(uninstall::Uninstall),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Says where a Service's traffic goes, and why. It works with kube-proxy too
#[derive(Parser)]
#[command(name = "kubectl-zonelb", bin_name = "kubectl zonelb explain", version)]
struct Plugin {
    #[command(flatten)]
    request: Explain,
}

fn parse() -> (Cli, Caller) {
    let mut words: Vec<OsString> = env::args_os().collect();
    if words.first().is_none_or(|program| !Path::new(program).ends_with("kubectl-zonelb")) {
        return (Cli::parse_from(words), Caller::Lbctl);
    }
    // The one command may be named, before or after any flag, or left out.
    let named = (1..words.len())
        .filter(|at| words[*at] == "explain")
        .find(|at| Plugin::try_parse_from(&words[..*at]).is_ok());
    named.map(|at| words.remove(at));
    let command = Command::Explain(Plugin::parse_from(words).request);
    (Cli { pin_dir: DEFAULT_PIN_DIR.into(), command }, Caller::Kubectl)
}

fn run(Cli { pin_dir, command }: &Cli, caller: Caller) -> Result<ExitCode> {
    let (mut out, mut status) = (BufWriter::new(io::stdout().lock()), ExitCode::SUCCESS);
    match command {
        Command::Dump(request) => dump::write(&Maps::open(pin_dir)?, request, &mut out)?,
        Command::Top(request) => top::run(pin_dir, request, &mut out)?,
        Command::Explain(request) => explain::run(request, caller, &mut out)?,
        Command::Check(request) => {
            if !check::run(pin_dir, request, &mut out)? {
                status = ExitCode::FAILURE;
            }
        }
        Command::Uninstall(request) => uninstall::run(pin_dir, request, &mut out)?,
        Command::Completions { shell } => out.write_all(&completions(*shell, Cli::command()))?,
    }
    out.flush()?;
    Ok(status)
}

fn main() -> ExitCode {
    env_logger::Builder::new()
        .filter_module("lb_agent", log::LevelFilter::Warn)
        .format(|out, record| writeln!(out, "lbctl: {}", record.args()))
        .init();
    let (cli, caller) = parse();
    run(&cli, caller).unwrap_or_else(|error| {
        // A reader such as `head` has seen all that it wants.
        if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("lbctl: {error:#}");
        ExitCode::FAILURE
    })
}
