//! Begins a connection's entry, and picks its backend. The table does the rest, and all refusing.

use lb_common::{
    AddressFlags, Backend, Chooser, Counter, DeviceFlags, Entry, EventKind, FrontendKind, Locality,
    Origin, Place, Protocol, Role, ServiceId,
};

use super::{attribution, cache, events, load, peer, work::Work};
use crate::{
    packet::{
        log::note,
        skb::{PACKET_HOST, Skb},
    },
    pick::{
        failover::{self, Cause},
        outliers::{self, Caller},
        service,
    },
    sys::{
        global::global,
        layout::rarely,
        maps::{self, count},
    },
};

/// An entry's client, for outlier detection.
#[inline(always)]
pub fn caller(entry: &Entry) -> Caller {
    if entry.role != Role::CLIENT {
        return Caller::node(entry.key.protocol);
    }
    let origin = if entry.is_local_client == 0 { Origin::OUTSIDE } else { Origin::POD };
    let (addr, link, protocol) = (entry.key.src, entry.arrives_on, entry.key.protocol);
    Caller { addr, link, origin, protocol, trusts_others: true }
}

global!(
    /// Makes an entry that of a connection which begins with the packet at hand.
    pub fn begin_entry(work: &Work, entry: &mut Entry) {
        cache::reset(entry);
        (entry.opened_at, entry.epoch) = (work.now, work.epoch);
        (entry.is_new, entry.is_whole) = (1, 1);
    }
);

/// For a connection's first packet, as it arrives.
#[inline(always)]
pub fn open(skb: Skb, work: &mut Work, entry: &mut Entry) {
    begin_entry(work, entry);
    let device = maps::device(skb.ifindex());
    (entry.role, entry.arrives_on) = (Role::CLIENT, skb.ifindex());
    entry.is_local_client = device.contains(DeviceFlags::POD).into();
    if skb.packet_type() != PACKET_HOST && !device.contains(DeviceFlags::SHARED) {
        // It is for another host on the same wire.
        entry.is_attributed = 1;
        return;
    }
    if entry.is_local_client == 0 {
        peer::note_inbound(entry);
    }
    if !attribution::find_frontend(work, entry) {
        attribution::attribute(work, entry);
    } else if admit(work, entry, device.bits().into()) {
        let Work { choice, frontend, .. } = work;
        if failover::choose(choice, frontend) {
            failover::avoid_ejected(choice, frontend);
            assign(work, entry);
        }
    }
}

#[inline(always)]
fn prepare_choice(work: &mut Work, entry: &Entry, device: DeviceFlags) {
    (work.choice.caller, work.choice.draw.source) = (caller(entry), entry.key.src);
    work.choice.client = service::client(&entry.key.src, device);
}

global!(
    /// Returns whether a backend is to be picked for the frontend in `work`.
    fn admit(work: &mut Work, entry: &mut Entry, device: u64) -> bool {
        entry.service = work.frontend.service;
        if maps::settings().is_none_or(|it| it.is_observing()) {
            events::tell(work, entry, EventKind::HANDED, 0);
            return false;
        }
        prepare_choice(work, entry, DeviceFlags::from_bits_retain(device as u32));
        let (frontend, source) = (&work.frontend, &entry.key.src);
        let is_barred =
            frontend.kind == FrontendKind::NODE_PORT && !service::may_reach_node_ports(source);
        let refusal = is_barred
            .then_some(Counter::SourceDenied)
            .or_else(|| service::refusal(frontend, work.choice.client, source));
        if let Some(reason) = refusal {
            events::tell(work, entry, EventKind::REFUSED, reason as u8);
            (entry.role, entry.service) = (Role::UNKNOWN, ServiceId::NONE);
        }
        refusal.is_none()
    }
);

/// Counting knows the zones of more endpoints than selection does.
#[inline(always)]
fn place_of(backend: &Backend, protocol: Protocol) -> Place {
    if rarely(backend.locality == Locality::UNKNOWN) {
        return service::target(&backend.endpoint, protocol)
            .map_or(Place::default(), |it| it.place);
    }
    Place::new(backend.locality, backend.domain)
}

global!(
    /// Gives an entry the backend that has been chosen.
    fn assign(work: &mut Work, entry: &mut Entry) {
        let backend = &work.choice.backend;
        (entry.tag, entry.domain) = (backend.tag, backend.domain);
        // A node-local cache holds its ClusterIP, and keeps the traffic by exempting it from conntrack.
        if work.frontend.kind == FrontendKind::CLUSTER_IP
            && service::own(&entry.key.dst).is_some_and(|it| it != AddressFlags::IPVS)
        {
            return;
        }
        (entry.translated.dst, entry.translated.dst_port) =
            (backend.endpoint.addr, backend.endpoint.port);
        (entry.place, entry.is_dnat) = (place_of(backend, entry.key.protocol), 1);
        count(Counter::FlowsOpened);
        attribution::settle(work, entry);
        let kind =
            if entry.has_failed_over == 0 { EventKind::OPENED } else { EventKind::FAILED_OVER };
        events::tell(work, entry, kind, Chooser::ZONELB.0);
    }
);

global!(
    fn prepare_failover(skb: Skb, work: &mut Work, entry: &Entry) {
        prepare_choice(work, entry, maps::device(skb.ifindex()));
        let choice = &mut work.choice;
        (choice.backend.endpoint, choice.backend.domain) = (entry.backend(), entry.domain);
        choice.cause = if entry.has_failed_over == 0 { Cause::Silent } else { Cause::SilentToo };
    }
);

/// For a SYN that is sent again, as its backend has not answered. Returns whether it has another.
#[inline(always)]
pub fn fail_over(skb: Skb, work: &mut Work, entry: &mut Entry) -> bool {
    if !attribution::find_frontend(work, entry) {
        return false;
    }
    prepare_failover(skb, work, entry);
    let Work { choice, frontend, .. } = work;
    outliers::note_timeout(&choice.caller, &choice.backend.endpoint, entry.opened_at);
    if !failover::choose_another(choice, frontend) {
        return false;
    }
    note(Counter::Failovers, &entry.key);
    events::tell(work, entry, EventKind::GIVEN_UP, 0);
    load::note_closing(entry);
    (entry.has_failed_over, entry.is_new, entry.opened_at) = (1, 1, work.now);
    (entry.is_tracked, entry.review_at, entry.progress.has_left) = (0, 0, 0);
    assign(work, entry);
    true
}
