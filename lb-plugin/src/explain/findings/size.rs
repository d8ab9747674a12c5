//! Services that are too large for an agent, or for a report.

use lb_core::{
    limits::{Limits, address_pairs},
    select::SlicesByPort,
};

use super::{Finding, Subject, warning};

/// A report names each node for each port, and each port's backends for each zone.
const MOST_ROWS: usize = 2_000_000;

impl Subject<'_> {
    /// Why the Service's ports are not explained, if they are not.
    pub(crate) fn of_size(&self, slices: &SlicesByPort) -> Option<Finding> {
        let (ports, limits) = (&self.service.ports, Limits::DEFAULT);
        let (addresses, endpoints) = (address_pairs(self.service), slices.pairs(ports));
        let rows =
            ports.len() * self.clients.places.len() + endpoints * self.clients.zones().count();
        let past = |what, pairs, limit| {
            format!(
                "Its ports times {what} come to {pairs}, and zonelb allows one Service {limit} \
                 unless its tables are enlarged"
            )
        };
        let cause = if addresses > limits.address_pairs {
            past("its addresses and source ranges", addresses, limits.address_pairs)
        } else if endpoints > limits.endpoint_pairs {
            past("their endpoints", endpoints, limits.endpoint_pairs)
        } else if rows > MOST_ROWS {
            format!("Its report would have {rows} rows, and may have {MOST_ROWS}")
        } else {
            return None;
        };
        let message = format!("{cause}. Its ports are not explained.");
        Some(warning("too_large", message, "Split it into Services with fewer ports."))
    }
}
