//! Objects whose sizes multiply. Work that grew faster than they do would keep these from ending.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Instant,
};

use anyhow::Result;
use lb_common::Protocol;
use lb_core::{
    cluster::{Change, Cluster, Update},
    limits::Limits,
    model::{Node, ObjectName, Service, ServicePort, Slice, SliceEndpoint, SlicePort},
    tables::{Capacity, Entry, Key, Store, Tables},
    targets::Targets,
};

const CAPACITY: Capacity = Capacity { frontends: 131_072, backends: 524_288 };

/// Tables of the default sizes, which forget what they are given.
struct Sink;

impl Store for Sink {
    fn capacity(&self) -> Capacity {
        CAPACITY
    }

    fn entries(&self) -> Result<impl Iterator<Item = Entry>> {
        Ok(std::iter::empty())
    }

    fn put(&mut self, _: Entry) -> Result<()> {
        Ok(())
    }

    fn delete(&mut self, _: Key) -> Result<()> {
        Ok(())
    }
}

fn name(text: &str) -> ObjectName {
    ObjectName::new("default", text)
}

fn ip(network: u32, host: usize) -> std::net::IpAddr {
    Ipv4Addr::from_bits(network << 24 | u32::try_from(host).unwrap()).into()
}

fn slice(service: &str, ports: u16, endpoints: usize) -> Slice {
    let port =
        |port: u16| SlicePort { name: port.to_string().into(), protocol: Protocol::TCP, port };
    Slice {
        service: service.into(),
        ports: (1..=ports).map(port).collect(),
        endpoints: (0..endpoints).map(|host| SliceEndpoint::at(ip(10, host))).collect(),
        ..Slice::default()
    }
}

struct Agent {
    cluster: Cluster,
    tables: Tables<Sink>,
    targets: Targets,
}

impl Agent {
    fn new() -> Self {
        let targets = Targets::adopt("a1", Vec::new(), 2 * CAPACITY.backends, Limits::DEFAULT);
        let tables = Tables::adopt(Sink, Instant::now()).unwrap();
        Self { cluster: Cluster::new("a1"), tables, targets }
    }

    /// Adds a Service and its slice. All have the same endpoints.
    fn add(&mut self, text: &str, ports: u16, endpoints: usize, change: impl FnOnce(&mut Service)) {
        let port = |port: u16| ServicePort {
            name: port.to_string().into(),
            protocol: Protocol::TCP,
            port,
            node_port: None,
        };
        let mut service = Service {
            cluster_ips: vec![ip(11, self.cluster.service_count())],
            ports: (1..=ports).map(port).collect(),
            ..Service::default()
        };
        change(&mut service);
        self.cluster.apply(Update::Service(Change::Set(name(text), Some(service))));
        self.set_slice(text, Some(slice(text, ports, endpoints)));
    }

    fn set_slice(&mut self, text: &str, slice: Option<Slice>) {
        self.cluster.apply(Update::Slice(Change::Set(name(text), slice)));
    }

    fn settle(&mut self) {
        self.sync();
        while self.tables.has_queue() {
            self.sync();
        }
    }

    /// The Services that one sync has dealt with, and how many entries for counting it has written.
    fn sync(&mut self) -> (Vec<String>, usize) {
        let touched = self.cluster.take_touched();
        let synced = self.tables.sync(&self.cluster, &touched, Instant::now()).unwrap();
        let shared: BTreeMap<_, _> =
            touched.iter().map(|it| (it.clone(), self.cluster.share(it))).collect();
        self.targets.update(None, &shared);
        let mut writes = 0;
        let count = |_: &_, _: Option<&_>| {
            writes += 1;
            Ok(())
        };
        self.targets.flush(count).unwrap();
        (synced.services.iter().map(|it| it.name.to_string()).collect(), writes)
    }
}

#[test]
fn each_port_of_a_wide_service_is_written_once() {
    let mut agent = Agent::new();
    agent.add("wide", 20_000, 5, |_| {});
    assert_eq!(agent.sync().1, 100_000);
    assert_eq!(agent.tables.used(), Capacity { frontends: 20_000, backends: 100_000 });
}

