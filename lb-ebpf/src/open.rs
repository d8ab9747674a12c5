//! Opening flows: a backend for the client, and source ports that clash with nothing.

use core::ops::ControlFlow;

use lb_common::{
    AddressFlags, Backend, Client, Counter, Device, DeviceFlags, Direction, Endpoint, Flow, FlowId,
    FlowRef, FlowState, Frontend, Leg, Locality, Masquerade, PortId, Protocol, Route, SECOND,
    Settings, SettingsFlags, Side, Tuple,
};

use crate::{
    failover,
    flows::{self, Evict, Found},
    global::global,
    kernel::{self, OWN_NETNS, Receiver},
    maps::{self, ADDRESSES, BYSTANDERS, DEVICES, Table, count},
    meter,
    packet::{PACKET_HOST, Skb},
    service,
    trace::note,
};

/// With nine ports in ten taken, one flow in a thousand finds none.
const PORT_ATTEMPTS: u32 = 64;

/// As long as conntrack keeps a UDP stream.
const BYSTANDER_TIMEOUT: u64 = 120 * SECOND;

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
        Outcome::NotOurs => {
            let mut in_stack = *tuple;
            in_stack.side = Side::EGRESS;
            if !is_taken(&in_stack, Direction::Request) {
                return outcome;
            }
            let from_pod = DEVICES.entry(&skb.ifindex()).is_some_and(|device| is_pod(device));
            begin(draft, tuple, !from_pod);
            publish(skb, settings)
        }
        Outcome::Refused(_) => outcome,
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
        let (Some(frontend), Some(device), Some(draft)) = (frontend, DEVICES.entry(&skb.ifindex()), maps::draft()) else {
            return false;
        };
        let Ok(route) = service::admit(frontend, client(tuple, device, settings), &tuple.src, settings) else {
            return false;
        };
        let Some(backend) = failover::pick(frontend, route, failed) else { return false };
        begin(draft, tuple, !is_pod(device));
        assign(draft, frontend, route, backend);
        draft.failed_over = 1;
        true
    }
}

/// Decides on a leaving packet that has no flow. Only those from the node's own addresses matter:
/// its sockets', and those that the CNI has masqueraded.
#[inline(always)]
pub fn leaving(skb: Skb, tuple: &Tuple, settings: &Settings) -> Outcome {
    if ADDRESSES.entry(&tuple.src).is_none() {
        return Outcome::NotOurs;
    }
    let outcome = from_node(skb, tuple, settings);
    match (outcome, maps::draft()) {
        (Outcome::Opened, Some(draft)) => {
            begin(draft, tuple, false);
            draft.masquerade = 1;
            publish(skb, settings)
        }
        _ => outcome,
    }
}

global! {
    fn from_node[check_node_packet](skb: Skb, tuple: &Tuple, settings: &Settings) -> Outcome {
        // A socket hook can refuse but not drop, so it leaves those connections for this hook.
        if skb.ingress_ifindex() == 0
            && let Some(frontend) =
                service::find(&tuple.destination(), tuple.protocol, AddressFlags::NODE_PORTS)
            && let Err(reason) = service::admit(frontend, Client::Node, &tuple.src, settings)
            && reason != Counter::NoEndpoints
        {
            return Outcome::Refused(reason);
        }
        let reply = tuple.reversed(Side::INGRESS);
        if tuple.protocol == Protocol::UDP && is_frontend(&tuple.source(), tuple.protocol) {
            BYSTANDERS.put(&reply, &(kernel::now() + BYSTANDER_TIMEOUT));
        }
        if settings.is_snat_port(tuple.src_port) && is_taken(&reply, Direction::Reply) {
            Outcome::Opened
        } else {
            Outcome::NotOurs
        }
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
        let (Some(device), Some(draft)) = (DEVICES.entry(&skb.ifindex()), maps::draft()) else {
            return Outcome::NotOurs;
        };
        let overheard = skb.packet_type() != PACKET_HOST && !device.flags.contains(DeviceFlags::SHARED);
        if overheard || is_bystander(tuple) || service::is_served_by_node(skb.raw(), frontend, tuple) {
            return Outcome::NotOurs;
        }
        begin(draft, tuple, !is_pod(device));
        draft.generation = generation;
        match choose(draft, frontend, client(tuple, device, settings), settings) {
            Ok(()) => Outcome::Opened,
            Err(reason) => Outcome::Refused(reason),
        }
    }
}

/// Whether this is the answer to UDP that happened to leave from a frontend's address and port.
#[inline(always)]
fn is_bystander(tuple: &Tuple) -> bool {
    tuple.protocol == Protocol::UDP
        && BYSTANDERS.entry(&{ *tuple }).is_some_and(|until| *until > kernel::now())
}

#[inline(always)]
fn client(tuple: &Tuple, device: &Device, settings: &Settings) -> Client {
    let detects =
        if tuple.src.is_v4() { SettingsFlags::DETECTS_V4 } else { SettingsFlags::DETECTS_V6 };
    if !settings.flags.contains(detects) {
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
    draft.masquerade = u8::from(match route.masquerade {
        Masquerade::Never => hairpin,
        Masquerade::IfRemote => hairpin || backend.locality != Locality::SAME_NODE,
        Masquerade::Always => true,
    });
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
    if let Some(device) = DEVICES.entry(&skb.ifindex())
        && flow.port != PortId::NONE
        && device.peer_netns >= 0
        && kernel::receiver(
            skb.raw(),
            &flow.before(Side::EGRESS, Direction::Reply),
            device.peer_netns,
        ) == Receiver::Connected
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
        let Some(device) = DEVICES.entry(&skb.ifindex()) else { return false };
        let of_device = if flow.backend.addr.is_v4() { &device.snat_v4 } else { &device.snat_v6 };
        flow.source.addr = if flow.port == PortId::NONE { flow.client.addr } else { *of_device };
        if flow.source.addr.is_unspecified() {
            return false;
        }
        kernel::repeat(PORT_ATTEMPTS, |attempt| {
            let source = Endpoint::new(flow.source.addr, settings.snat_port(flow.id.seed(), attempt));
            let reply = Tuple::new(&flow.backend, &source, flow.protocol, Side::INGRESS);
            if is_frontend(&source, flow.protocol)
                || kernel::receiver(skb.raw(), &reply, OWN_NETNS) != Receiver::Nobody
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
