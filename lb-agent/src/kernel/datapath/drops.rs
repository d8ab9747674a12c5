//! The drops that no Service has asked for, in words. The log and `lbctl check` both tell of them.

use std::{fmt, net::SocketAddr, time::Duration};

use anyhow::Result;
use lb_common::{Counter, LastDrop};
use log::{info, warn};

use super::{Maps, maps::LAST_DROPS};

/// After this long without a drop, they have ended.
const CALM: Duration = Duration::from_secs(5);

/// The drops for one reason.
pub(crate) struct Drops {
    pub reason: Counter,
    /// Since the datapath was installed.
    pub count: u64,
    /// How long ago the last was.
    pub age: Duration,
    last: LastDrop,
}

impl Drops {
    /// Those of the [`Counter::FAULTS`] that have happened.
    pub(crate) fn read(maps: &Maps) -> Result<Vec<Self>> {
        let Some(table) = maps.if_pinned::<u32, LastDrop>(LAST_DROPS)? else {
            return Ok(Vec::new());
        };
        let mut all = Vec::new();
        for (reason, count) in maps.counters()? {
            if Counter::FAULTS.contains(&reason)
                && let Some(last) = table.get(&(reason as u32))?.filter(|last| last.at != 0)
            {
                let age = Duration::from_nanos(super::now()?.saturating_sub(last.at));
                all.push(Self { reason, count, age, last });
            }
        }
        Ok(all)
    }

    const fn words(&self) -> (&'static str, &'static str) {
        match self.reason {
            Counter::FlowTableFull => (
                "the flow table for pods is full of established connections, or one pod has all of its share",
                "raise --max-flows, or find the pod with `lbctl dump flows`",
            ),
            Counter::OutsideTableFull => (
                "the flow table for other hosts is full of established connections",
                "raise --max-outside-flows",
            ),
            Counter::PortsExhausted => (
                "the source ports towards a backend are exhausted",
                "widen --snat-ports, add backends, or use externalTrafficPolicy: Local",
            ),
            Counter::NoMemory => (
                "the kernel has no memory for another flow",
                "raise the agent's memory limit, which the flows count against",
            ),
            _ => (
                "a packet could not be translated",
                "if it goes on, run the agent with --trace and report what it logs",
            ),
        }
    }

    pub(crate) const fn remedy(&self) -> &'static str {
        self.words().1
    }
}

impl fmt::Display for Drops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tuple = &self.last.tuple;
        let [from, to] = [tuple.source(), tuple.destination()].map(SocketAddr::from);
        let (cause, counter, protocol) =
            (self.words().0, self.reason.name(), tuple.protocol.name());
        write!(
            f,
            "{cause}: {counter} is {}, the last for {protocol} from {from} to {to}",
            self.count
        )
    }
}

/// Logs when drops begin and when they end.
#[derive(Default)]
pub(crate) struct DropLogger(Vec<Counter>);

impl DropLogger {
    pub(crate) fn look(&mut self, maps: &Maps) -> Result<()> {
        for drops in Drops::read(maps)? {
            match (self.0.contains(&drops.reason), drops.age < CALM) {
                (false, true) => {
                    warn!("refusing new connections, as {drops} ({})", drops.remedy());
                    self.0.push(drops.reason);
                }
                (true, false) => {
                    let (counter, count) = (drops.reason.name(), drops.count);
                    info!("no longer refusing new connections: {counter} has stopped at {count}");
                    self.0.retain(|reason| *reason != drops.reason);
                }
                _ => {}
            }
        }
        Ok(())
    }
}
