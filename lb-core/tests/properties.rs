//! Seeded property tests of selection and of the way from changes to tables.

mod model_store;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use lb_common::Protocol;
use lb_core::{
    cluster::{Change, Cluster, Update},
    model::{
        Family, Node, ObjectName, Policy, Service, ServicePort, Slice, SliceEndpoint, SlicePort,
        Viewpoint,
    },
    select::{Scope, SlicesByPort, select},
    settings::{Setting, Settings},
    steering::Steering,
    tables::{Entry, Tables},
};
use model_store::ModelStore;
use proptest::{
    collection::vec, option, prelude::*, sample::select as one_of, test_runner::RngSeed,
};

fn name<T: From<&'static str> + std::fmt::Debug>(
    names: &'static [&'static str],
) -> impl Strategy<Value = T> {
    one_of(names).prop_map(T::from)
}

fn ip(network: u8, hosts: u8) -> impl Strategy<Value = IpAddr> {
    (1..=hosts).prop_map(move |host| [10, network, 0, host].into())
}

const NODES: &[&str] = &["a1", "a2", "b1"];
const ZONES: &[&str] = &["a", "b"];
const SERVICES: &[&str] = &["one", "two", "three"];
const SLICES: &[&str] = &["s1", "s2", "s3", "s4", "s5"];

prop_compose! {
    fn endpoint()(
        ip in ip(244, 8),
        (ready, serving, terminating) in (prop::bool::weighted(0.7), any::<bool>(), any::<bool>()),
        (node, zone) in (option::of(name(NODES)), option::of(name(ZONES))),
        for_nodes in option::weighted(0.6, name::<Arc<str>>(NODES)),
        for_zones in option::weighted(0.9, name::<Arc<str>>(ZONES)),
    ) -> SliceEndpoint {
        let (for_nodes, for_zones) = (for_nodes.into_iter().collect(), for_zones.into_iter().collect());
        SliceEndpoint { ip, ready, serving, terminating, node, zone, for_nodes, for_zones, is_zone_inferred: false }
    }
}

fn port(name: &str, protocol: Protocol, node_port: Option<u16>) -> ServicePort {
    ServicePort { name: name.into(), protocol, port: 80, node_port }
}

prop_compose! {
    fn slice()(service in name(SERVICES), endpoints in vec(endpoint(), 0..5)) -> Slice {
        let ports = [("a", Protocol::TCP), ("b", Protocol::TCP), ("u", Protocol::UDP)];
        let ports = ports.map(|(name, protocol)| SlicePort { name: name.into(), protocol, port: 8080 });
        Slice { service, ports: ports.into(), endpoints, ..Slice::default() }
    }
}

prop_compose! {
    /// The addresses are few, so that Services clash and hand frontends to each other.
    fn service()(
        (cluster_ip, external_ips, ingress_ips) in (ip(96, 4), vec(ip(96, 6), 0..3), vec(ip(96, 6), 0..2)),
        (tcp, udp, node_port) in (one_of(&["a", "b"]), any::<bool>(), option::of(30_000..30_002_u16)),
        policies in [one_of(&[Policy::Cluster, Policy::Local]), one_of(&[Policy::Cluster, Policy::Local])],
        (created, affinity_seconds, ranges) in (name(&["1", "2"]), 0..2_u32, vec(ip(1, 3), 0..3)),
        cap in option::of(Just("1.1")),
    ) -> Service {
        let ports = [Some(port(tcp, Protocol::TCP, node_port)), udp.then(|| port("u", Protocol::UDP, None))];
        Service {
            created,
            cluster_ips: vec![cluster_ip],
            external_ips,
            ingress_ips,
            source_ranges: ranges.into_iter().map(Into::into).collect(),
            ports: ports.into_iter().flatten().collect(),
            internal_policy: policies[0],
            external_policy: policies[1],
            affinity_seconds,
            settings: cap.map(|it| Settings { cap: Setting::On(it.parse().unwrap()), ..Settings::default() }.into()),
            ..Service::default()
        }
    }
}

#[derive(Clone, Debug)]
enum Step {
    Service(Box<str>, Option<Service>),
    Slice(Box<str>, Option<Slice>),
    Zone(Option<Box<str>>),
    /// A Service and a slice go while the watches are broken, and a relist follows.
    Relist(Box<str>, Box<str>),
    Sync,
    /// The agent dies this many writes into a sync, and another starts.
    Crash(usize),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (name(SERVICES), option::weighted(0.8, service())).prop_map(|(name, it)| Step::Service(name, it)),
        6 => (name(SLICES), option::weighted(0.8, slice())).prop_map(|(name, it)| Step::Slice(name, it)),
        1 => option::of(name(ZONES)).prop_map(Step::Zone),
        1 => (name(SERVICES), name(SLICES)).prop_map(|(service, slice)| Step::Relist(service, slice)),
        6 => Just(Step::Sync),
        2 => (0..20_usize).prop_map(Step::Crash),
    ]
}

