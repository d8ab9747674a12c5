use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{Outlook, Port, TcpState, TcpTimeouts, Tracked};

fn segment(flags: TcpFlags, seq: u32, len: u32, ack: u32) -> Segment {
    Segment { seq, end: seq.wrapping_add(len), ack, flags }
}

fn reset(seq: u32) -> Segment {
    segment(TcpFlags::RST, seq, 0, 0)
}

/// Both sides after an exchange in which each step is a sender and a length, all acknowledged.
fn after(mut next: [u32; 2], steps: &[(bool, u32)]) -> [Sequence; 2] {
    let mut sides = [Sequence::default(); 2];
    for (is_backend, len) in steps.iter().copied().chain([(false, 0), (true, 0)]) {
        let (own, other) = (usize::from(is_backend), usize::from(!is_backend));
        let (sent, peer) = (segment(TcpFlags::ACK, next[own], len, next[other]), sides[other]);
        assert_eq!(sides[own].follow(&sent, &peer), Credence::Believed);
        assert_eq!(sides[own].is_retransmitting, 0);
        next[own] = sent.end;
    }
    sides
}

fn exchanges() -> impl Strategy<Value = [Sequence; 2]> {
    let steps = prop::collection::vec((any::<bool>(), 0..1_u32 << 23), 0..600);
    (any::<[u32; 2]>(), steps).prop_map(|(first, steps)| after(first, &steps))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(20),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_idle_connection_believes_only_the_exact_reset([mut own, other] in exchanges(), off in 1_u32..) {
        prop_assert_eq!(own.follow(&reset(own.sent), &other), Credence::Believed);
        prop_assert_ne!(own.follow(&reset(own.sent.wrapping_add(off)), &other), Credence::Believed);
    }

    #[test]
    fn far_segments_from_one_side_prepare_no_forged_reset(
        [mut own, other] in exchanges(),
        offs in prop::collection::vec(1_u32 << 25..u32::MAX - (1 << 25), 1..9),
    ) {
        let real = own.sent;
        for seq in offs.into_iter().map(|off| real.wrapping_add(off)) {
            prop_assert_eq!(own.follow(&segment(TcpFlags::ACK, seq, 9, 7), &other), Credence::Doubted);
            prop_assert_eq!(own.follow(&reset(seq.wrapping_add(9)), &other), Credence::Forged);
        }
        prop_assert_eq!(own.follow(&reset(real), &other), Credence::Believed);
    }

    #[test]
    fn numbers_that_moved_on_unseen_are_found_again([mut client, mut backend] in exchanges(), [a, b] in any::<[u32; 2]>()) {
        let [a, b] = [client.sent.wrapping_add(a >> 1), backend.sent.wrapping_add(b >> 1)];
        for _ in 0..2 {
            client.follow(&segment(TcpFlags::ACK, a, 0, b), &backend);
            backend.follow(&segment(TcpFlags::ACK, b, 0, a), &client);
        }
        prop_assert_eq!(client.follow(&reset(a), &backend), Credence::Believed);
        prop_assert_eq!(backend.follow(&reset(b), &client), Credence::Believed);
    }

    #[test]
    fn the_stack_is_empty_only_once_the_last_packet_has_left(entered in 1_usize..100, left in 0_usize..100) {
        let mut stack = InStack::default();
        let serials: Vec<_> = (0..entered).map(|_| stack.enter()).collect();
        for serial in serials.iter().take(left) {
            stack.leave(Some(*serial));
        }
        prop_assert_eq!(stack.is_empty(), left >= entered);
    }

    #[test]
    fn turns_are_taken_only_after_seven_answered_datagrams(answers in prop::collection::vec(any::<bool>(), 1..40)) {
        let [mut own, mut other] = [Turns::default(); 2];
        for (at, is_answered) in answers.iter().enumerate() {
            other.sent += u8::from(*is_answered);
            let expected = at >= 6 && answers[at - 6..=at].iter().all(|it| *it);
            prop_assert_eq!(own.are_taken(other), expected);
        }
    }

    #[test]
    fn a_leased_entry_is_worth_more_than_any_other(heard_at in 0..u64::MAX, now in 1..u64::MAX - 1) {
        let mut leased = Entry::default();
        leased.lease.until = now + 1;
        let other = Entry { heard_at, ..Entry::default() };
        prop_assert!(leased.worth(now) > other.worth(now));
    }

    #[test]
    fn one_clients_ports_spread_over_the_buckets(client in any::<u32>(), frontend in any::<u32>()) {
        let mut held = [0_u32; 1024];
        let to = Endpoint::new(Addr::v4(frontend), Port::new(80));
        for port in 32_768..34_816 {
            let from = Endpoint::new(Addr::v4(client), Port::new(port));
            held[Entry::bucket(&Tuple::new(&from, &to, Protocol::TCP), 1024) as usize] += 1;
        }
        let placed: u32 = held.iter().map(|it| *it.min(&2)).sum();
        prop_assert!(placed > 1300, "{}", placed);
    }
}

