//! Which untranslated connections get a record, and what each is counted under.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use lb_common::{
    AddressFlags, Chooser, DeviceFlags, Direction, Endpoint, EventKind, Passage, Place, Protocol,
    Role, ServiceId, SettingsFlags, Side, TcpFlags, Tuple,
};

use super::{events, meter, sockets};
use crate::{
    packet::{device, parse::Headers, skb::Skb},
    pick::service,
    sys::{
        global::global,
        maps::{self, Table},
    },
};

/// What there is no room for on the stack.
pub struct Work {
    pub key: Tuple,
    /// The tuple of the requests.
    pub request: Tuple,
    pub backend: Endpoint,
    /// What a socket of the node has addressed.
    named: Endpoint,
    pub draft: Passage,
}

#[map(name = "passage")]
static WORK: PerCpuArray<Work> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn work() -> Option<&'static mut Work> {
    WORK.entry(&0)
}

/// Whether a packet is the node's own.
#[inline(always)]
pub fn is_own(skb: Skb, side: Side) -> bool {
    side == Side::EGRESS && !device::is_inside() && skb.ingress_ifindex() == 0
}

global! {
    /// Drafts a record for a packet that has none, and finds the tuple of its requests.
    /// That is done where the client would be: at a pod's link, where the node's own packets leave,
    /// and where other hosts arrive at a frontend.
    pub fn begin[draft_passage](skb: Skb, headers: &Headers) -> bool {
        let (Some(device), Some(settings), Some(Work { request, draft, .. })) = (device::of(skb), maps::settings(), work()) else {
            return false;
        };
        let (is_pod, is_own) = (device.flags.contains(DeviceFlags::POD), is_own(skb, headers.tuple.side));
        let is_outbound = is_own || headers.tuple.side == Side::INGRESS;
        if !(is_pod || is_outbound) {
            return false;
        }
        *request = if is_outbound { headers.tuple } else { headers.tuple.reversed(Side::INGRESS) };
        *draft = Passage::default();
        draft.role = if is_own { Role::CLIENT } else { Role::FORWARDER };
        draft.is_new = (is_outbound && headers.may_open()).into();
        if is_pod || is_own {
            draft.account.client = request.src;
        }
        if !is_own && !settings.flags.contains(SettingsFlags::SOLE_PROXY) && is_frontend(request) {
            draft.is_proxied = 1;
            return is_pod || !device::overhears(skb, device);
        }
        (is_pod || is_own) && take_sides(request, draft, headers.segment.flags.bits().into(), is_outbound.into())
    }
}

#[inline(always)]
fn frontends_service(at: &Endpoint, protocol: Protocol) -> Option<ServiceId> {
    service::find(at, protocol, AddressFlags::NODE_PORTS).map(|it| it.service)
}

global! {
    fn is_frontend[check_passage_frontend](request: &Tuple) -> bool {
        frontends_service(&request.destination(), request.protocol).is_some()
    }
}

global! {
    /// Finds out whether the end that is here is a client of the other. If a handshake shows that
    /// it only looks like one, that is worth a record too.
    fn take_sides[find_passage_role](request: &Tuple, draft: &mut Passage, flags: u64, is_outbound: u64) -> bool {
        let (flags, is_outbound) = (TcpFlags::from_bits_retain(flags as u8), is_outbound != 0);
        let is_served_there = service::target(&request.destination(), request.protocol).is_some();
        if !is_served_there && service::portless_target(&request.dst).is_none() {
            return false;
        }
        if flags.contains(TcpFlags::SYN) {
            if is_outbound == flags.contains(TcpFlags::ACK) {
                (draft.role, draft.is_new) = (Role::SERVER, 0);
            }
            return true;
        }
        match (is_served_there, service::target(&request.source(), request.protocol).is_some()) {
            (true, true) => {
                draft.is_mutual = 1;
                is_outbound
            }
            // Ephemeral ports lie above nearly all that are served.
            (false, false) => request.dst_port.number() < request.src_port.number(),
            (is_client, _) => is_client,
        }
    }
}

/// Looks up what a passage counts for, and returns whether it is any Service's. Where another proxy
/// chooses the backend, its place is left to [`place`].
#[inline(always)]
pub fn review(skb: Skb, work: &Work, passage: &mut Passage) -> bool {
    if passage.is_proxied != 0 {
        return find_service(&work.request, passage);
    }
    let chooser =
        if passage.role == Role::CLIENT { find_chooser(skb) } else { Chooser::CLIENT.0.into() };
    let is_found = chooser != NO_SOCKET && find_target(passage, chooser.into());
    if is_found {
        settle(passage, chooser.into());
    }
    is_found
}

global! {
    fn find_service[find_passage_service](request: &Tuple, passage: &mut Passage) -> bool {
        let service = frontends_service(&request.destination(), request.protocol);
        passage.account.target.service = service.unwrap_or(passage.account.target.service);
        service.is_some()
    }
}

const NO_SOCKET: u32 = u32::MAX;

global! {
    /// The [`Chooser`] of the backend of one of the node's own packets.
    fn find_chooser[find_passage_chooser](skb: Skb) -> u32 {
        let Some(Work { request, named, .. }) = work() else { return NO_SOCKET };
        if let Some(frontend) = sockets::translated_for(skb, request) {
            *named = *frontend;
            return Chooser::SOCKET.0.into();
        }
        if !sockets::addressed(skb, request, named) {
            return NO_SOCKET;
        }
        if *named == request.destination() { Chooser::CLIENT } else { Chooser::PROXY }.0.into()
    }
}

global! {
    fn find_target[find_passage_target](passage: &mut Passage, chooser: u64) -> bool {
        let Some(Work { request, backend, named, .. }) = work() else { return false };
        *backend = request.destination();
        let is_direct = chooser == Chooser::CLIENT.0.into();
        let portless = || service::portless_target(&backend.addr).filter(|_| is_direct);
        let Some(target) = service::target(backend, request.protocol).or_else(portless) else { return false };
        let own = &mut passage.account.target;
        (own.service, own.place) = (target.service, Place { is_direct: is_direct.into(), ..target.place });
        if !is_direct && let Some(service) = frontends_service(named, request.protocol) {
            own.service = service;
        }
        true
    }
}

/// Completes the account with the place of a backend that another proxy has chosen.
#[inline(always)]
pub fn place(passage: &mut Passage, place: Place) {
    passage.account.target.place = place;
    settle(passage, Chooser::PROXY.0.into());
}

global! {
    /// Counts all that has waited for the account to be complete.
    fn settle[settle_passage](passage: &mut Passage, chooser: u64) -> () {
        let Some(Work { request, backend, .. }) = work() else { return };
        let is_new = core::mem::take(&mut passage.is_new) != 0;
        // A socket hook has counted its connection, and has told of it if that is TCP.
        let is_known = chooser == Chooser::SOCKET.0.into();
        meter::open(&passage.account, (is_new && !is_known).into());
        passage.is_placed = 1;
        let [requests, replies] = core::mem::take(&mut passage.unplaced);
        if requests | replies != 0 {
            meter::bytes(&passage.account, Direction::Request, requests.into());
            meter::bytes(&passage.account, Direction::Reply, replies.into());
        }
        if is_new && !(is_known && request.protocol == Protocol::TCP) {
            events::tell(EventKind::OPENED, request, |event| {
                let target = &passage.account.target;
                (event.service, event.locality) = (target.service, target.place.locality);
                (event.backend, event.detail) = (*backend, chooser as u8);
            });
        }
    }
}
