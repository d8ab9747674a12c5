//! The kernel reuses a deleted entry's memory at once, while other CPUs may still have pointers to
//! it. So each CPU says which flow it is working on before it looks that up, and a record is freed or
//! reused only by a CPU that has seized it and then found nobody else holding it.

use core::ops::ControlFlow;

use lb_common::{Flow, FlowId};

use crate::sys::{
    atomic,
    global::global,
    kernel,
    maps::{self, HELD, Table},
};

/// More than Linux can be built for.
const CPUS: u32 = 8192;

/// A CPU holds one flow at a time, so this lets go of any other.
#[inline(always)]
pub fn take(id: FlowId) {
    if let Some(held) = HELD.entry(&0) {
        atomic::publish(held, bytemuck::cast(id));
    }
}

#[inline(always)]
pub fn release() {
    if let Some(held) = HELD.entry(&0).filter(|held| **held != 0) {
        atomic::publish(held, 0);
    }
}

/// Takes a record away from all CPUs that do not yet hold it, unless its `expires_at` has changed
/// since it was `seen`. What the caller read of the record after that was then true.
#[inline(always)]
pub fn seize(flow: &mut Flow, seen: u64) -> bool {
    seen != Flow::SEIZED && atomic::replace(&mut flow.expires_at, seen, Flow::SEIZED)
}

/// Ends a seizure.
#[inline(always)]
pub fn hand_back(flow: &mut Flow, expires_at: u64) {
    atomic::publish(&mut flow.expires_at, expires_at);
}

global! {
    pub fn is_held_elsewhere[check_holders](flow: &Flow) -> bool {
        let (id, own, mut is_held): (u64, _, _) = (bytemuck::cast(flow.id), kernel::cpu(), false);
        kernel::repeat(CPUS, |cpu| {
            let Some(held) = maps::held_by(cpu) else { return ControlFlow::Break(()) };
            is_held = cpu != own && atomic::read(held) == id;
            if is_held { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        is_held
    }
}
