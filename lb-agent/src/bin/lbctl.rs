//! Inspects, checks and removes the datapath on this node.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use lb_agent::{
    completions,
    config::DEFAULT_PIN_DIR,
    ctl::{check, dump, uninstall},
    datapath::Maps,
};

/// Inspects, checks and removes zonelb's datapath on this node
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
    /// Find out whether zonelb can run here, and whether it does. Changes nothing
    Check(check::Check),
    /// Remove the datapath, once the agent has stopped
    Uninstall(uninstall::Uninstall),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

fn run(Cli { pin_dir, command }: &Cli) -> Result<ExitCode> {
    let (mut out, mut status) = (BufWriter::new(io::stdout().lock()), ExitCode::SUCCESS);
    match command {
        Command::Dump(request) => dump::write(&Maps::open(pin_dir)?, request, &mut out)?,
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
    run(&Cli::parse()).unwrap_or_else(|error| {
        // A reader such as `head` has seen all that it wants.
        if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("lbctl: {error:#}");
        ExitCode::FAILURE
    })
}