/// What the API server holds.
#[derive(Default)]
struct Truth {
    services: BTreeMap<ObjectName, Service>,
    slices: BTreeMap<ObjectName, Slice>,
    node: Node,
}

fn set<T: Clone>(
    objects: &mut BTreeMap<ObjectName, T>,
    name: &str,
    object: Option<T>,
) -> Change<T> {
    let name = ObjectName::new("default", name);
    objects.remove(&name);
    objects.extend(object.clone().map(|object| (name.clone(), object)));
    Change::Set(name, object)
}

fn list<T: Clone>(objects: &BTreeMap<ObjectName, T>) -> impl Iterator<Item = Change<T>> {
    let sets = objects.iter().map(|(name, object)| Change::Set(name.clone(), Some(object.clone())));
    [Change::ListBegins].into_iter().chain(sets).chain([Change::ListEnds])
}

impl Truth {
    fn list_into(&self, cluster: &mut Cluster) {
        let node = BTreeMap::from([(ObjectName::new("", "a1"), self.node.clone())]);
        let updates =
            list(&self.services).map(Update::Service).chain(list(&self.slices).map(Update::Slice));
        updates.chain(list(&node).map(Update::Node)).for_each(|update| cluster.apply(update));
    }
}

struct Agent {
    cluster: Cluster,
    tables: Tables<ModelStore>,
    now: Instant,
}

impl Agent {
    fn start(truth: &Truth, store: ModelStore) -> Self {
        let (mut cluster, now) = (Cluster::new("a1"), Instant::now());
        truth.list_into(&mut cluster);
        Self { cluster, tables: Tables::adopt(store, now).unwrap().with_failover(true), now }
    }

    fn sync(&mut self) -> anyhow::Result<()> {
        self.now += Duration::from_millis(200);
        let touched = self.cluster.take_touched();
        self.tables.sync(&self.cluster, &touched, self.now).map(drop)
    }

    /// The frontends, the number of backend places, and every entry that has no set id in it.
    fn settled(mut self) -> (Vec<String>, usize, Vec<Entry>) {
        self.sync().unwrap();
        while self.tables.next_due().is_some() {
            self.sync().unwrap();
        }
        let entries = self.tables.store().entries.borrow().clone().into_values();
        let (places, rest): (Vec<_>, Vec<_>) =
            entries.partition(|it| matches!(it, Entry::Backend(..)));
        let without_ids = rest.into_iter().map(|mut entry| {
            if let Entry::Frontend(_, frontend) = &mut entry {
                (frontend.cluster.id, frontend.local.id, frontend.wider.id) = (0, 0, 0);
            }
            entry
        });
        (self.tables.store().describe(), places.len(), without_ids.collect())
    }
}

