//! The flow table: records in one of two budgets, and an index from tuples to records.

use core::hint::cold_path;

use aya_ebpf::Global;
use lb_common::{Counter, Direction, Flow, FlowId, FlowRef, Side, Tuple, Worth};

use super::{hints, hold, shares};
use crate::sys::{
    atomic,
    global::{Output, global},
    kernel,
    layout::apart,
    maps::{self, Refusal, count},
    resize::Pair,
};

const INDEX: Pair<Tuple, FlowRef> = Pair::new(&maps::FLOW_INDEX, &maps::OTHER_FLOW_INDEX);
const POD: Pair<FlowId, Flow> = Pair::new(&maps::POD_FLOWS, &maps::OTHER_POD_FLOWS);
const OUTSIDE: Pair<FlowId, Flow> = Pair::new(&maps::OUTSIDE_FLOWS, &maps::OTHER_OUTSIDE_FLOWS);

/// Set by the agent to the size of the pods' table, and to that of the other.
#[unsafe(no_mangle)]
static POD_CAPACITY: Global<u32> = Global::new(1);
#[unsafe(no_mangle)]
static OUTSIDE_CAPACITY: Global<u32> = Global::new(1);

#[inline(always)]
pub fn capacity(outside: bool) -> u32 {
    if outside { OUTSIDE_CAPACITY.load() } else { POD_CAPACITY.load() }
}

#[inline(always)]
pub fn table(id: FlowId) -> Pair<FlowId, Flow> {
    if id.is_outside() { OUTSIDE } else { POD }
}

/// Unless this CPU holds or has seized it, the record may turn into another at any moment.
#[inline(always)]
pub fn record(id: FlowId) -> Option<&'static mut Flow> {
    // The kernel speeds a lookup up only if it is always in the same map.
    if id.is_outside() { apart(OUTSIDE.entry(&id)) } else { POD.entry(&id) }
}

/// A live flow, one of its directions, and the time, which costs too much to ask for twice.
pub struct Found {
    pub flow: &'static mut Flow,
    pub direction: Direction,
    pub now: u64,
}

/// The flow that a packet belongs to. This CPU holds it until it finds or makes another.
#[inline(always)]
pub fn find(tuple: &Tuple) -> Option<Found> {
    follow(*INDEX.entry(tuple)?, tuple)
}

/// [`find`], for the lookup that every packet makes.
#[inline(always)]
pub fn find_again(tuple: &Tuple) -> Option<Found> {
    if let Some(by) = hints::recall(tuple)
        && let Some(found) = follow(by, tuple)
    {
        return Some(found);
    }
    let by = *INDEX.entry(tuple)?;
    cold_path();
    hints::remember(tuple, by);
    follow(by, tuple)
}

#[inline(always)]
fn follow(by: FlowRef, tuple: &Tuple) -> Option<Found> {
    hold::take(by.id());
    let flow = record(by.id())?;
    let now = kernel::now();
    (atomic::read(&flow.expires_at) > now
        && flow.id == by.id()
        && flow.has_tuple(tuple, by.direction()))
    .then_some(Found { flow, direction: by.direction(), now })
}

