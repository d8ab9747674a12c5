//! `status`: all that is wrong with the zones, the nodes and the Services' backends, in one list.

mod backends;
mod problem;
#[cfg(test)]
mod tests;
mod zones;

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::Args;
use lb_core::text::printable;
use serde_json::json;

pub(crate) use self::problem::{Kind, Problem, State};
use crate::{
    api::{self, Access},
    fleet::{Agents, Survey},
    output::Format,
};

/// Whom to ask.
#[derive(Clone, Debug, Args)]
pub struct Status {
    /// The format
    #[arg(short, long, default_value = "table")]
    output: Format,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    access: Access,
}

/// A zone's problem stands for those of its nodes and its backends.
pub(crate) fn problems(survey: &Survey) -> Vec<Problem> {
    let seen = backends::merge(survey);
    let dark = zones::dark(survey, &seen);
    let is_lit = |zone: Option<&str>| dark.iter().all(|it| Some(&*it.name) != zone);
    let lossy = zones::lossy(survey, is_lit);
    let is_sound =
        |zone: Option<&str>| is_lit(zone) && lossy.iter().all(|it| Some(&*it.name) != zone);
    let mut all = backends::problems(&seen, is_lit, is_sound);
    for it in survey.absent.iter().filter(|it| is_lit(it.zone.as_deref())) {
        all.push(Problem::new(
            Kind::Node,
            &it.name,
            State::Silent,
            format!("its agent does not answer: {}", it.why),
        ));
    }
    for it in &survey.answers {
        let stale = it
            .stale_seconds
            .map(|it| (State::Stale, format!("out of touch with the API server for {it} s")));
        let failed =
            it.failures.iter().map(|it| (State::Failed, format!("{}: {}", it.name, it.detail)));
        all.extend(
            stale
                .into_iter()
                .chain(failed)
                .map(|(state, detail)| Problem::new(Kind::Node, &it.node, state, detail)),
        );
    }
    all.extend(dark.into_iter().chain(lossy));
    all.sort();
    all
}

pub(crate) fn run(request: &Status, out: &mut impl Write) -> Result<ExitCode> {
    let survey = api::block_on(async {
        Survey::take(&request.agents, request.agents.session(&request.access)?.as_ref()).await
    })?;
    let (problems, answered) = (problems(&survey), survey.answers.len());
    let width = problems.iter().map(|it| it.subject().chars().count()).max().unwrap_or(0);
    match request.output {
        Format::Json => {
            let whole = json!({ "problems": problems, "agents": answered + survey.absent.len(), "answered": answered });
            writeln!(out, "{whole:#}")?;
        }
        Format::Table if problems.is_empty() => {
            writeln!(out, "Nothing is wrong, and {answered} of {answered} agents have answered.")?;
        }
        Format::Table => {
            for it in &problems {
                writeln!(
                    out,
                    "{}",
                    printable(&format!(
                        "{:width$}  {:7}  {}",
                        it.subject(),
                        it.state.word(),
                        it.detail
                    ))
                )?;
            }
        }
    }
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
