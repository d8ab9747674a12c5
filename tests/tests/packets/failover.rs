//! Which backend a retransmitted SYN goes to.

use std::{sync::Arc, time::Instant};

use anyhow::Context;
use lb_agent::datapath::MapStore;
use lb_common::SettingsFlags;
use lb_core::{
    cluster::{Change, Cluster, Update},
    tables::Tables,
};
use lb_kube::{Kind, Object};
use serde_json::{Value, json};

use crate::prelude::*;

fn set<T: Kind>(object: &Value) -> Result<Change<T>> {
    let object: Object<T> = serde_json::from_str(&object.to_string())?;
    Ok(Change::Set(object.name, object.model))
}

/// A pod on node `a1`, and a Service whose backends are named by their nodes.
struct Scene {
    datapath: Datapath,
    nodes: Vec<&'static str>,
    client: SocketAddr,
}

impl Scene {
    /// Each backend is hinted for the zone that its node's name begins with.
    fn new(spec: &Value, nodes: &[&'static str]) -> Result<Self> {
        let Cast { pod, frontend, .. } = cast(Family::V4);
        let datapath = Datapath::new()?;
        datapath.change_settings(|it| it.flags.insert(SettingsFlags::FAILOVER))?;

        let endpoint = |(host, node): (usize, &&str)| {
            let (address, zone) = (format!("10.9.0.{host}"), &node[..1]);
            json!({ "addresses": [address], "nodeName": node, "zone": zone, "hints": { "forZones": [{ "name": zone }] } })
        };
        let mut service = json!({ "metadata": { "name": "web" }, "spec": spec });
        (service["spec"]["clusterIP"], service["spec"]["ports"]) =
            (json!(frontend.ip()), json!([{ "port": 80 }]));
        let mut cluster = Cluster::new("a1");
        cluster.apply(Update::Node(set(
            &json!({ "metadata": { "labels": { "topology.kubernetes.io/zone": "a" } } }),
        )?));
        cluster.apply(Update::Service(set(&service)?));
        cluster.apply(Update::Slice(set(&json!({
            "metadata": { "labels": { "kubernetes.io/service-name": "web" } },
            "addressType": "IPv4",
            "ports": [{ "name": "", "port": 80 }],
            "endpoints": nodes.iter().enumerate().map(endpoint).collect::<Value>(),
        }))?));
        let touched = cluster.take_touched();
        let mut tables = Tables::adopt(MapStore(Arc::clone(&datapath.maps)), Instant::now())?
            .with_failover(true);
        tables.sync(&cluster, &touched, Instant::now())?;
        Ok(Self { datapath, nodes: nodes.into(), client: pod })
    }

    /// Sends the client's SYN, and returns the number of the backend that it goes to.
    fn syn(&mut self) -> Result<usize> {
        let syn = Packet::new(self.client, cast(Family::V4).frontend, Body::Tcp(SYN, 7, 0));
        let (verdict, out) = self.datapath.run("tc_ingress", &syn.bytes()?)?;
        assert_eq!(verdict, NEXT);
        Ok((*out.get(ETHERNET + 19).context("too short")?).into())
    }

    /// The nodes that a new connection's SYN and its retransmissions go to.
    fn attempts<const N: usize>(&mut self) -> Result<[&'static str; N]> {
        self.client.set_port(self.client.port() + 1);
        let mut nodes = [""; N];
        for node in &mut nodes {
            let backend = self.syn()?;
            *node = self.nodes[backend];
        }
        Ok(nodes)
    }

    fn forget_suspects(&self) -> Result<()> {
        let suspects = &self.datapath.maps.suspects;
        suspects.entries()?.iter().try_for_each(|(key, _)| suspects.delete(key))
    }
}

#[test]
fn a_retry_stays_in_scope_and_avoids_the_silent_node() -> Result<()> {
    let mut scene = Scene::new(&json!({}), &["a2", "a2", "a2", "a3", "b1"])?;
    for _ in 0..30 {
        let mut nodes = scene.attempts::<2>()?;
        nodes.sort_unstable();
        assert_eq!(nodes, ["a2", "a3"]);
        scene.forget_suspects()?;
    }
    assert_eq!(scene.datapath.counter(Counter::Failovers)?, 30);
    assert_eq!(
        scene.datapath.maps.flow_index.count()?,
        3 * 30,
        "the first attempts have left nothing"
    );
    Ok(())
}

#[test]
fn an_unresponsive_node_costs_two_retries_at_most_and_one_once_it_is_known() -> Result<()> {
    let mut scene = Scene::new(&json!({}), &["a2", "a2", "b1"])?;
    assert_eq!(scene.attempts()?, ["a2", "a2", "b1"]);
    assert_eq!(scene.attempts()?, ["a2", "b1"]);
    let mut scene = Scene::new(&json!({}), &["a2", "a2", "a2", "a2", "a2", "b1"])?;
    assert_eq!(scene.attempts()?, ["a2", "a2", "b1"]);
    Ok(())
}

#[test]
fn a_retry_leaves_another_zone_that_is_silent() -> Result<()> {
    let mut scene = Scene::new(&json!({}), &["b1", "b2", "b3", "c1", "c2", "c3"])?;
    for _ in 0..30 {
        let [first, second] = scene.attempts()?;
        assert_ne!(first[..1], second[..1]);
        scene.forget_suspects()?;
    }
    Ok(())
}

#[test]
fn a_local_policy_is_never_broken() -> Result<()> {
    let local = json!({ "internalTrafficPolicy": "Local" });
    let mut scene = Scene::new(&local, &["a1", "a2", "b1"])?;
    assert_eq!((scene.attempts()?, scene.datapath.counter(Counter::Failovers)?), (["a1"; 4], 0));
    let mut scene = Scene::new(&local, &["a1", "a1", "a2", "b1"])?;
    assert_eq!((scene.attempts()?, scene.datapath.counter(Counter::Failovers)?), (["a1"; 4], 3));
    Ok(())
}

#[test]
fn a_backend_that_has_answered_is_kept() -> Result<()> {
    let mut scene = Scene::new(&json!({}), &["a2", "b1"])?;
    assert_eq!(scene.syn()?, 0);
    let answer = Packet::new("10.9.0.0:80".parse()?, scene.client, Body::Tcp(SYN | ACK, 1, 8));
    scene.datapath.run("tc_egress", &answer.bytes()?)?;
    assert_eq!(scene.syn()?, 0);
    Ok(())
}

#[test]
fn a_client_with_affinity_always_fails_over_to_the_same_backend() -> Result<()> {
    let mut scene =
        Scene::new(&json!({ "sessionAffinity": "ClientIP" }), &["a2", "b1", "b2", "c1", "c2"])?;
    let first = scene.attempts::<2>()?;
    for _ in 0..20 {
        assert_eq!(scene.attempts()?, first);
    }
    Ok(())
}
