//! Opening flows: a backend for the client, and source ports that clash with nothing.

use core::ops::ControlFlow;

use lb_common::{
    AddressFlags, Backend, Client, Counter, Device, DeviceFlags, Direction, Endpoint, Flow, FlowId,
    FlowRef, FlowState, Frontend, FrontendKind, Leg, Masquerade, PortId, Protocol, Route, Settings,
    SettingsFlags, Side, Tuple,
};

use crate::{
    bystander, device, failover,
    flows::{self, Evict, Found},
    global::global,
    kernel::{self, Receiver},
    maps::{self, count},
    meter,
    packet::{Note, Skb},
    service, socket, source,
    trace::note,
};

/// With nine ports in ten taken, one flow in a thousand finds none.
const PORT_ATTEMPTS: u32 = 64;

/// What became of a packet that may begin a flow.
#[derive(Clone, Copy)]
pub enum Outcome {
    NotOurs,
    /// The flow is in the table.
    Opened,
    Refused(Counter),
}

/// Decides on an arriving packet that has no flow, or whose flow is over.
#[inline(always)]
pub fn arriving(skb: Skb, tuple: &Tuple, settings: &Settings, old: Option<&mut Flow>) -> Outcome {
    let outcome = draft_for(skb, tuple, settings);
    let Some(draft) = maps::draft() else { return Outcome::NotOurs };
    if let Some(old) = old {
        if matches!(outcome, Outcome::Opened) && reopen(old, draft) {
            return outcome;
        }
        flows::remove(old);
    }
    match outcome {
        Outcome::Opened => publish(skb, settings),
        Outcome::NotOurs if draft_remapped(skb, tuple) => publish(skb, settings),
        Outcome::NotOurs | Outcome::Refused(_) => outcome,
    }
}

global! {
    /// Drafts a flow for other traffic that would look like one of ours inside the stack.
    fn draft_remapped[draft_remapped_flow](skb: Skb, tuple: &Tuple) -> bool {
        let mut in_stack = *tuple;
        in_stack.side = Side::EGRESS;
        if skb.note() == Note::TRANSLATED || !is_taken(&in_stack, Direction::Request) {
            return false;
        }
        let Some(draft) = maps::draft() else { return false };
        begin(draft, tuple, !device::of(skb).is_some_and(is_pod));
        true
    }
}

/// Decides on a SYN that is sent again, as the backend of `failed` has not answered it.
#[inline(always)]
pub fn retrying(skb: Skb, tuple: &Tuple, settings: &Settings, failed: &Flow) -> Outcome {
    if !draft_elsewhere(skb, tuple, settings, failed) {
        return Outcome::Opened;
    }
    flows::remove(failed);
    note(Counter::Failovers, tuple);
    publish(skb, settings)
}

global! {
    /// Drafts the same connection to another backend, if there is one.
    fn draft_elsewhere[draft_failover](skb: Skb, tuple: &Tuple, settings: &Settings, failed: &Flow) -> bool {
        let frontend = service::find(&failed.frontend, tuple.protocol, AddressFlags::NODE_PORTS_FROM_WIRE);
        let (Some(frontend), Some(device), Some(draft)) = (frontend, device::of(skb), maps::draft()) else {
            return false;
        };
        let Ok(route) = service::admit(frontend, client(skb, tuple, device, settings), &tuple.src, settings) else {
            return false;
        };
        let Some(backend) = failover::pick(frontend, route, failed) else { return false };
        begin(draft, tuple, failed.id.is_outside());
        draft.turned = failed.turned;
        assign(draft, frontend, route, backend);
        draft.failed_over = 1;
        true
    }
}

