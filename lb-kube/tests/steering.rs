//! Selection with demands, tiers and drains. A solver of linear programs checks the cap.

use std::collections::BTreeMap;

use lb_common::Protocol;
use lb_core::{
    demand::Demand,
    model::{Family, ServicePort, Slice, SliceEndpoint, SlicePort, Viewpoint},
    select::{SlicesByPort, select},
    steering::Steering,
    zone_config::{ConfigMapData, ZoneConfig},
};
use microlp::{ComparisonOp, OptimizationDirection, Problem};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

const SLACK: f64 = 1e-6;

/// Zone `z` has `counts[z]` endpoints, and each is hinted for it.
struct Scene<'a> {
    counts: &'a [u8],
    cap: f64,
    weights: &'a [u8],
    prefer: Option<&'a str>,
    zones: &'a [&'a str],
}

impl Scene<'_> {
    fn zone_config(&self) -> ZoneConfig {
        let entries =
            self.zones.iter().enumerate().map(|(zone, text)| (zone.to_string(), (*text).into()));
        lb_kube::zones::read_zone_config(
            &ConfigMapData(entries.collect()),
            jiff::Timestamp::UNIX_EPOCH,
        )
        .0
    }

    /// The share that each zone gets from one.
    fn shares(&self, from: usize) -> Vec<f64> {
        let endpoint = |zone: u8, host| SliceEndpoint {
            zone: Some(zone.to_string().into()),
            for_zones: [zone.to_string().into()].into(),
            ..SliceEndpoint::at([10, 0, zone, host].into())
        };
        let endpoints = (0..)
            .zip(self.counts)
            .flat_map(|(zone, count)| (0..*count).map(move |host| endpoint(zone, host)))
            .collect();
        let slice = Slice {
            service: "web".into(),
            ports: vec![SlicePort { name: "".into(), protocol: Protocol::TCP, port: 80 }],
            endpoints,
            ..Slice::default()
        };
        let port =
            ServicePort { name: "".into(), protocol: Protocol::TCP, port: 80, node_port: None };
        let weights = self
            .weights
            .iter()
            .enumerate()
            .map(|(zone, weight)| (zone.to_string().into(), f64::from(*weight)));
        let (demand, tiers, zone_config) = (
            Demand::new(weights.collect()),
            self.prefer.map(|it| it.parse().unwrap()),
            self.zone_config(),
        );
        let steering = Steering {
            cap: self.cap.to_string().parse().ok(),
            demand: demand.as_ref(),
            tiers: tiers.as_ref(),
            zone_config: &zone_config,
            ..Steering::default()
        };
        let selection = select(
            &port,
            Family::V4,
            &SlicesByPort::new(std::slice::from_ref(&port), [&slice]),
            Viewpoint { name: "here", zone: Some(&from.to_string()) },
            &steering,
        );
        let mut shares = vec![0.0; self.counts.len()];
        for (place, backend) in selection.cluster.iter().enumerate() {
            shares[backend.endpoint.zone.as_ref().unwrap().parse::<usize>().unwrap()] +=
                selection.share(place);
        }
        shares
    }

    fn percent(&self, from: usize) -> Vec<String> {
        self.shares(from).iter().map(|it| format!("{:.0}", 100.0 * it)).collect()
    }

    /// The least share of all traffic that any routing within the cap sends across zones.
    fn least_crossing(&self) -> f64 {
        let mut problem = Problem::new(OptimizationDirection::Minimize);
        let pairs = (0..self.counts.len())
            .flat_map(|from| (0..self.counts.len()).map(move |to| (from, to)));
        let flows: BTreeMap<_, _> = pairs
            .map(|(from, to)| ((from, to), problem.add_var(f64::from(from != to), (0.0, 1.0))))
            .collect();
        for zone in 0..self.counts.len() {
            let sum = |end: fn(&(usize, usize)) -> usize| {
                flows.iter().filter(move |it| end(it.0) == zone).map(|it| (*it.1, 1.0))
            };
            problem.add_constraint(sum(|it| it.0), ComparisonOp::Eq, share(self.weights, zone));
            problem.add_constraint(
                sum(|it| it.1),
                ComparisonOp::Le,
                self.cap * share(self.counts, zone) + 1e-9,
            );
        }
        problem.solve().unwrap().objective()
    }
}

