//! The command line of `kubectl zonelb`.

use std::{env, ffi::OsString, io::Write, num::NonZeroUsize, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::{
    arguments::command_first,
    balance::{self, Balance},
    bill::{
        Coverage, Source,
        advise::{self, Advise},
        history::{self, Bill},
        price::Prices,
        report::{self, Report},
        top::{By, View, interval},
    },
    defaults,
    explain::{self, Caller, Explain},
    output::Format,
    program,
    rebalance::Rebalance,
    status::{self, Status},
    why::{self, Why},
    zone::{self, Zone},
};

/// The name by which kubectl finds the plugin.
pub const NAME: &str = "kubectl-zonelb";

/// Shows where Service traffic goes and what it costs, and steers it between zones
#[derive(Parser)]
#[command(name = NAME, bin_name = "kubectl zonelb", version, disable_help_subcommand = true)]
#[command(args_override_self = true)]
#[command(after_help = "`kubectl zonelb NAME` is short for `kubectl zonelb explain NAME`.")]
struct Plugin {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say where a Service's traffic goes, and why. It works with kube-proxy too
    Explain(Explain),
    /// Show who sends how much across zones, what it costs, and what to change
    Top(Top),
    /// Reset a Service's connections whose backend new ones would no longer get, or even them out, on every node
    Rebalance(Rebalance),
    #[command(flatten)]
    Shared(Shared),
}

/// The commands that are the same in `lbctl`.
#[derive(Subcommand)]
pub enum Shared {
    /// Measure cross-zone traffic for a while, and write an HTML report of its cost and of what to change
    Report(Report),
    /// Measure cross-zone traffic for a while, and print the changes that would cut it
    Advise(Advise),
    /// Show what each namespace, workload or team has sent in a month or another period, and what that cost
    Bill(Bill),
    /// List what is wrong with the zones, the nodes and the backends, and fail if anything is
    Status(Status),
    /// Set, unset and list the zonelb/ settings of the Services that say nothing themselves
    Defaults(defaults::Request),
    /// Find out why a pod cannot reach a Service
    Why(Why),
    /// Drain or restore a zone, and record the zones' regions and addresses
    Zone(Zone),
    /// Measure which zones the clients of each Service with zonelb/max-overload are in, and tell the agents
    Balance(Balance),
}

impl Shared {
    /// Runs it.
    pub fn run(&self, out: &mut impl Write) -> Result<ExitCode> {
        match self {
            Self::Status(request) => return status::run(request, out),
            Self::Defaults(request) => defaults::run(request, out),
            Self::Report(request) => report::run(request, out),
            Self::Advise(request) => advise::run(request, out),
            Self::Bill(request) => history::run(request, out),
            Self::Why(request) => why::run(request, out),
            Self::Zone(request) => zone::run(request, out),
            Self::Balance(request) => balance::run(request, out),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

#[derive(Args)]
struct Top {
    /// What each row stands for
    #[arg(long, default_value = "client")]
    by: By,
    #[command(flatten)]
    prices: Prices,
    /// How long each sample is
    #[arg(short, long, value_name = "TIME", default_value = "5s", value_parser = interval)]
    interval: Duration,
    /// How many samples to take
    #[arg(long, value_name = "N", default_value = "1")]
    count: NonZeroUsize,
    /// Take samples until Ctrl-C
    #[arg(short, long, conflicts_with = "count")]
    watch: bool,
    /// Show this many rows [default: 20 on a terminal, else all]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// Cover this namespace's Services [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// The format. JSON is one line for each sample
    #[arg(short, long, default_value = "table")]
    output: Format,
    #[command(flatten)]
    source: Source,
}

impl Top {
    fn run(self, out: &mut impl Write) -> Result<()> {
        let Self { by, prices, interval, limit, output, .. } = self;
        let view = View {
            interval,
            count: Some(self.count).filter(|_| !self.watch),
            limit,
            prices,
            output,
            by,
        };
        view.of_cluster(&self.source, &Coverage::Namespace(self.namespace), out)
    }
}

/// Puts the command first. It may come after flags, and `explain` may be left out.
fn in_order(words: Vec<OsString>) -> Vec<OsString> {
    if matches!(&words[..], [_, only] if ["-h", "--help", "-V", "--version"].iter().any(|it| only == it))
    {
        return words;
    }
    command_first(&Plugin::command(), words, Some("explain"))
}

/// Runs the plugin with this process's arguments.
pub fn main() -> ExitCode {
    let command = Plugin::parse_from(in_order(env::args_os().collect())).command;
    program::run(NAME, |out| {
        match command {
            Command::Explain(request) => explain::run(&request, Caller::Kubectl, out),
            Command::Top(request) => request.run(out),
            Command::Rebalance(request) => request.run_everywhere(out),
            Command::Shared(command) => return command.run(out),
        }
        .map(|()| ExitCode::SUCCESS)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flag_may_stand_before_its_command() {
        let words =
            |line: &str| [NAME].into_iter().chain(line.split(' ')).map(Into::into).collect();
        for (line, expected) in [
            ("--by zones top", "top --by zones"),
            ("--limit 3 -Ai 2s --count=2 top", "top --limit 3 -Ai 2s --count=2"),
            ("-i2s top", "top -i2s"),
            ("--rate 5/s rebalance web", "rebalance --rate 5/s web"),
            ("--for 1h zone --context top drain a", "zone drain --for 1h --context top a"),
            ("-n top web", "explain -n top web"),
            ("explain top", "explain top"),
            ("-f a.yaml b.yaml explain", "explain -f a.yaml b.yaml"),
        ] {
            let expected: Vec<OsString> = words(expected);
            assert_eq!(in_order(words(line)), expected);
            assert!(Plugin::try_parse_from(expected).is_ok(), "{line}");
        }
    }
}
