//! Measures how the backends answer over TCP. A handshake would miss a slow application, so a
//! request's data is timed to the first data of its reply.

use bytemuck::Zeroable;
use lb_common::{
    Algorithm, Awaited, Direction, Entry, Protocol, Role, SECOND, Segment, TcpFlags, Vitals,
};

use super::{cache, work::Work};
use crate::sys::{atomic, global::global, kernel, layout::rarely, maps::VITALS};

/// Of the Services that do not go by it, each CPU times one exchange in this long at most.
const SAMPLING: u64 = SECOND / 100;
/// Such a sample follows so many segments of a request, so that it costs a stream nothing.
const SEGMENTS: u8 = 8;
const ALWAYS: u8 = u8::MAX;
/// In microseconds: a SYN has been sent again by then, and a client that gives up sooner has not waited.
const SYN_TIMEOUT: u32 = 900_000;
const NO_WAIT: u32 = 100_000;
const LONG_AGO: u32 = 3_000_000;

#[inline(always)]
fn count(entry: &Entry, add: impl FnOnce(&mut Vitals)) {
    if let Some(mut vitals) = VITALS.get_or(&entry.service_backend(), &Zeroable::zeroed()) {
        add(&mut vitals);
    }
}

#[inline(always)]
fn one_more(count: &mut u32) {
    atomic::add(count, 1);
}

/// Times the next exchange of a connection to a frontend, if a sample is due.
#[inline(always)]
pub fn sample(work: &mut Work, entry: &mut Entry) {
    let is_free = entry.timed == 0 && entry.awaited == Awaited::NOTHING;
    if rarely(work.sampled_at + SAMPLING <= work.now)
        && is_free
        && entry.key.protocol == Protocol::TCP
    {
        (entry.timed, work.sampled_at) = (SEGMENTS, work.now);
    }
}

/// For a new connection to the frontend in `work`, once its backend is known.
#[inline(always)]
pub fn note_opening(work: &mut Work, entry: &mut Entry) {
    if rarely(work.frontend.algorithm == Algorithm::ADAPTIVE) && entry.key.protocol == Protocol::TCP
    {
        entry.timed = ALWAYS;
    }
    sample(work, entry);
    if rarely(entry.timed != 0) {
        time_handshake(entry);
    }
}

global!(
    fn time_handshake(entry: &mut Entry) {
        (entry.awaited, entry.asked_at) = (Awaited::SYN_ACK, kernel::microseconds());
        count(entry, |it| one_more(&mut it.syns));
    }
);

#[inline(always)]
pub fn follow(entry: &mut Entry, direction: Direction, segment: &Segment) {
    if rarely(entry.timed != 0) && (segment.seq != segment.end || !segment.is_ordinary()) {
        time_exchange(entry, direction as u64, segment);
    }
}

/// The backend's packets may take the fast path, where only their own entry sees them.
#[inline(always)]
fn expect(entry: &mut Entry, awaited: Awaited) {
    entry.awaited = awaited;
    if let Some(mut replies) = cache::opposite(entry).filter(|it| it.role == Role::BACKEND) {
        replies.timed = 1;
    }
}

global!(
    fn note_request(entry: &mut Entry, segment: &Segment) {
        let (now, is_outstanding) = (kernel::microseconds(), entry.awaited.is_reply());
        if segment.flags.contains(TcpFlags::RST) {
            if is_outstanding && now.wrapping_sub(entry.asked_at) < NO_WAIT {
                entry.awaited = Awaited::NOTHING;
                count(entry, |it| one_more(&mut it.ended));
            }
        } else if !segment.has_data() || segment.opens() {
        } else if is_outstanding && entry.asked_up_to == segment.end {
            count(entry, |it| one_more(&mut it.retransmitted));
        } else {
            (entry.asked_at, entry.asked_up_to) = (now, segment.end);
            if is_outstanding {
                entry.timed = entry.timed.saturating_sub((entry.timed != ALWAYS).into());
            } else {
                let is_first = entry.awaited == Awaited::FIRST_DATA;
                expect(entry, if is_first { Awaited::FIRST_REPLY } else { Awaited::REPLY });
                count(entry, |it| one_more(&mut it.requests));
            }
        }
    }
);

global!(
    fn note_reply(entry: &mut Entry, segment: &Segment) {
        let (now, awaited) = (kernel::microseconds(), entry.awaited);
        let delay = now.wrapping_sub(entry.asked_at);
        if segment.flags.contains(TcpFlags::SYN) {
            if awaited == Awaited::SYN_ACK {
                entry.asked_at = now;
                expect(entry, Awaited::FIRST_DATA);
                // A client that a policy denies sends its SYN again too, and is never accepted.
                count(entry, |it| {
                    one_more(&mut it.accepted);
                    atomic::add(&mut it.retransmitted, (delay > SYN_TIMEOUT).into());
                });
            }
            return;
        }
        // What a backend does with a request that was given up long ago says nothing of how it is now.
        let is_given_up = entry.progress.client_finished != 0 || entry.progress.reset == 1;
        if awaited == Awaited::NOTHING || is_given_up && delay > LONG_AGO {
            return;
        }
        let is_failure = awaited != Awaited::REPLY && entry.progress.client_finished == 0;
        count(entry, |it| {
            if segment.has_data() {
                // A backend that speaks first answers the handshake.
                atomic::add(&mut it.requests, (!awaited.is_reply()).into());
                one_more(&mut it.replies);
                atomic::add(&mut it.logarithms, Vitals::logarithm(delay));
            } else if is_failure {
                one_more(&mut it.failed);
            } else if awaited.is_reply() && (delay < NO_WAIT || !is_given_up) {
                // A backend that hangs still notices when its client gives up.
                one_more(&mut it.ended);
            }
        });
        entry.awaited = Awaited::NOTHING;
        if entry.timed != ALWAYS {
            entry.timed = 0;
        }
    }
);

global!(
    fn time_exchange(entry: &mut Entry, is_reply: u64, segment: &Segment) {
        if entry.is_counting() {
            if is_reply == 0 { note_request(entry, segment) } else { note_reply(entry, segment) }
        } else if is_reply != 0 && !segment.flags.contains(TcpFlags::SYN) {
            entry.timed = 0;
            if let Some(mut requests) = cache::opposite(entry) {
                note_reply(&mut requests, segment);
            }
        }
    }
);
