use Direction::{Reply, Request};

use super::*;
use crate::SECOND;

const ACK: TcpFlags = TcpFlags::ACK;
const SYN: TcpFlags = TcpFlags::SYN;

fn segment(flags: TcpFlags, seq: u32, len: u32, ack: u32) -> Segment {
    Segment { seq, end: seq.wrapping_add(len), ack, flags }
}

impl Flow {
    /// What a hook does with a packet, under the default timeouts.
    fn track(&mut self, direction: Direction, segment: &Segment, now: u64) {
        if self.observe(direction, segment, now) {
            self.expires_at = now + self.lifetime(direction, segment, &Timeouts::default());
        }
    }
}

/// The client's sequence numbers are about to wrap.
fn established() -> Flow {
    let mut flow = Flow { protocol: Protocol::TCP, ..Flow::default() };
    flow.track(Request, &segment(SYN, u32::MAX - 1, 1, 0), 0);
    flow.track(Reply, &segment(SYN | ACK, 5_000_000, 1, u32::MAX), 0);
    assert_eq!(flow.state(), FlowState::Opening);
    flow.track(Request, &segment(ACK, u32::MAX, 0, 5_000_001), 0);
    assert_eq!(flow.state(), FlowState::Established);
    flow
}

#[test]
fn an_ack_with_no_answer_before_it_establishes_nothing() {
    let mut flow = Flow { protocol: Protocol::TCP, ..Flow::default() };
    flow.track(Request, &segment(SYN, 1, 1, 0), 0);
    flow.track(Request, &segment(ACK, 2, 0, 1), 0);
    assert_eq!((flow.state(), flow.expires_at), (FlowState::Opening, 20 * SECOND));
}

#[test]
fn a_half_closed_connection_lives_for_an_hour_and_a_closed_one_for_seconds() {
    let mut flow = established();
    assert_eq!(flow.expires_at, 86_400 * SECOND);
    flow.track(Request, &segment(TcpFlags::FIN | ACK, u32::MAX, 1, 5_000_001), 0);
    flow.track(Reply, &segment(ACK, 5_000_001, 0, 0), 0);
    assert_eq!((flow.state(), flow.expires_at), (FlowState::Closing, 3600 * SECOND));
    flow.track(Reply, &segment(TcpFlags::FIN | ACK, 5_000_001, 1, 0), 0);
    assert_eq!((flow.state(), flow.expires_at), (FlowState::Closed, 20 * SECOND));
}

#[test]
fn only_a_reset_near_the_data_in_flight_closes_a_connection() {
    let mut flow = established();
    flow.track(Request, &segment(ACK, u32::MAX, 900_000, 5_000_001), 0);
    flow.track(Request, &segment(TcpFlags::RST, 2_000_000, 0, 0), 0);
    assert_eq!(flow.state(), FlowState::Established);
    flow.track(Request, &segment(TcpFlags::RST, 899_999, 0, 0), 0);
    assert_eq!(flow.state(), FlowState::Closed);
}

#[test]
fn a_connection_that_ignores_a_reset_is_kept() {
    let mut flow = established();
    flow.track(Reply, &segment(TcpFlags::RST, 5_000_100, 0, 0), 0);
    flow.track(Request, &segment(ACK, u32::MAX, 0, 5_000_001), 0);
    assert_eq!(flow.state(), FlowState::Established);
}

#[test]
fn a_retransmitted_syn_keeps_its_flow_and_a_new_one_does_not() {
    let mut flow = Flow { protocol: Protocol::TCP, ..Flow::default() };
    flow.track(Request, &segment(SYN, 7, 1, 0), 0);
    assert!(!flow.is_superseded_by(&segment(SYN, 7, 1, 0)));
    assert!(flow.is_superseded_by(&segment(SYN, 900, 1, 0)));
    assert!(!established().is_superseded_by(&segment(SYN, 900, 1, 0)));
}

