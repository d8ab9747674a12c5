//! Backends that leave SYNs unanswered are skipped: by whom, and for how long.

use std::{net::SocketAddr, thread, time::Instant};

use lb_tests::flood::Flood;

use crate::prelude::*;

scenarios! {
    an_unresponsive_zone_is_skipped_by_every_kind_of_client_and_comes_back[FastPath, Alone],
    neither_a_blocked_pod_nor_a_forger_ejects_a_backend_for_others[FastPath, AnyNetwork, Alone],
    two_pods_that_a_policy_denies_move_no_session_of_a_third[FastPath, AnyNetwork, Alone],
}

/// Drops what matches, until it is dropped itself.
pub(crate) struct Blackout<'a>(&'a Host);

impl<'a> Blackout<'a> {
    pub(crate) fn new(host: &'a Host, matching: &str) -> Result<Self> {
        host.nft(&format!("table inet blackhole {{ chain in {{ type filter hook input priority 0; meta l4proto {{ tcp, udp }} {matching} counter drop; }}; }}"))?;
        Ok(Self(host))
    }

    fn dropped(&self) -> Result<u64> {
        let rules = self.0.run("nft list table inet blackhole")?;
        Ok(rules
            .split_once("packets ")
            .and_then(|it| it.1.split(' ').next())
            .context("no counter")?
            .parse()?)
    }
}

impl Drop for Blackout<'_> {
    fn drop(&mut self) {
        let _ = self.0.nft("delete table inet blackhole");
    }
}

/// Who skips each backend, with null for everyone.
fn skippers(node: &Node, web: &Service) -> Result<Vec<Vec<Value>>> {
    let frontend = node.dump(&format!("services -s {}", web.name))?[0].take();
    let clients = |it: &Value| {
        it["skipped"].as_array().into_iter().flatten().map(|it| it["client"].clone()).collect()
    };
    Ok(frontend["backends"].as_array().into_iter().flatten().map(clients).collect())
}

/// Several clients' connections at once, whatever becomes of them.
fn try_all(ways: &[(&Host, SocketAddr)]) {
    thread::scope(|scope| {
        for (from, to) in ways.repeat(4) {
            scope.spawn(move || fate(from, Tcp, to, 4 * SILENCE));
        }
    });
}

fn an_unresponsive_zone_is_skipped_by_every_kind_of_client_and_comes_back(
    cluster: &Cluster,
) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let (unresponsive, far) = (a2.add_pod()?, &b1.servers[0]);
    let web = cluster.service(
        &json!({ "type": "NodePort" }),
        &[Endpoint::from(&unresponsive).for_zone("a"), Endpoint::from(far).for_zone("b")],
    )?;
    let alone = cluster.service(&json!({}), &[(&unresponsive).into()])?;
    cluster.restart_proxy(a1, &["--failover-on-retry"])?;
    let (to, from_outside) =
        (web.at(Family::V4), a1.host.ips.at(Family::V4, node_port(&web, Tcp)?));
    let stream = Client::connect(&a1.client, Udp, to)?;
    assert_eq!(stream.ask()?.server, unresponsive.name);
    let blackout = Blackout::new(&unresponsive, "")?;

    // Each learns by itself, and together they are still only one pod.
    let ways = [(&a1.client, to), (&a1.host, to), (&cluster.outside, from_outside)];
    try_all(&ways);
    let own = [json!("node"), json!(a1.client.ips.0[0]), json!(cluster.outside.ips.0[0])];
    assert_eq!(skippers(a1, &web)?, [own]);
    try_all(&[(&a1.servers[0], to)]);
    ensure!(
        skippers(a1, &web)?[0][0].is_null()
            && a1.lbctl("dump")?.contains("skipped by all clients since")
    );
    let metric = format!(
        r#"zonelb_service_skipped_backends{{clients="all",namespace="default",service="{}"}}"#,
        web.name
    );
    assert_eq!(a1.metrics()?.get(&metric), Some(&1.0));

    let (before, start) = (blackout.dropped()?, Instant::now());
    for (from, to) in ways.into_iter().chain([(&a1.servers[1], to)]).cycle().take(200) {
        assert_eq!(ask(from, Tcp, to)?.server, far.name);
    }
    // The table picks for the node's UDP, and knows of no ejections.
    for from in [&a1.client, &a1.servers[1]] {
        expect_reach(from, Udp, to, &[far])?;
    }
    let probes = blackout.dropped()? - before;
    ensure!(probes <= 1 + start.elapsed().as_secs(), "{probes} probes in {:?}", start.elapsed());
    assert_eq!(stream.ask()?.server, far.name);

    drop(blackout);
    assert_eq!(ask(&a1.client, Tcp, alone.at(Family::V4))?.server, unresponsive.name);
    for (from, to) in ways {
        lb_tests::within(Duration::from_secs(30), "it is back", || {
            (ask(from, Tcp, to)?.server == unresponsive.name).then_some(()).context("not yet")
        })?;
    }
    expect_reach(&a1.client, Udp, to, &[&unresponsive])
}