fn play(steps: Vec<Step>, store: &ModelStore) -> (Truth, Agent) {
    let mut truth = Truth::default();
    let mut agent = Agent::start(&truth, store.clone());
    for step in steps {
        match step {
            Step::Service(name, it) => {
                agent.cluster.apply(Update::Service(set(&mut truth.services, &name, it)));
            }
            Step::Slice(name, it) => {
                agent.cluster.apply(Update::Slice(set(&mut truth.slices, &name, it)));
            }
            Step::Zone(zone) => {
                truth.node.zone = zone;
                agent.cluster.apply(Update::Node(Change::Set(
                    ObjectName::new("", "a1"),
                    Some(truth.node.clone()),
                )));
            }
            Step::Relist(service, slice) => {
                set(&mut truth.services, &service, None);
                set(&mut truth.slices, &slice, None);
                truth.list_into(&mut agent.cluster);
            }
            Step::Sync => agent.sync().unwrap(),
            Step::Crash(writes) => {
                store.steps_left.replace(writes);
                let _ = agent.sync();
                store.steps_left.replace(usize::MAX);
                agent = Agent::start(&truth, store.clone());
            }
        }
    }
    (truth, agent)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn incremental_updates_equal_a_rebuild_from_scratch(steps in vec(step(), 0..60)) {
        let (truth, agent) = play(steps, &ModelStore::new(1000, 1000));
        prop_assert_eq!(agent.settled(), Agent::start(&truth, ModelStore::new(1000, 1000)).settled());
    }

    #[test]
    fn small_tables_never_overflow_and_end_up_empty(mut steps in vec(step(), 0..60)) {
        steps.extend(SERVICES.iter().map(|name| Step::Service((*name).into(), None)));
        let (_, agent) = play(steps, &ModelStore::new(8, 6));
        prop_assert_eq!(agent.settled(), (vec![], 0, vec![]));
    }

    #[test]
    fn a_restart_with_nothing_changed_writes_nothing(steps in vec(step(), 0..40)) {
        let store = ModelStore::new(1000, 1000);
        let (truth, agent) = play(steps, &store);
        agent.settled();
        store.steps_left.replace(0);
        prop_assert!(Agent::start(&truth, store).sync().is_ok());
    }

    #[test]
    fn selection_never_strands_a_client_and_hints_only_narrow(
        slices in vec(slice(), 0..3),
        zone in option::of(name::<String>(ZONES)),
    ) {
        let here = Viewpoint { name: "a1", zone: zone.as_deref() };
        let ports = [port("a", Protocol::TCP, None)];
        let chosen = select(&ports[0], Family::V4, &SlicesByPort::new(&ports, &slices), here, &Steering::default());
        let ready = chosen.all.iter().filter(|it| it.endpoint.ready).count();
        let is_usable = |it: &SliceEndpoint| it.ready || it.serving && it.terminating;
        prop_assert_eq!(chosen.cluster.is_empty(), !chosen.all.iter().any(|it| is_usable(it.endpoint)));
        prop_assert!(chosen.cluster.iter().all(|it| is_usable(it.endpoint) && it.endpoint.ready == (ready > 0)));
        prop_assert!(chosen.local.iter().all(|it| is_usable(it.endpoint) && it.endpoint.node.as_deref() == Some("a1")));
        prop_assert!(!matches!(chosen.scope, Scope::Everywhere(_)) || chosen.cluster.len() == ready);
        let listed: BTreeSet<_> = slices.iter().flat_map(|it| &it.endpoints).map(|it| it.ip).collect();
        prop_assert_eq!(chosen.all.iter().map(|it| it.endpoint.ip).collect::<Vec<_>>(), Vec::from_iter(listed));
    }
}

#[test]
fn many_services_at_once_are_written_as_they_are_one_by_one_also_after_a_crash() {
    let (mut truth, store) = (Truth::default(), ModelStore::new(1000, 1000));
    let mut singly = Agent::start(&truth, ModelStore::new(1000, 1000));
    for index in 0..600_u16 {
        let [high, low] = index.to_be_bytes();
        let (cluster_ips, ports) =
            (vec![[10, 96, high, low].into()], vec![port("a", Protocol::TCP, None)]);
        let service = Service { cluster_ips, ports, ..Service::default() };
        let change = set(&mut truth.services, &index.to_string(), Some(service));
        singly.cluster.apply(Update::Service(change));
        singly.sync().unwrap();
    }
    store.steps_left.replace(100);
    assert!(Agent::start(&truth, store.clone()).sync().is_err());
    store.steps_left.replace(usize::MAX);
    assert_eq!(Agent::start(&truth, store).settled(), singly.settled());
}

#[test]
fn one_endpoint_change_writes_the_same_among_any_number_of_services() {
    let writes = [1_u8, 100].map(|count| {
        let mut truth = Truth::default();
        for index in 0..count {
            let (cluster_ips, ports) =
                (vec![[10, 96, 0, index].into()], vec![port("a", Protocol::TCP, None)]);
            set(
                &mut truth.services,
                &index.to_string(),
                Some(Service { cluster_ips, ports, ..Service::default() }),
            );
        }
        let store = ModelStore::new(1000, 1000);
        let mut agent = Agent::start(&truth, store.clone());
        agent.sync().unwrap();
        let endpoint = SliceEndpoint::at([10, 244, 0, 1].into());
        let ports = vec![SlicePort { name: "a".into(), protocol: Protocol::TCP, port: 8080 }];
        let slice =
            Slice { service: "0".into(), ports, endpoints: vec![endpoint], ..Slice::default() };
        agent.cluster.apply(Update::Slice(set(&mut truth.slices, "slice", Some(slice))));
        store.steps_left.replace(100);
        agent.sync().unwrap();
        100 - store.steps_left.take()
    });
    // The scope's code, the backend and the frontend.
    assert_eq!(writes, [3, 3]);
}
