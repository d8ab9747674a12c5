//! How much one Service may ask for. A few kilobytes of ports and endpoints multiply to millions of
//! table entries, so the products are checked before any work is done on them.

use crate::model::Service;

/// A Service with more table entries than this gives way to the others.
pub(crate) const BIG: usize = 1000;

/// The most that one Service may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Its ports times its addresses and source ranges.
    pub address_pairs: usize,
    /// Its ports times their endpoints.
    pub endpoint_pairs: usize,
}

impl Limits {
    /// With tables of the default sizes, or smaller ones.
    pub const DEFAULT: Self = Self { address_pairs: 65_536, endpoint_pairs: 131_072 };

    /// Larger tables, with room for so many `frontends` and `backends`, allow a quarter of that.
    pub(crate) fn of(frontends: usize, backends: usize) -> Self {
        Self {
            address_pairs: Self::DEFAULT.address_pairs.max(frontends / 4),
            endpoint_pairs: Self::DEFAULT.endpoint_pairs.max(backends / 4),
        }
    }
}

/// What [`Limits::address_pairs`] bounds. Source ranges apply to a load balancer's addresses alone.
pub fn address_pairs(service: &Service) -> usize {
    let ranges = if service.ingress_ips.is_empty() { 0 } else { service.source_ranges.len() };
    let addresses = [&service.cluster_ips, &service.external_ips, &service.ingress_ips];
    service.ports.len() * (ranges + addresses.map(Vec::len).iter().sum::<usize>())
}
