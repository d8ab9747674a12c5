//! Frees the room that expired flows take. The programs already treat them as gone.

use anyhow::{Context, Result};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use lb_common::{Flow, FlowId, REAP_BATCH, SECOND};
use nix::time::{ClockId, clock_gettime};

use super::{Maps, Programs};

/// The datapath's clock.
pub fn now() -> Result<u64> {
    let now = std::time::Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?);
    Ok(now.as_secs() * SECOND + u64::from(now.subsec_nanos()))
}

/// The same in whole seconds.
pub fn now_seconds() -> Result<u32> {
    Ok((now()? / SECOND).try_into()?)
}

/// Removes expired flows.
pub struct Reaper(SchedClassifier);

impl Reaper {
    /// Loads the program that does the removing.
    pub fn new(programs: &mut Programs) -> Result<Self> {
        let info = programs.tc("reap")?.info()?;
        Ok(Self(SchedClassifier::from_program_info(info, "reap".into())?))
    }

    /// Removes every flow that has expired, and shows the others to `visit`.
    pub fn sweep(&self, maps: &Maps, mut visit: impl FnMut(&Flow)) -> Result<()> {
        let (now, mut expired) = (now()?, Vec::<FlowId>::new());
        maps.for_each_flow(|flow| {
            if flow.expires_at <= now {
                expired.push(flow.id);
            } else {
                visit(flow);
            }
        })?;
        for ids in expired.chunks(REAP_BATCH) {
            let packet = [&[0; libc::ETH_HLEN as usize], bytemuck::cast_slice(ids)].concat();
            self.0
                .test_run(TestRunOptions { data_in: Some(&packet), ..TestRunOptions::default() })
                .context("cannot remove expired flows")?;
        }
        Ok(())
    }
}
