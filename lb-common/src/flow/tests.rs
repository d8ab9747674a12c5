use Direction::{Reply, Request};

use super::*;

const ACK: TcpFlags = TcpFlags::ACK;
const SYN: TcpFlags = TcpFlags::SYN;

fn segment(flags: TcpFlags, seq: u32, len: u32, ack: u32) -> Segment {
    Segment { seq, end: seq.wrapping_add(len), ack, flags }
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
    let mut flow = Flow { protocol: Protocol::UDP, ..Flow::default() };
    flow.wind_down(0);
    flow.track(Reply, &Segment::default(), SECOND / 4);
    assert_eq!(flow.expires_at, SECOND / 2);
}
