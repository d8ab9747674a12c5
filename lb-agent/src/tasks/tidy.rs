//! The thread that frees the records of connections that are over.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::SECOND;
use log::warn;

use super::metrics::{Counted, Metrics};
use crate::kernel::{
    datapath::{self, Maps},
    node::conntrack::Conntrack,
};

const TICK: Duration = Duration::from_secs(5);
/// Asking conntrack for each record takes no more than one part in this many of the time.
const SHARE: u32 = 100;

/// It never returns.
pub(crate) fn run(maps: &Maps, metrics: &Metrics) -> Result<()> {
    let mut tidier = Tidier::default();
    loop {
        if let Err(error) = tidier.tidy(maps, metrics) {
            warn!("{error:#}");
        }
        thread::sleep(TICK);
    }
}

/// Returns how many are left.
fn free_records(maps: &Maps) -> Result<usize> {
    let (conntrack, now, mut idle, mut count) =
        (Conntrack::open()?, datapath::now()?, Vec::new(), 0);
    maps.records.for_each(|key, it| {
        count += 1;
        idle.extend((it.silence(now) > 10 * SECOND).then_some(*key));
    })?;
    for key in idle {
        if conntrack.get(&key)?.is_none() {
            maps.records.delete(&key)?;
            count -= 1;
        }
    }
    Ok(count)
}

#[derive(Default)]
struct Tidier {
    records_due: Option<Instant>,
}

impl Tidier {
    fn tidy(&mut self, maps: &Maps, metrics: &Metrics) -> Result<()> {
        metrics.set_entries(Counted::Affinity, maps.affinity.count()?);
        let start = Instant::now();
        if self.records_due.is_none_or(|due| due <= start) {
            metrics.set_entries(Counted::Records, free_records(maps)?);
            self.records_due = Some(start + start.elapsed() * SHARE);
        }
        Ok(())
    }
}
