//! UDP flows that kube-proxy opened. Unlike TCP, any of their packets could be a first one, so the
//! programs are told to leave each alone for as long as it lives and its backend serves.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{Endpoint, FrontendKey, Protocol, SECOND, Side, Tuple};

use super::entries::{Conntrack, Direction};
use crate::kernel::datapath::{Maps, now};

const REVIEW: Duration = Duration::from_secs(5);
/// Long enough to bridge a restart of the agent.
const LEASE: u64 = 120 * SECOND;

#[derive(Default)]
pub(crate) struct Inherited {
    /// The backend of each.
    flows: HashMap<Direction, Endpoint>,
    due: Option<Instant>,
}

fn key(original: &Direction) -> Tuple {
    Tuple::new(&original.from, &original.to, Protocol::UDP, Side::INGRESS)
}

impl Inherited {
    /// Takes in the flows that netfilter translates now. If there are too many, streams come first.
    pub(crate) fn adopt(&mut self, maps: &Maps) -> Result<()> {
        let mut found = Conntrack::open()?.translated(Protocol::UDP)?;
        found.sort_by_key(|flow| !flow.is_stream);
        for flow in found.iter().take(maps.bystanders.max_entries() as usize / 2) {
            maps.bystanders.put(&key(&flow.original), &(now()? + LEASE))?;
            self.flows.insert(flow.original, flow.backend);
            self.due.get_or_insert_with(|| Instant::now() + REVIEW);
        }
        Ok(())
    }

    pub(crate) fn has(&self, from: Endpoint, to: Endpoint) -> bool {
        self.flows.contains_key(&Direction { from, to })
    }

    /// When [`Self::review`] is next needed if the tables do not change.
    pub(crate) const fn next_due(&self) -> Option<Instant> {
        self.due
    }

    /// Lets go of the flows that have ended or lost their backend, and returns their frontends.
    pub(crate) fn review(&mut self, maps: &Maps, tables_changed: bool) -> Result<Vec<FrontendKey>> {
        let is_due = self.due.is_some_and(|due| due <= Instant::now());
        if !is_due && !tables_changed {
            return Ok(Vec::new());
        }
        let (conntrack, mut ended) = (is_due.then(Conntrack::open).transpose()?, Vec::new());
        for (original, backend) in &self.flows {
            let lives =
                conntrack.as_ref().map_or(Ok(true), |it| it.has(Protocol::UDP, *original))?;
            if !lives || !maps.serves_udp(original.to, *backend)? {
                maps.bystanders.delete(&key(original))?;
                ended.push(*original);
            } else if is_due {
                maps.bystanders.put(&key(original), &(now()? + LEASE))?;
            }
        }
        for original in &ended {
            self.flows.remove(original);
        }
        if is_due {
            self.due = (!self.flows.is_empty()).then(|| Instant::now() + REVIEW);
        }
        Ok(ended.iter().map(|it| FrontendKey::new(it.to.addr, it.to.port, Protocol::UDP)).collect())
    }
}

/// Whether netfilter translates any TCP connection to an address that is not the node's own. If
/// not, none to such a frontend can be kube-proxy's.
pub(crate) fn has_inherited_tcp(maps: &Maps) -> Result<bool> {
    for connection in Conntrack::open()?.translated(Protocol::TCP)? {
        if !maps.is_own(connection.original.to.addr)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// How many TCP connections and UDP flows netfilter translates for Services.
pub(crate) fn count_inherited(maps: Option<&Maps>) -> Result<[usize; 2]> {
    let mut counts = [0; 2];
    for (count, protocol) in counts.iter_mut().zip([Protocol::TCP, Protocol::UDP]) {
        for flow in Conntrack::open()?.translated(protocol)?.iter().filter(|it| !it.has_ended) {
            // A hostPort is translated too. A ClusterIP's Service may have gone since.
            let is_services = |maps: &Maps| {
                anyhow::Ok(
                    !maps.is_own(flow.original.to.addr)?
                        || maps.frontend(flow.original.to, protocol)?.is_some(),
                )
            };
            *count += usize::from(maps.map_or(Ok(true), is_services)?);
        }
    }
    Ok(counts)
}
