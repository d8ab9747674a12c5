//! Shows what the datapath on this node holds.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::{Parser, Subcommand};
use lb_agent::{
    config::DEFAULT_PIN_DIR,
    datapath::Maps,
    dump::{self, Dump},
};

/// Shows what zonelb's datapath on this node holds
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
    Dump(Dump),
}

fn run(cli: &Cli) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match &cli.command {
        Command::Dump(request) => dump::write(&Maps::open(&cli.pin_dir)?, request, &mut out)?,
    }
    Ok(out.flush()?)
}

fn main() -> ExitCode {
    let Err(error) = run(&Cli::parse()) else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen all that it wants.
    if error
        .downcast_ref()
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("lbctl: {error:#}");
    ExitCode::FAILURE
}