#[test]
fn a_connection_is_abandoned_after_two_spaced_syns_that_nobody_answers() {
    let mut entry = Entry { role: Role::CLIENT, ..Entry::default() };
    let (syn, ack) = (segment(TcpFlags::SYN, 7, 1, 0), segment(TcpFlags::ACK, 1, 0, 1));
    entry.observe(Direction::Reply, &ack, SECOND);
    for tick in 0..100 {
        entry.observe(Direction::Request, &syn, 2 * SECOND + tick);
    }
    assert!(!entry.is_abandoned(3 * SECOND));
    entry.observe(Direction::Request, &syn, 3 * SECOND);
    assert!(entry.is_abandoned(4 * SECOND));
    entry.observe(Direction::Reply, &ack, 3 * SECOND);
    assert!(!entry.is_abandoned(4 * SECOND));
}

#[test]
fn a_reset_is_taken_back_only_if_its_sender_carries_on() {
    let (mut entry, data) = (Entry::default(), segment(TcpFlags::ACK, 1, 9, 1));
    assert_eq!(entry.observe(Direction::Request, &reset(1), 1), Some(EventKind::CLOSED));
    entry.observe(Direction::Reply, &data, 2);
    assert!(entry.progress.is_closed());
    entry.observe(Direction::Request, &data, 3);
    assert!(entry.progress.is_open());
}

#[test]
fn conntrack_gets_the_timeout_that_it_would_have_chosen() {
    let mut tracked = Tracked::default();
    tracked.timeouts =
        TcpTimeouts { established: 9000, close_wait: 5000, close: 1000, unacknowledged: 3000 };
    tracked.left = 3000;
    for (state, outlook, expected) in [
        (TcpState::ESTABLISHED, Outlook::Alive, Some(9000)),
        (TcpState::ESTABLISHED, Outlook::Retransmitting, None),
        (TcpState::ESTABLISHED, Outlook::Reset, Some(1000)),
        (TcpState::CLOSE_WAIT, Outlook::Alive, Some(5000)),
        (TcpState::TIME_WAIT, Outlook::Alive, None),
    ] {
        tracked.state = state;
        assert_eq!(tracked.correction(outlook), expected, "{state:?} {outlook:?}");
    }
}

#[test]
fn a_keepalive_leaves_the_last_word_where_it_is() {
    let mut server = Sequence::default();
    // It acknowledges a request, replies, answers a keepalive, and acknowledges the next request.
    for (seq, len, ack, has_last_word) in [(1, 0, 9, 0), (1, 5, 9, 1), (6, 0, 9, 1), (6, 0, 17, 0)]
    {
        server.advance(&segment(TcpFlags::ACK, seq, len, ack));
        assert_eq!(server.has_last_word, has_last_word, "{seq} {len} {ack}");
    }
}
