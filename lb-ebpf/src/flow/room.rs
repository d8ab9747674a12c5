//! Finds room for a new flow, with no help from the agent.
//!
//! A full table is sampled, and the flow that is worth least makes way. If the sample holds only
//! established flows, the search goes on among those that were opened or closed last, and then
//! through the rest of the table for as long as this CPU's budget lasts.

use core::ops::ControlFlow;

use lb_common::{Counter, Flow, FlowId, Share, Worth};

use super::{flows, hold, outcome::Outcome, shares};
use crate::sys::{
    atomic,
    global::global,
    kernel,
    maps::{self, BUDGET, RECENT, RECENT_FLOWS, Refusal, Table, count},
};

/// At least half of the ids are free, so this many are all taken once in four billion times.
const DRAWS: u32 = 32;
/// How many ids are looked at before a choice is made. In a full table half of them have a flow.
const SAMPLE: u32 = 32;
/// A choice among this many flows will do, even if they are all tentative.
const ENOUGH: u32 = 8;
/// How many more ids a CPU may look at in one period of 2^24 ns, which is 17 ms.
const PROBES: u32 = 8192;
const PERIOD_BITS: u32 = 24;
/// The flow that was chosen may have changed, or another CPU may have chosen it too.
const CHOICES: u32 = 4;

#[inline(always)]
fn recent_key(outside: bool, place: u32) -> u32 {
    u32::from(outside) * RECENT_FLOWS + place % RECENT_FLOWS
}

/// In a table that is nearly all established, the few other flows are those that have just opened
/// or closed.
#[inline(always)]
pub fn note_recent(id: FlowId) {
    if let Some(recent) = RECENT.entry(&recent_key(id.is_outside(), kernel::random())) {
        *recent = id;
    }
}

#[inline(always)]
fn spend_probe(now: u64, allowance: u32) -> bool {
    let Some([period, spent]) = BUDGET.entry(&0) else { return false };
    if *period != (now >> PERIOD_BITS) as u32 {
        (*period, *spent) = ((now >> PERIOD_BITS) as u32, 0);
    }
    let is_allowed = *spent < allowance;
    *spent += u32::from(is_allowed);
    is_allowed
}

/// The search for a flow to evict.
struct Search {
    now: u64,
    /// The best so far, and its worth above the time at which it opened.
    best: FlowId,
    score: u64,
    /// Its `expires_at`.
    seen: u64,
    first_slot: u32,
    candidates: u32,
    is_outside: bool,
    /// Only a flow that has expired, and still counts against a pod's share, will do.
    is_for_share: bool,
}

const WORTH_SHIFT: u32 = 61;

impl Search {
    #[inline(always)]
    fn new(is_outside: bool, is_for_share: bool) -> Self {
        let (now, best, score) = (kernel::now(), FlowId::default(), u64::MAX);
        Self { now, best, score, seen: 0, first_slot: 0, candidates: 0, is_outside, is_for_share }
    }

