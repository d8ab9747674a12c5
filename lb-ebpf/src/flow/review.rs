//! Compares an entry with conntrack: for each new connection, and then at most once a second.

use lb_common::{
    Algorithm, Client, Counter, DeviceFlags, Entry, Frontend, Protocol, Role, SECOND, ServiceId,
    SettingsFlags, Tag, TcpState, TrackedStatus, Tuple,
};

use super::{attribution, cache, open, peer, vitals, work::Work};
use crate::{
    packet::skb::Skb,
    pick::{outliers, service},
    sys::{
        conntrack::Connection,
        global::global,
        maps::{self, count},
    },
};

global!(
    /// Reads conntrack's entry for a tuple into `work`, and returns whether there is one.
    pub fn read_conntrack(skb: Skb, work: &mut Work, key: &Tuple) -> bool {
        Connection::find(skb.raw(), key).map(|it| it.read(key, &mut work.tracked)).is_some()
    }
);

global!(
    /// With zero, the connection's next packet is its first.
    pub fn set_conntrack_timeout(skb: Skb, key: &Tuple, milliseconds: u64) {
        if let Some(connection) = Connection::find(skb.raw(), key) {
            connection.set_timeout(milliseconds as u32);
        }
    }
);

#[inline(always)]
pub fn is_due(work: &Work, entry: &Entry) -> bool {
    entry.review_at <= work.now || entry.epoch != work.epoch || work.headers.segment.opens()
}

/// Such a connection may meet an older one at its backend, which the client then resets with that
/// one's sequence numbers.
#[inline(always)]
pub fn awaits_syn_ack(skb: Skb, work: &mut Work, entry: &Entry) -> bool {
    read_conntrack(skb, work, &entry.key) && work.tracked.state == TcpState::SYN_SENT
}

/// [`read_conntrack`] for an entry. If that is new, and its connection is not, it may have a record.
#[inline(always)]
fn look_up(skb: Skb, work: &mut Work, entry: &mut Entry) -> bool {
    let is_tracked = read_conntrack(skb, work, &entry.key);
    if is_tracked && entry.opened_at == 0 && work.tracked.is_under_way() {
        cache::restore(entry);
    }
    is_tracked
}

#[inline(always)]
fn begin(work: &Work, entry: &mut Entry) {
    if entry.epoch != work.epoch {
        (entry.lease.until, entry.epoch) = (0, work.epoch);
        // Its backend may have gone, and conntrack has no entry to hold it to that.
        if entry.is_tracked == 0 && entry.tag != Tag::NONE && entry.key.protocol == Protocol::UDP {
            entry.role = Role::UNKNOWN;
        }
    }
    if entry.opened_at == 0 {
        entry.opened_at = work.now;
    }
    entry.review_at = work.now + SECOND;
}

/// For an arriving packet. If that is its connection's first, the entry is opened.
#[inline(always)]
pub fn at_ingress(skb: Skb, work: &mut Work, entry: &mut Entry) {
    let is_tracked = look_up(skb, work, entry);
    begin(work, entry);
    let (segment, may_open) = (&work.headers.segment, work.headers.may_open());
    if entry.is_retried_by(segment)
        && entry.tag != Tag::NONE
        && entry.key.protocol == Protocol::TCP
        // An entry in a zone that we do not see cannot be ended, and would keep its backend.
        && (is_tracked || entry.progress.has_left == 0)
        && maps::settings().is_some_and(|it| it.fails_over())
        && open::fail_over(skb, work, entry)
    {
        return set_conntrack_timeout(skb, &entry.key, 0);
    }
    let is_first = if is_tracked {
        let is_over = may_open && work.tracked.has_ended();
        is_over || {
            adopt(skb, work, entry, 0);
            // An answer would be lost with its entry.
            may_open && work.tracked.is_reply == 0 && end_if_outdated(skb, work, entry)
        }
    } else {
        may_open && entry.is_superseded_by(&work.headers.segment, work.now)
    };
    if is_first {
        open::open(skb, work, entry);
    } else if !is_tracked {
        adopt_untracked(skb, work, entry);
    }
}

