//! Which Service a connection counts for, and where its backend is.

use lb_common::{
    AddressFlags, Chooser, Entry, EventKind, Locality, Place, Protocol, Role, ServiceId,
};

use super::{events, load, meter, vitals, work::Work};
use crate::{
    pick::service,
    sys::{global::global, maps},
};

global!(
    /// Finds the frontend that an entry's client has addressed, and leaves it in `work`.
    pub fn find_frontend(work: &mut Work, entry: &Entry) -> bool {
        let is_arriving = entry.role != Role::BACKEND_ONLY;
        let open_for =
            if is_arriving { AddressFlags::NODE_PORTS_FROM_WIRE } else { AddressFlags::NODE_PORTS };
        let frontend = service::find(&entry.frontend(), entry.key.protocol, open_for);
        frontend.map(|it| work.frontend = *it).is_some()
    }
);

global!(
    /// Attributes a connection whose backend is known.
    pub fn attribute(work: &mut Work, entry: &mut Entry) {
        let (protocol, is_dnat) = (entry.key.protocol, entry.is_dnat != 0);
        if is_dnat && entry.is_attributed != 0 && entry.place.locality != Locality::UNKNOWN {
            return;
        }
        // Only the client's node counts traffic to an endpoint's own address.
        let (service, place) = if is_dnat && find_frontend(work, entry) {
            let target = service::target(&entry.backend(), protocol);
            (work.frontend.service, target.map_or(Place::default(), |it| it.place))
        } else if !is_dnat
            && entry.is_local_client != 0
            && let Some(target) = service::direct_target(&entry.backend(), protocol)
        {
            (target.service, Place { is_direct: 1, ..target.place })
        } else {
            // One that has outlived its Service or its endpoint keeps what it had.
            if core::mem::replace(&mut entry.is_attributed, 1) == 0 {
                entry.service = ServiceId::NONE;
            }
            return;
        };
        (entry.service, entry.place) = (service, place);
        let is_observing = maps::settings().is_some_and(|it| it.is_observing());
        let chooser = match (is_dnat, is_observing) {
            (false, _) => Chooser::CLIENT,
            (true, true) => Chooser::PROXY,
            (true, false) => Chooser::ZONELB,
        };
        // The socket hook has told of the node's own TCP.
        let is_told = chooser == Chooser::ZONELB
            && entry.role == Role::BACKEND_ONLY
            && protocol == Protocol::TCP;
        if settle(work, entry) && !is_told {
            // The fallback has chosen, and a hook must choose the same for the client's next connection.
            if is_dnat && work.frontend.affinity_seconds != 0 {
                service::remember_affinity(&work.frontend, &entry.client().addr, &entry.backend());
            }
            events::tell(work, entry, EventKind::OPENED, chooser.0);
        }
    }
);

/// Counts what an entry has held until its Service and place were known. Returns whether that
/// includes a new connection. If it is translated, `work` has its frontend.
#[inline(always)]
pub fn settle(work: &mut Work, entry: &mut Entry) -> bool {
    let is_new = core::mem::take(&mut entry.is_new) != 0;
    let held = if core::mem::replace(&mut entry.is_attributed, 1) == 0 { entry.bytes } else { 0 };
    if entry.service != ServiceId::NONE && (is_new || held != 0) {
        meter::count_for_service(entry, 0, held, is_new.into());
    }
    if is_new && entry.is_dnat != 0 {
        load::note_opening(entry, &work.frontend);
        vitals::note_opening(work, entry);
    }
    is_new
}
