//! `least-connections`, `source-hash` and slow start.

use std::{collections::BTreeSet, net::SocketAddr};

use crate::prelude::*;

scenarios! {
    new_connections_go_to_the_backends_that_have_the_fewest[Ours],
    a_client_has_one_backend_on_every_node_and_keeps_it_when_another_goes[Ours, AnyNetwork],
    a_new_endpoint_starts_slowly_and_a_restart_does_not_begin_that_again[FastPath, AnyNetwork, Alone],
    an_ipvs_scheduler_is_the_default_algorithm_and_counts_survive_a_restart[FastPath, AnyNetwork, Alone],
}

/// Opens so many connections, and returns each with its server.
pub(crate) fn hold(from: &Host, to: SocketAddr, count: usize) -> Result<Vec<(Client, String)>> {
    let open = |_| {
        let client = Client::connect(from, Tcp, to)?;
        client.ask().map(|it| (client, it.server))
    };
    (0..count).map(open).collect()
}

/// One field of each backend of a Service's first frontend.
fn column(node: &Node, web: &Service, field: &str) -> Result<Vec<Value>> {
    let frontend = node.dump(&format!("services -s {}", web.name))?[0].take();
    Ok(frontend["backends"].as_array().into_iter().flatten().map(|it| it[field].clone()).collect())
}

fn await_open(node: &Node, web: &Service, count: u64) -> Result<()> {
    eventually("the counts are true", || {
        let counts = column(node, web, "connections")?;
        ensure!(counts.iter().map(Value::as_u64).sum::<Option<u64>>() == Some(count), "{counts:?}");
        Ok(())
    })
}

fn new_connections_go_to_the_backends_that_have_the_fewest(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, c1] = cluster.nodes()?;
    let pods = [a2, b1, c1].map(|it| &it.servers[0]);
    for from in [&a1.client, &a1.host] {
        let web = cluster.service(&json!({}), &[pods[0].into()])?;
        // Half of them are older than the algorithm.
        let older = hold(from, web.at(Family::V4), 10)?;
        web.annotate(&json!({ "zonelb/algorithm": "least-connections" }))?;
        cluster.settle()?;
        let newer = hold(from, web.at(Family::V4), 10)?;
        cluster.update(&web, &pods.map(Endpoint::from))?;
        await_open(a1, &web, 20)?;
        let next = hold(from, web.at(Family::V4), 40)?;
        let first = next.iter().filter(|it| it.1 == pods[0].name).count();
        ensure!(first <= 8, "the first has got {first} more from {}", from.name);
        older.into_iter().try_for_each(|it| it.0.abort())?;
        drop(next);
        await_open(a1, &web, 10)?;
        // As if they had expired.
        a1.host.run(&format!("conntrack -D -d {}", web.ips.0[0]))?;
        await_open(a1, &web, 0)?;
        drop(newer);
    }
    Ok(())
}

fn a_client_has_one_backend_on_every_node_and_keeps_it_when_another_goes(
    cluster: &Cluster,
) -> Result<()> {
    let pods: Vec<_> = cluster.nodes.iter().flat_map(|it| &it.servers).collect();
    let endpoints = |pods: &[&Host]| pods.iter().copied().map(Endpoint::from).collect::<Vec<_>>();
    let web = cluster.service(&json!({ "type": "NodePort" }), &endpoints(&pods))?;
    web.annotate(&json!({ "zonelb/algorithm": "source-hash", "zonelb/slow-start": "soon" }))?;
    cluster.settle()?;
    let mut ways = vec![Vec::new()];
    for node in &cluster.nodes {
        for transport in TRANSPORTS {
            ways[0].push((
                &cluster.outside,
                transport,
                node.host.ips.at(Family::V4, node_port(&web, transport)?),
            ));
            ways.push(vec![(&node.host, transport, web.at(Family::V6)); 3]);
        }
        ways.push(TRANSPORTS.map(|it| (&node.client, it, web.at(Family::V4))).repeat(2));
    }
    let server = |ways: &Vec<(&Host, Transport, SocketAddr)>| {
        let all: BTreeSet<_> =
            ways.iter().map(|it| Ok(ask(it.0, it.1, it.2)?.server)).collect::<Result<_>>()?;
        ensure!(all.len() == 1, "{} reaches {all:?}", ways[0].0.name);
        all.into_iter().next().context("none")
    };
    let before: Vec<_> = ways.iter().map(server).collect::<Result<_>>()?;
    ensure!(before.iter().collect::<BTreeSet<_>>().len() > 3, "{before:?}");
    cluster.update(&web, &endpoints(&pods[3..]))?;
    for (ways, before) in
        ways.iter().zip(before).filter(|it| pods[3..].iter().any(|pod| pod.name == it.1))
    {
        assert_eq!(server(ways)?, before);
    }
    expect_logged(&cluster.nodes[0], r#"ignoring zonelb/slow-start "soon""#)
}

fn a_new_endpoint_starts_slowly_and_a_restart_does_not_begin_that_again(
    cluster: &Cluster,
) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let ([old, new], web) =
        ([a2, b1].map(|it| &it.servers[0]), Service::create(&cluster.api, &json!({}))?);
    web.annotate(&json!({ "zonelb/slow-start": "1h" }))?;
    cluster.update(&web, &[old.into()])?;
    cluster.update(&web, &[old.into(), new.into()])?;
    let weight = || {
        let shares: Vec<_> = column(a1, &web, "share")?.iter().filter_map(Value::as_f64).collect();
        anyhow::Ok(shares[1] / shares[0])
    };
    ensure!((weight()? - 0.1).abs() < 0.001 && a1.lbctl("dump")?.contains("9%, warming"));
    let got = spread(&a1.client, Tcp, web.at(Family::V4), 400)?[&new.name];
    ensure!((8..=75).contains(&got), "{got}");
    web.annotate(&json!({ "zonelb/slow-start": "8s" }))?;
    eventually("it grows", || weight().and_then(|it| (it > 0.3).then_some(()).context(it)))?;
    let before = weight()?;
    cluster.restart_proxy(a1, &[])?;
    let after = weight()?;
    ensure!(after >= before, "{before} has become {after}");
    eventually("it is warm", || {
        (column(a1, &web, "share")? == [0.5; 2]).then_some(()).context("not yet")
    })
}

fn an_ipvs_scheduler_is_the_default_algorithm_and_counts_survive_a_restart(
    cluster: &Cluster,
) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &b1.servers.each_ref().map(Endpoint::from))?;
    let algorithm = |flags: &[&str]| {
        cluster.restart_proxy(a1, flags)?;
        anyhow::Ok(a1.dump(&format!("services -s {}", web.name))?[0]["algorithm"].take())
    };
    assert_eq!(algorithm(&["--ipvs-scheduler=sh"])?, "random");
    let file = crate::configuration::write_file("mode: ipvs\nipvs: {scheduler: mh}")?;
    assert_eq!(algorithm(&[file])?, "source-hash");
    let flags = ["--proxy-mode=ipvs", "--ipvs-scheduler=wlc"];
    assert_eq!(algorithm(&flags)?, "least-connections");
    let mut held = hold(&a1.client, web.at(Family::V4), 12)?;
    a1.kill_proxy();
    held.truncate(5);
    await_open(a1, &web, 5)?;
    algorithm(&flags)?;
    await_open(a1, &web, 5)
}
