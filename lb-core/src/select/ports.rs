//! Finds the endpoints of each port of a Service, without going through every port of every slice.

use std::{cmp::Reverse, net::SocketAddr};

use lb_common::Protocol;

use crate::model::{Candidate, Family, ServicePort, Slice, SlicePort, Viewpoint, is_local};

/// A Service's slices, by the names and protocols of their ports.
pub struct SlicesByPort<'a> {
    listings: Vec<Listing<'a>>,
}

struct Listing<'a> {
    port: &'a SlicePort,
    slice: &'a Slice,
    /// How many endpoints this listing and those before it have.
    running_total: usize,
}

impl<'a> Listing<'a> {
    fn key(&self) -> (&'a str, Protocol) {
        (&self.port.name, self.port.protocol)
    }
}

impl<'a> SlicesByPort<'a> {
    /// Leaves out the slices of a headless Service, as kube-proxy does.
    pub fn new(slices: impl IntoIterator<Item = &'a Slice>) -> Self {
        let slices = slices.into_iter().filter(|it| !it.is_headless && !it.endpoints.is_empty());
        let mut listings: Vec<_> = slices
            .flat_map(|slice| {
                slice.ports.iter().map(move |port| Listing { port, slice, running_total: 0 })
            })
            .collect();
        listings.sort_by_key(Listing::key);
        let mut total = 0;
        for listing in &mut listings {
            total += listing.slice.endpoints.len();
            listing.running_total = total;
        }
        Self { listings }
    }

    fn of(&self, port: &ServicePort) -> &[Listing<'a>] {
        let key = (&*port.name, port.protocol);
        let from = &self.listings[self.listings.partition_point(|it| it.key() < key)..];
        &from[..from.partition_point(|it| it.key() == key)]
    }

    /// The number of endpoints, summed over these ports. Selection takes time in proportion to it.
    pub fn pairs(&self, ports: &[ServicePort]) -> usize {
        let of_port = |port| {
            let (first, last) = self.of(port).first().zip(self.of(port).last())?;
            Some(last.running_total - first.running_total + first.slice.endpoints.len())
        };
        ports.iter().filter_map(of_port).sum()
    }

    /// A port's endpoints in one family, in address order.
    pub(super) fn candidates(
        &self,
        port: &ServicePort,
        family: Family,
        here: Viewpoint<'_>,
    ) -> Vec<Candidate<'a>> {
        let mut all = Vec::new();
        for Listing { port, slice, .. } in self.of(port) {
            let endpoints = slice.endpoints.iter().filter(|it| Family::of(it.ip) == family);
            all.extend(endpoints.map(|endpoint| Candidate {
                address: SocketAddr::new(endpoint.ip, port.port),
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
