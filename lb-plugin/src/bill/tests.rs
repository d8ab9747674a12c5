//! From objects and rates to the advice, the patches and the page.

use lb_core::{
    traffic_stats::{Client, Key, Nearness},
    workload::Pod,
};
use lb_kube::Object;
use serde_json::{Value, json};

use super::{Names, Source, advise::write_patches, page, price::Prices, sample::Sample};
use crate::{
    explain::Objects,
    fleet::{Measurement, NodeRates, Rate},
};

const ZONES: [&str; 3] = ["a", "b", "c"];

/// The Service `shop/web`, and a node with a client in each zone.
#[derive(Clone)]
struct Story {
    /// The zone of each of its pods.
    pods: &'static [&'static str],
    owner: Option<&'static str>,
    volumes: Value,
    port: u16,
    selector: Value,
    annotations: Value,
    /// What each zone sends, in MB/s.
    demand: [f64; 3],
    kubelet: &'static str,
    provider: &'static str,
    is_observing: bool,
    client: Option<&'static str>,
    /// Whether each zone is a region of its own.
    are_regions: bool,
}

impl Default for Story {
    fn default() -> Self {
        Self {
            pods: &ZONES,
            owner: Some("ReplicaSet"),
            volumes: json!([]),
            port: 8080,
            selector: json!({ "app": "web" }),
            annotations: json!({}),
            demand: [3.0; 3],
            kubelet: "v1.34.3",
            provider: "aws:///eu-west-1a/i-0abc",
            is_observing: false,
            client: None,
            are_regions: false,
        }
    }
}

impl Story {
    fn names(&self) -> Names {
        let mut names = Names::default();
        let mut add_pod = |namespace: &str, kind: &str, name: &str, ip: String| {
            let owner = json!({ "apiVersion": "v1", "uid": "1", "controller": true, "kind": kind, "name": name });
            let pod = json!({
                "metadata": { "namespace": namespace, "name": "pod", "ownerReferences": [owner] },
                "spec": { "volumes": self.volumes },
                "status": { "podIPs": [{ "ip": ip }] },
            });
            let pod: Object<Pod> = serde_json::from_str(&pod.to_string()).unwrap();
            names.workloads.add(pod.model.unwrap());
        };
        add_pod("batch", "Job", "pull", "10.0.0.0".into());
        add_pod("batch-2", "ReplicaSet", "cart", "10.0.0.1".into());
        let endpoint = |(at, zone)| {
            self.owner.iter().for_each(|kind| add_pod("shop", kind, "web", format!("10.1.0.{at}")));
            json!({ "addresses": [format!("10.1.0.{at}")], "zone": zone, "nodeName": zone })
        };
        let endpoints: Vec<_> = self.pods.iter().enumerate().map(endpoint).collect();
        let nodes = ZONES.map(|zone| {
            json!({
                "kind": "Node",
                "metadata": { "name": zone, "labels": { "topology.kubernetes.io/zone": zone } },
                "spec": { "providerID": self.provider },
                "status": { "nodeInfo": { "kubeletVersion": self.kubelet } },
            })
        });
        let service = json!({
            "kind": "Service",
            "metadata": { "name": "web", "annotations": self.annotations },
            "spec": { "clusterIP": "10.96.0.9", "ports": [{ "port": 80 }], "selector": self.selector },
        });
        let slice = json!({
            "kind": "EndpointSlice",
            "metadata": { "name": "web-1", "labels": { "kubernetes.io/service-name": "web" } },
            "addressType": "IPv4", "ports": [{ "port": self.port }], "endpoints": endpoints,
        });
        Names { objects: Some(Objects::of(nodes.into_iter().chain([service, slice]))), ..names }
    }

    /// Each zone's client spreads its traffic evenly over the pods.
    fn sample(&self) -> Sample {
        let node = |(at, zone): (u8, &str)| {
            let (name, is_observing) = (Some(zone.to_owned()), self.is_observing);
            let mut node = NodeRates {
                node: name.clone(),
                zone: name,
                is_observing,
                seconds: 15.0,
                ..NodeRates::default()
            };
            node.regions.0.extend(
                ZONES.map(|it| (it.into(), it.into())).into_iter().filter(|_| self.are_regions),
            );
            let bytes =
                self.demand[usize::from(at)] * 1e6 / lb_core::overload::real(self.pods.len());
            for to in self.pods {
                let whole = Key {
                    namespace: "shop".into(),
                    service: "web".into(),
                    headless: false,
                    locality: if *to == zone { Nearness::SameZone } else { Nearness::CrossZone },
                    backend_zone: None,
                    direct: false,
                    client: None,
                    tenancy: None,
                };
                let client = Some(Client::Pod([10, 0, 0, at].into()));
                let part = Key {
                    backend_zone: (*to != zone).then(|| (*to).into()),
                    client,
                    ..whole.clone()
                };
                *node.services.entry(whole).or_default() += Rate { bytes, ..Rate::default() };
                *node.clients.entry(part).or_default() += Rate { bytes, ..Rate::default() };
            }
            node
        };
        let measurement =
            Measurement { nodes: (0..).zip(ZONES).map(node).collect(), ..Measurement::default() };
        let source =
            Source { client: self.client.map(|it| it.parse().unwrap()), ..Source::default() };
        source.finish(measurement, &mut self.names(), None, &Prices::default()).unwrap()
    }

    fn advice(&self) -> Vec<String> {
        let sample = self.sample();
        sample.changes.iter().map(|it| it.brief(&sample.worth(it.saved))).collect()
    }

