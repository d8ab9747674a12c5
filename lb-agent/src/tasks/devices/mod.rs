//! Keeps the hooks, and the tables of devices and addresses, in step with the node's links.

pub mod placement;
mod survey;
mod wakes;
mod wiring;
mod xdp;

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use anyhow::Result;
use log::warn;

pub use self::{
    wakes::{Wake, subscribe},
    wiring::{Options, Wired, Wiring},
    xdp::XdpChoice,
};

/// The kernel announces neither another owner's TCX program nor a device's XDP features.
const POLL: Duration = Duration::from_millis(500);
/// After this long without a whole look, new devices and addresses may be going unserved.
const PATIENCE: Duration = Duration::from_secs(10);

/// Looks whenever there is a reason to, and reports each change.
pub fn follow(mut wiring: Wiring, wakes: &Receiver<Wake>, report: impl Fn(Wired)) -> Result<()> {
    let (mut stale, mut last, mut failing_since) = (true, None::<Wired>, None);
    let mut next_poll = Instant::now();
    loop {
        let is_poll = next_poll <= Instant::now();
        if is_poll {
            next_poll = Instant::now() + POLL;
        }
        let wired = match wiring.look(stale, is_poll) {
            Ok(wired) => {
                (stale, failing_since) = (wired.unattached > 0, None);
                Some(wired)
            }
            Err(error) => {
                warn!("{error:#}; retrying");
                stale = true;
                let is_blind = failing_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
                last.clone().map(|last| Wired { is_blind, ..last })
            }
        };
        if wired != last {
            last.clone_from(&wired);
            wired.into_iter().for_each(&report);
        }
        let first = match wakes.recv_timeout(next_poll.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            first => first.ok(),
        };
        for wake in first.into_iter().chain(wakes.try_iter()) {
            stale = true;
            wiring.hear(wake);
        }
    }
}
