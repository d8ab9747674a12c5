//! Which untranslated connections get a record, and what each is counted under.

use aya_ebpf::{
    macros::map,
    maps::{Array, PerCpuArray},
};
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
        kernel,
        maps::{self, ADDRESSES, DEVICES, Table, View},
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

/// A connection to a local backend gets a record after so many packets. A short one would not use it.
const LATE: u16 = 15;
/// So many a second, which leaves most of the table to the connections that are counted.
const MOST_SERVED: u32 = 2048;

/// A period of about a second, and how many such records have been made in it.
#[map(name = "served")]
static SERVED: Array<[u32; 2]> = Array::with_max_entries(1, 0);

/// For each hash of a tuple: when its last packet came, and how many have come without a long pause.
#[map(name = "tallies")]
static TALLIES: Array<[u16; 4]> = Array::with_max_entries(1 << 14, 0);

/// Whether a packet that has no flow could have a record, or get one. Where its client cannot be
/// here, it does only if its connection is busy. A pause that ends this also ends any lease.
#[inline(always)]
pub fn is_worth_a_look(skb: Skb, headers: &Headers) -> bool {
    let (tuple, ends, Some(device)) = (&headers.tuple, headers.ends, device::of(skb)) else {
        return false;
    };
    let (is_pod, is_arriving) =
        (device.flags.contains(DeviceFlags::POD), tuple.side == Side::INGRESS);
    let is_outbound = is_arriving == is_pod || is_own(skb, tuple.side);
    let is_far_end_served =
        if is_outbound { ends.may_be_to_service() } else { ends.may_be_from_service() };
    if is_far_end_served
        || !is_pod && (ends.may_be_to_frontend() || ends.may_be_from_frontend())
        || is_pod && is_arriving && ADDRESSES.entry(&{ tuple.dst }).is_some()
        || !is_arriving && skb.note().passes().is_some()
    {
        return true;
    }
    let hash = tuple.hash_of_both_ways() >> 16;
    let Some(tally) = TALLIES.entry(&(hash >> 2)).map(|it| &mut it[hash as usize % 4]) else {
        return false;
    };
    let period = Passage::period(kernel::now()) as u16;
    let period = period.wrapping_mul(LATE + 1);
    let count =
        if period.wrapping_sub(*tally & !LATE) <= 2 * (LATE + 1) { *tally & LATE } else { 0 };
    let new = period | LATE.min(count + u16::from(is_arriving));
    if *tally != new {
        *tally = new;
    }
    count == LATE
}

global! {
    /// Whether a packet at egress is another host's, for a pod here that is an endpoint and may have
    /// the shortcut.
    pub fn is_served_here[check_local_endpoint](skb: Skb, headers: &Headers) -> bool {
        let tuple = &headers.tuple;
        !device::is_inside()
            && maps::settings().is_some_and(|it| it.flags.contains(SettingsFlags::SHORTCUT_ALL))
            && device::of(skb).is_some_and(|it| it.flags.contains(DeviceFlags::POD | DeviceFlags::SHORTCUT))
            && DEVICES.entry(&skb.ingress_ifindex()).is_some_and(|it| !it.flags.contains(DeviceFlags::POD))
            && service::target(&tuple.destination(), tuple.protocol).or_else(|| service::portless_target(&tuple.dst)).is_some()
    }
}

global! {
    /// Drafts a record for the sake of the shortcut, once the stack has passed another host's packet
    /// to a pod here that is an endpoint.
    pub fn serve[draft_served_passage](skb: Skb, headers: &Headers) -> bool {
        let tuple = &headers.tuple;
        let is_wanted = tuple.side == Side::EGRESS
            && headers.segment.flags.difference(TcpFlags::ACK).is_empty()
            && is_served_here(skb, headers)
            // Then each node has its own end's bytes to count.
            && service::target(&tuple.source(), tuple.protocol).is_none();
        let (true, Some([period, made]), Some(Work { request, draft, .. })) = (is_wanted, SERVED.entry(&0), work()) else { return false };
        let now = Passage::period(kernel::now());
        (*period, *made) = (now, if *period == now { made.saturating_add(1) } else { 1 });
        (*request, *draft) = (*tuple, Passage::default());
        *made <= MOST_SERVED
    }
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
