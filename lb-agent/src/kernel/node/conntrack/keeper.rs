//! Keeps conntrack's picture true of TCP connections that take the fast path.

use anyhow::{Context, Result};
use lb_common::{Flow, FlowState, Protocol, SECOND, Tuple};

use super::entries::{Conntrack, Direction};
use crate::kernel::node::Sysctls;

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

/// Conntrack saw a connection up to a lease before its last packet, and rounds its times down.
const SLACK_SECONDS: u64 = 3;

/// One of conntrack's TCP timeouts, in seconds.
fn timeout(sysctls: &Sysctls, state: &str, usual: u64) -> u64 {
    sysctls.number(&format!("netfilter/nf_conntrack_tcp_timeout_{state}")).unwrap_or(usual)
}

/// How long a connection may be silent before its entry is extended.
pub(crate) fn patience(sysctls: &Sysctls) -> u64 {
    timeout(sysctls, "unacknowledged", 300) * SECOND / 4
}

/// Extends the entries of untranslated connections, each named by either of its tuples and with the
/// length of its silence.
///
/// A reset after a gap does not have the sequence number that conntrack expects. The entry then
/// stays established, and only its short timeout shows that it is about to go. Such an entry is left
/// alone, or a new connection from that port would pass the firewall as an established one.
pub(crate) fn keep(silent: &[(Tuple, u64)], sysctls: &Sysctls) -> Result<()> {
    let seconds = timeout(sysctls, "established", 86_400).try_into()?;
    let (after_reset, unacknowledged) =
        (timeout(sysctls, "close", 10), timeout(sysctls, "unacknowledged", 300));
    let conntrack = Conntrack::open()?;
    let keep = |(tuple, silence): &(Tuple, u64)| {
        let either = Direction { from: tuple.source(), to: tuple.destination() };
        let is_cut_short = |left: u64| {
            left <= after_reset && left + silence / SECOND + SLACK_SECONDS < unacknowledged
        };
        match conntrack.established_for(either)? {
            Some(left) if !is_cut_short(left.into()) => {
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
