//! Follows and counts the connections that this node does not translate.

use aya_ebpf::{macros::map, maps::Array};
use lb_common::{
    Counter, Direction, Domain, Endpoint, EventKind, Locality, Passage, Place, Protocol, Role,
    ServiceId, Side, TcpFlags, Tuple,
};

use super::{transit, visit};
use crate::{
    flow::{
        events, meter,
        passages::{self, Work},
    },
    packet::{
        parse::{Headers, Part},
        skb::{Note, Skb, Verdict},
    },
    pick::{
        dark::{self, Caller},
        service,
    },
    sys::{
        global::global,
        kernel,
        maps::{self, PASSAGES, Table, count},
    },
};

/// So many bytes wait for their backend to be known, before they count as going nobody knows where.
const PATIENCE: u32 = 1 << 18;

/// Only netfilter knows which backend kube-proxy chooses. So a request carries the number of one of
/// these through the stack, and shows the backend as it comes out.
#[map(name = "questions")]
static QUESTIONS: Array<Question> = Array::with_max_entries(Note::QUESTIONS, 0);

struct Question {
    request: Tuple,
    /// The note that the number has replaced.
    note: Note,
}

#[inline(always)]
pub fn follow(skb: Skb, headers: &Headers) -> Verdict {
    let is_worth_a_look = passages::is_worth_a_look(skb, headers);
    let is_leaving = headers.tuple.side == Side::EGRESS;
    // A trace wants to hear that a request has left. It must not change any packet's way.
    if (is_worth_a_look || is_leaving && headers.may_open() && events::is_traced())
        && let Some(verdict) = follow_known(skb, headers)
    {
        return verdict;
    }
    if is_worth_a_look {
        begin(skb, headers);
    } else if is_leaving && headers.tuple.protocol == Protocol::TCP && headers.segment.opens() {
        visit::begin(skb, headers);
    }
    Verdict::Next
}

global! {
    /// None if the packet has no record.
    fn follow_known[follow_passage](skb: Skb, headers: &Headers) -> Option<Verdict> {
        let (key, is_swapped) = Passage::key(&headers.tuple);
        let passage = PASSAGES.entry(&key)?;
        let direction = passage.direction(is_swapped);
        if headers.tuple.side == Side::INGRESS && let Some(verdict) = transit::take(skb, headers, passage, direction) {
            return Some(verdict);
        }
        go_on(skb, headers, passage, direction);
        Some(Verdict::Next)
    }
}

global! {
    fn begin[begin_passage](skb: Skb, headers: &Headers) -> () {
        let Some(work) = passages::work().filter(|_| passages::begin(skb, headers) || passages::serve(skb, headers)) else { return };
        let Some(Work { draft, .. }) = passages::work() else { return };
        if draft.role == Role::SERVER || passages::review(skb, work, draft) {
            add(draft);
            let is_swapped = write_key(&headers.tuple, &mut work.key);
            let passage = PASSAGES.entry(&work.key).unwrap_or(draft);
            let direction = passage.direction(is_swapped);
            go_on(skb, headers, passage, direction);
        }
    }
}

global! {
    /// For a packet that takes the stack path.
    fn go_on[count_passage](skb: Skb, headers: &Headers, passage: &mut Passage, direction: Direction) -> () {
        let Some(work) = passages::work() else { return };
        let is_handshake = passage.role == Role::CLIENT && headers.segment.flags.intersects(TcpFlags::SYN | TcpFlags::RST);
        if is_handshake && passage.account.target.place.is_direct == 0 {
            note_handshake(headers, direction);
        }
        observe(headers, passage, direction);
        if passage.counts_at(headers.tuple.side, direction) {
            account(skb, headers, work, passage, direction);
        }
        transit::watch(skb, headers, passage, direction);
    }
}

global! {
    /// The node's sockets have no flows to learn of dark backends by.
    fn note_handshake[note_socket_handshake](headers: &Headers, direction: Direction) -> () {
        if !maps::settings().is_some_and(lb_common::Settings::fails_over) {
        } else if direction == Direction::Reply {
            dark::answered(&Caller::node(Protocol::TCP), &headers.tuple.source());
        } else if headers.segment.opens() {
            dark::asked(&Caller::node(Protocol::TCP), &headers.tuple.destination());
        }
    }
}

global! {
    fn write_key[write_passage_key](tuple: &Tuple, key: &mut Tuple) -> bool {
        let is_swapped;
        (*key, is_swapped) = Passage::key(tuple);
        is_swapped
    }
}

global! {
    /// Without room in the table, the draft serves for this one packet.
    fn add[add_passage](draft: &mut Passage) -> () {
        let Some(Work { key, request, draft: value, .. }) = passages::work() else { return };
        (draft.is_swapped, draft.heard_at) = (write_key(request, key).into(), kernel::now());
        draft.reviewed_in = Passage::period(draft.heard_at);
        if PASSAGES.add(key, value).is_err() && PASSAGES.entry(key).is_none() {
            count(Counter::Untracked);
            meter::open(&draft.account, 0);
            draft.is_placed = 1;
        }
    }
}

