//! Counts bytes and connections, with one lookup for each. The agent makes all sums.

use lb_common::{Addr, Direction, Entry, PeerId, ServiceId, TrafficCounters, UsageKey};

use crate::sys::{
    atomic,
    global::global,
    layout::rarely,
    maps::{BACKEND_BYTES, MEASURING, USAGE, USAGE_REST},
};

static NOTHING: TrafficCounters =
    TrafficCounters { request_bytes: 0, reply_bytes: 0, connections: 0 };

#[inline(always)]
pub fn add(mut key: UsageKey, direction: Direction, bytes: u64, connections: u64) {
    let row = USAGE.get_or(&key, &NOTHING).or_else(|| {
        (key.local, key.link) = (Addr::default(), UsageKey::REST);
        USAGE_REST.get_or(&key, &NOTHING)
    });
    if let Some(mut row) = row {
        *row.bytes(direction) = row.bytes(direction).wrapping_add(bytes);
        row.connections = row.connections.wrapping_add(connections);
    }
}

#[inline(always)]
const fn direction(is_reply: u64) -> Direction {
    if is_reply == 0 { Direction::Request } else { Direction::Reply }
}

global!(
    pub fn count_for_service(entry: &Entry, is_reply: u64, bytes: u64, connections: u64) {
        add(entry.service_key(), direction(is_reply), bytes, connections);
        if rarely(MEASURING.get(&0).is_some_and(|it| *it != 0))
            && let Some(mut sum) = BACKEND_BYTES.get_or(&entry.service_backend(), &0)
        {
            atomic::add_double(&mut sum, bytes);
        }
    }
);

global!(
    pub fn count_for_peer(entry: &Entry, is_reply: u64, bytes: u64, connections: u64) {
        add(entry.peer_key(), direction(is_reply), bytes, connections);
    }
);

/// Counts a packet. Until its entry is attributed, the entry alone holds its bytes.
#[inline(always)]
pub fn count_packet(entry: &mut Entry, direction: Direction, bytes: u32) {
    entry.bytes = entry.bytes.wrapping_add(bytes.into());
    if entry.service != ServiceId::NONE && entry.is_attributed != 0 {
        count_for_service(entry, direction as u64, bytes.into(), 0);
    }
    if entry.peer != PeerId::NONE {
        count_for_peer(entry, direction as u64, bytes.into(), 0);
    }
}
