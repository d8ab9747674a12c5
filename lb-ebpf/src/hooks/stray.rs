//! TCP for a frontend, in the middle of a connection that has no flow here. When a balancer's
//! address moves to this node, its clients wait for a reset. But the connection may also be one
//! that kube-proxy opened, and only conntrack can tell.

use lb_common::{DeviceFlags, FrontendKind, Protocol, Settings, SettingsFlags, TcpFlags, Tuple};

use crate::{
    packet::{
        device,
        parse::Headers,
        skb::{Note, Skb},
    },
    pick::service,
    sys::global::global,
};

#[inline(always)]
pub fn could_be(headers: &Headers) -> bool {
    headers.tuple.protocol == Protocol::TCP
        && headers.segment.flags.difference(TcpFlags::FIN) == TcpFlags::ACK
}

/// kube-proxy's backend may be another frontend, so the note says which one the packet came for.
#[inline(always)]
fn note_for(tuple: &Tuple) -> Note {
    let [a, b, c, d] = tuple.dst.0;
    let [a, b, c, d] = (a ^ b ^ c ^ d ^ u32::from(tuple.dst_port.0)).to_ne_bytes();
    Note::stray(a ^ b ^ c ^ d)
}

global! {
    /// Whether to reset an arriving segment now. One that may be kube-proxy's goes to the stack.
    pub fn arrives[check_stray](skb: Skb, tuple: &Tuple, settings: &Settings) -> bool {
        let Some(frontend) = service::at(&tuple.destination(), Protocol::TCP) else { return false };
        let Some(device) = device::of(skb) else { return false };
        // A pod may have connected to a real host there before the Service claimed its address.
        let may_be_direct =
            frontend.kind != FrontendKind::CLUSTER_IP && device.flags.contains(DeviceFlags::POD);
        // For the node's own addresses, the kernel sends the reset.
        if may_be_direct
            || skb.note().serial().is_some()
            || device::overhears(skb, device)
            || service::own(&tuple.dst).is_some()
        {
            return false;
        }
        skb.set_note(note_for(tuple));
        settings.flags.contains(SettingsFlags::SOLE_PROXY)
    }
}

/// Whether such a segment has crossed the stack, and netfilter has not given it a backend.
#[inline(always)]
pub fn has_come_out(skb: Skb, tuple: &Tuple) -> bool {
    skb.note() == note_for(tuple) && is_for_frontend(tuple)
}

global! {
    fn is_for_frontend[check_stray_again](tuple: &Tuple) -> bool {
        tuple.protocol == Protocol::TCP && service::at(&tuple.destination(), Protocol::TCP).is_some()
    }
}
