//! Keeps a flow's state and expiry in step with its packets, and removes it when it is over.

use core::ops::ControlFlow;

use lb_common::{
    Counter, Direction, EventKind, Flow, FlowId, FlowState, Protocol, REAP_BATCH, SECOND, Segment,
    Settings, Share, TcpFlags,
};

use super::{events, flows, hold, moves, room, shares};
use crate::{
    packet::{parse::ETHERNET, skb::Skb},
    sys::{
        atomic,
        global::{Output, global},
        kernel,
        layout::rarely,
        maps::{self, DEVICES, Table},
    },
};

/// Sets when a flow that this CPU holds expires, unless it has ended meanwhile.
#[inline(always)]
pub fn expire_at(flow: &mut Flow, now: u64, expires_at: u64) {
    let mut attempt = || {
        let seen = atomic::read(&flow.expires_at);
        seen <= now || seen == expires_at || atomic::replace(&mut flow.expires_at, seen, expires_at)
    };
    let _ = attempt() || attempt();
}

/// What a packet has done to its flow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Onward,
    /// It would complete a connection beyond its pod's share, which only handshakes that overlap
    /// can reach. UDP just stays evictable.
    Refused,
    Answered,
    Closed,
}

impl Output for Step {
    #[inline(always)]
    fn into_raw(self) -> i32 {
        self as i32
    }

    #[inline(always)]
    unsafe fn from_raw(raw: i32) -> Self {
        [Self::Refused, Self::Answered, Self::Closed]
            .into_iter()
            .find(|it| *it as i32 == raw)
            .unwrap_or(Self::Onward)
    }
}

/// [`track`], and tells any trace. Returns false if the packet is to be dropped.
#[inline(always)]
pub fn follow(flow: &mut Flow, direction: Direction, segment: &Segment, now: u64) -> bool {
    let step = track(flow, direction, segment, now);
    if rarely(step != Step::Onward)
        && (events::is_traced() || maps::settings().is_some_and(Settings::fails_over))
    {
        tell(flow, step as u64);
    }
    step != Step::Refused
}

global! {
    fn tell[tell_of_step](flow: &Flow, step: u64) -> () {
        let is_answer = step == Step::Answered as u64;
        let is_refusal = flow.reset == 1 + Direction::Reply as u8 && flow.reply.confirmed == 0;
        if (is_answer || is_refusal) && maps::settings().is_some_and(Settings::fails_over) {
            moves::note_handshake(flow, 1);
        }
        if step == Step::Refused as u64 {
            events::refused_flow(Counter::FlowTableFull, flow);
        } else {
            events::of_flow(if is_answer { EventKind::ANSWERED } else { EventKind::CLOSED }, flow);
        }
    }
}

global! {
    /// Takes note of a packet.
    pub fn track[track_packet](flow: &mut Flow, direction: Direction, segment: &Segment, now: u64) -> Step {
        let (was_confirmed, was_answered) = (flow.request.confirmed, flow.reply.confirmed);
        let was_closed = flow.state() == FlowState::Closed;
        let (true, Some(settings)) = (flow.observe(direction, segment, now), maps::settings()) else {
            return Step::Onward;
        };
        let is_due = !flow.id.is_outside() && flow.is_established();
        if is_due != (flow.share != Share::NONE) && !settle_share(flow, was_confirmed.into()) {
            flow.request.confirmed = 0;
            if flow.protocol != Protocol::UDP {
                return Step::Refused;
            }
        }
        expire_at(flow, now, now + flow.lifetime(direction, segment, &settings.timeouts));
        if segment.flags.intersects(TcpFlags::FIN | TcpFlags::RST) && flow.state() == FlowState::Closed {
            room::note_recent(flow.id);
            if !was_closed {
                return Step::Closed;
            }
        }
        if flow.reply.confirmed == was_answered { Step::Onward } else { Step::Answered }
    }
}

global! {
    /// Counts a flow that has become established, or no longer counts one that has closed.
    fn settle_share[settle_flow_share](flow: &mut Flow, was_confirmed: u64) -> bool {
        let share = flow.share_by(flow.request.arrives_on);
        if !flow.is_established() {
            shares::leave(flow);
        } else if was_confirmed != 0 || shares::admit(share, flows::capacity(false)) {
            shares::join(flow, share);
        } else {
            return false;
        }
        true
    }
}

/// Whether a flow came from a pod's link that has gone, and has not turned up on another.
#[inline(always)]
fn is_orphaned(flow: &Flow) -> bool {
    !flow.id.is_outside()
        && flow.request.arrives_on != 0
        && flow.silence(kernel::now()) >= SECOND
        && DEVICES.entry(&{ flow.request.arrives_on }).is_none()
}

/// Removes the expired and the orphaned flows among the ids that follow the Ethernet header. Done by
/// the agent itself, it would take nine system calls a flow, with time between them for a tuple to
/// change hands.
#[inline(always)]
pub fn reap(skb: Skb) {
    kernel::repeat(REAP_BATCH as u32, |index| {
        let Some(id) = skb.read(ETHERNET + index as usize * size_of::<FlowId>()) else {
            return ControlFlow::Break(());
        };
        hold::take(id);
        if let Some(flow) = flows::record(id)
            && !flows::remove_if_expired(flow)
            && flow.id == id
            && is_orphaned(flow)
        {
            flows::remove(flow);
        }
        ControlFlow::Continue(())
    });
    hold::release();
}
