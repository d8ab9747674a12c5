//! Which devices can transmit what XDP sends them. One that cannot drops it without a word, as a
//! veth does whose peer has neither GRO nor XDP on.

use std::collections::HashSet;

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_GENERIC;

use crate::kernel::netlink::{Netlink, Raw, attribute};

const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;

const GET_DEVICE: u8 = 1;
const DEVICE_INDEX: u16 = 1;
const XDP_FEATURES: u16 = 3;
const CAN_TRANSMIT: u64 = 1 << 2;

/// The indexes of the devices that can.
pub(crate) fn transmitters() -> Result<HashSet<u32>> {
    let netlink = Netlink::open(NETLINK_GENERIC)?;
    let message = |kind, command, attributes| Raw { kind, header: [command, 1, 0, 0], attributes };
    let replies =
        netlink.request(message(CONTROLLER, GET_FAMILY, attribute(FAMILY_NAME, b"netdev\0")))?;
    let id = replies.iter().find_map(|reply| reply.attributes().array(&[FAMILY_ID]));
    let family = u16::from_ne_bytes(id.context("the kernel has no netdev family")?);

    let devices = netlink.dump(&message(family, GET_DEVICE, Vec::new()))?;
    let index_if_able = |device: &Raw| {
        let features = u64::from_ne_bytes(device.attributes().array(&[XDP_FEATURES])?);
        device.attributes().number(&[DEVICE_INDEX]).filter(|_| features & CAN_TRANSMIT != 0)
    };
    Ok(devices.iter().filter_map(index_if_able).collect())
}
