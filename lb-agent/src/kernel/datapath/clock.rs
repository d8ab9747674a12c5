//! The time, as the programs have it.

use anyhow::Result;
use lb_common::SECOND;
use nix::time::{ClockId, clock_gettime};

/// The datapath's clock.
pub fn now() -> Result<u64> {
    let now = std::time::Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?);
    Ok(now.as_secs() * SECOND + u64::from(now.subsec_nanos()))
}

/// The same in whole seconds.
pub fn now_seconds() -> Result<u32> {
    Ok((now()? / SECOND).try_into()?)
}
