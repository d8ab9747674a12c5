//! Counts bytes and connections: for each Service, for each other zone, and for each client.

use lb_common::{Account, Direction, Flow, Locality, ServiceId, Side, Tally, Traffic};

use crate::sys::{
    atomic,
    global::global,
    kernel,
    maps::{CLIENT_TRAFFIC, TRAFFIC, Table, ZONE_TRAFFIC},
};

static NOTHING: Traffic = Traffic([Tally { request_bytes: 0, reply_bytes: 0, connections: 0 }; 4]);

/// The direction that a hook counts on the stack path: the one that faces the client there. The
/// other hook misses what the CNI masquerades, and what a backend on the node itself sends.
#[inline(always)]
pub fn direction_at(side: Side) -> Direction {
    if side == Side::INGRESS { Direction::Request } else { Direction::Reply }
}

/// Nothing is counted for a Service without an entry, so a flow that outlives its Service does not
/// bring that back.
#[inline(always)]
fn count(account: &Account, change: impl Fn(&mut Tally)) {
    let Some(traffic) = TRAFFIC.entry(&account.target.service) else { return };
    let locality = account.target.place.locality;
    change(traffic.of(locality));
    if locality == Locality::CROSS_ZONE
        && let Some(tally) = ZONE_TRAFFIC.entry_or(&account.target, &NOTHING.0[0])
    {
        change(tally);
    }
    if let Some(tally) = CLIENT_TRAFFIC.entry_or(account, &NOTHING.0[0]) {
        change(tally);
    }
}

#[inline(always)]
fn count_bytes(account: &Account, direction: Direction, amount: u64) {
    count(account, |tally| *tally.bytes(direction) = tally.bytes(direction).wrapping_add(amount));
}

global! {
    /// Gives a Service that is in the tables its entry, and counts so many connections.
    pub fn open[count_connections](account: &Account, connections: u64) -> () {
        let account = *account;
        if account.target.service != ServiceId::NONE {
            TRAFFIC.entry_or(&account.target.service, &NOTHING);
            count(&account, |tally| tally.connections = tally.connections.wrapping_add(connections));
        }
    }
}

global! {
    pub fn bytes[count_account_bytes](account: &Account, direction: Direction, amount: u64) -> () {
        count_bytes(&{ *account }, direction, amount);
    }
}

#[inline(always)]
pub fn add_flow_bytes(flow: &mut Flow, direction: Direction, amount: u64) {
    let volume = flow.volume();
    let increase = volume.increase(amount as u32, kernel::random);
    atomic::add(&mut volume.0, increase);
    count_bytes(&flow.account(), direction, amount);
}

global! {
    /// [`add_flow_bytes`], for callers that are short of stack.
    pub fn flow_bytes[count_flow_bytes](flow: &mut Flow, direction: Direction, amount: u64) -> () {
        add_flow_bytes(flow, direction, amount);
    }
}
