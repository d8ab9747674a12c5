//! Finds the endpoints of each port of a Service, without going through every port of every slice.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    net::SocketAddr,
};

use lb_common::Protocol;

use crate::model::{Candidate, Family, ServicePort, Slice, Viewpoint, is_local};

/// A Service's slices, by the names and protocols of its ports.
pub struct SlicesByPort<'a>(HashMap<(&'a str, Protocol), Listing<'a>>);

/// The slices that have one port.
#[derive(Default)]
struct Listing<'a> {
    /// Each with its number for the port.
    slices: Vec<(&'a Slice, u16)>,
    endpoints: usize,
}

impl<'a> SlicesByPort<'a> {
    /// Leaves out the slices of a headless Service, as kube-proxy does.
    pub fn new(ports: &[ServicePort], slices: impl IntoIterator<Item = &'a Slice>) -> Self {
        let wanted: HashSet<_> = ports.iter().map(|it| (&*it.name, it.protocol)).collect();
        let mut all = HashMap::<_, Listing>::new();
        for slice in slices.into_iter().filter(|it| !it.is_headless && !it.endpoints.is_empty()) {
            for port in slice.ports.iter().filter(|it| wanted.contains(&(&*it.name, it.protocol))) {
                let listing = all.entry((&*port.name, port.protocol)).or_default();
                listing.slices.push((slice, port.port));
                listing.endpoints += slice.endpoints.len();
            }
        }
        Self(all)
    }

    /// The number of endpoints, summed over these ports. Selection takes time in proportion to it.
    pub fn pairs(&self, ports: &[ServicePort]) -> usize {
        let listings = ports.iter().filter_map(|it| self.0.get(&(&*it.name, it.protocol)));
        listings.map(|it| it.endpoints).sum()
    }

    /// How many endpoints a port has in one family.
    pub fn count(&self, port: &ServicePort, family: Family) -> usize {
        let listing = self.0.get(&(&*port.name, port.protocol));
        let endpoints = listing.iter().flat_map(|it| &it.slices).flat_map(|it| &it.0.endpoints);
        endpoints.filter(|it| Family::of(it.ip) == family).count()
    }

    /// A port's endpoints in one family, in address order.
    pub(super) fn candidates(
        &self,
        port: &ServicePort,
        family: Family,
        here: Viewpoint<'_>,
    ) -> Vec<Candidate<'a>> {
        let mut all = Vec::new();
        let listing = self.0.get(&(&*port.name, port.protocol));
        for &(slice, number) in listing.iter().flat_map(|it| &it.slices) {
            let endpoints = slice.endpoints.iter().filter(|it| Family::of(it.ip) == family);
            all.extend(endpoints.map(|endpoint| Candidate {
                address: SocketAddr::new(endpoint.ip, number),
                endpoint,
            }));
        }
        // Of two copies, one is taken whole: the local one, else the one with a future.
        all.sort_by_key(|Candidate { address, endpoint }| {
            (*address, Reverse((is_local(endpoint, here), !endpoint.terminating, endpoint.ready)))
        });
        all.dedup_by_key(|candidate| candidate.address);
        all
    }
}
