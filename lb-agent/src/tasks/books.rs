//! The agent's ledger, which each thread that uses it first brings up to date.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use lb_common::ServiceId;
use lb_core::usage::{Ledger, Moment, ServiceName, Watch};
use log::warn;

use crate::kernel::datapath::{Maps, named};

/// What is counted besides the usual.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Counting")]
pub struct Counting {
    /// Watch this node's Pods, to tell which workload has sent what
    #[arg(long, value_name = "BOOL", action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = true, default_missing_value = "true")]
    pub watch_pods: bool,
    /// The pods' labels to add to the workloads' metric, each as label_KEY
    #[arg(long, value_name = "KEY[,KEY]", value_delimiter = ',', value_parser = lb_core::workload::label_key)]
    pub pod_labels: Vec<String>,
    /// Also export each pod's traffic in the two counters that OpenCost reads
    #[arg(long, value_name = "BOOL", action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true")]
    pub opencost_metrics: bool,
}

pub(crate) struct Books {
    pub maps: Arc<Maps>,
    ledger: Mutex<Ledger>,
}

impl Books {
    /// Goes on from the last agent's ledger.
    pub(crate) fn open(maps: Arc<Maps>, counting: &Counting) -> Result<Self> {
        let mut ledger = maps.load_ledger(maps.ledger_edition()?).unwrap_or_else(|error| {
            warn!("the workloads' totals begin anew: {error:#}");
            Ledger::default()
        });
        if ledger.since == 0 {
            ledger.since = jiff::Timestamp::now().as_second();
        }
        (ledger.label_keys, ledger.is_by_pod) =
            (counting.pod_labels.clone(), counting.opencost_metrics);
        ledger.lose_pods(if counting.watch_pods { Watch::Stale } else { Watch::Withheld });
        Ok(Self { maps, ledger: ledger.into() })
    }

    /// Books what the kernel has counted, lets `work` read or change the ledger, and stores that.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Ledger, &Moment) -> T) -> Result<T> {
        self.with_names(HashMap::new(), work)
    }

    /// [`Self::with`], given the names of Services that the maps no longer have.
    pub(crate) fn with_names<T>(
        &self,
        names: HashMap<ServiceId, ServiceName>,
        work: impl FnOnce(&mut Ledger, &Moment) -> T,
    ) -> Result<T> {
        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        let mut reading = named::reading(&self.maps, &ledger)?;
        reading.services.extend(names);
        ledger.absorb(&reading);
        let outcome = work(&mut ledger, &reading.moment);
        if let Err(error) = self.maps.save_ledger(&ledger) {
            warn!("`lbctl` and the next agent will go on from an earlier ledger: {error:#}");
        }
        Ok(outcome)
    }

    /// Frees the kernel's idle rows. It is stored before and after, so that no kill can lose one.
    pub(crate) fn tidy(&self) -> Result<()> {
        let mut usage = self.maps.usage()?;
        self.with(|ledger, moment| {
            let idle = ledger.age(moment.now);
            if !idle.is_empty() {
                self.maps.save_ledger(ledger)?;
            }
            idle.into_iter().try_for_each(|key| usage.delete(key).map(|()| ledger.unsee(key)))
        })?
    }
}
