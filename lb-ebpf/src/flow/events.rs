//! Tells `lbctl trace` of the steps in connections' lives. No other packet asks whether it runs.

use aya_ebpf::{
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};
use lb_common::{
    AddressFlags, Counter, Endpoint, Event, EventKind, Flow, Locality, ServiceId, Tracer, Tuple,
};

use crate::{
    pick::service,
    sys::{atomic, global::global, kernel, layout::rarely, maps::Table},
};

const RING: u32 = 64 << 10;

#[map(name = "tracers")]
static TRACERS: Array<Tracer> = Array::with_max_entries(Tracer::PLACES, 0);
/// How many events have found each tracer's ring full.
#[map(name = "events_lost")]
static LOST: Array<u32> = Array::with_max_entries(Tracer::PLACES, 0);
#[map(name = "events0")]
static RING0: RingBuf = RingBuf::with_byte_size(RING, 0);
#[map(name = "events1")]
static RING1: RingBuf = RingBuf::with_byte_size(RING, 0);
#[map(name = "events2")]
static RING2: RingBuf = RingBuf::with_byte_size(RING, 0);
#[map(name = "events3")]
static RING3: RingBuf = RingBuf::with_byte_size(RING, 0);
#[map(name = "event")]
static DRAFT: PerCpuArray<Event> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn tracer(place: u32) -> Option<&'static mut Tracer> {
    TRACERS.entry(&place).filter(|it| it.until != 0 && it.until > kernel::now())
}

/// One that has been killed still counts here, and costs a call for each event.
#[inline(always)]
pub fn is_traced() -> bool {
    let until = |place: u32| TRACERS.entry(&place).map_or(0, |it| it.until);
    rarely(until(0) | until(1) | until(2) | until(3) != 0)
}

#[inline(always)]
fn offer(event: &Event, place: u32, ring: &RingBuf) {
    if tracer(place).is_some_and(|it| it.wants(event))
        && ring.output::<Event>(event, 0).is_err()
        && let Some(lost) = LOST.entry(&place)
    {
        atomic::add(lost, 1);
    }
}

global! {
    fn send[send_event]() -> () {
        if let Some(event) = DRAFT.entry(&0) {
            offer(event, 0, &RING0);
            offer(event, 1, &RING1);
            offer(event, 2, &RING2);
            offer(event, 3, &RING3);
        }
    }
}

/// If anybody is listening, has `describe` complete an event about the connection with this tuple.
#[inline(always)]
pub fn tell(kind: EventKind, request: &Tuple, describe: impl FnOnce(&mut Event)) {
    if is_traced()
        && let Some(event) = DRAFT.entry(&0)
    {
        (event.client, event.frontend) = (request.source(), request.destination());
        (event.kind, event.detail, event.protocol) = (kind, 0, request.protocol);
        (event.service, event.backend, event.locality) =
            (ServiceId::NONE, Endpoint::default(), Locality::UNKNOWN);
        describe(event);
        send();
    }
}

#[inline(always)]
pub fn of_flow(kind: EventKind, flow: &Flow) {
    if is_traced() {
        tell_of_flow(kind.0.into(), flow.reset.into(), flow);
    }
}

#[inline(always)]
pub fn refused_flow(reason: Counter, flow: &Flow) {
    tell_of_flow(EventKind::REFUSED.0.into(), reason as u64, flow);
}

global! {
    fn tell_of_flow[trace_flow](kind: u64, detail: u64, flow: &Flow) -> () {
        if flow.service != ServiceId::NONE && is_traced() && let Some(event) = DRAFT.entry(&0) {
            (event.client, event.frontend, event.backend) = (flow.client, flow.frontend, flow.backend);
            (event.kind, event.detail, event.protocol) = (EventKind(kind as u8), detail as u8, flow.protocol);
            (event.service, event.locality) = (flow.service, flow.locality);
            send();
        }
    }
}

#[inline(always)]
pub fn refused(reason: Counter, request: &Tuple) {
    tell_of_refusal(reason as u64, request);
}

global! {
    fn tell_of_refusal[trace_refusal](reason: u64, request: &Tuple) -> () {
        tell(EventKind::REFUSED, request, |event| {
            let frontend = service::find(&event.frontend, request.protocol, AddressFlags::NODE_PORTS);
            (event.service, event.detail) = (frontend.map_or(ServiceId::NONE, |it| it.service), reason as u8);
        });
    }
}

global! {
    /// A request that we translated has come out with another source.
    pub fn masqueraded[trace_masqueraded](request: &Tuple) -> () {
        tell(EventKind::LEFT, request, |event| event.backend = event.frontend);
    }
}
