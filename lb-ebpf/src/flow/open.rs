//! Opening flows: whether a packet gets one, and with which backend.

use lb_common::{
    AddressFlags, Backend, Client, Counter, Device, DeviceFlags, Direction, EventKind, Flow,
    FlowId, FlowState, Frontend, FrontendKind, Leg, Masquerade, PortId, Protocol, Route, Settings,
    SettingsFlags, Side, Tuple, Volume, Worth,
};

use super::{
    events,
    flows::{self, Claim, Found},
    meter, moves,
    outcome::Outcome,
    ports, room, sockets,
};
use crate::{
    packet::{
        device,
        skb::{Note, Skb},
        trace::note,
    },
    pick::{
        bystander, dark,
        failover::{Cause, Choice},
        service,
    },
    sys::{
        global::global,
        kernel,
        maps::{self, count},
    },
};

/// Decides on an arriving packet that has no flow, or whose flow is over.
#[inline(always)]
pub fn arriving(skb: Skb, tuple: &Tuple, settings: &Settings, old: Option<&mut Flow>) -> Outcome {
    let outcome = draft_for(skb, tuple, settings);
    let Some(draft) = maps::draft() else { return Outcome::NotOurs };
    if matches!(outcome, Outcome::Opened)
        && settings.fails_over()
        && is_skipped(skb, draft)
        && redraft(skb, tuple, settings, draft, 0)
    {
        count(Counter::Skips);
    }
    if let Some(old) = old {
        if matches!(outcome, Outcome::Opened) && reopen(old, draft) {
            return outcome;
        }
        flows::remove(old);
    }
    match outcome {
        Outcome::Opened => publish(skb, Side::INGRESS, settings),
        Outcome::NotOurs => passing(skb, tuple, settings),
        Outcome::Refused(_) => outcome,
    }
}

/// Decides on an arriving packet that has no flow, and is not for a frontend.
#[inline(always)]
pub fn passing(skb: Skb, tuple: &Tuple, settings: &Settings) -> Outcome {
    if draft_remapped(skb, tuple) {
        publish(skb, Side::INGRESS, settings)
    } else {
        Outcome::NotOurs
    }
}

global! {
    /// Drafts a flow for other traffic that would look like one of ours inside the stack.
    fn draft_remapped[draft_remapped_flow](skb: Skb, tuple: &Tuple) -> bool {
        let mut in_stack = *tuple;
        in_stack.side = Side::EGRESS;
        if skb.note().serial().is_some() || !is_taken(&in_stack, Direction::Request) {
            return false;
        }
        let Some(draft) = maps::draft() else { return false };
        begin(draft, tuple, !device::of(skb).is_some_and(is_pod));
        true
    }
}

/// Decides on a SYN that is sent again, as the backend of `failed` has not answered it.
#[inline(always)]
pub fn retrying(skb: Skb, tuple: &Tuple, settings: &Settings, failed: &mut Flow) -> Outcome {
    let Some(draft) = maps::draft() else { return Outcome::Opened };
    draft_again(tuple, failed, draft);
    if !redraft(skb, tuple, settings, draft, 1 + u64::from(failed.failed_over)) {
        return Outcome::Opened;
    }
    flows::remove(failed);
    note(Counter::Failovers, tuple);
    publish(skb, Side::INGRESS, settings)
}

global! {
    fn is_skipped[check_drafted_backend](skb: Skb, draft: &mut Flow) -> bool {
        draft.request.arrives_on = if device::is_inside() { 0 } else { skb.ifindex() };
        draft.protocol != Protocol::SCTP && dark::is_skipped(&moves::caller(draft), &draft.backend)
    }
}

global! {
    /// Drafts the same connection again, to the backend that has not answered it.
    fn draft_again[draft_retry](tuple: &Tuple, failed: &Flow, draft: &mut Flow) -> () {
        dark::unanswered(&moves::caller(failed), &failed.backend, failed.opened_at);
        begin(draft, tuple, failed.id.is_outside());
        (draft.turned, draft.failed_over) = (failed.turned, 1);
        (draft.backend, draft.domain) = (failed.backend, failed.domain);
    }
}