global! {
    fn observe[observe_passage](headers: &Headers, passage: &mut Passage, direction: Direction) -> () {
        let Some(Work { request, .. }) = passages::work() else { return };
        *request = if direction == Direction::Request { headers.tuple } else { headers.tuple.reversed(Side::INGRESS) };
        let (was_answered, was_closed) = (passage.reply.confirmed != 0, passage.is_closed());
        passage.observe(direction, &headers.segment, kernel::now());
        let is_leaving = direction == Direction::Request && headers.tuple.side == Side::EGRESS;
        let kind = if is_leaving && core::mem::replace(&mut passage.has_left, 1) == 0 {
            EventKind::LEFT
        } else if passage.is_closed() && !was_closed {
            EventKind::CLOSED
        } else if passage.reply.confirmed != 0 && !was_answered {
            EventKind::ANSWERED
        } else {
            return;
        };
        tell(kind.0.into(), request, passage);
    }
}

global! {
    fn tell[trace_passage](kind: u64, request: &Tuple, passage: &Passage) -> () {
        let target = &passage.account.target;
        if target.service != ServiceId::NONE {
            events::tell(EventKind(kind as u8), request, |event| {
                (event.service, event.locality, event.detail) = (target.service, target.place.locality, passage.reset);
                if passage.is_proxied == 0 {
                    event.backend = event.frontend;
                }
            });
        }
    }
}

#[inline(always)]
fn account(skb: Skb, headers: &Headers, work: &Work, passage: &mut Passage, direction: Direction) {
    let period = Passage::period(passage.heard_at);
    if direction == Direction::Request && (passage.reviewed_in != period || passage.is_placed == 0)
    {
        passage.reviewed_in = period;
        if passages::review(skb, work, passage) && passage.is_proxied != 0 {
            ask(skb, &work.request, passage);
        }
    }
    let amount = size(skb, headers);
    if passage.is_placed == 0 {
        hold_back(skb, headers, passage, direction, amount);
    } else {
        meter::bytes(&passage.account, direction, amount);
    }
}

/// Later fragments have no ports to be known by, so the first counts for its whole datagram.
#[inline(always)]
fn size(skb: Skb, headers: &Headers) -> u64 {
    if headers.part != Part::First || headers.tuple.protocol != Protocol::UDP {
        return headers.size();
    }
    let whole = skb.read(headers.l4 + 4).map_or(0, u16::from_be);
    headers.l4.wrapping_sub(headers.l3) as u64 + u64::from(whole)
}

global! {
    fn hold_back[hold_back_bytes](skb: Skb, headers: &Headers, passage: &mut Passage, direction: Direction, amount: u64) -> () {
        let [requests, replies] = &mut passage.unplaced;
        let waiting = if direction == Direction::Request { requests } else { replies };
        *waiting = waiting.saturating_add(amount as u32);
        if direction == Direction::Request || headers.segment.flags.contains(TcpFlags::RST) {
            return;
        }
        // The requests to a backend on the node itself never come out.
        let is_from_node = passages::is_own(skb, headers.tuple.side);
        if is_from_node || *waiting > PATIENCE {
            let locality = if is_from_node { Locality::SAME_NODE } else { Locality::UNKNOWN };
            if let Some(work) = passages::work() {
                work.backend = Endpoint::default();
            }
            passages::place(passage, Place::new(locality, Domain(0)));
        }
    }
}

global! {
    fn ask[ask_for_backend](skb: Skb, request: &Tuple, passage: &Passage) -> () {
        let number = kernel::random() % Note::QUESTIONS;
        if let Some(question) = QUESTIONS.entry(&number) {
            (question.request, question.note) = (*request, skb.note());
            skb.set_note(Note::question(number));
        }
        if passage.is_new != 0 {
            tell(EventKind::HANDED.0.into(), request, passage);
        }
    }
}

global! {
    /// Takes the answer from a request that has come out of the stack with a question.
    pub fn answer[learn_backend](skb: Skb, headers: &Headers, number: u64) -> () {
        let Some(Question { request, note }) = QUESTIONS.entry(&(number as u32)) else { return };
        let seen = &headers.tuple;
        // A request that has waited for a neighbour may find its number taken by another.
        if request.protocol != seen.protocol || request.src != seen.src && service::own(&seen.src).is_none() {
            return;
        }
        skb.set_note(*note);
        let Some(work) = passages::work() else { return };
        (work.request, work.backend) = (*request, seen.destination());
        write_key(request, &mut work.key);
        if work.backend != request.destination() && let Some(passage) = PASSAGES.entry(&work.key) {
            let place = service::target(&work.backend, seen.protocol).map_or(Place::default(), |it| it.place);
            passages::place(passage, place);
            if core::mem::replace(&mut passage.has_left, 1) == 0 {
                tell(EventKind::LEFT.0.into(), request, passage);
            }
        }
    }
}