fn neither_a_blocked_pod_nor_a_forger_ejects_a_backend_for_others(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let (picky, other) = (a2.add_pod()?, &b1.servers[0]);
    let web = cluster.service(&json!({}), &[(&picky).into(), other.into()])?;
    cluster.restart_proxy(a1, &["--failover-on-retry"])?;
    let (to, [first, second]) = (web.at(Family::V4), a1.servers.each_ref());
    let _blackout = Blackout::new(&picky, &format!("ip saddr != {}", a1.client.ips.0[0]))?;
    let await_skipping = |pod: &Host, meanwhile: &(dyn Fn() -> Result<()> + Sync)| {
        lb_tests::load::repeating(meanwhile, || {
            eventually("the pod skips it", || {
                try_all(&[(pod, to)]);
                skippers(a1, &web)?[0]
                    .contains(&json!(pod.ips.0[0]))
                    .then_some(())
                    .context("not yet")
            })
        })
    };
    let forged = Flood::new(&cluster.outside, Tcp, to, 200)?;
    await_skipping(first, &|| forged.send())?;
    expect_reach(&a1.client, Tcp, to, &[&picky, other])?;
    // A second pod agrees, and a third is answered meanwhile.
    await_skipping(second, &|| expect_reach(&a1.client, Tcp, to, &[&picky, other]))?;
    ensure!(!skippers(a1, &web)?[0].contains(&Value::Null));
    Ok(())
}

fn two_pods_that_a_policy_denies_move_no_session_of_a_third(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let (picky, other) = (a2.add_pod()?, &b1.servers[0]);
    let web = cluster.service(&json!({ "sessionAffinity": "ClientIP" }), &[(&picky).into()])?;
    cluster.restart_proxy(a1, &["--failover-on-retry"])?;
    let (to, stream) = (web.at(Family::V4), Client::connect(&a1.client, Udp, web.at(Family::V4))?);
    ask(&a1.client, Tcp, to).and(stream.ask())?;
    let _blackout = Blackout::new(&picky, &format!("ip saddr != {}", a1.client.ips.0[0]))?;
    let unmoved = || {
        let answer = stream.ask()?;
        ensure!(answer.server == picky.name, "the stream has moved to {answer:?}");
        Ok(())
    };
    lb_tests::load::repeating(unmoved, || {
        eventually("the node skips it", || {
            try_all(&a1.servers.each_ref().map(|it| (it, to)));
            skippers(a1, &web)?[0].contains(&Value::Null).then_some(()).context("not yet")
        })?;
        cluster.update(&web, &[(&picky).into(), other.into()])?;
        // The stream is reviewed in that time.
        try_all(&[(&a1.servers[0], to)]);
        Ok(())
    })?;
    expect_reach(&a1.client, Tcp, to, &[&picky])
}