/// For a leaving packet, with the entry that its answers will have.
#[inline(always)]
pub fn at_egress(skb: Skb, work: &mut Work, entry: &mut Entry) {
    let is_tracked = look_up(skb, work, entry);
    let Work { headers, tracked, .. } = &*work;
    let is_first = if headers.segment.opens() {
        !entry.is_opening() && (!is_tracked || tracked.state == TcpState::SYN_SENT)
    } else {
        is_tracked
            && headers.may_open()
            && !tracked.status.contains(TrackedStatus::SEEN_REPLY)
            && (entry.role == Role::UNKNOWN || entry.progress.is_answered != 0)
    };
    if is_first {
        open::begin_entry(work, entry);
    }
    begin(work, entry);
    if !is_tracked {
        return adopt_untracked(skb, work, entry);
    }
    adopt(skb, work, entry, 1);
    // This SYN still goes the old way, and the next one is translated anew.
    if !is_first && entry.role == Role::BACKEND_ONLY && work.headers.segment.opens() {
        end_if_outdated(skb, work, entry);
    }
}

/// For the entry of a request that has come out of the stack, which has chosen its backend.
#[inline(always)]
pub fn after_translation(skb: Skb, work: &mut Work, entry: &mut Entry) {
    if read_conntrack(skb, work, &entry.key) {
        adopt(skb, work, entry, 0);
    }
}

/// Takes over what conntrack says of an entry's connection.
#[inline(always)]
fn adopt(skb: Skb, work: &mut Work, entry: &mut Entry, is_leaving: u64) {
    follow_conntrack(work, entry);
    find_role(skb, work, entry, is_leaving);
    if entry.is_counting() {
        attribution::attribute(work, entry);
        peer::place_peer(entry);
        if entry.is_dnat != 0 && entry.service != ServiceId::NONE {
            vitals::sample(work, entry);
        }
    }
}

global!(
    fn follow_conntrack(work: &Work, entry: &mut Entry) {
        let tracked = &work.tracked;
        if entry.translated != tracked.translated {
            if entry.translated.destination() != tracked.translated.destination() {
                entry.place = lb_common::Place::default();
            }
            cache::change(entry, |it| (it.lease.until, it.translated) = (0, tracked.translated));
        }
        entry.is_tracked = 1;
        entry.is_dnat = tracked.is_dnat;
        // The backend may have answered before this entry was made.
        entry.progress.is_answered |=
            u8::from(tracked.status.contains(TrackedStatus::SEEN_REPLY) && entry.is_whole == 0);
    }
);

global!(
    fn find_role(skb: Skb, work: &Work, entry: &mut Entry, is_leaving: u64) {
        if work.tracked.is_reply == 0 {
            if entry.role != Role::CLIENT {
                entry.is_local_client =
                    maps::device(skb.ifindex()).contains(DeviceFlags::POD).into();
            }
            entry.role = Role::CLIENT;
            return;
        }
        let is_dnat = entry.is_dnat != 0;
        let stands_in = if is_leaving == 0 {
            // Other UDP to the node may be a tunnel's.
            entry.role == Role::BACKEND_ONLY
                || (is_dnat || entry.key.protocol == Protocol::TCP)
                    && entry.role == Role::UNKNOWN
                    && service::own(&entry.translated.dst).is_some()
        } else if skb.note().serial().is_some() || cache::opposite(entry).is_some() {
            false
        } else {
            // A tunnel's packet carries the socket of the one inside it, which has been counted.
            is_dnat || skb.socket_port() == entry.translated.dst_port
        };
        if stands_in && entry.role != Role::BACKEND_ONLY {
            let client = &entry.translated.dst;
            let is_pod = || service::client(client, DeviceFlags::empty()) == Client::Inside;
            entry.is_local_client = (!is_dnat || service::own(client).is_some() || is_pod()).into();
        }
        entry.role = if stands_in { Role::BACKEND_ONLY } else { Role::BACKEND };
    }
);