    fn patches(&self) -> (String, Vec<Value>) {
        let mut out = Vec::new();
        write_patches(&self.sample(), &mut out).unwrap();
        let text = String::from_utf8(out).unwrap();
        let patches = serde_saphyr::from_multiple(&text).unwrap();
        (text, patches)
    }

    fn page(&self) -> String {
        page::render(&self.sample(), jiff::Timestamp::UNIX_EPOCH).into_string()
    }
}

#[test]
fn no_replica_is_advised_or_counted_for_what_may_have_state() {
    let lone = Story { pods: &["a"], ..Story::default() };
    assert_eq!(lone.advice(), ["a replica in zone b and c, with PreferSameZone, saves 315.36"]);
    for story in [
        Story { owner: Some("StatefulSet"), ..lone.clone() },
        Story {
            volumes: json!([{ "persistentVolumeClaim": { "claimName": "data" } }]),
            ..lone.clone()
        },
        Story { port: 6379, ..lone.clone() },
        Story { owner: None, ..lone.clone() },
    ] {
        assert_eq!(story.advice(), ["it may have state; only moving its clients can help"]);
        let change = serde_json::to_value(&story.sample().changes[0]).unwrap();
        assert_eq!(
            (&change["saved_bytes_per_second"], &change["replicas"]),
            (&json!(0.0), &json!({}))
        );
        assert!(!story.page().contains("replica"));
    }
}

#[test]
fn a_saving_between_regions_has_their_price() {
    let azure = Story { provider: "azure:///subscriptions/1", ..Story::default() };
    assert!(azure.advice()[0].starts_with("PreferSameZone saves 6.0 MB/s"));
    let far = Story { are_regions: true, ..azure };
    assert!(far.advice()[0].starts_with("PreferSameZone saves 315.36"), "{:?}", far.advice());
}

#[test]
fn replicas_are_to_be_spread_only_if_that_would_help() {
    let skewed = Story { demand: [6.0, 1.5, 1.5], ..Story::default() };
    let first = |story: Story| story.advice()[0].split_once("x, so first ").unwrap().1.to_owned();
    assert_eq!(first(skewed.clone()), "add replicas in its zone");
    let six = Story { pods: &["a", "a", "b", "b", "c", "c"], ..skewed };
    assert_eq!(first(six.clone()), "spread the replicas a=4,b=1,c=1");
    assert_eq!(
        first(Story { owner: Some("StatefulSet"), ..six.clone() }),
        "check that it can take that"
    );
    assert!(six.patches().1.is_empty());
}

#[test]
fn a_safe_change_is_a_patch_that_the_server_takes() {
    for (kubelet, value) in [("v1.34.3", "PreferSameZone"), ("v1.33.4-eks-1", "PreferClose")] {
        let story = Story { kubelet, ..Story::default() };
        let (text, patches) = story.patches();
        let metadata = json!({ "name": "web", "namespace": "shop" });
        let spec = json!({ "trafficDistribution": value });
        assert_eq!(
            patches,
            [json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec })]
        );
        assert!(text.contains(&format!("# shop/web: {value} saves 315.36 USD a month")), "{text}");
        assert_eq!(story.page().contains("PreferSameZone"), value == "PreferSameZone");
    }
}

#[test]
fn an_observer_says_what_needs_the_proxy() {
    let annotations = json!({ "zonelb/prefer": "zone" });
    let hand_written = Story { selector: json!({}), ..Story::default() };
    assert_eq!(hand_written.patches().1[0]["metadata"]["annotations"], annotations);
    let observed = Story { is_observing: true, annotations, ..hand_written };
    assert!(
        observed.advice()[0]
            .starts_with("no selector; zonelb/prefer=zone saves 315.36 once zonelb is the proxy")
    );
    assert!(observed.patches().1.is_empty());
    let hot = Story { is_observing: true, demand: [6.0, 1.5, 1.5], ..Story::default() };
    assert!(hot.page().contains("zonelb/max-overload, which works once zonelb is the proxy"));
}

#[test]
fn money_is_shown_only_at_a_known_price_and_a_job_is_not_taken_to_run_all_month() {
    let page = Story::default().page();
    for words in [
        "315.36 USD a month",
        "at the rates of these 15 s",
        "its list of 2026-12",
        "only if it runs all month: batch/pull.",
    ] {
        assert!(page.contains(words), "{words}");
    }
    let unknown = Story { provider: "kind://podman/kind/worker", ..Story::default() };
    assert_eq!(unknown.advice(), ["PreferSameZone saves 6.0 MB/s; hottest pod 1.0x"]);
    assert!(!unknown.page().to_lowercase().contains("a month"));
}

#[test]
fn a_client_filter_keeps_what_that_client_sends_to_any_namespace() {
    for (client, name) in
        [("batch", "batch/pull"), ("batch-2/cart", "batch-2/cart"), ("10.0.0.2", "10.0.0.2")]
    {
        let sample = Story { client: Some(client), ..Story::default() }.sample();
        assert!(sample.clients.iter().all(|it| it.client == name));
        let total = serde_json::to_value(sample.total.bytes_per_second).unwrap();
        assert_eq!(
            total,
            json!({ "cross_zone": 2e6, "same_zone": 1e6, "same_node": 0.0, "unknown": 0.0, "cross_region": 0.0, "internet": 0.0 })
        );
        assert!(!sample.changes[0].is_risky());
    }
}
