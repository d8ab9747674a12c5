//! Outliers and slow start, beside hints, the cap, a drain and the Local policy.

use std::{collections::BTreeMap, net::SocketAddr};

use jiff::Timestamp;
use lb_common::{Algorithm, Protocol};
use lb_core::{
    model::{Family, ServicePort, Slice, SliceEndpoint, SlicePort, Viewpoint},
    select::{SlicesByPort, select},
    steering::{Health, Steering},
    zone_config::{Drain, Zone, ZoneConfig},
};

/// The first two are on the client's node.
const ZONES: [&str; 6] = ["a", "a", "b", "b", "c", "c"];

fn address(number: u8) -> SocketAddr {
    ([10, 0, 0, number], 80).into()
}

/// Each endpoint's share in thousandths, under the Cluster policy and under the Local one.
#[expect(clippy::cast_possible_truncation, reason = "a share is at most one")]
fn shares(steering: &Steering) -> [Vec<i32>; 2] {
    let endpoint = |(number, zone): (u8, &str)| SliceEndpoint {
        node: Some(zone.into()),
        zone: Some(zone.into()),
        for_zones: [zone.into()].into(),
        ..SliceEndpoint::at(address(number).ip())
    };
    let ports =
        [ServicePort { name: "".into(), protocol: Protocol::TCP, port: 80, node_port: None }];
    let slice = Slice {
        ports: vec![SlicePort { name: "".into(), protocol: Protocol::TCP, port: 80 }],
        endpoints: (0..).zip(ZONES).map(endpoint).collect(),
        ..Slice::default()
    };
    let here = Viewpoint { name: "a", zone: Some("a") };
    let selection =
        select(&ports[0], Family::V4, &SlicesByPort::new(&ports, [&slice]), here, steering);
    let cluster = (0..6).map(|number| {
        let place = selection.cluster.iter().position(|it| it.address == address(number));
        place.map_or(0.0, |it| selection.share(it))
    });
    let local = selection.local_shares.iter().flatten().map(|it| it.part);
    [cluster.collect::<Vec<_>>(), local.collect()]
        .map(|all| all.iter().map(|it| (it * 1e3).round() as i32).collect())
}

fn outliers(numbers: &[u8]) -> Health {
    Health { weights: numbers.iter().map(|it| (address(*it), 0.1)).collect(), ..Health::GOOD }
}

#[test]
fn what_an_outlier_loses_stays_in_its_zone_if_it_can_and_never_goes_to_a_drained_one() {
    let (one, both) = (outliers(&[0]), outliers(&[0, 1]));
    let adaptive =
        |health| Steering { algorithm: Algorithm::ADAPTIVE, health, ..Steering::default() };
    assert_eq!(shares(&adaptive(&one)), [vec![49, 931, 5, 5, 5, 5], vec![50, 950]]);
    assert_eq!(shares(&adaptive(&both)), [vec![50, 50, 225, 225, 225, 225], vec![]]);
    assert_eq!(
        shares(&Steering { health: &both, ..Steering::default() })[0],
        [500, 500, 0, 0, 0, 0]
    );

    let drained = Zone {
        drain: Some(Drain { until: Timestamp::MAX, fails_health_checks: false }),
        ..Zone::default()
    };
    let zone_config = ZoneConfig::new(
        [("a".into(), Zone::default()), ("b".into(), drained)].into(),
        Timestamp::UNIX_EPOCH,
    );
    assert_eq!(
        shares(&Steering { zone_config: &zone_config, ..adaptive(&both) })[0],
        [50, 50, 0, 0, 450, 450]
    );
    // The one that is left may take 1.2 fifths of all three zones' connections.
    assert_eq!(
        shares(&Steering { cap: "1.2".parse().ok(), ..adaptive(&one) })[0],
        [50, 698, 63, 63, 63, 63]
    );
}

#[test]
fn a_new_endpoint_gets_its_weight_under_both_policies_and_nothing_leaves_the_zone_for_it() {
    let warming = BTreeMap::from([(address(0).ip(), 0.25)]);
    assert_eq!(
        shares(&Steering { warming: &warming, ..Steering::default() }),
        [vec![200, 800, 0, 0, 0, 0], vec![200, 800]]
    );
}
