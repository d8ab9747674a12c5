//! Which Service the traffic to an endpoint's own address counts for, against the documented rules.

use std::collections::BTreeMap;

use lb_common::{FrontendKey, Locality, Port, Protocol, ServiceId, Target};
use lb_core::{
    cluster::{Change, Cluster, Update},
    limits::Limits,
    model::{ObjectName, Service, Slice, SliceEndpoint, SlicePort},
    tables::service_id,
    targets::Targets,
};
use proptest::{collection::vec, option, prelude::*, sample::subsequence, test_runner::RngSeed};

/// Two Services in each of two namespaces.
fn service_name(number: u8) -> ObjectName {
    ObjectName::new(&(number / 2).to_string(), &(number % 2).to_string())
}

#[derive(Clone, Debug)]
enum Step {
    Service(u8, Option<Service>),
    /// Of this Service, and with this name.
    Slice(u8, u8, Option<Slice>),
    Zone(&'static str),
    Flush,
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let service =
        (any::<[bool; 2]>(), 0..2_u8).prop_map(|([is_headless, has_selector], age)| Service {
            cluster_ips: if is_headless { vec![] } else { vec![[10, 96, 0, 1].into()] },
            created: age.to_string().into(),
            has_selector,
            ..Service::default()
        });
    // An address is always in the same zone.
    let endpoint =
        (0..3_u8, prop::bool::weighted(0.2)).prop_map(|(host, terminating)| SliceEndpoint {
            terminating,
            zone: Some(["a", "b"][usize::from(host % 2)].into()),
            ..SliceEndpoint::at([10, 0, 0, host].into())
        });
    let port = |port| SlicePort { name: "".into(), protocol: Protocol::TCP, port };
    let slice = (subsequence(vec![1, 2, 3], 0..3), vec(endpoint, 0..3), any::<[bool; 2]>())
        .prop_map(move |(ports, endpoints, [is_managed, is_headless])| {
            let ports = ports.into_iter().map(port).collect();
            Slice { ports, endpoints, is_managed, is_headless, ..Slice::default() }
        });
    prop_oneof![
        4 => (0..4_u8, option::weighted(0.8, service)).prop_map(|(name, it)| Step::Service(name, it)),
        8 => (0..4_u8, 0..2_u8, option::weighted(0.8, slice)).prop_map(|(of, name, it)| Step::Slice(of, name, it)),
        1 => prop::sample::select(&["a", "b"]).prop_map(Step::Zone),
        4 => Just(Step::Flush),
        1 => Just(Step::Restart),
    ]
}

/// Each key's Service, whether its endpoint is in the node's zone, and whether that is terminating.
fn by_the_rules(cluster: &Cluster, zone: &str) -> BTreeMap<FrontendKey, (ServiceId, bool, bool)> {
    let mut claims = Vec::new();
    for name in (0..4).map(service_name) {
        let Some(service) = cluster.service(&name) else { continue };
        for slice in cluster.slices(&name).filter(|it| service.is_headless() || !it.is_headless) {
            let is_hand_written = !(slice.is_managed && service.has_selector);
            let rank = (is_hand_written, !service.is_headless(), &service.created, name.clone());
            let any = (service.is_headless() && slice.ports.is_empty()).then_some((0, Protocol(0)));
            for (port, protocol) in slice.ports.iter().map(|it| (it.port, it.protocol)).chain(any) {
                let key =
                    |it: &SliceEndpoint| FrontendKey::new(it.ip.into(), Port::new(port), protocol);
                claims.extend(slice.endpoints.iter().map(|it| (key(it), rank.clone(), it)));
            }
        }
    }
    let entry = |(key, _, endpoint): &(FrontendKey, _, &SliceEndpoint)| {
        let to_address = || claims.iter().filter(|it| it.0.addr == key.addr);
        let covering = to_address().filter(|it| it.0 == *key || it.0.port == Port(0));
        let owner = &covering.map(|it| &it.1).min().unwrap().3;
        let pods = || to_address().filter(|it| !it.1.0);
        let may_have = pods().count() == 0 || pods().any(|it| it.1.3.namespace == owner.namespace);
        let id = if may_have { service_id(owner) } else { ServiceId::NONE };
        let is_terminating = to_address().any(|it| it.2.terminating);
        (*key, (id, endpoint.zone.as_deref() == Some(zone), is_terminating))
    };
    claims.iter().map(entry).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_table_follows_the_rules_through_changes_and_restarts(steps in vec(step(), 0..60)) {
        let (mut cluster, mut zone) = (Cluster::new("a1"), "a");
        let mut table = BTreeMap::<FrontendKey, Target>::new();
        let adopt = |keys| Targets::adopt("a1", keys, 1000, Limits::DEFAULT);
        let mut targets = adopt(Vec::new());
        for step in steps.into_iter().chain([Step::Flush]) {
            match step {
                Step::Service(number, it) => cluster.apply(Update::Service(Change::Set(service_name(number), it))),
                Step::Slice(of, number, it) => {
                    let ObjectName { namespace, name } = service_name(of);
                    let slice_name = ObjectName::new(&namespace, &format!("{name}-{number}"));
                    cluster.apply(Update::Slice(Change::Set(slice_name, it.map(|it| Slice { service: name, ..it }))));
                }
                Step::Zone(new) => zone = new,
                Step::Restart => {
                    targets = adopt(table.keys().copied().collect());
                    cluster.touch_all();
                }
                Step::Flush => {
                    let touched = cluster.take_touched();
                    let shared: BTreeMap<_, _> = touched.iter().map(|it| (it.clone(), cluster.share(it))).collect();
                    targets.update(Some(zone), &shared);
                    targets.flush(|key, target| {
                        table.remove(key);
                        table.extend(target.map(|it| (*key, *it)));
                        Ok(())
                    }).unwrap();
                    let seen = |it: &Target| (it.service, it.place.locality == Locality::SAME_ZONE, it.is_terminating != 0);
                    let held: BTreeMap<_, _> = table.iter().map(|(key, it)| (*key, seen(it))).collect();
                    prop_assert_eq!(held, by_the_rules(&cluster, zone));
                }
            }
        }
    }
}