#[test]
fn pods_and_an_address_that_many_services_share_are_written_once() {
    let mut agent = Agent::new();
    for index in 0..20_000 {
        agent.add(&index.to_string(), 1, 3, |it| it.external_ips = vec![ip(12, 1)]);
    }
    assert_eq!(agent.sync().1, 3);
    assert_eq!(agent.tables.used(), Capacity { frontends: 20_001, backends: 60_000 });
    agent.set_slice("7", None);
    assert_eq!(agent.sync(), (vec!["7".into()], 3));
}

#[test]
fn a_huge_slice_is_named_and_its_siblings_are_still_counted() {
    let mut agent = Agent::new();
    agent.add("headless", 2, 3, |it| *it = Service::default());
    agent.set_slice("huge", Some(slice("headless", 20_000, 1000)));
    assert_eq!(agent.sync().1, 6);
    let refusals: Vec<_> = agent.targets.refusals().collect();
    assert!(
        matches!(&refusals[..], [it] if it.starts_with("EndpointSlice default/huge of Service default/headless"))
    );
    agent.set_slice("huge", None);
    assert_eq!((agent.sync().1, agent.targets.refusals().count()), (0, 0));
}

#[test]
fn a_service_past_a_limit_is_left_as_it_was_and_alone() {
    let mut agent = Agent::new();
    agent.add("grows", 1024, 128, |_| {});
    agent.add("small", 1, 1, |_| {});
    agent
        .add("addresses", 1000, 0, |it| it.external_ips = (0..1000).map(|it| ip(12, it)).collect());
    agent.sync();
    agent.set_slice("grows", Some(slice("grows", 1024, 129)));
    agent.sync();
    assert_eq!(agent.tables.left_out(), &BTreeSet::from(["addresses", "grows"].map(name)));
    assert_eq!(agent.tables.used(), Capacity { frontends: 1025, backends: 131_073 });
}

#[test]
fn a_small_change_waits_for_one_big_service_and_the_big_ones_take_turns() {
    let mut agent = Agent::new();
    agent.sync();
    for big in ["a", "b", "c"] {
        agent.add(big, 200, 200, |_| {});
    }
    assert_eq!(agent.sync().0, ["a"]);
    agent.add("small", 1, 1, |_| {});
    agent.set_slice("a", Some(slice("a", 200, 201)));
    assert_eq!(agent.sync().0, ["small"]);
    // Small changes without end hold up no turn for ever.
    agent.set_slice("small", Some(slice("small", 1, 2)));
    assert_eq!([(); 3].map(|()| agent.sync().0), [&["small", "b"][..], &["c"], &["a"]]);
    assert!(agent.tables.is_up_to_date());
}

#[test]
fn addresses_that_find_no_room_take_no_memory_and_keep_out_no_small_service() {
    let mut agent = Agent::new();
    for index in 0..500 {
        let own = (0..250).map(|host| ip(12, 250 * index + host)).collect();
        agent.add(&format!("big-{index:03}"), 250, 0, |it| it.external_ips = own);
    }
    agent.add("small", 1, 1, |_| {});
    assert_eq!(agent.sync().0.len(), 1 + 22);
    agent.settle();
    assert_eq!((agent.tables.left_out().len(), agent.tables.used().frontends), (498, 125_501));
    for gone in 0..498 {
        agent.cluster.apply(Update::Service(Change::Set(name(&format!("big-{gone:03}")), None)));
    }
    agent.settle();
    assert_eq!((agent.tables.left_out().len(), agent.tables.used().frontends), (0, 125_501));
}

#[test]
fn the_cap_divides_among_as_many_zones_as_endpoints() {
    let mut agent = Agent::new();
    let node = Node { zone: Some("0".into()), ..Node::default() };
    agent.cluster.apply(Update::Node(Change::Set(ObjectName::new("", "a1"), Some(node))));
    agent.add("zones", 1, 0, |it| {
        for (key, text) in [("max-overload", "1"), ("demand", "0=1")] {
            it.settings.get_or_insert_default().set(key, text).unwrap();
        }
    });
    let mut slice = slice("zones", 1, 100_000);
    for (zone, endpoint) in slice.endpoints.iter_mut().enumerate() {
        endpoint.for_zones = [zone.to_string().into()].into();
    }
    agent.set_slice("zones", Some(slice));
    agent.sync();
    assert_eq!(agent.tables.used().backends, 100_000);
}
