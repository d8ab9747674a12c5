//! Moves the UDP that the programs cannot: kube-proxy's flows, and the node's connected sockets.

use std::time::Instant;

use anyhow::Result;
use lb_core::tables::UdpChanges;
use log::warn;

use crate::kernel::{
    datapath::Maps,
    node::{conntrack::Inherited, sockets},
};

#[derive(Default)]
pub(super) struct StaleUdp(Inherited);

impl StaleUdp {
    /// Has the programs leave the flows alone that kube-proxy has open now.
    pub(super) fn inherit(&mut self, maps: &Maps) {
        if let Err(error) = self.0.adopt(maps) {
            warn!("any UDP flows that kube-proxy has open may change their backends: {error:#}");
        }
    }

    pub(super) fn clear(&mut self, maps: &Maps, mut udp: UdpChanges) -> Result<()> {
        udp.frontends.extend(self.0.review(maps, udp.any)?);
        if (udp.any || !udp.frontends.is_empty())
            && let Err(error) = sockets::abort_stale(maps, &udp.frontends, &self.0)
        {
            warn!("the node's connected UDP sockets may keep a backend that has gone: {error:#}");
        }
        Ok(())
    }

    pub(super) const fn next_due(&self) -> Option<Instant> {
        self.0.next_due()
    }
}
