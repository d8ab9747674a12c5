//! What the node has exchanged with other hosts, by the counters of the devices that lead to them.

use anyhow::{Context, Result};
use lb_common::DeviceFlags;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::links::{self, Kind, LinkRaw};
use crate::kernel::{
    datapath::{Maps, site::Framing},
    netlink::{Netlink, attribute},
};

const ETHERNET_HEADER: u64 = 14;

/// The bytes of IP packets in both directions. Tunnels and VLANs are left to the devices below them.
pub(crate) fn bytes(maps: &Maps) -> Result<u64> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let (all, mut sum) = (links::list(&netlink)?, 0_u64);
    // Any mask has the kernel make room for its largest link.
    let request =
        LinkRaw::new(libc::RTM_GETLINK, &[attribute(libc::IFLA_EXT_MASK, &1_u32.to_ne_bytes())]);
    for message in netlink.dump(&request).context("cannot list the links")? {
        let index = message.word(4);
        let Some(link) = all.get(&index) else { continue };
        let is_wired = matches!(link.kind, Kind::Nic | Kind::Veth | Kind::Stacked)
            || all.values().any(|it| it.master == Some(index));
        if is_wired
            && maps.devices.get(&index)?.is_some_and(|it| !it.contains(DeviceFlags::POD))
            && let Some(counters) = message
                .attributes()
                .value(&[libc::IFLA_STATS64])
                .and_then(<[u8]>::first_chunk::<32>)
        {
            let [packets_in, packets_out, bytes_in, bytes_out]: [u64; 4] =
                bytemuck::pod_read_unaligned(counters);
            let header = if link.framing == Some(Framing::Ethernet) { ETHERNET_HEADER } else { 0 };
            sum += (bytes_in + bytes_out).saturating_sub(header * (packets_in + packets_out));
        }
    }
    Ok(sum)
}
