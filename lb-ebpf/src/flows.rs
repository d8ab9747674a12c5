//! The flow table: records in one of two budgets, and an index from tuples to records.

use core::ops::ControlFlow;

use lb_common::{Direction, Flow, FlowId, FlowRef, FlowState, REAP_BATCH, Side, Tuple};

use crate::{global::global, kernel, maps, packet::Skb, parse::ETHERNET, resize::Pair};

const INDEX: Pair<Tuple, FlowRef> = Pair::new(&maps::FLOW_INDEX, &maps::OTHER_FLOW_INDEX);
const POD: Pair<FlowId, Flow> = Pair::new(&maps::POD_FLOWS, &maps::OTHER_POD_FLOWS);
const OUTSIDE: Pair<FlowId, Flow> = Pair::new(&maps::OUTSIDE_FLOWS, &maps::OTHER_OUTSIDE_FLOWS);

#[inline(always)]
pub fn table(id: FlowId) -> Pair<FlowId, Flow> {
    if id.is_outside() { OUTSIDE } else { POD }
}

#[inline(always)]
pub fn record(id: FlowId) -> Option<&'static mut Flow> {
    table(id).entry(&id)
}

/// A live flow, one of its directions, and the time, which costs too much to ask for twice.
pub struct Found {
    pub flow: &'static mut Flow,
    pub direction: Direction,
    pub now: u64,
}

/// The flow that a packet belongs to.
#[inline(always)]
pub fn find(tuple: &Tuple) -> Option<Found> {
    let found = *INDEX.entry(tuple)?;
    let flow = record(found.id())?;
    let now = kernel::now();
    (flow.expires_at > now).then_some(Found { flow, direction: found.direction(), now })
}

/// Which holders a claim may push out. Expired ones always go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evict {
    Expired,
    Closed,
}

/// Makes `tuple` point at `claimant`, unless another flow has it.
#[inline(always)]
pub fn claim(tuple: &Tuple, claimant: FlowRef, evict: Evict) -> bool {
    INDEX.add(tuple, &claimant) || contest(tuple, claimant, evict)
}

#[inline(never)]
fn contest(tuple: &Tuple, claimant: FlowRef, evict: Evict) -> bool {
    if let Some(holder) = INDEX.entry(tuple).copied() {
        if holder.id() == claimant.id() {
            return holder == claimant;
        }
        if let Some(flow) = record(holder.id()) {
            let closed = evict == Evict::Closed && flow.state() == FlowState::Closed;
            if !closed && flow.expires_at > kernel::now() {
                return false;
            }
            remove(flow);
        } else {
            INDEX.delete(tuple);
        }
    }
    INDEX.add(tuple, &claimant)
}

/// Gives up one of a flow's tuples, if it is still that flow's.
#[inline(always)]
pub fn release(flow: &Flow, side: Side, direction: Direction) {
    let tuple = flow.before(side, direction);
    if INDEX.entry(&tuple).is_some_and(|holder| holder.id() == flow.id) {
        INDEX.delete(&tuple);
    }
}

global! {
    /// The record goes last, so the index never points at nothing.
    pub fn remove[remove_flow](flow: &Flow) -> () {
        release(flow, Side::INGRESS, Direction::Request);
        release(flow, Side::INGRESS, Direction::Reply);
        release(flow, Side::EGRESS, Direction::Request);
        release(flow, Side::EGRESS, Direction::Reply);
        let id = flow.id;
        table(id).delete(&id);
    }
}

/// Removes the expired flows among the ids that follow the Ethernet header. Done by the agent
/// itself, it would take nine system calls a flow, with time between them for a tuple to change hands.
#[inline(always)]
pub fn reap(skb: Skb) {
    kernel::repeat(REAP_BATCH as u32, |index| {
        let Some(id) = skb.read(ETHERNET + index as usize * size_of::<FlowId>()) else {
            return ControlFlow::Break(());
        };
        if let Some(flow) = record(id)
            && flow.expires_at <= kernel::now()
        {
            remove(flow);
        }
        ControlFlow::Continue(())
    });
}
