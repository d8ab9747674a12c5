//! Counting what happens to packets and, when the agent asks for it, logging each one.

use core::hint::cold_path;

use aya_ebpf::Global;
use lb_common::{Counter, Tuple};

use super::skb::Verdict;
use crate::sys::{
    global::global,
    kernel,
    layout::rarely,
    maps::{LAST_DROPS, Table, count},
};

/// A constant by the time the verifier sees it, so that a trace that is off is removed altogether.
#[unsafe(no_mangle)]
static TRACE: Global<u8> = Global::new(0);

#[inline(always)]
pub fn note(event: Counter, tuple: &Tuple) {
    count(event);
    if rarely(TRACE.load() != 0) {
        log(event as u64, tuple);
    }
}

#[inline(always)]
pub fn refuse(reason: Counter, tuple: &Tuple) -> Verdict {
    cold_path();
    note(reason, tuple);
    remember_drop(reason as u64, tuple);
    Verdict::Drop
}

global! {
    /// Once in a tick is enough, and spares a flood's CPUs from fighting over the entry.
    pub fn remember_drop[note_last_drop](reason: u64, tuple: &Tuple) -> () {
        let now = kernel::now();
        if let Some(last) = LAST_DROPS.entry(&(reason as u32)).filter(|last| last.at != now) {
            (last.at, last.tuple) = (now, *tuple);
        }
    }
}

global! {
    /// The agent turns the numbers into names.
    fn log[trace_packet](event: u64, tuple: &Tuple) -> () {
        aya_log_ebpf::info!(
            (),
            "{} {} {} {:i} {} {:i} {}",
            event,
            tuple.side.0,
            tuple.protocol.0,
            bytemuck::cast::<_, [u8; 16]>(tuple.src),
            tuple.src_port.number(),
            bytemuck::cast::<_, [u8; 16]>(tuple.dst),
            tuple.dst_port.number(),
        );
    }
}
