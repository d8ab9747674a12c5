//! The stack path: translate at the edges, and let the node's stack do everything between.

use core::hint::cold_path;

use aya_ebpf::{macros::map, maps::PerCpuArray};
use lb_common::{
    AddressFlags, Counter, Direction, EventKind, Exit, Flow, PortId, Protocol, SECOND, Settings,
    SettingsFlags, Side,
};

use super::{exit, fragment, icmp, passage, reject, shortcut, stray, turn, visit};
use crate::{
    flow::{
        events,
        flows::{self, Found},
        hold, life, meter, moves,
        open::{self},
        outcome::Outcome,
        ports,
    },
    packet::{
        device,
        ends::Ends,
        parse::{Family, Headers, Part},
        rewrite::rewrite_any,
        sieve::sift,
        skb::{Note, Skb, Verdict},
        trace::{note, refuse},
    },
    pick::service,
    sys::{
        global::global,
        layout::rarely,
        maps::{self, Table, count},
    },
};

/// On the stack they would take a fifth of it from every call.
#[map(name = "headers")]
static HEADERS: PerCpuArray<Headers> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn handle(skb: Skb, side: Side, l3: usize) -> Verdict {
    if skb.note() == Note::FINISHED {
        skb.clear_note();
        return Verdict::Next;
    }
    if device::is_switched_off() {
        return Verdict::Next;
    }
    // A VLAN's frame is looked at on its VLAN device.
    let family = Family::of(skb.ether_type() as u16).filter(|_| !skb.is_in_vlan());
    let (Some(family), Some(settings)) = (family, maps::settings()) else { return Verdict::Next };
    let is_unmarked = side == Side::INGRESS || skb.mark() & settings.masquerade_mark == 0;
    let is_expected = side == Side::EGRESS && skb.note().is_expected();
    let ends = if !is_expected && settings.flags.contains(SettingsFlags::SIEVED) {
        sift(skb, family, l3)
    } else {
        Ends::ANY
    };
    if ends == Ends::FOREIGN && is_unmarked && skb.note().is_blank() {
        return Verdict::Next;
    }
    let Some(headers) = HEADERS.entry(&0) else { return Verdict::Next };
    *headers = Headers { ends, ..Headers::new(side, family, l3) };
    let verdict = dispatch(skb, side, headers, settings);
    hold::release();
    if side == Side::EGRESS && verdict == Verdict::Next {
        skb.clear_note();
    }
    verdict
}

#[inline(always)]
fn dispatch(skb: Skb, side: Side, headers: &mut Headers, settings: &Settings) -> Verdict {
    if !parse(skb, headers) {
        return Verdict::Next;
    }
    // With or without a flow: netfilter may have masqueraded the packet, and left the mark on it.
    // Under kube-proxy the mark is that one's.
    if side == Side::EGRESS
        && !device::is_inside()
        && skb.mark() & settings.masquerade_mark != 0
        && (!settings.is_observing() || skb.note().serial().is_some())
    {
        skb.set_mark(skb.mark() & !settings.masquerade_mark);
    }
    if rarely(headers.part == Part::Later) {
        fragment::translate(skb, headers)
    } else if rarely(headers.is_icmp()) {
        icmp::translate(skb, headers)
    } else if side == Side::INGRESS {
        ingress(skb, headers, settings)
    } else {
        egress(skb, headers, settings)
    }
}

#[inline(always)]
fn parse(skb: Skb, headers: &mut Headers) -> bool {
    headers.read_ip(&skb).is_some()
        && (headers.part == Part::Later
            || headers.is_icmp()
            || headers.read_transport(&skb).is_some())
}

/// Why a packet needs a backend picked.
enum Attempt {
    New,
    /// It is a SYN that its backend has not answered.
    Retry,
}

