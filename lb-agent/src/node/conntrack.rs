//! Keeps conntrack's picture true of TCP connections that take the shortcut.

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use lb_common::{Flow, FlowState, Protocol, SECOND};
use netlink_packet_core::NLA_F_NESTED;
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{
    netlink::{Netlink, Raw, attribute},
    sysctl,
};

const UPDATE_ENTRY: u16 = 1 << 8;
const ORIGINAL_TUPLE: u16 = 1 | NLA_F_NESTED;
const ADDRESSES: u16 = 1 | NLA_F_NESTED;
const TRANSPORT: u16 = 2 | NLA_F_NESTED;
const TIMEOUT: u16 = 7;

/// Makes conntrack put up with seeing only some of a connection's packets.
pub fn accept_gaps() -> Result<()> {
    // Early in a boot the settings may not exist yet. Any request has the kernel load conntrack.
    let _ =
        Netlink::open(NETLINK_NETFILTER).and_then(|netlink| extend(&netlink, &Flow::default(), 0));
    sysctl::set("netfilter/nf_conntrack_tcp_be_liberal", "1")?;
    sysctl::set("netfilter/nf_conntrack_tcp_ignore_invalid_rst", "1")
}

/// Conntrack sees data whose acknowledgement then takes the shortcut, and keeps a connection with
/// unacknowledged data for only five minutes. After that, a server that spoke first would look like
/// a new connection to the firewall. So an entry is extended when its connection falls silent.
#[derive(Default)]
pub struct Keeper {
    /// Flows that were last heard from before this have been dealt with.
    done_until: u64,
    until: u64,
    silent: Vec<Flow>,
}

impl Keeper {
    /// Begins a round of [`Self::consider`].
    pub fn begin(&mut self, now: u64) {
        let timeout = sysctl::get("netfilter/nf_conntrack_tcp_timeout_unacknowledged");
        let seconds: u64 = timeout.ok().and_then(|text| text.parse().ok()).unwrap_or(300);
        self.until = now.saturating_sub(seconds * SECOND / 4).max(self.done_until);
    }

    pub fn consider(&mut self, flow: &Flow) {
        let has_gaps = flow.protocol == Protocol::TCP
            && flow.request.lease_until | flow.reply.lease_until != 0;
        let last_heard =
            flow.expires_at.saturating_sub(FlowState::Established.timeout(Protocol::TCP));
        if has_gaps
            && flow.state() == FlowState::Established
            && (self.done_until..self.until).contains(&last_heard)
        {
            self.silent.push(*flow);
        }
    }

    /// Gives the entries of the flows that have fallen silent as long as the flows have left.
    pub fn finish(&mut self, now: u64) -> Result<()> {
        self.done_until = self.until;
        if self.silent.is_empty() {
            return Ok(());
        }
        let netlink = Netlink::open(NETLINK_NETFILTER)?;
        std::mem::take(&mut self.silent).iter().try_for_each(|flow| {
            let seconds = (flow.expires_at.saturating_sub(now) / SECOND).try_into()?;
            extend(&netlink, flow, seconds).context("cannot keep an idle connection in conntrack")
        })
    }
}

fn extend(netlink: &Netlink, flow: &Flow, seconds: u32) -> Result<()> {
    let (client, backend) = (flow.stack_client(), flow.backend);
    let (family, addresses) = match (client.addr.into(), backend.addr.into()) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => {
            (libc::AF_INET, [attribute(1, &src.octets()), attribute(2, &dst.octets())])
        }
        _ => (
            libc::AF_INET6,
            [(3, client), (4, backend)]
                .map(|(kind, it)| attribute(kind, bytemuck::bytes_of(&it.addr))),
        ),
    };
    let port = |kind, port| attribute(kind, bytemuck::bytes_of(port));
    let transport =
        [attribute(1, &[Protocol::TCP.0]), port(2, &client.port), port(3, &backend.port)];
    let tuple =
        [attribute(ADDRESSES, &addresses.concat()), attribute(TRANSPORT, &transport.concat())];
    let attributes =
        [attribute(ORIGINAL_TUPLE, &tuple.concat()), attribute(TIMEOUT, &seconds.to_be_bytes())]
            .concat();
    match netlink.request(Raw {
        kind: UPDATE_ENTRY,
        header: [family.try_into()?, 0, 0, 0],
        attributes,
    }) {
        // Conntrack may not be tracking it at all.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::NotFound) =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}
