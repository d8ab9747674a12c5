//! The cap on overload, from the Service's annotation to the shares that the tables hold.

#[path = "../../lb-core/tests/model_store/mod.rs"]
mod model_store;

use std::{net::SocketAddr, time::Instant};

use lb_core::{
    cluster::{Change, Cluster, Update},
    overload::real,
    tables::{Entry, Tables, shares},
};
use lb_kube::{Kind, Object};
use model_store::ModelStore;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

const SLACK: f64 = 1e-6;

fn set<T: Kind>(object: &Value) -> Change<T> {
    let object: Object<T> = serde_json::from_str(&object.to_string()).unwrap();
    Change::Set(object.name, object.model)
}

/// The share of each endpoint, by zone, on a node in zone `from`. Zone `z` has `counts[z]` of them.
fn table(counts: &[u8], cap: &str, from: usize) -> Vec<Vec<f64>> {
    let endpoint = |zone: usize, host: u8| json!({ "addresses": [format!("10.0.{zone}.{host}")], "hints": { "forZones": [{ "name": zone.to_string() }] } });
    let zones = counts.iter().enumerate();
    let endpoints: Vec<_> =
        zones.flat_map(|(zone, count)| (0..*count).map(move |host| endpoint(zone, host))).collect();
    let mut cluster = Cluster::new("here");
    cluster.apply(Update::Node(set(
        &json!({ "metadata": { "name": "here", "labels": { "topology.kubernetes.io/zone": from.to_string() } } }),
    )));
    cluster.apply(Update::Service(set(&json!({
        "metadata": { "name": "web", "annotations": { "zonelb/max-overload": cap } },
        "spec": { "clusterIP": "10.96.0.1", "ports": [{ "port": 80 }] },
    }))));
    cluster.apply(Update::Slice(set(&json!({
        "metadata": { "name": "web", "labels": { "kubernetes.io/service-name": "web" } },
        "addressType": "IPv4",
        "ports": [{ "name": "", "port": 80 }],
        "endpoints": endpoints,
    }))));
    let mut tables = Tables::adopt(ModelStore::new(10, 1000), Instant::now()).unwrap();
    let touched = cluster.take_touched();
    tables.sync(&cluster, &touched, Instant::now()).unwrap();

    let entries = tables.store().entries.take().into_values();
    let backends: Vec<_> = entries
        .filter_map(|it| if let Entry::Backend(_, it) = it { Some(it) } else { None })
        .collect();
    let mut table: Vec<_> = counts.iter().map(|count| vec![0.0; (*count).into()]).collect();
    for (backend, share) in backends.iter().zip(shares(&backends)) {
        let SocketAddr::V4(address) = backend.endpoint.into() else { panic!("not IPv4") };
        let [_, _, zone, host] = address.ip().octets().map(usize::from);
        table[zone][host] = share;
    }
    table
}

fn by_zone(counts: &[u8], cap: &str, from: usize) -> Vec<f64> {
    table(counts, cap, from).iter().map(|zone| zone.iter().sum()).collect()
}

#[track_caller]
fn assert_percent(shares: &[f64], expected: &[f64]) {
    assert!(
        shares.iter().zip(expected).all(|(share, it)| (100.0 * share - it).abs() < 0.01),
        "{shares:?}"
    );
}

#[test]
fn a_lone_endpoint_keeps_what_it_can_take_and_the_large_zone_keeps_all() {
    assert_percent(&by_zone(&[1, 5], "1.2", 0), &[40.0, 60.0]);
    assert_percent(&by_zone(&[1, 5], "1.2", 1), &[0.0, 100.0]);
    assert_percent(&by_zone(&[1, 5, 5], "1.2", 0), &[32.73, 33.64, 33.64]);
}

#[test]
fn the_excess_is_split_by_room_and_not_by_size() {
    // The zones can take 0.36, 1.08 and 2.16 times their own demand.
    assert_percent(&by_zone(&[1, 3, 6], "1.2", 0), &[36.0, 4.13, 59.87]);
}

#[test]
fn a_bad_value_and_a_zone_without_endpoints_change_nothing() {
    assert_percent(&by_zone(&[1, 5], "0.5", 0), &[100.0, 0.0]);
    assert_percent(&by_zone(&[1, 3], "1.2", 7), &[25.0, 75.0]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_cap_holds_and_no_less_cross_zone_traffic_could_meet_it(
        counts in vec(1..=20_u8, 1..6),
        cap in prop_oneof![Just(1.0), (100..400).prop_map(|it| f64::from(it) / 100.0)],
    ) {
        let tables: Vec<_> = (0..counts.len()).map(|from| table(&counts, &cap.to_string(), from)).collect();
        let demand = 1.0 / real(counts.len());
        let most = cap / counts.iter().copied().map(f64::from).sum::<f64>();
        for (zone, own) in tables.iter().enumerate() {
            prop_assert!((own.iter().flatten().sum::<f64>() - 1.0).abs() < SLACK);
            for host in 0..counts[zone].into() {
                let load: f64 = tables.iter().map(|table| demand * table[zone][host]).sum();
                prop_assert!(load <= most + SLACK, "endpoint {host} of zone {zone} gets {load}");
            }
            // No routing can keep more in a zone than it asks for, or than its endpoints may take.
            let kept = demand * own[zone].iter().sum::<f64>();
            prop_assert!(kept >= demand.min(most * f64::from(counts[zone])) - SLACK, "zone {zone} keeps {kept}");
        }
    }
}
