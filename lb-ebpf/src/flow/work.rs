//! What a program knows of the packet at hand. On the stack it would leave no room for calls.

use aya_ebpf::macros::map;
use lb_common::{Entry, Event, Frontend, Tracked, Tuple};

use crate::{
    packet::{
        parse::{Family, Headers},
        skb::Skb,
    },
    pick::failover::Choice,
    sys::{
        kernel,
        layout::rarely,
        map::{Map, Value},
        maps,
    },
};

pub struct Work {
    pub headers: Headers,
    pub now: u64,
    /// The tick in which `now` was read.
    tick: u64,
    /// When this CPU last began to time an exchange as a sample.
    pub sampled_at: u64,
    /// Read before conntrack is, so that a lease never outlives the epoch of what it was made from.
    pub epoch: u32,
    /// The key of an entry that is looked for.
    pub key: Tuple,
    /// What conntrack last said.
    pub tracked: Tracked,
    /// What the last search for a frontend found.
    pub frontend: Frontend,
    pub choice: Choice,
    pub event: Event,
    /// It serves for one packet, if the cache has no room.
    pub spare: Entry,
}

/// The socket hook can be interrupted by a packet, and so has a place of its own.
#[derive(Clone, Copy)]
pub enum Place {
    Packet,
    Socket,
}

#[map(name = "work")]
static WORK: Map<u32, Work> = Map::per_cpu_array(2);

#[inline(always)]
pub fn get(place: Place) -> Option<Value<Work>> {
    WORK.get(&(place as u32))
}

/// Begins the work on a packet whose IP header is at `l3`, if it is one that the programs can read.
#[inline(always)]
pub fn begin(skb: Skb, l3: usize) -> Option<Value<Work>> {
    // A VLAN's frame is looked at on its VLAN device.
    let family = Family::of(skb.ether_type() as u16).filter(|_| !skb.is_in_vlan())?;
    let mut work = get(Place::Packet)?;
    work.headers.read(&skb, family, l3)?;
    let tick = kernel::tick();
    if rarely(work.tick != tick) {
        (work.now, work.tick) = (kernel::now(), tick);
    }
    work.epoch = maps::epoch();
    Some(work)
}
