//! A Kubernetes cluster in network namespaces: a real control plane, nodes with a pod network, and a
//! proxy on each. The tests, the demo and the benchmarks all run on it.

pub mod api;
pub mod cgroups;
pub mod cluster;
pub mod cni;
pub mod control_plane;
pub mod flood;
pub mod guest;
pub mod guide;
pub mod host;
pub mod kubelet;
pub mod load;
pub mod metrics;
pub mod moody;
pub mod netperf;
pub mod network;
pub mod objects;
pub mod packet;
pub mod process;
pub mod prometheus;
pub mod proxy;
pub mod raw;
pub mod release;
pub mod sandbox;
pub mod shapes;
pub mod traffic;
pub mod undo;
pub mod unpacked;

use std::{
    panic::Location,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

/// How long a condition may take. It is only ever waited out when something is wrong.
pub const PATIENCE: Duration = Duration::from_secs(45);

/// The shortest and the longest pause between two attempts.
const PAUSE: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(200)];

/// Tries until it works, and returns the last error if it has not after [`PATIENCE`].
#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(PATIENCE, what, attempt)
}

/// [`eventually`], with a limit of its own. A wait that uses a third of it is reported, as it may
/// one day use all.
#[track_caller]
pub fn within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        let attempted = Instant::now();
        match attempt() {
            Ok(value) if start.elapsed() > limit / 3 => {
                let (taken, place) = (start.elapsed(), Location::caller());
                eprintln!("slow wait: {taken:.1?} of {limit:?} until {what}, at {place}");
                return Ok(value);
            }
            Err(_) if start.elapsed() < limit => {
                // An attempt that runs a program would otherwise take a CPU from what it waits for.
                std::thread::sleep((2 * attempted.elapsed()).clamp(PAUSE[0], PAUSE[1]));
            }
            result => return result.with_context(|| format!("waited {limit:?} until {what}")),
        }
    }
}