fn share(amounts: &[u8], zone: usize) -> f64 {
    f64::from(amounts[zone]) / amounts.iter().copied().map(f64::from).sum::<f64>()
}

const USUAL: Scene =
    Scene { counts: &[1, 1, 1], cap: 1.2, weights: &[4, 1, 1], prefer: None, zones: &[] };

#[test]
fn a_busy_zone_keeps_three_fifths_and_one_with_its_share_of_the_endpoints_keeps_all() {
    assert_eq!(USUAL.percent(0), ["60", "20", "20"]);
    assert_eq!(USUAL.percent(1), ["0", "100", "0"]);
    assert_eq!(Scene { counts: &[4, 1, 1], ..USUAL }.percent(0), ["100", "0", "0"]);
}

#[test]
fn a_zone_without_endpoints_sends_its_clients_where_there_is_room() {
    assert_eq!(
        Scene { counts: &[0, 1, 1], weights: &[1, 3, 1], ..USUAL }.percent(0),
        ["0", "0", "100"]
    );
}

#[test]
fn a_drained_zones_clients_still_count() {
    let drained = Scene {
        counts: &[2, 2, 4],
        weights: &[],
        zones: &["drainedUntil: restored", "", ""],
        ..USUAL
    };
    assert_eq!(drained.percent(0), ["0", "12", "88"]);
}

#[test]
fn an_excess_fills_its_own_region_first() {
    let zones = &["region: west", "region: west", "region: east"];
    let near = Scene { prefer: Some("zone,region"), weights: &[3, 1, 2], zones, ..USUAL };
    assert_eq!(near.percent(0), ["80", "20", "0"]);
    assert_eq!(Scene { weights: &[4, 1, 1], ..near }.percent(0), ["60", "35", "5"]);
    assert_eq!(
        Scene { prefer: Some("region"), weights: &[4, 1, 1], ..near }.percent(0),
        ["48", "48", "4"]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_cap_holds_for_any_demand_and_no_routing_within_it_crosses_zones_less(
        zones in vec((0..8_u8, 0..20_u8, 0..3_usize), 1..6),
        cap in prop_oneof![Just(1.0), (100..300).prop_map(|it| f64::from(it) / 100.0)],
        prefer in prop_oneof![Just(None), Just(Some("zone")), Just(Some("zone,region"))],
    ) {
        let (counts, weights): (Vec<_>, Vec<_>) = zones.iter().map(|it| (it.0, it.1)).unzip();
        prop_assume!(counts.iter().any(|it| *it > 0) && weights.iter().any(|it| *it > 0));
        let regions: Vec<_> = zones.iter().map(|it| ["", "region: west", "region: east"][it.2]).collect();
        let scene = Scene { counts: &counts, cap, weights: &weights, prefer, zones: &regions };
        let tables: Vec<_> = (0..zones.len()).map(|from| scene.shares(from)).collect();
        let mut crossing = 0.0;
        for (zone, table) in tables.iter().enumerate() {
            let load: f64 = tables.iter().enumerate().map(|(from, it)| share(&weights, from) * it[zone]).sum();
            prop_assert!((table.iter().sum::<f64>() - 1.0).abs() < SLACK, "zone {zone} sends {table:?}");
            prop_assert!(load <= cap * share(&counts, zone) + SLACK, "zone {zone} gets {load}");
            crossing += share(&weights, zone) * (1.0 - table[zone]);
        }
        prop_assert!((crossing - scene.least_crossing()).abs() < SLACK, "{crossing} crosses");
    }
}
