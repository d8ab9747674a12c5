//! Where the other end is, for the traffic between this node and others that no Service accounts for.

use lb_common::{
    Addr, DeviceFlags, Direction, Entry, PeerId, RangeKey, Route, ServiceId, UsageKey,
};

use super::{meter, work};
use crate::{
    packet::{parse::Family, skb::Skb},
    pick::service,
    sys::{
        global::global,
        maps::{self, PEERS},
    },
};

#[inline(always)]
fn find(addr: &Addr) -> PeerId {
    PEERS.get(&RangeKey::in_list(0, *addr, 128)).map_or(PeerId::NONE, |it| *it)
}

/// A client in the cluster has an agent of its own, which counts its connections.
#[inline(always)]
fn find_client(addr: &Addr) -> PeerId {
    let peer = find(addr);
    if peer.has(PeerId::INBOUND) { peer } else { PeerId::NONE }
}

global!(
    /// Gives an entry its peer. Only the first request's way out tells whether a connection stays on the node.
    pub fn place_peer(entry: &mut Entry) {
        let is_undecided = entry.is_whole != 0 && entry.progress.has_left == 0;
        entry.peer = if entry.is_local_client == 0 {
            find_client(&entry.client().addr)
        } else if entry.service != ServiceId::NONE
            || entry.stays_on_node != 0
            || is_undecided
            || service::own(&entry.backend().addr).is_some()
        {
            PeerId::NONE
        } else {
            find(&entry.backend().addr)
        };
    }
);

/// For a connection that another host has opened.
#[inline(always)]
pub fn note_inbound(entry: &mut Entry) {
    place_peer(entry);
    if entry.peer != PeerId::NONE {
        meter::count_for_peer(entry, 0, 0, 1);
    }
}

/// For the first request that is seen to come out of the stack.
#[inline(always)]
pub fn note_departure(skb: Skb, entry: &mut Entry) {
    if entry.is_local_client != 0 && entry.service == ServiceId::NONE && entry.is_counting() {
        entry.stays_on_node = maps::device(skb.ifindex()).contains(DeviceFlags::POD).into();
        place_peer(entry);
        if entry.is_whole != 0 && entry.peer != PeerId::NONE {
            meter::count_for_peer(entry, 0, entry.bytes, 1);
        }
    }
}

global!(
    /// Counts a ping as it enters or leaves the node. It has no entry, but says itself who has asked.
    pub fn count_echo(skb: Skb, l3: u64, is_arriving: u64) {
        let family = Family::of(skb.ether_type() as u16).filter(|_| !skb.is_in_vlan());
        let Some((family, mut work)) = family.zip(work::get(work::Place::Packet)) else { return };
        let headers = &mut work.headers;
        let Some(direction) = headers.read_echo(&skb, family, l3 as usize) else { return };
        if maps::device(skb.ifindex()).contains(DeviceFlags::POD) {
            return;
        }
        let (src, dst) = (&headers.tuple.src, &headers.tuple.dst);
        let (local, remote) = if is_arriving == 0 { (src, dst) } else { (dst, src) };
        let key = if (direction == Direction::Request) == (is_arriving == 0) {
            UsageKey::of_peer(find(remote), Route::OUTBOUND, *local, 0)
        } else {
            UsageKey::of_peer(find_client(remote), Route::INBOUND, Addr::default(), 0)
        };
        if key.subject != 0 {
            meter::add(key, direction, headers.size.into(), 0);
        }
    }
);
