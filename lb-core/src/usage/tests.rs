use lb_common::{Locality, Place};
use proptest::prelude::*;

use super::*;
use crate::workload::Workload;

const WEB: ServiceId = ServiceId(7);

/// A node in zone a, whose pods pull from a Service in zone b.
struct Node {
    ledger: Ledger,
    reading: Reading,
}

impl Node {
    fn new() -> Self {
        let web = ServiceName { namespace: "shop".into(), name: "web".into(), is_headless: false };
        let reading = Reading {
            zone: Some("a".into()),
            zones: [(2, "b".into())].into(),
            services: [(WEB, web)].into(),
            ..Reading::default()
        };
        let mut node = Self { ledger: Ledger::default(), reading };
        node.list(&[]);
        node
    }

    fn pull(&mut self, address: u8, link: u32, bytes: u64) {
        let place = Place { zone: 2, locality: Locality::CROSS_ZONE, is_direct: 0 };
        let key = UsageKey::of_service(WEB, place, IpAddr::from([10, 0, 0, address]).into(), link);
        self.reading.rows.entry(key).or_default().reply_bytes += bytes;
    }

    fn link(&mut self, links: &[u32]) {
        self.reading.moment.links = links.iter().copied().collect();
    }

    fn hear(&mut self, changes: impl IntoIterator<Item = Change<Pod>>) {
        self.ledger.absorb(&self.reading);
        self.ledger.follow_pods(changes, &self.reading.moment);
    }

    fn list(&mut self, pods: &[Change<Pod>]) {
        self.hear([&[Change::ListBegins], pods, &[Change::ListEnds]].concat());
    }

    /// The next agent gets the ledger as text.
    fn restart(&mut self) {
        self.ledger = serde_json::from_str(&serde_json::to_string(&self.ledger).unwrap()).unwrap();
        self.ledger.lose_pods(Watch::Stale);
    }

    fn wait(&mut self, seconds: u32) {
        self.ledger.absorb(&self.reading);
        self.reading.moment.now += seconds;
        self.ledger.absorb(&self.reading);
        for key in self.ledger.age(self.reading.moment.now) {
            self.reading.rows.remove(&key);
            self.ledger.unsee(key);
        }
    }

    fn bill(&mut self) -> Vec<(String, u64)> {
        self.wait(20);
        self.ledger.series().map(|(key, it)| (key.workload.clone(), it[1])).collect()
    }
}

fn pod(name: &str, address: u8, has_ended: bool) -> Change<Pod> {
    let workload = Workload { namespace: "batch".into(), name: name.into(), is_job: true };
    let addresses = vec![[10, 0, 0, address].into()];
    let pod = Pod {
        name: name.into(),
        uid: name.into(),
        workload,
        addresses,
        has_ended,
        ..Pod::default()
    };
    Change::Set(ObjectName::new("batch", name), Some(pod))
}

fn deleted(name: &str) -> Change<Pod> {
    Change::Set(ObjectName::new("batch", name), None)
}

fn bill(rows: &[(&str, u64)]) -> Vec<(String, u64)> {
    rows.iter().map(|(name, bytes)| ((*name).into(), *bytes)).collect()
}

#[test]
fn an_idle_pod_is_not_billed_for_the_job_that_had_its_address() {
    for link in [5, 6] {
        let mut node = Node::new();
        node.link(&[5]);
        node.hear([pod("job", 9, false)]);
        node.pull(9, 5, 31);
        node.link(&[link]);
        node.hear([deleted("job"), pod("idle", 9, false)]);
        assert_eq!(node.bill(), bill(&[("job", 31)]));
        node.pull(9, link, 2);
        assert_eq!(node.bill(), bill(&[("idle", 2), ("job", 31)]));
    }
}

#[test]
fn a_job_gets_what_it_sent_before_its_address_was_told_and_even_after_its_end() {
    for (has_ended, links) in [(false, &[5][..]), (true, &[5]), (true, &[])] {
        let mut node = Node::new();
        node.link(links);
        node.pull(9, 5, 31);
        node.wait(3);
        assert_eq!(node.ledger.series().count(), 0);
        node.hear([pod("job", 9, has_ended)]);
        assert_eq!(node.bill(), bill(&[("job", 31)]));
    }
}