/// Picks a backend and translates the destination, or undoes a translated source.
#[inline(always)]
fn ingress(skb: Skb, headers: &Headers, settings: &Settings) -> Verdict {
    if let Some(verdict) = visit::arrive(skb, headers) {
        return verdict;
    }
    let mut found = current_flow(Side::INGRESS, headers, settings);
    let attempt = match &found {
        Some(Found { flow, direction: Direction::Request, now }) if headers.segment.opens() => {
            if flow.is_superseded_by(&headers.segment) || is_given_up(flow, *now) {
                Some(Attempt::New)
            } else {
                (settings.fails_over() && flow.is_unanswered()).then_some(Attempt::Retry)
            }
        }
        Some(_) => None,
        None => headers.may_open().then_some(Attempt::New),
    };
    if let Some(attempt) = attempt {
        cold_path();
        let outcome = match (attempt, found.map(|old| old.flow)) {
            (Attempt::Retry, Some(old)) => open::retrying(skb, &headers.tuple, settings, old),
            (_, None) if !headers.ends.may_be_to_frontend() => {
                open::passing(skb, &headers.tuple, settings)
            }
            (_, old) => open::arriving(skb, &headers.tuple, settings, old),
        };
        found = match outcome {
            Outcome::NotOurs => None,
            Outcome::Opened => match flows::find_again(&headers.tuple) {
                None => return refuse(Counter::Failed, &headers.tuple),
                opened => opened,
            },
            Outcome::Refused(reason) => {
                events::refused(reason, &headers.tuple);
                return match reason {
                    Counter::NoEndpoints => reject::reject(skb, headers),
                    _ => refuse(reason, &headers.tuple),
                };
            }
        };
    }
    let Some(mut found) = found else {
        // Its Service has gone since it was turned round.
        if skb.note() == Note::TURNED {
            return Verdict::Drop;
        }
        if headers.ends.may_be_to_frontend()
            && stray::could_be(headers)
            && !settings.is_observing()
            && stray::arrives(skb, &headers.tuple, settings)
        {
            return reject::reject(skb, headers);
        }
        return untranslated(skb, headers);
    };
    if rarely(headers.segment.opens()) && settings.fails_over() && found.flow.is_unanswered() {
        moves::note_handshake(found.flow, 0);
    }
    // The reset that `lbctl` has sent may have missed, so each end gets another for whatever it sends.
    let has_had_reset =
        found.flow.stack_only > found.flow.request.finished | found.flow.reply.finished;
    if rarely(has_had_reset) && stray::could_be(headers) && moves::is_evicted(found.flow) {
        return reject::reject(skb, headers);
    }
    if found.flow.protocol == Protocol::UDP {
        found.flow.count_turn(found.direction);
    }
    found.flow.past_xdp[found.direction as usize].leave(skb.gso_segments().max(1));
    if !life::follow(found.flow, found.direction, &headers.segment, found.now) {
        return refuse(Counter::FlowTableFull, &headers.tuple);
    }
    let has_shortcut = shortcut::is_open(skb, headers, &mut found);
    let Found { flow, direction, .. } = found;
    if has_shortcut {
        return shortcut::take(skb, headers, flow, direction);
    }
    shortcut::note_arrival(skb, headers, flow.leg(direction));
    note(Counter::StackPackets, &headers.tuple);
    // The egress hook has nothing to change in such a request, and can learn no more from it.
    let is_done = direction == Direction::Request && flow.masquerade == 0 && flow.has_source != 0;
    if is_done && flow.stack_only != 0 && headers.is_plain() && !device::is_inside() {
        skb.set_note(Note::FINISHED);
    } else {
        skb.set_note(Note::translated(flow.in_stack[direction as usize].enter()));
    }
    // Firewalls that were written for kube-proxy forward such requests by this mark.
    if direction == Direction::Request && flow.masquerade != 0 && !device::is_inside() {
        skb.set_mark(skb.mark() | settings.masquerade_mark);
    }
    translate(skb, headers, flow, direction, Exit::AHEAD)
}

/// Translates the source where that is needed, or undoes a translated destination.
#[inline(always)]
fn egress(skb: Skb, headers: &Headers, settings: &Settings) -> Verdict {
    if visit::leave(skb, headers) {
        return Verdict::Next;
    }
    if let Some(number) = skb.note().asks() {
        cold_path();
        passage::answer(skb, headers, number.into());
    }
    let mut found = current_flow(Side::EGRESS, headers, settings);
    if found.is_none() && !device::is_inside() {
        if skb.ingress_ifindex() == 0 {
            if turn::is_due(skb, headers, settings) {
                return turn::round(skb, headers);
            }
        } else if stray::has_come_out(skb, &headers.tuple) {
            return reject::reject(skb, headers);
        }
    }
    let may_clash =
        headers.ends.may_be_from_frontend() || settings.is_snat_port(headers.tuple.src_port);
    if found.is_none() && may_clash && headers.may_open() {
        cold_path();
        found = match open::leaving(skb, &headers.tuple, settings) {
            Outcome::NotOurs => None,
            Outcome::Opened => flows::find(&headers.tuple),
            Outcome::Refused(reason) => return refuse(reason, &headers.tuple),
        };
    }
    let Some(Found { flow, direction, now }) = found else { return untranslated(skb, headers) };
    if rarely(direction == Direction::Request && flow.has_source == 0) {
        if let Outcome::Refused(reason) = ports::settle_source(skb, flow) {
            events::refused_flow(reason, flow);
            flows::remove(flow);
            return refuse(reason, &headers.tuple);
        }
        events::of_flow(EventKind::LEFT, flow);
    }
    let serial = skb.note().serial();
    flow.in_stack[direction as usize].leave(serial);
    // A packet that has a number was followed on its way in.
    if serial.is_none() && !life::follow(flow, direction, &headers.segment, now) {
        return refuse(Counter::FlowTableFull, &headers.tuple);
    }
    let exit = exit::of(skb, Side::EGRESS, flow, direction);
    if exit == Exit::AHEAD
        && flow.stack_only | flow.turned == 0
        && shortcut::may_learn(headers, &flow.request, direction, settings)
    {
        let answers_from = flow.leg(direction.opposite()).arrives_on.into();
        if shortcut::learn(skb, headers, flow.leg(direction), answers_from, now) {
            flow.past_xdp[direction as usize].age();
        }
    }
    translate(skb, headers, flow, direction, exit)
}

