//! The traffic that the running agents hold, which is all that they have counted.

use anyhow::{Result, bail};
use futures::StreamExt;
use jiff::Timestamp;
use lb_core::{
    text::printable,
    usage::{self, Held},
};
use lb_kube::Session;

use super::{
    period::{Period, shown},
    statement::{By, History, TIME},
};
use crate::{
    fleet::{self, Agents},
    output::list,
};

#[expect(clippy::cast_precision_loss, reason = "it is exact up to nine petabytes")]
pub(super) async fn read(
    agents: &Agents,
    session: Option<&Session>,
    asked: Period,
    by: &By,
) -> Result<History> {
    let (agents, client) = (agents.find(session).await?, session.map(Session::client).transpose()?);
    let mut answers =
        fleet::read::all::<Held>(agents.iter().enumerate(), client.as_ref(), usage::PATH);
    let (mut history, mut starts, mut silent) =
        (History::new("agents", asked), Vec::new(), Vec::new());
    while let Some((number, answer)) = answers.next().await {
        match answer {
            Ok(held) => {
                starts.push(held.since);
                history.providers.extend(held.provider);
                history.regions.0.extend(held.regions.0);
                history.add(
                    by,
                    held.series.into_iter().map(|(key, it)| (key, it.map(|it| it as f64))),
                );
            }
            Err(error) => silent.push(format!("{}: {}", agents[number], lb_kube::describe(error))),
        }
    }
    silent.sort();
    let Some((&first, &last)) = starts.iter().min().zip(starts.iter().max()) else {
        bail!(
            "there is no Prometheus, and no agent has answered: {}",
            printable(&list(&silent, 1))
        );
    };
    let now = Timestamp::now().as_second();
    history.period = Period { start: first.clamp(0, now), end: now };
    history.covered = asked.share(history.period.within(asked).seconds());
    let later = if last - history.period.start > 60 {
        format!(" The latest of them began at {}.", shown(last, TIME))
    } else {
        String::new()
    };
    history.notes.push(format!(
        "No Prometheus was read, so this is what {} running agents have counted since {}, whatever period was asked for.{later} It lacks the nodes that have gone or rebooted.",
        starts.len(),
        shown(first, TIME)
    ));
    if !silent.is_empty() {
        history.is_partial = true;
        history.notes.push(format!(
            "The totals are partial, as {} agents have not answered: {}.",
            silent.len(),
            list(&silent, 10)
        ));
    }
    Ok(history)
}
