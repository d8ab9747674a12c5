//! The thread that looks after the flows: it frees the expired, counts the rest, keeps conntrack's
//! entries for them, and says when new ones are refused.

use std::{thread, time::Duration};

use anyhow::Result;
use log::warn;

use super::{
    metrics::{Counted, Metrics},
    tidy::Tidier,
};
use crate::kernel::{
    datapath::{self, Maps, Reaper, drops::DropLogger},
    node::{Sysctls, conntrack::Keeper},
};

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_SWEEP: usize = 5;

/// It never returns.
pub(crate) fn run(
    reaper: &Reaper,
    maps: &Maps,
    sysctls: &Sysctls,
    metrics: &Metrics,
) -> Result<()> {
    let (mut keeper, mut drop_logger) = (Keeper::default(), DropLogger::default());
    let report = |outcome: Result<()>| outcome.unwrap_or_else(|error| warn!("{error:#}"));
    let mut tidier = Tidier::default();
    loop {
        report(tidier.tidy(maps, sysctls));
        report(sweep(reaper, maps, &mut keeper, sysctls, metrics));
        for _ in 0..TICKS_PER_SWEEP {
            report(drop_logger.look(maps));
            thread::sleep(TICK);
        }
    }
}

fn sweep(
    reaper: &Reaper,
    maps: &Maps,
    keeper: &mut Keeper,
    sysctls: &Sysctls,
    metrics: &Metrics,
) -> Result<()> {
    let (now, mut live) = (datapath::now()?, [0, 0]);
    keeper.begin(now, sysctls);
    reaper.sweep(maps, |flow| {
        live[usize::from(flow.id.is_outside())] += 1;
        keeper.consider(flow);
    })?;
    metrics.set_entries(Counted::Flows, live[0]);
    metrics.set_entries(Counted::OutsideFlows, live[1]);
    metrics.set_entries(Counted::Affinity, maps.affinity.count()?);
    keeper.finish(now)
}
