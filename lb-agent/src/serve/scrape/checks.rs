//! What `lbctl check` would fail on. Looking takes a while, so a scrape makes do with an earlier look.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::SettingsFlags;
use lb_core::health::report::Failure;
use prometheus::Registry;

use crate::{kernel::datapath::Maps, tasks::metrics::gauges};

const FOR_STATUS: Duration = Duration::from_millis(500);
const FOR_METRICS: Duration = Duration::from_mins(1);

type Look = Box<dyn Fn(&Maps) -> Result<Vec<Failure>> + Send + Sync>;

pub(crate) struct Checks {
    look: Look,
    last: Mutex<Option<(Instant, Vec<Failure>)>>,
}

impl Checks {
    pub(crate) fn new(look: Look) -> Self {
        Self { look, last: None.into() }
    }

    fn within(&self, age: Duration, maps: &Maps) -> Result<Vec<Failure>> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, failures)) = last.as_ref().filter(|it| it.0.elapsed() < age) {
            return Ok(failures.clone());
        }
        let failures = (self.look)(maps)?;
        Ok(last.insert((Instant::now(), failures)).1.clone())
    }

    pub(super) fn failures(&self, maps: &Maps) -> Result<Vec<Failure>> {
        self.within(FOR_STATUS, maps)
    }

    /// An agent that is starting is not looked at.
    pub(super) fn read(&self, maps: &Maps, to: &Registry) -> Result<()> {
        let failed = gauges(
            to,
            "zonelb_check_failed",
            "1 for each finding that lbctl check fails on",
            &["finding"],
        )?;
        if maps.read_settings()?.flags.contains(SettingsFlags::COMPLETE) {
            for failure in self.within(FOR_METRICS, maps)? {
                failed.with_label_values(&[failure.name]).set(1);
            }
        }
        Ok(())
    }
}