/// Decides on a leaving packet that has no flow.
#[inline(always)]
pub fn leaving(skb: Skb, tuple: &Tuple, settings: &Settings) -> Outcome {
    match (needs_another_port(skb, tuple, settings), maps::draft()) {
        (true, Some(draft)) => {
            begin(draft, tuple, false);
            draft.masquerade = 1;
            publish(skb, settings)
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
            && (is_from_frontend && socket::has_translated(skb, tuple)
                || is_taken(&tuple.reversed(Side::INGRESS), Direction::Reply))
    }
}

#[inline(always)]
fn is_frontend(target: &Endpoint, protocol: Protocol) -> bool {
    service::find(target, protocol, AddressFlags::NODE_PORTS_FROM_WIRE).is_some()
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
        (draft.generation, draft.turned) = (generation, turned.into());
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
    let random = u64::from(kernel::random()) << 32 | u64::from(kernel::random());
    *draft = Flow::default();
    draft.id = FlowId::new(random, outside);
    draft.opened_at = kernel::now();
    draft.expires_at = draft.opened_at + FlowState::Opening.timeout(tuple.protocol);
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
    (old.reset, old.stack_only) = (0, 0);
    (old.port, old.locality, old.opened_at) = (draft.port, draft.locality, draft.opened_at);
    (old.service, old.domain, old.failed_over) = (draft.service, draft.domain, 0);
    count(Counter::FlowsOpened);
    meter::connection(old.service, old.locality);
    true
}

#[inline(always)]
const fn eviction(attempt: u32) -> Evict {
    // The backend may still have a closed flow in TIME_WAIT, so a free port is better.
    if attempt < PORT_ATTEMPTS / 2 { Evict::Expired } else { Evict::Closed }
}

global! {
    /// Puts the draft into the table. The client's own tuple goes in last: if another CPU wins it,
    /// nothing of ours has been used yet.
    fn publish[publish_flow](skb: Skb, settings: &Settings) -> Outcome {
        let Some(draft) = maps::draft() else { return Outcome::Refused(Counter::Failed) };
        let id = draft.id;
        if !flows::table(id).add(&id, draft) {
            let full = if id.is_outside() { Counter::OutsideTableFull } else { Counter::FlowTableFull };
            return Outcome::Refused(full);
        }
        let Some(flow) = flows::record(id) else { return Outcome::Refused(Counter::Failed) };
        let mut claimed = false;
        kernel::repeat(PORT_ATTEMPTS, |attempt| {
            if attempt > 0 {
                flow.stack_port = settings.snat_port(flow.id.seed(), attempt);
            }
            claimed = claim_stack_tuples(skb, flow, eviction(attempt));
            if claimed { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if !claimed {
            flows::remove(flow);
            return Outcome::Refused(Counter::PortsExhausted);
        }
        if !claim(flow, Side::INGRESS, Direction::Request, Evict::Expired) {
            flows::remove(flow);
            return Outcome::Opened;
        }
        if flow.port != PortId::NONE {
            count(Counter::FlowsOpened);
            meter::connection(flow.service, flow.locality);
        }
        if flow.port == PortId::NONE || flow.stack_port != flow.client.port {
            count(Counter::PortsRemapped);
        }
        Outcome::Opened
    }
}

#[inline(always)]
fn claim(flow: &Flow, side: Side, direction: Direction, evict: Evict) -> bool {
    flows::claim(&flow.before(side, direction), FlowRef::new(flow.id, direction), evict)
}

/// Claims the tuples that the flow has inside the stack, where conntrack would merge two alike.
#[inline(always)]
fn claim_stack_tuples(skb: Skb, flow: &Flow, evict: Evict) -> bool {
    // We keep no record of a pod's direct connections to the backend, but its socket table does.
    if let Some(netns) = device::of(skb).and_then(device::pod_netns)
        && flow.port != PortId::NONE
        && kernel::receiver(skb.raw(), &flow.before(Side::EGRESS, Direction::Reply), netns)
            == Receiver::Connected
    {
        return false;
    }
    if !claim(flow, Side::EGRESS, Direction::Reply, evict) {
        return false;
    }
    let claimed = claim(flow, Side::EGRESS, Direction::Request, evict);
    if !claimed {
        flows::release(flow, Side::EGRESS, Direction::Reply);
    }
    claimed
}

global! {
    /// Settles the source that the backend sees, now that the stack has chosen a device.
    pub fn settle_source[settle_flow_source](skb: Skb, flow: &mut Flow, settings: &Settings) -> bool {
        if flow.masquerade == 0 {
            flow.source = flow.stack_client();
            // Replies need nothing done at ingress, so without this tuple they only miss the shortcut.
            claim(flow, Side::INGRESS, Direction::Reply, Evict::Closed);
            flow.has_source = 1;
            return true;
        }
        let Some(node_netns) = device::of(skb).map(device::node_netns) else { return false };
        if flow.port == PortId::NONE || flow.keeps_address != 0 {
            flow.source.addr = flow.client.addr;
        } else {
            source::choose(skb, flow);
        }
        if flow.source.addr.is_unspecified() {
            return false;
        }
        kernel::repeat(PORT_ATTEMPTS, |attempt| {
            let source = Endpoint::new(flow.source.addr, settings.snat_port(flow.id.seed(), attempt));
            let reply = Tuple::new(&flow.backend, &source, flow.protocol, Side::INGRESS);
            if is_frontend(&source, flow.protocol)
                || kernel::receiver(skb.raw(), &reply, node_netns) != Receiver::Nobody
                || !flows::claim(&reply, FlowRef::new(flow.id, Direction::Reply), eviction(attempt))
            {
                return ControlFlow::Continue(());
            }
            flow.source.port = reply.dst_port;
            flow.has_source = 1;
            ControlFlow::Break(())
        });
        flow.has_source != 0
    }
}
