//! Services and slices with what the agent needs of them beyond what kube-proxy does.

use crate::{
    atlas::Atlas,
    demand::Demand,
    model::{Service, Slice},
    steering::Tiers,
};

/// Any Service whose endpoints have traffic to count. A headless one has no cluster IPs, and so
/// gets no frontends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListedService {
    /// What a proxy needs of it.
    pub service: Service,
    /// Whether the controller writes its slices.
    pub has_selector: bool,
    /// Where its annotation says that its clients are.
    pub demand: Option<Demand>,
    /// What its annotation prefers.
    pub tiers: Option<Tiers>,
}

impl ListedService {
    /// Whether clients get its pods' addresses from DNS.
    pub const fn is_headless(&self) -> bool {
        self.service.cluster_ips.is_empty()
    }
}

impl From<Service> for ListedService {
    fn from(service: Service) -> Self {
        Self { service, ..Self::default() }
    }
}

/// Any slice of such a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListedSlice {
    /// What a proxy needs of it.
    pub slice: Slice,
    /// Whether it is labelled as a headless Service's, which a proxy must leave alone.
    pub is_headless: bool,
    /// Whether it is labelled as the controller's. The controller mends or deletes any such slice
    /// of a Service with a selector, so there the label cannot be forged for long.
    pub is_managed: bool,
    /// The places of the endpoints that have their zone by their address.
    placed: Vec<usize>,
}

impl ListedSlice {
    /// Gives the endpoints that came without a zone the one that this atlas has for them.
    pub fn place(&mut self, atlas: &Atlas) {
        for place in &self.placed {
            self.slice.endpoints[*place].zone = None;
        }
        self.placed = atlas.place(&mut self.slice);
    }
}

impl From<Slice> for ListedSlice {
    fn from(slice: Slice) -> Self {
        Self { slice, is_headless: false, is_managed: false, placed: Vec::new() }
    }
}
