//! `bill`: what was sent in a period and what that cost, from Prometheus or else from the agents.

mod growth;
mod held;
mod period;
mod prometheus;
mod scraped;
mod statement;
mod views;

use std::io::Write;

use anyhow::Result;
use clap::{Args, ValueEnum};
use jiff::Timestamp;
use lb_core::text::printable;
use log::warn;

use self::{
    period::Period,
    prometheus::{Locator, Prometheus},
    statement::{By, Statement},
};
use super::price::Prices;
use crate::{
    api::{self, Access},
    fleet::Agents,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Format {
    /// For people
    Table,
    /// For spreadsheets
    Csv,
    /// For scripts
    Json,
    /// One page, with a timeline
    Html,
}

/// Which bill.
#[derive(Clone, Debug, Args)]
pub struct Bill {
    /// The month, in UTC [default: this month so far]
    #[arg(long, value_name = "YYYY-MM", value_parser = period::month)]
    month: Option<jiff::civil::Date>,
    /// The time up to now, such as 30d or 12h
    #[arg(long, value_name = "TIME", conflicts_with = "month", value_parser = period::length)]
    since: Option<i64>,
    /// What each row stands for: namespace, workload, service, zones or label:KEY
    #[arg(long, value_name = "KEY", default_value = "namespace")]
    by: By,
    /// The format
    #[arg(short, long, default_value = "table")]
    output: Format,
    #[command(flatten)]
    prometheus: Locator,
    #[command(flatten)]
    prices: Prices,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    access: Access,
}

impl Bill {
    async fn statement(&self) -> Result<Statement> {
        let period = Period::new(self.month, self.since, Timestamp::now())?;
        let has_no_need = self.prometheus.is_url()
            || !self.prometheus.is_given() && !self.agents.addresses.is_empty();
        let session =
            (!has_no_need || self.access.is_given()).then(|| self.access.open()).transpose()?;
        let is_of_agents = !self.prometheus.is_given()
            && (self.agents.direct || !self.agents.addresses.is_empty());
        let prometheus = if is_of_agents {
            None
        } else {
            Prometheus::find(&self.prometheus, session.as_ref()).await?
        };
        let mut history = match prometheus {
            Some(prometheus) => scraped::read(&prometheus, period, &self.by).await?,
            None => held::read(&self.agents, session.as_ref(), period, &self.by).await?,
        };
        if let Some(session) = session.filter(|_| history.providers.is_empty()) {
            // Without the right to list them there is only no money.
            let nodes = api::nodes(&session.client()?).await.unwrap_or_default();
            history.providers.extend(nodes.iter().filter_map(|it| it.1.provider));
        }
        Ok(Statement::new(history, self.by.clone(), &self.prices))
    }
}

/// Prints the bill.
pub fn run(request: &Bill, out: &mut impl Write) -> Result<()> {
    let statement = api::block_on(request.statement())?;
    match request.output {
        Format::Table => {
            writeln!(out, "{}", views::table(&statement))?;
            statement.notes.iter().try_for_each(|note| writeln!(out, "{}", printable(note)))?;
        }
        Format::Csv => {
            views::csv(&statement, out)?;
            statement.notes.iter().for_each(|note| warn!("{}", printable(note)));
        }
        Format::Json => writeln!(out, "{:#}", views::json(&statement))?,
        Format::Html => writeln!(out, "{}", views::page(&statement).into_string())?,
    }
    Ok(())
}