/// For a connection that conntrack does not show us. Only its frontend can tell what it is.
#[inline(always)]
fn adopt_untracked(skb: Skb, work: &mut Work, entry: &mut Entry) {
    entry.is_tracked = 0;
    if entry.role == Role::UNKNOWN {
        entry.role = Role::CLIENT;
        entry.is_local_client = maps::device(skb.ifindex()).contains(DeviceFlags::POD).into();
        if !attribution::find_frontend(work, entry) {
            entry.role = Role::BACKEND;
        }
    }
    // An answer from the node itself is that of a node-local cache.
    let is_answer = work.headers.tuple != entry.key && skb.ingress_ifindex() != 0;
    if entry.role == Role::CLIENT && entry.is_attributed == 0 && is_answer {
        entry.is_dnat = 1;
        attribution::attribute(work, entry);
    }
}

/// Ends conntrack's entry if the packet at hand, which could open a connection, is to do that.
#[inline(always)]
fn end_if_outdated(skb: Skb, work: &mut Work, entry: &mut Entry) -> bool {
    let settings = maps::settings().map(|it| it.flags).unwrap_or_default();
    // Otherwise the tables do not tell what another proxy serves.
    let is_serving = !settings.intersects(SettingsFlags::OBSERVING | SettingsFlags::DRAINING);
    let is_outdated = entry.is_counting()
        && (work.tracked.is_reset() && settings.contains(SettingsFlags::CHECKS_RESETS)
            || is_serving
                && (entry.key.protocol == Protocol::UDP || entry.is_abandoned(work.now))
                && has_lost_backend(work, entry));
    if is_outdated {
        set_conntrack_timeout(skb, &entry.key, 0);
    }
    is_outdated
}

#[inline(always)]
fn has_lost_backend(work: &mut Work, entry: &mut Entry) -> bool {
    if attribution::find_frontend(work, entry) {
        return has_left_service(work, entry);
    }
    // Only a frontend gives a tag, so that one has been deleted.
    entry.tag != Tag::NONE && entry.is_dnat != 0 && entry.key.protocol == Protocol::UDP
}

global!(
    /// A UDP flow that was given an ejected backend, for lack of another, stays. So does one that is
    /// being answered or is bound to its backend, whatever other clients say of that.
    fn has_ejected_backend(frontend: &Frontend, entry: &mut Entry) -> bool {
        // The count of packets is short, and that of bytes grows only under a lease.
        let replies = cache::opposite(entry)
            .map_or(0, |it| (it.bytes as u32).wrapping_add(it.turns.sent.into()));
        let trusts_others = core::mem::replace(&mut entry.asked_up_to, replies) == replies
            && frontend.affinity_seconds == 0
            && frontend.algorithm != Algorithm::SOURCE_HASH;
        let caller = outliers::Caller { trusts_others, ..open::caller(entry) };
        outliers::is_ejected_since(&caller, &entry.backend(), entry.opened_at)
    }
);

global!(
    /// Forged SYNs can make a connection look abandoned, but cannot take its backend out of the Service.
    fn has_left_service(work: &Work, entry: &mut Entry) -> bool {
        let (frontend, backend) = (&work.frontend, entry.backend());
        let member = service::member(frontend.port, &backend);
        // An external IP can be its own backend.
        if entry.is_dnat == 0 && member.is_none() {
            // It is older than its Service.
            return !work.tracked.status.contains(TrackedStatus::SEEN_REPLY);
        }
        let (is_served, counter) = if entry.key.protocol == Protocol::UDP {
            let client = service::client(&entry.key.src, maps::device(entry.arrives_on));
            let is_served = member.is_some_and(|it| frontend.keeps(&it, client))
                && !(outliers::are_skipped(frontend) && has_ejected_backend(frontend, entry));
            (is_served, Counter::UdpHealed)
        } else {
            let has = |set| service::set_contains(set, &backend);
            (
                has(&frontend.local) || has(&frontend.cluster) || has(&frontend.wider),
                Counter::FlowsAbandoned,
            )
        };
        if !is_served {
            count(counter);
        }
        !is_served
    }
);