/// The packet's flow. A UDP flow that has lost its backend ends with the client's next packet, or
/// else once what was already on its way has had time to arrive.
#[inline(always)]
fn current_flow(side: Side, headers: &Headers, settings: &Settings) -> Option<Found> {
    let Found { flow, direction, now } = flows::find_again(&headers.tuple)?;
    let is_request = side == Side::INGRESS && direction == Direction::Request;
    let may_move = is_request && flow.protocol == Protocol::UDP && flow.request.lease_until <= now;
    if flow.is_unchecked(settings.generation) && !is_still_served(flow, settings)
        || may_move && moves::must_move_udp(flow)
    {
        cold_path();
        if flow.stack_only == 0 {
            count(Counter::UdpHealed);
            // The answers that are on their way get half a second.
            flow.stack_only = 1;
            life::expire_at(flow, now, now + SECOND / 2);
        }
        if is_request {
            flows::remove(flow);
            return None;
        }
    }
    Some(Found { flow, direction, now })
}

global! {
    fn is_still_served[check_udp_flow](flow: &mut Flow, settings: &Settings) -> bool {
        // Read first: a change during the check must leave the flow due for another.
        let generation = settings.generation;
        let served = if settings.flags.contains(SettingsFlags::DRAINING) {
            service::member(flow.port, &flow.backend).is_some()
        } else {
            let frontend = service::find(&flow.frontend, flow.protocol, AddressFlags::NODE_PORTS_FROM_WIRE);
            frontend.is_some_and(|it| service::keeps(it, &flow.backend, flow.origin()))
        } || flow.port == PortId::NONE;
        if served {
            flow.generation = generation;
        }
        served
    }
}

global! {
    /// Whether a SYN on an established connection is to get another backend. Forged SYNs can make a
    /// connection look abandoned, but cannot take its backend out of the Service.
    fn is_given_up[check_abandoned_flow](flow: &Flow, now: u64) -> bool {
        if flow.port == PortId::NONE || !flow.is_abandoned(now) {
            return false;
        }
        let frontend = service::find(&flow.frontend, flow.protocol, AddressFlags::NODE_PORTS_FROM_WIRE);
        let is_served = frontend.is_some_and(|it| {
            service::has(it.local, &flow.backend) || service::has(it.cluster, &flow.backend)
        });
        if !is_served {
            count(Counter::FlowsAbandoned);
        }
        !is_served
    }
}

/// For a packet that has no flow at this hook.
#[inline(always)]
fn untranslated(skb: Skb, headers: &Headers) -> Verdict {
    if skb.note().serial().is_none() {
        let verdict = passage::follow(skb, headers);
        if verdict != Verdict::Next {
            return verdict;
        }
    } else if headers.may_open() {
        events::masqueraded(&headers.tuple);
    }
    not_ours(headers)
}

#[inline(always)]
fn not_ours(headers: &Headers) -> Verdict {
    if rarely(headers.part == Part::First) {
        fragment::forget(headers);
    }
    Verdict::Next
}

#[inline(always)]
fn translate(
    skb: Skb,
    headers: &Headers,
    flow: &mut Flow,
    direction: Direction,
    exit: Exit,
) -> Verdict {
    // On the backend's side of the stack, only a translated source needs anything done.
    let faces_backend = (headers.tuple.side == Side::INGRESS) == (direction == Direction::Reply);
    if faces_backend && flow.masquerade == 0 {
        return not_ours(headers);
    }
    // Calls that follow each other take less stack than calls within calls.
    if rarely(headers.part == Part::First) {
        fragment::follow(headers, flow, direction, exit);
    }
    if direction == meter::direction_at(headers.tuple.side) {
        meter::flow_bytes(flow, direction, headers.size());
    }
    if apply(skb, headers, flow, direction) {
        exit::take(skb, headers, exit)
    } else {
        refuse(Counter::Failed, &headers.tuple)
    }
}

global! {
    fn apply[translate_packet](skb: Skb, headers: &Headers, flow: &Flow, direction: Direction) -> bool {
        rewrite_any(&mut { skb }, headers, &flow.after(headers.tuple.side, direction)).is_some()
    }
}