global! {
    /// Gives the draft another backend, if there is one. So many have left this connection unanswered.
    fn redraft[draft_failover](skb: Skb, tuple: &Tuple, settings: &Settings, draft: &mut Flow, silent: u64) -> bool {
        let frontend = service::find(&draft.frontend, tuple.protocol, AddressFlags::NODE_PORTS_FROM_WIRE);
        let (Some(frontend), Some(device)) = (frontend, device::of(skb)) else { return false };
        let Ok(route) = service::admit(frontend, client(skb, tuple, device, settings), &tuple.src, settings) else {
            return false;
        };
        let cause = match silent {
            0 => Cause::Skipped,
            1 => Cause::Silent,
            _ => Cause::SilentToo,
        };
        let mut choice = Choice::new(moves::caller(draft), draft.backend, draft.domain, cause);
        choice.pick(frontend, route, &tuple.src).map(|backend| assign(draft, frontend, route, backend)).is_some()
    }
}

/// Decides on a leaving packet that has no flow.
#[inline(always)]
pub fn leaving(skb: Skb, tuple: &Tuple, settings: &Settings) -> Outcome {
    match (needs_another_port(skb, tuple, settings), maps::draft()) {
        (true, Some(draft)) => {
            begin(draft, tuple, false);
            draft.masquerade = 1;
            publish(skb, Side::EGRESS, settings)
        }
        _ => Outcome::NotOurs,
    }
}

global! {
    /// Only packets from the node's own addresses can: its sockets', and those that the CNI has
    /// masqueraded.
    fn needs_another_port[check_leaving_packet](skb: Skb, tuple: &Tuple, settings: &Settings) -> bool {
        let is_from_frontend = tuple.protocol == Protocol::UDP && bystander::expect_answer(tuple);
        if device::is_inside() || !(is_from_frontend || settings.is_snat_port(tuple.src_port)) {
            return false;
        }
        // Every node would take the answer to a frontend's port for a request. kube-proxy's
        // masquerading hides that port too.
        service::own(&tuple.src).is_some()
            && (is_from_frontend && sockets::has_translated(skb, tuple)
                || is_taken(&tuple.reversed(Side::INGRESS), Direction::Reply))
    }
}

#[inline(always)]
const fn is_pod(device: &Device) -> bool {
    device.flags.contains(DeviceFlags::POD)
}

/// Whether other traffic would be mistaken for a live flow. A closed one makes way.
#[inline(always)]
fn is_taken(tuple: &Tuple, direction: Direction) -> bool {
    match flows::find(tuple) {
        Some(Found { flow, .. }) if flow.state() == FlowState::Closed => {
            flows::remove(flow);
            false
        }
        Some(found) => found.direction == direction,
        None => false,
    }
}

global! {
    /// If the packet is for a frontend that takes it, drafts its flow.
    fn draft_for[draft_flow](skb: Skb, tuple: &Tuple, settings: &Settings) -> Outcome {
        // Read first: a change from here on must leave the flow due for a check.
        let generation = settings.generation;
        let open_for = AddressFlags::NODE_PORTS_FROM_WIRE;
        if settings.is_observing() {
            return Outcome::NotOurs;
        }
        let Some(frontend) = service::find(&tuple.destination(), tuple.protocol, open_for) else {
            return Outcome::NotOurs;
        };
        let (Some(device), Some(draft)) = (device::of(skb), maps::draft()) else {
            return Outcome::NotOurs;
        };
        if device::overhears(skb, device)
            || bystander::is_answer(tuple)
            || service::is_served_by_node(skb.raw(), frontend, tuple, device::node_netns(device))
        {
            return Outcome::NotOurs;
        }
        if frontend.kind == FrontendKind::NODE_PORT && !service::may_reach_node_ports(&tuple.src) {
            return Outcome::Refused(Counter::SourceDenied);
        }
        let turned = skb.note() == Note::TURNED;
        begin(draft, tuple, !(turned || is_pod(device)));
        draft.turned = turned.into();
        if tuple.protocol == Protocol::UDP {
            draft.generation = generation;
        }
        match choose(draft, frontend, client(skb, tuple, device, settings), settings) {
            Ok(()) => Outcome::Opened,
            Err(reason) => Outcome::Refused(reason),
        }
    }
}

#[inline(always)]
fn client(skb: Skb, tuple: &Tuple, device: &Device, settings: &Settings) -> Client {
    let detects =
        if tuple.src.is_v4() { SettingsFlags::DETECTS_V4 } else { SettingsFlags::DETECTS_V6 };
    if skb.note() == Note::TURNED && service::own(&tuple.src).is_some() {
        Client::Node
    } else if !settings.flags.contains(detects) {
        Client::Unknown
    } else if device.flags.contains(DeviceFlags::DETECTED)
        || service::in_range(PortId::NONE, &tuple.src)
    {
        Client::Pod
    } else {
        Client::Outside
    }
}

