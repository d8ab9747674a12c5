//! The address that a translated source gets: the one that MASQUERADE would choose.

use lb_common::{Addr, Device, DeviceFlags, Flow, RangeKey};

use crate::{
    packet::{
        device,
        route::{Query, Via},
        skb::Skb,
    },
    sys::{
        global::global,
        maps::{SOURCES, Table},
    },
};

global! {
    /// Gives a flow the source address for the device that its request leaves by.
    pub fn choose[choose_source](skb: Skb, flow: &mut Flow) -> () {
        let Some(device) = device::of(skb) else { return };
        let usual = if flow.backend.addr.is_v4() { &device.snat_v4 } else { &device.snat_v6 };
        flow.source.addr = *among_several(skb, device, flow).unwrap_or(usual);
    }
}

/// IPv4 takes the address in the next hop's subnet, and IPv6 the one most like the destination.
#[inline(always)]
fn among_several(skb: Skb, device: &Device, flow: &Flow) -> Option<&'static Addr> {
    let v4 = flow.backend.addr.is_v4();
    let list = if !v4 && device.flags.contains(DeviceFlags::BORROWS_V6) {
        Device::BORROWED_SOURCES
    } else {
        device.flags.contains(DeviceFlags::SEVERAL_SOURCES).then_some(device.routed_as)?
    };
    let via = Via::LeavesOn(device.routed_as);
    let route = (v4 && !device::is_inside())
        .then(|| Query::ask(skb, &flow.client, &flow.backend, flow.protocol, via)?.next_hop_v4());
    let towards = route.flatten().unwrap_or(flow.backend.addr);
    SOURCES.entry(&RangeKey::in_list(list, towards, 128)).map(|addr| &*addr)
}