#[test]
fn the_next_pod_gets_what_it_sent_before_the_last_one_was_known_to_have_ended() {
    let mut node = Node::new();
    node.link(&[5]);
    node.hear([pod("job", 9, false)]);
    node.pull(9, 5, 31);
    node.wait(1);
    node.link(&[6]);
    node.pull(9, 6, 4);
    node.hear([pod("job", 9, true)]);
    node.hear([pod("next", 9, false)]);
    assert_eq!(node.bill(), bill(&[("job", 31), ("next", 4)]));
}

#[test]
fn an_idle_pod_is_not_billed_for_the_job_that_has_its_address_next() {
    let mut node = Node::new();
    node.link(&[4, 5]);
    node.hear([pod("idle", 9, false)]);
    node.link(&[4, 6]);
    node.pull(9, 6, 31);
    node.hear([deleted("idle")]);
    node.hear([pod("job", 9, false)]);
    assert_eq!(node.bill(), bill(&[("job", 31)]));
}

#[test]
fn what_was_sent_with_the_agent_down_goes_by_its_link() {
    for (is_known, owner) in [(true, "job"), (false, "(unknown)")] {
        let mut node = Node::new();
        node.link(&[5]);
        node.hear(is_known.then(|| pod("job", 9, false)));
        node.restart();
        node.pull(9, 5, 31);
        node.link(&[6]);
        node.pull(9, 6, 4);
        node.list(&[pod("next", 9, false)]);
        assert_eq!(node.bill(), bill(&[(owner, 31), ("next", 4)]));
    }
}

#[test]
fn a_pod_keeps_its_bytes_when_its_sandbox_is_made_again() {
    let mut node = Node::new();
    node.link(&[5]);
    node.hear([pod("web", 9, false)]);
    node.pull(9, 5, 1);
    node.wait(1);
    node.link(&[6]);
    node.pull(9, 6, 2);
    assert_eq!(node.bill(), bill(&[("web", 3)]));
}

#[test]
fn an_idle_series_goes_back_to_zero_before_it_goes_and_is_still_held() {
    let mut node = Node::new();
    node.link(&[5]);
    node.hear([pod("job", 9, false)]);
    node.pull(9, 5, 31);
    for shown in [&[("job", 31)][..], &[("job", 0)], &[]] {
        node.wait(1000);
        assert_eq!(node.bill(), bill(shown));
    }
    assert!(node.reading.rows.is_empty());
    node.pull(9, 5, 40);
    assert_eq!(node.bill(), bill(&[("job", 40)]));
    assert_eq!(node.ledger.held("n").series[0].1, [0, 71]);
    assert_eq!(node.ledger.traffic_stats().services[0].reply_bytes, 71);
}

#[test]
fn series_stay_bounded_and_lose_no_byte() {
    let mut series = Series::default();
    for number in 0..20_000 {
        let key = SeriesKey {
            workload: number.to_string(),
            peer: "shop/web".into(),
            ..SeriesKey::default()
        };
        series.add(key, [1, 0], number);
        if number % 500 == 0 {
            series.age(number);
            assert!(series.shown().count() <= 1501 && series.totals().count() <= 4001);
        }
    }
    assert_eq!(series.totals().map(|it| it.1[0]).sum::<u64>(), 20_000);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_byte_is_billed_once_whatever_happens_to_the_pods(
        steps in prop::collection::vec((0..8_u8, 0..3_u8, 0..4_u32), 0..60),
    ) {
        let (mut node, mut sent) = (Node::new(), 0);
        for (step, address, number) in steps {
            let name = number.to_string();
            match step {
                0 | 1 => node.hear([pod(&name, address, step == 1)]),
                2 => node.hear([deleted(&name)]),
                3 => node.link(&[number, number + 1]),
                4 => node.restart(),
                5 => node.wait(400 * number),
                _ => {
                    node.pull(address, number, 10);
                    sent += 10;
                }
            }
        }
        node.list(&[]);
        node.wait(20);
        prop_assert_eq!(node.ledger.held("n").series.iter().map(|it| it.1[1]).sum::<u64>(), sent);
        prop_assert_eq!(node.ledger.traffic_stats().zones.iter().map(|it| it.reply_bytes).sum::<u64>(), sent);
    }
}
