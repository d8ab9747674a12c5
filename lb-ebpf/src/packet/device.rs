//! The device that a packet is on. That is one of the node's, or a pod's own end of its link: there
//! the ingress program sits on the way out, and the egress program on the way in.

use aya_ebpf::Global;
use lb_common::{Device, DeviceFlags};

use super::skb::{PACKET_HOST, Skb};
use crate::sys::{
    kernel::OWN_NETNS,
    layout::rarely,
    maps::{DEVICES, Table},
};

/// Set by the agent in the programs that go inside pods. In all others the verifier removes what
/// depends on it.
#[unsafe(no_mangle)]
static INSIDE: Global<u8> = Global::new(0);

/// Where the last four bytes of a frame's MAC addresses are.
const DESTINATION_TAIL: usize = 2;
pub const SOURCE_TAIL: usize = 8;

#[inline(always)]
pub fn is_inside() -> bool {
    rarely(INSIDE.load() != 0)
}

/// Programs inside pods do nothing without this entry. That is how they are switched off where a
/// pod's namespace can no longer be reached.
#[inline(always)]
pub fn is_switched_off() -> bool {
    is_inside() && DEVICES.entry(&{ Device::ANY_INSIDE }).is_none()
}

#[inline(always)]
pub fn of(skb: Skb) -> Option<&'static Device> {
    if !is_inside() {
        return DEVICES.entry(&skb.ifindex()).map(|device| &*device);
    }
    let own = if skb.ingress_ifindex() == skb.ifindex() { DESTINATION_TAIL } else { SOURCE_TAIL };
    let mut key = Device::inside_key(skb.read(own)?);
    if DEVICES.entry(&key).is_none() {
        key = Device::ANY_INSIDE;
    }
    DEVICES.entry(&key).map(|device| &*device)
}

/// Whether a frame is for another host on the same wire.
#[inline(always)]
pub fn overhears(skb: Skb, device: &Device) -> bool {
    skb.packet_type() != PACKET_HOST && !device.flags.contains(DeviceFlags::SHARED)
}

/// The id by which to ask the node's socket tables.
#[inline(always)]
pub fn node_netns(device: &Device) -> i32 {
    if is_inside() { device.peer_netns } else { OWN_NETNS }
}

/// The id by which to ask the socket tables of the device's pod, if it has one.
#[inline(always)]
pub fn pod_netns(device: &Device) -> Option<i32> {
    if is_inside() { Some(OWN_NETNS) } else { Some(device.peer_netns).filter(|id| *id >= 0) }
}