    /// Returns whether there is any flow to evict.
    #[inline(always)]
    fn run(&mut self) -> bool {
        (self.score, self.candidates, self.first_slot) = (u64::MAX, 0, kernel::random() >> 1);
        let steps = FlowId::slots(flows::capacity(self.is_outside)).max(SAMPLE) + RECENT_FLOWS;
        kernel::repeat(steps.min(PROBES), |step| {
            if search_on(self, step.into()) {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        self.candidates != 0
    }

    /// Seizes the flow that was found, unless a packet has come for it or another has taken its place.
    #[inline(always)]
    fn seize(&self) -> Option<&'static mut Flow> {
        let flow = flows::record(self.best)?;
        let is_same = (flow.opened_at ^ self.score) << (u64::BITS - WORTH_SHIFT) == 0;
        if !(is_same && flow.worth(self.now) < Worth::Established && hold::seize(flow, self.seen)) {
            return None;
        }
        if !self.has_found(Worth::RestingPort) {
            count(Counter::FlowsEvicted);
        }
        Some(flow)
    }

    #[inline(always)]
    fn has_found(&self, most: Worth) -> bool {
        self.score >> WORTH_SHIFT <= most as u64
    }

    #[inline(always)]
    fn id_at(&self, step: u32) -> Option<FlowId> {
        if (SAMPLE..SAMPLE + RECENT_FLOWS).contains(&step) {
            return RECENT.entry(&recent_key(self.is_outside, step)).copied();
        }
        // Most of the budget is kept for finding any flow at all, and not a better one.
        let allowance = if self.candidates == 0 { PROBES } else { PROBES / 8 };
        if step >= SAMPLE && !spend_probe(self.now, allowance) {
            return None;
        }
        let slot = self.first_slot + if step < SAMPLE { step } else { step - RECENT_FLOWS };
        let slots = FlowId::slots(flows::capacity(self.is_outside));
        Some(FlowId::in_slot(slot % slots.max(1), self.is_outside))
    }

    #[inline(always)]
    fn consider(&mut self, id: FlowId, flow: &Flow) {
        let (seen, worth) = (atomic::read(&flow.expires_at), flow.worth(self.now));
        let will_do = if self.is_for_share {
            worth < Worth::Ended && flow.share != Share::NONE
        } else {
            worth < Worth::Established
        };
        if will_do && seen != Flow::SEIZED {
            self.candidates += 1;
            let score = (worth as u64) << WORTH_SHIFT | flow.opened_at;
            if score < self.score {
                (self.best, self.score, self.seen) = (id, score, seen);
            }
        }
    }
}

global! {
    /// Looks at one more id, and returns whether to go on.
    fn search_on[search_for_room](search: &mut Search, step: u64) -> bool {
        let Some(id) = search.id_at(step as u32) else { return false };
        if id.is_outside() == search.is_outside && let Some(flow) = flows::record(id) {
            search.consider(id, flow);
        }
        let will_do = search.candidates >= ENOUGH || search.has_found(Worth::Ended);
        !(search.has_found(Worth::Nothing) || step as u32 >= SAMPLE - 1 && will_do)
    }
}

/// Puts the draft into its table, under an id that it is given here, and holds it. `link` is the
/// one that its packets will be seen to arrive on.
#[inline(always)]
pub fn place(link: u32) -> Outcome {
    if !is_within_share(link.into()) {
        return Outcome::Refused(Counter::FlowTableFull);
    }
    match add() {
        Outcome::Refused(_) if replace() => Outcome::Opened,
        outcome => outcome,
    }
}

global! {
    fn is_within_share[check_share](link: u64) -> bool {
        let Some(draft) = maps::draft().filter(|draft| !draft.id.is_outside()) else { return true };
        let share = draft.share_by(link as u32);
        if shares::admit(share, flows::capacity(false)) {
            return true;
        }
        // Without the agent, nobody else takes expired flows out of the counts.
        let mut search = Search::new(false, true);
        search.run()
            && flows::record(search.best).is_some_and(flows::remove_if_expired)
            && shares::admit(share, flows::capacity(false))
    }
}

global! {
    fn add[add_flow]() -> Outcome {
        let Some(draft) = maps::draft() else { return Outcome::Refused(Counter::Failed) };
        let (is_outside, expires_at) = (draft.id.is_outside(), draft.expires_at);
        // The memory may have been another flow's, and a CPU may still be about to look at it.
        draft.expires_at = Flow::SEIZED;
        let mut added = Err(Refusal::Taken);
        kernel::repeat(DRAWS, |_| {
            let slots = FlowId::slots(flows::capacity(is_outside));
            let id = FlowId::in_slot(kernel::random() % slots.max(1), is_outside);
            draft.id = id;
            added = flows::table(id).add(&id, draft);
            if added == Err(Refusal::Taken) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        draft.expires_at = expires_at;
        match added {
            Ok(()) => {
                let Some(flow) = flows::record(draft.id) else { return Outcome::Refused(Counter::Failed) };
                begin(flow, expires_at);
                Outcome::Opened
            }
            Err(Refusal::NoMemory) => Outcome::Refused(Counter::NoMemory),
            Err(_) if is_outside => Outcome::Refused(Counter::OutsideTableFull),
            Err(_) => Outcome::Refused(Counter::FlowTableFull),
        }
    }
}

/// Brings a seized record to life.
#[inline(always)]
fn begin(flow: &mut Flow, expires_at: u64) {
    hold::take(flow.id);
    note_recent(flow.id);
    hold::hand_back(flow, expires_at);
}

/// Word by word, as a plain assignment would go through the stack.
#[inline(always)]
fn overwrite(flow: &mut Flow, with: &Flow) {
    type Words = [u64; size_of::<Flow>() / 8];
    let (to, from): (&mut Words, &Words) = (bytemuck::cast_mut(flow), bytemuck::cast_ref(with));
    for (to, from) in to.iter_mut().zip(from) {
        atomic::write(to, atomic::read(from));
    }
}

global! {
    /// Writes the draft over another flow. If that were deleted, another CPU could take its room.
    fn replace[replace_flow]() -> bool {
        let Some(draft) = maps::draft() else { return false };
        let mut search = Search::new(draft.id.is_outside(), false);
        for _ in 0..CHOICES {
            if !search.run() {
                break;
            }
            if let Some(flow) = search.seize() && flows::vacate(flow) {
                let expires_at = atomic::read(&draft.expires_at);
                (draft.id, draft.expires_at) = (flow.id, Flow::SEIZED);
                overwrite(flow, draft);
                begin(flow, expires_at);
                return true;
            }
        }
        false
    }
}