#[test]
fn a_udp_exchange_is_kept_longer_once_it_turns_out_to_be_a_stream() {
    let mut flow = Flow { protocol: Protocol::UDP, ..Flow::default() };
    flow.track(Request, &Segment::default(), 0);
    flow.track(Reply, &Segment::default(), 0);
    assert_eq!(flow.expires_at, 30 * SECOND);
    flow.track(Request, &Segment::default(), 3 * SECOND);
    assert_eq!(flow.expires_at, 123 * SECOND);
}

#[test]
fn a_server_cannot_keep_alive_a_udp_flow_that_is_winding_down() {
    let mut flow =
        Flow { protocol: Protocol::UDP, stack_only: 1, expires_at: SECOND / 2, ..Flow::default() };
    flow.track(Reply, &Segment::default(), SECOND / 4);
    assert_eq!(flow.expires_at, SECOND / 2);
}

#[test]
fn data_that_crosses_a_reset_does_not_revive_its_flow() {
    let mut flow = established();
    flow.track(Request, &segment(TcpFlags::RST, u32::MAX, 0, 0), 0);
    flow.track(Reply, &segment(ACK, 5_000_001, 1400, u32::MAX), SECOND);
    assert_eq!((flow.state(), flow.expires_at), (FlowState::Closed, 10 * SECOND));
    // The reset was forged after all.
    flow.track(Request, &segment(ACK, u32::MAX, 0, 5_001_401), SECOND);
    assert_eq!((flow.state(), flow.expires_at), (FlowState::Established, 86_401 * SECOND));
}

#[test]
fn unacknowledged_data_leaves_a_flow_five_minutes() {
    let (mut flow, data) = (established(), segment(ACK, 5_000_001, 1400, u32::MAX));
    flow.track(Reply, &data, 0);
    assert_eq!(flow.expires_at, 300 * SECOND);
    flow.track(Request, &segment(ACK, u32::MAX, 0, data.end), 0);
    flow.track(Reply, &data, 0);
    assert_eq!(flow.expires_at, 86_400 * SECOND);
}

#[test]
fn syns_that_nobody_answers_renew_nothing_and_show_a_connection_abandoned() {
    let (mut flow, syn) = (established(), segment(SYN, 900, 1, 0));
    (0..100).for_each(|_| flow.track(Request, &syn, 10 * SECOND));
    assert!(!flow.is_abandoned(11 * SECOND));
    flow.track(Request, &syn, 11 * SECOND);
    assert!(flow.is_abandoned(12 * SECOND));
    assert_eq!(flow.expires_at, 86_400 * SECOND);
    flow.track(Reply, &segment(ACK, 5_000_001, 0, u32::MAX), 11 * SECOND);
    assert!(!flow.is_abandoned(12 * SECOND));
}

#[test]
fn a_flow_of_the_first_release_knows_its_silence_by_its_expiry() {
    let flow = Flow { heard_at: 0, expires_at: 86_405 * SECOND, ..established() };
    assert_eq!(flow.silence(65 * SECOND), 60 * SECOND);
}

#[test]
fn a_closed_connections_source_port_rests_through_time_wait() {
    let mut flow = Flow { masquerade: 1, ..established() };
    flow.track(Reply, &segment(TcpFlags::FIN | ACK, 5_000_001, 1, u32::MAX), 0);
    flow.track(Request, &segment(TcpFlags::FIN | ACK, u32::MAX, 1, 5_000_002), 0);
    let worths = [0, 1, 26, 70].map(|seconds| flow.worth(seconds * SECOND));
    assert_eq!(worths, [Worth::Tentative, Worth::Ended, Worth::RestingPort, Worth::Nothing]);
}

#[test]
fn the_stack_is_empty_only_once_the_last_packet_has_come_out() {
    let mut stack = InStack::default();
    let [first, _dropped, last] = [(); 3].map(|()| stack.enter());
    stack.leave(Some(first));
    assert!(!stack.is_empty());
    stack.leave(Some(last));
    assert!(stack.is_empty());
}

#[test]
fn packets_that_are_lost_behind_xdp_are_written_off_after_a_whole_lease() {
    let mut count = PastXdp::default();
    (0..5).for_each(|_| count.enter());
    count.leave(3);
    count.age();
    assert!(!count.is_empty());
    count.age();
    assert!(count.is_empty());
}
