//! Keeps conntrack's picture true of TCP connections that take the fast path.

use anyhow::{Context, Result};
use lb_common::{Flow, FlowState, Protocol, SECOND, Tuple};

use super::entries::{Conntrack, Direction};
use crate::kernel::{datapath::now, node::Sysctls};

/// A flow knows its silence only to a few milliseconds, and must not slip between two rounds.
const OVERLAP: u64 = SECOND / 50;

/// Conntrack sees data whose acknowledgement then takes the fast path, and keeps a connection with
/// unacknowledged data for only five minutes. After that, a server that spoke first would look like
/// a new connection to the firewall. So an entry is extended when its connection falls silent.
#[derive(Default)]
pub(crate) struct Keeper {
    /// Flows that were last heard from before this have been dealt with.
    done_until: u64,
    until: u64,
    now: u64,
    silent: Vec<Flow>,
}

/// How much earlier than our record conntrack may have last seen a connection: a lease, and rounding.
const LAG: u64 = 3 * SECOND;

/// One of conntrack's TCP timeouts, in seconds.
fn timeout(sysctls: &Sysctls, state: &str, usual: u64) -> u64 {
    sysctls.number(&format!("netfilter/nf_conntrack_tcp_timeout_{state}")).unwrap_or(usual)
}

/// How long a connection may be silent before its entry is extended.
pub(crate) fn patience(sysctls: &Sysctls) -> u64 {
    timeout(sysctls, "unacknowledged", 300) * SECOND / 4
}

/// Extends the entries of untranslated connections, each named by either of its tuples and with the
/// time of its last packet.
///
/// After a pause, a reset passes our record by, and conntrack doubts its sequence number and keeps
/// the entry established. Extending that would let new connections from the same port through the
/// firewall. Only the entry's timeout tells: some kernels cut it short, and others begin it anew.
pub(crate) fn keep(silent: &[(Tuple, u64)], sysctls: &Sysctls) -> Result<()> {
    let seconds = timeout(sysctls, "established", 86_400).try_into()?;
    let after_reset = timeout(sysctls, "close", 10) * SECOND;
    let unacknowledged = timeout(sysctls, "unacknowledged", 300) * SECOND;
    let conntrack = Conntrack::open()?;
    let keep = |(tuple, heard_at): &(Tuple, u64)| {
        let either = Direction { from: tuple.source(), to: tuple.destination() };
        let expected = (heard_at + unacknowledged).saturating_sub(now()?);
        let is_untouched = |left: u64| {
            left <= expected + SECOND / 2 && (left > after_reset || left + LAG >= expected)
        };
        match conntrack.established_for(either)? {
            Some(left) if is_untouched(u64::from(left) * SECOND) => {
                conntrack.extend(Protocol::TCP, either, seconds)
            }
            _ => Ok(()),
        }
    };
    silent.iter().try_for_each(keep).context("cannot keep an idle connection in conntrack")
}

impl Keeper {
    /// Begins a round of [`Self::consider`].
    pub(crate) fn begin(&mut self, now: u64, sysctls: &Sysctls) {
        self.now = now;
        self.until = now.saturating_sub(patience(sysctls)).max(self.done_until);
    }

    pub(crate) fn consider(&mut self, flow: &Flow) {
        let has_gaps = flow.protocol == Protocol::TCP
            && flow.request.lease_until | flow.reply.lease_until != 0;
        let last_heard = self.now.saturating_sub(flow.silence(self.now));
        if has_gaps
            && flow.state() == FlowState::Established
            && (self.done_until.saturating_sub(OVERLAP)..self.until).contains(&last_heard)
        {
            self.silent.push(*flow);
        }
    }

    /// Gives the entries of the flows that have fallen silent as long as the flows have left.
    pub(crate) fn finish(&mut self, now: u64) -> Result<()> {
        self.done_until = self.until;
        if self.silent.is_empty() {
            return Ok(());
        }
        let conntrack = Conntrack::open()?;
        std::mem::take(&mut self.silent).iter().try_for_each(|flow| {
            let seconds = (flow.expires_at.saturating_sub(now) / SECOND).try_into()?;
            let original = Direction { from: flow.stack_client(), to: flow.backend };
            conntrack
                .extend(Protocol::TCP, original, seconds)
                .context("cannot keep an idle connection in conntrack")
        })
    }
}
