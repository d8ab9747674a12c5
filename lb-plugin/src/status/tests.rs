use lb_core::health::{
    Ailment, Evidence,
    report::{BackendStatus, Status},
};

use super::problems;
use crate::fleet::{Survey, survey::Absent};

fn backend(zone: &str, number: u8, millis: f64) -> BackendStatus {
    BackendStatus {
        namespace: "shop".into(),
        service: "api".into(),
        address: ([10, 0, 0, number], 80).into(),
        zone: Some(zone.into()),
        evidence: Evidence {
            replies: 9.0,
            logarithms: 9.0 * (millis * 1e3).log2(),
            fastest: millis / 1e3,
            questions: 40.0,
            ..Evidence::default()
        },
        ailment: None,
        is_avoided: false,
        is_answering: true,
    }
}

fn lossy(mut backend: BackendStatus) -> BackendStatus {
    backend.evidence.losses = 4.0;
    backend
}

fn dark(backend: BackendStatus) -> BackendStatus {
    BackendStatus { ailment: Some(Ailment::Dark), is_avoided: true, is_answering: false, ..backend }
}

fn lines<const N: usize>(nodes: [(&str, Vec<BackendStatus>); N], silent: &[&str]) -> Vec<String> {
    let answers = nodes.map(|(zone, backends)| Status {
        node: zone.into(),
        zone: Some(zone.into()),
        backends,
        ..Status::default()
    });
    let absent =
        |zone: &&str| Absent { name: "n".into(), zone: Some((*zone).into()), why: "gone".into() };
    let survey = Survey {
        answers: answers.into(),
        absent: silent.iter().map(absent).collect(),
        nodes: Vec::new(),
    };
    problems(&survey)
        .iter()
        .map(|it| format!("{} {} {}", it.subject(), it.state.word(), it.detail))
        .collect()
}

#[test]
fn a_slow_backend_is_found_though_no_node_sees_its_peers() {
    let nodes = |millis| [("a", vec![backend("a", 1, 2.0)]), ("b", vec![backend("b", 2, millis)])];
    assert_eq!(
        lines(nodes(2000.0), &[]),
        ["shop/api SLOW 10.0.0.2 answers in 2.0 s, and its peers in 2 ms"]
    );
    assert!(lines(nodes(15.0), &[]).is_empty());
    let mut streaming = nodes(2000.0);
    streaming[1].1[0].evidence.fastest = 0.002;
    assert!(lines(streaming, &[]).is_empty());
}

#[test]
fn one_backend_that_answers_at_once_makes_no_other_slow() {
    let three = |millis| {
        [("a", vec![backend("a", 1, 0.2), backend("b", 2, millis), backend("c", 3, millis)])]
    };
    assert!(lines(three(40.0), &[]).is_empty());
    assert_eq!(lines(three(2000.0), &[]).len(), 1);
}

#[test]
fn a_backend_without_peers_is_found_if_it_hangs() {
    let mut hung = backend("a", 1, 2.0);
    hung.evidence.silence = 7.0;
    assert_eq!(
        lines([("a", vec![hung])], &[]),
        ["shop/api SLOW 10.0.0.1 has not answered for 7 s"]
    );
}

#[test]
fn a_zone_is_dark_unless_its_backends_still_answer() {
    let far = || vec![backend("b", 2, 1.0), backend("b", 3, 1.0)];
    let skipped = || far().into_iter().map(dark).collect();
    assert_eq!(
        lines([("a", skipped())], &["b", "b"]),
        ["zone b DARK 2 of 2 agents are silent, and 2 backends are skipped"]
    );
    assert_eq!(lines([("a", far())], &["b"]), ["node n SILENT its agent does not answer: gone"]);
    assert_eq!(
        lines([("b", skipped())], &[]),
        ["shop/api DARK 10.0.0.2 answers no SYN; 10.0.0.3 answers no SYN"]
    );
    // A policy denies the clients in zone a.
    assert!(lines([("a", skipped()), ("c", far())], &[]).is_empty());
}

#[test]
fn only_the_zone_or_the_backend_that_loses_packets_is_blamed() {
    let all = || {
        [("a", 1), ("b", 2), ("b", 3), ("c", 4)].map(|(zone, number)| backend(zone, number, 1.0))
    };
    let seen = |is_lossy: fn(&BackendStatus) -> bool| {
        all().map(|it| if is_lossy(&it) { lossy(it) } else { it }).to_vec()
    };
    let from_afar = || seen(|it| it.zone.as_deref() == Some("b"));
    let nodes = [("a", from_afar()), ("b", seen(|_| true)), ("c", from_afar())];
    assert_eq!(
        lines(nodes, &[]),
        ["zone b LOSSY 10% of the requests to it or from it are sent again"]
    );
    let one = seen(|it| it.address.ip() == std::net::IpAddr::from([10, 0, 0, 2]));
    assert_eq!(
        lines([("a", one)], &[]),
        ["shop/api LOSSY 10.0.0.2 needs 10% of its requests sent again"]
    );
}