global! {
    /// The index entry, the id and the record may each have been reused before this CPU held them.
    fn is_meant[check_flow](flow: &Flow, tuple: &Tuple, by: u64) -> bool {
        let by: FlowRef = bytemuck::cast(by);
        flow.id == by.id() && flow.has_tuple(tuple, by.direction())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Lost,
    Won,
    NoMemory,
}

impl Output for Claim {
    #[inline(always)]
    fn into_raw(self) -> i32 {
        self as i32
    }

    #[inline(always)]
    unsafe fn from_raw(raw: i32) -> Self {
        [Self::Won, Self::NoMemory].into_iter().find(|it| *it as i32 == raw).unwrap_or(Self::Lost)
    }
}

/// Makes `tuple` point at `claimant`, unless a flow has it that is worth more than `evicts`.
#[inline(always)]
pub fn claim(tuple: &Tuple, claimant: FlowRef, evicts: Worth) -> Claim {
    if INDEX.add(tuple, &claimant).is_ok() {
        hints::remember(tuple, claimant);
        return Claim::Won;
    }
    cold_path();
    if let Some(holder) = INDEX.entry(tuple).copied() {
        if holder == claimant {
            return Claim::Won;
        }
        // A flow claims its source first, and then notes it.
        let is_source = tuple.side == Side::INGRESS && holder.direction() == Direction::Reply;
        if let Some(flow) = record(holder.id())
            && (is_source && flow.has_source == 0 || is_meant(flow, tuple, bytemuck::cast(holder)))
        {
            if holder.id() == claimant.id() || !seize_if_spare(flow, evicts) {
                return Claim::Lost;
            }
            // Its record is left for the sweep or for a full table, which spares asking every CPU.
            unlink(flow);
            hold::hand_back(flow, 0);
        }
        forget(tuple, holder.id());
    }
    match INDEX.add(tuple, &claimant) {
        Ok(()) => Claim::Won,
        Err(Refusal::Taken) => Claim::Lost,
        Err(Refusal::Full | Refusal::NoMemory) => Claim::NoMemory,
    }
}

/// Removes a flow if it has expired, and returns whether it had.
#[inline(always)]
pub fn remove_if_expired(flow: &mut Flow) -> bool {
    let is_seized = seize_if_spare(flow, Worth::RestingPort);
    if is_seized {
        discard(flow);
    }
    is_seized
}

global! {
    /// Seizes a flow unless it is worth more than `most`.
    fn seize_if_spare[seize_spare_flow](flow: &mut Flow, most: Worth) -> bool {
        let seen = atomic::read(&flow.expires_at);
        let worth = flow.worth(kernel::now());
        let is_seized = worth <= most && hold::seize(flow, seen);
        if is_seized && worth >= Worth::Ended {
            count(Counter::FlowsEvicted);
        }
        is_seized
    }
}

#[inline(always)]
fn forget(tuple: &Tuple, id: FlowId) {
    if INDEX.entry(tuple).is_some_and(|holder| holder.id() == id) {
        INDEX.delete(tuple);
    }
}

/// Gives up one of a flow's tuples, if it is still that flow's.
#[inline(always)]
pub fn release(flow: &Flow, side: Side, direction: Direction) {
    forget(&flow.before(side, direction), flow.id);
}

global! {
    /// Takes a seized flow out of the index and the counts.
    fn unlink[unlink_flow](flow: &mut Flow) -> () {
        release(flow, Side::INGRESS, Direction::Request);
        release(flow, Side::INGRESS, Direction::Reply);
        release(flow, Side::EGRESS, Direction::Request);
        release(flow, Side::EGRESS, Direction::Reply);
        shares::leave(flow);
    }
}

/// Ends a seized flow, and returns whether its record is now this CPU's to free or reuse. If not,
/// it is left as an expired one.
#[inline(always)]
pub fn vacate(flow: &mut Flow) -> bool {
    // Asked first: a CPU that holds the flow may yet give it a source.
    let is_alone = !hold::is_held_elsewhere(flow);
    unlink(flow);
    if !is_alone {
        hold::hand_back(flow, 0);
    }
    is_alone
}

/// Removes a seized flow. The record goes last, so the index never points at nothing.
#[inline(always)]
fn discard(flow: &mut Flow) {
    if vacate(flow) {
        let id = flow.id;
        table(id).delete(&id);
    }
}

/// Removes the flow that this CPU holds.
#[inline(always)]
pub fn remove(flow: &mut Flow) {
    // A packet on another CPU may renew it between the look and the seizure, but hardly twice.
    let mut seize = || hold::seize(flow, atomic::read(&flow.expires_at));
    if seize() || seize() {
        discard(flow);
    }
}
