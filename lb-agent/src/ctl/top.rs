//! `lbctl top`: the rates of this node, or of the agents that flags name.

use std::{io::Write, num::NonZeroUsize, path::Path, time::Duration};

use anyhow::Result;
use clap::Args;
use lb_plugin::{
    bill::{
        Coverage, Source,
        price::Prices,
        top::{By, View, interval},
    },
    output::Format,
};

use crate::kernel::datapath::{Maps, named};

/// What to show, and how often.
#[derive(Clone, Debug, Args)]
pub struct Top {
    /// The time between samples
    #[arg(short, long, value_name = "TIME", default_value = "2s", value_parser = interval)]
    interval: Duration,
    /// Stop after this many samples [default: at Ctrl-C]
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<NonZeroUsize>,
    /// Show this many rows [default: 20 on a terminal, else all]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    #[command(flatten)]
    prices: Prices,
    /// The format. JSON is one line for each sample
    #[arg(short, long, default_value = "table")]
    output: Format,
    /// What each row stands for [default: service for this node, and client for several]
    #[arg(long)]
    by: Option<By>,
    #[command(flatten, next_help_heading = "Beyond this node")]
    source: Source,
}

impl Top {
    /// Prints a sample at each interval.
    pub fn run(&self, pin_dir: &Path, out: &mut impl Write) -> Result<()> {
        let Top { interval, count, limit, output, .. } = *self;
        let by = self.by.unwrap_or(if self.source.is_given() { By::Client } else { By::Service });
        let view = View { interval, count, limit, prices: self.prices.clone(), output, by };
        if self.source.is_given() {
            return view.of_cluster(&self.source, &Coverage::All, out);
        }
        // The maps are opened each time, as a resize replaces some.
        let read = |maps| named::complete(&maps, named::ledger(&maps)?.traffic_stats());
        view.of_node(|| read(Maps::open(pin_dir)?), out)
    }
}
