//! What other defaults would save, and how hot they would make a pod, at the demand that is measured now.

use std::time::Duration;

use anyhow::Result;
use lb_core::{defaults::Defaults, demand::Demand, text::printable, traffic_stats::Nearness};
use lb_kube::Session;
use log::warn;

use super::{price::Prices, volume::Volume};
use crate::{
    explain::{Objects, Shift},
    fleet::{Agents, Measurement, Meter},
    output::{percent, rate, table},
};

const MOST_ROWS: usize = 30;

async fn measure(session: &Session, agents: &Agents, time: Duration) -> Result<Measurement> {
    let mut meter = Meter::start(agents.find(Some(session)).await?, Some(session)).await?;
    eprintln!("Measuring for {time:?}.");
    meter.measure(time, true).await?.or_fail()
}

/// A table of the Services that would be routed otherwise, and a few sentences.
pub(crate) async fn of_defaults(
    session: &Session,
    agents: &Agents,
    time: Duration,
    after: &Defaults,
    prices: &Prices,
) -> Result<String> {
    let client = session.client()?;
    let (measurement, objects) =
        futures::join!(measure(session, agents, time), Objects::read(&client, None));
    let measurement = measurement.inspect_err(|it| {
        warn!("no saving is measured, and all zones are taken to send alike: {it:#}");
    });
    let (measurement, mut objects) = (measurement.unwrap_or_default(), objects?);
    let is_observed =
        !measurement.nodes.is_empty() && measurement.nodes.iter().all(|it| it.is_observing);
    let sent = measurement.demands(|rate| rate.bytes);
    let demand = |name: &_| Demand::new(sent.get(name)?.clone());
    let mut shifts: Vec<_> = objects
        .shifts(after, is_observed, demand)
        .into_iter()
        .map(|it| {
            let bytes: f64 = sent.get(&it.service).into_iter().flat_map(|it| it.values()).sum();
            (bytes * (it.cross_zone[0] - it.cross_zone[1]) + 0.0, it)
        })
        .collect();
    shifts.sort_by(|a, b| b.0.total_cmp(&a.0));
    if shifts.is_empty() {
        return Ok("No Service's connections would go to other zones or pods than now.".into());
    }
    let price = prices.choose(objects.provider());
    let saving = |bytes: f64| {
        let cost = price.as_ref().map(|it| {
            format!(
                ", {} a month",
                it.money(it.monthly_cost(Volume::new(Nearness::CrossZone, bytes)))
            )
        });
        format!(
            "{}{}{}",
            if bytes < 0.0 { "-" } else { "" },
            rate(bytes.abs()),
            cost.unwrap_or_default()
        )
    };
    let row = |(bytes, Shift { service, cross_zone, hottest }): &(f64, Shift)| {
        let [before, after] = cross_zone.map(percent);
        [
            service.to_string(),
            format!("{before} -> {after}"),
            saving(*bytes),
            format!("{:.2}x -> {:.2}x", hottest[0], hottest[1]),
        ]
    };
    let mut lines = vec![table(
        ["SERVICE", "CROSS-ZONE", "SAVES", "HOTTEST POD"],
        shifts.iter().take(MOST_ROWS).map(row),
    )];
    let total = saving(shifts.iter().map(|it| it.0).sum());
    lines.push(format!("In all, that saves {total}, with {} Services routed otherwise. Open connections stay where they are.", shifts.len()));
    lines.extend(
        shifts.iter().map(|it| &it.1).max_by(|a, b| a.hottest[1].total_cmp(&b.hottest[1])).map(
            |it| {
                printable(&format!(
                    "The hottest pod is one of {}, with {:.2} times its Service's mean load.",
                    it.service, it.hottest[1]
                ))
            },
        ),
    );
    lines.extend(
        is_observed.then(|| "That is once zonelb is the proxy. It only observes now.".into()),
    );
    lines.extend((!measurement.silent.is_empty()).then(|| {
        format!("The saving is partial, as {} agents have not answered.", measurement.silent.len())
    }));
    Ok(lines.join("\n"))
}
