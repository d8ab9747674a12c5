use lb_core::traffic_stats::{Client, Entry, Key, Nearness};

use super::*;

fn entry(service: &str, locality: Nearness, bytes: u64) -> Entry {
    let key = Key {
        namespace: "shop".into(),
        service: service.into(),
        headless: false,
        locality,
        backend_zone: None,
        direct: false,
        client: None,
        tenancy: None,
    };
    Entry {
        key,
        request_bytes: bytes / 4,
        reply_bytes: bytes / 4 * 3,
        connections: bytes / 1_000_000,
    }
}

fn shown(by: By, before: &TrafficStats, after: TrafficStats) -> String {
    let view = View {
        interval: Duration::ZERO,
        count: NonZeroUsize::new(1),
        limit: None,
        prices: Prices { price_per_gb: Some(0.02), ..Prices::default() },
        output: Format::Table,
        by,
    };
    let after = TrafficStats { seconds: 2.0, zone: Some("a".into()), ..after };
    let (measurement, mut out) = (
        Measurement { nodes: vec![NodeRates::between(before, &after)], ..Measurement::default() },
        Vec::new(),
    );
    view.show(
        Sample::new(measurement, &Names::default(), Scope::default(), &view.prices),
        &mut out,
    )
    .unwrap();
    String::from_utf8(out).unwrap().trim_end().into()
}

#[test]
fn the_most_cross_zone_comes_first_with_the_cost_of_a_month() {
    let (near, far) = (Nearness::SameZone, Nearness::CrossZone);
    let before = vec![entry("cart", far, 4_000_000), entry("remade", far, 900_000_000)];
    let after = vec![
        entry("busy", near, 800_000_000),
        entry("cart", far, 8_000_000),
        entry("cart", near, 12_000_000),
        entry("remade", far, 2_000_000),
    ];
    assert_eq!(
        shown(
            By::Service,
            &TrafficStats { services: before, ..TrafficStats::default() },
            TrafficStats { services: after, ..TrafficStats::default() }
        ),
        "\
SERVICE      CROSS-ZONE  SHARE  SAME ZONE   SAME NODE  UNKNOWN  CONN/S  COST/MONTH
shop/cart    2.0 MB/s    25%    6.0 MB/s    0 B/s      0 B/s    8.0     105.12
shop/remade  1.0 MB/s    100%   0 B/s       0 B/s      0 B/s    1.0     52.56
shop/busy    0 B/s       0%     400.0 MB/s  0 B/s      0 B/s    400.0   0.00
total        3.0 MB/s    0.7%   406.0 MB/s  0 B/s      0 B/s    409.0   157.68
Costs are for a month of 730 hours at the rates of these 2 s. A GB between zones costs 0.02, as given."
    );
}

#[test]
fn what_has_no_client_or_no_zone_is_shown_and_a_forgotten_client_adds_nothing() {
    let to_b = |client, bytes| {
        let mut entry = entry("cart", Nearness::CrossZone, bytes);
        (entry.key.backend_zone, entry.key.client) = (Some("b".into()), client);
        entry
    };
    let pod = |last| Some(Client::Pod([10, 0, 0, last].into()));
    let before = TrafficStats {
        services: vec![entry("cart", Nearness::CrossZone, 900_000)],
        zones: vec![to_b(None, 900_000)],
        clients: vec![to_b(pod(1), 900_000)],
        ..TrafficStats::default()
    };
    let after = TrafficStats {
        services: vec![
            entry("cart", Nearness::CrossZone, 960_000),
            entry("db", Nearness::Unknown, 8000),
        ],
        zones: vec![to_b(None, 960_000)],
        clients: vec![to_b(pod(2), 40_000), to_b(Some(Client::Rest), 920_000)],
        ..TrafficStats::default()
    };
    assert_eq!(
        shown(By::Client, &before, after),
        "\
CLIENT           SERVICE    ZONES         CROSS-ZONE      COST/MONTH  ADVICE
10.0.0.2         shop/cart  a -> b        20.0 kB/s       1.05
(other clients)  shop/cart  a -> b        10.0 kB/s       0.53
(other clients)  shop/db    a -> unknown  up to 4.0 kB/s  unknown     a zone is not known; label the endpoint's node, or run zone set --range
total                                     30.0 kB/s       1.58
4.0 kB/s may or may not cross zones, as the client's node or the other end has no zone.
Costs are for a month of 730 hours at the rates of these 2 s. A GB between zones costs 0.02, as given."
    );
}