#[inline(always)]
fn choose(
    draft: &mut Flow,
    frontend: &Frontend,
    client: Client,
    settings: &Settings,
) -> Result<(), Counter> {
    let route = service::admit(frontend, client, &draft.client.addr, settings)?;
    let backend = service::pick(frontend, route, &draft.client.addr).ok_or(Counter::Failed)?;
    assign(draft, frontend, route, backend);
    Ok(())
}

#[inline(always)]
fn assign(draft: &mut Flow, frontend: &Frontend, route: Route, backend: &Backend) {
    (draft.port, draft.service) = (frontend.port, frontend.service);
    draft.domain = backend.domain;
    draft.backend = backend.endpoint;
    draft.locality = backend.locality;
    let hairpin = draft.backend.addr == draft.client.addr;
    let hides_client = hairpin || route.masquerade != Masquerade::Never;
    draft.masquerade = draft.turned | u8::from(hides_client);
    draft.keeps_address = draft.turned & u8::from(!hides_client);
}

/// Starts the draft of a flow that changes nothing.
#[inline(never)]
fn begin(draft: &mut Flow, tuple: &Tuple, outside: bool) {
    *draft = Flow::default();
    draft.id = FlowId::new(0, outside);
    // In a small table, a flood's flows all open within one tick of the coarse clock.
    draft.opened_at = kernel::precise_now();
    draft.expires_at = draft.opened_at + FlowState::Opening.timeout(tuple.protocol);
    draft.hear(draft.opened_at);
    draft.client = tuple.source();
    draft.frontend = tuple.destination();
    draft.backend = tuple.destination();
    draft.stack_port = tuple.src_port;
    draft.protocol = tuple.protocol;
}

/// Reuses the old flow's record and tuples, if the new one would have the same.
#[inline(always)]
fn reopen(old: &mut Flow, draft: &Flow) -> bool {
    if old.backend != draft.backend || old.masquerade | draft.masquerade != 0 {
        return false;
    }
    (old.request, old.reply) = (Leg::default(), Leg::default());
    (old.reset, old.stack_only, old.streak) = (0, 0, 0);
    (old.port, old.locality, old.opened_at) = (draft.port, draft.locality, draft.opened_at);
    (old.service, old.domain, old.failed_over) = (draft.service, draft.domain, 0);
    *old.volume() = Volume::default();
    announce(old);
    true
}

global! {
    fn announce[announce_flow](flow: &Flow) -> () {
        count(Counter::FlowsOpened);
        meter::open(&flow.account(), 1);
        events::of_flow(if flow.failed_over == 0 { EventKind::OPENED } else { EventKind::FAILED_OVER }, flow);
    }
}

/// Puts the draft into the table. Two calls, one after the other, take less stack than one.
#[inline(always)]
fn publish(skb: Skb, side: Side, settings: &Settings) -> Outcome {
    let is_on_link = side == Side::INGRESS && !device::is_inside();
    match room::place(if is_on_link { skb.ifindex() } else { 0 }) {
        Outcome::Opened => index(skb, settings),
        refused => refused,
    }
}

global! {
    /// Makes the placed draft's tuples point at it. The client's own goes in last: if another CPU
    /// wins it, nothing of ours has been used yet.
    fn index[index_flow](skb: Skb, settings: &Settings) -> Outcome {
        let Some(flow) = maps::draft().and_then(|draft| flows::record(draft.id)) else {
            return Outcome::Refused(Counter::Failed);
        };
        if flow.masquerade != 0 {
            ports::draw(flow, settings);
        }
        let mut outcome = ports::claim_stack_tuples(skb, flow);
        let mut claim = Claim::Lost;
        if matches!(outcome, Outcome::Opened) {
            claim = ports::claim(flow, Side::INGRESS, Direction::Request, Worth::RestingPort);
        }
        if claim == Claim::NoMemory {
            outcome = ports::outcome(claim);
        }
        if claim != Claim::Won {
            flows::remove(flow);
            return outcome;
        }
        if flow.port != PortId::NONE {
            announce(flow);
        }
        if flow.port == PortId::NONE || flow.stack_port != flow.client.port {
            count(Counter::PortsRemapped);
        }
        outcome
    }
}
