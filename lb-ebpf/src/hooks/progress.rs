//! What both hooks do with a packet on the stack path: count it, and follow its connection's life.

use lb_common::{Direction, Entry, EventKind, Protocol, TcpFlags};

use crate::{
    flow::{events, load, meter, open, vitals, work::Work},
    pick::outliers,
    sys::{global::global, layout::rarely, maps},
};

/// `is_believed` is false for a reset that may not be real.
#[inline(always)]
pub fn follow(work: &mut Work, entry: &mut Entry, direction: Direction, is_believed: bool) {
    let (segment, was_opening) = (&work.headers.segment, entry.is_opening());
    let was_timed = entry.timed != 0;
    let is_ignored = segment.flags.contains(TcpFlags::RST) && !is_believed;
    let step = if is_ignored { None } else { entry.observe(direction, segment, work.now) };
    if !is_ignored {
        vitals::follow(entry, direction, segment);
    }
    if !entry.is_counting() {
        return;
    }
    meter::count_packet(entry, direction, work.headers.size);
    if rarely(was_opening) && entry.is_dnat != 0 && entry.key.protocol == Protocol::TCP {
        note_handshake(work, entry, direction as u64, was_timed.into());
    }
    if let Some(step) = step {
        if step == EventKind::CLOSED {
            load::note_closing(entry);
        }
        let detail = if step == EventKind::CLOSED { entry.progress.reset } else { 0 };
        events::tell(work, entry, step, detail);
    }
}

global!(
    fn note_handshake(work: &Work, entry: &Entry, is_reply: u64, is_timed: u64) {
        if is_timed == 0 && !maps::settings().is_some_and(|it| it.fails_over()) {
        } else if is_reply != 0 {
            outliers::note_answer(&open::caller(entry), &entry.backend());
        } else if work.headers.segment.opens() {
            outliers::note_syn(&open::caller(entry), &entry.backend());
        }
    }
);
