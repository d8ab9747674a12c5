//! The cap on overload, and failover.

use std::thread;

use crate::prelude::*;

scenarios! {
    a_cap_keeps_two_fifths_of_a_lone_endpoints_zone[FastPath, AnyNetwork],
    a_silent_backend_is_left_at_the_first_retry[Ours, Alone],
}

const CAP: &str = "zonelb/max-overload";

fn a_cap_keeps_two_fifths_of_a_lone_endpoints_zone(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, c1] = cluster.nodes()?;
    let others = [&b1.servers[0], &b1.servers[1], &b1.client, &c1.servers[0], &c1.servers[1]];
    let mut endpoints = others.map(|it| Endpoint::from(it).for_zone("b")).to_vec();
    endpoints.push(Endpoint::from(&a2.servers[0]).for_zone("a"));
    let web = cluster.service(&json!({}), &endpoints)?;
    let annotate = |value: &str| {
        web.patch(&json!({ "metadata": { "annotations": { CAP: value } } }))?;
        cluster.settle()
    };
    annotate("1.2")?;
    for (from, transport, family) in [(&a1.client, Tcp, Family::V4), (&a2.host, Udp, Family::V6)] {
        let landed = spread(from, transport, web.at(family), 1000)?;
        // Six standard deviations either way.
        ensure!(
            landed.len() == 6 && (307..=493).contains(&landed[&a2.servers[0].name]),
            "{landed:?}"
        );
    }
    expect_reach(&b1.client, Tcp, web.at(Family::V4), &others)?;
    let frontend = a1.dump(&format!("services -s {}", web.name))?[0].take();
    assert_eq!(
        (&frontend["scope"], &frontend["backends"][0]["share"]),
        (&json!("capped"), &json!(0.4))
    );

    annotate("lots")?;
    expect_logged(a1, &format!("{}: ignoring {CAP} \"lots\"", web.name))?;
    expect_reach(&a1.client, Tcp, web.at(Family::V4), &[&a2.servers[0]])
}

/// Where each of several connections at once ends up, if no more than one SYN of it is sent again.
fn after_one_retry(from: &Host, to: &[std::net::SocketAddr]) -> Result<Vec<String>> {
    let connect = |to| {
        let client = Client::connect(from, Tcp, to)?;
        let retries = client.retransmissions()?;
        ensure!(retries <= 1, "it took {retries} retries to reach {to}");
        Ok(client.ask()?.server)
    };
    thread::scope(|scope| {
        let clients: Vec<_> =
            to.repeat(8).into_iter().map(|to| scope.spawn(move || connect(to))).collect();
        let servers = clients.into_iter().map(|it| it.join().ok().context("a client panicked")?);
        let servers: std::collections::BTreeSet<_> = servers.collect::<Result<_>>()?;
        Ok(servers.into_iter().collect())
    })
}

fn a_silent_backend_is_left_at_the_first_retry(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let (unresponsive, unresponsive_here) = (a2.add_pod()?, a1.add_pod()?);
    for pod in [&unresponsive, &unresponsive_here] {
        pod.nft("table inet blackhole { chain in { type filter hook input priority 0; meta l4proto tcp drop; }; }")?;
    }
    let (near, far) = (&a2.servers[0], &b1.servers[0]);
    let [in_a, far_in_b] =
        [(&unresponsive, "a"), (far, "b")].map(|(pod, zone)| Endpoint::from(pod).for_zone(zone));
    let alone =
        cluster.service(&json!({ "type": "NodePort" }), &[in_a.clone(), far_in_b.clone()])?;
    let with_sibling =
        cluster.service(&json!({}), &[in_a, Endpoint::from(near).for_zone("a"), far_in_b])?;
    let spec = json!({ "type": "NodePort", "internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local" });
    let local = cluster.service(&spec, &[(&unresponsive_here).into(), far.into()])?;
    cluster.restart_proxy(a1, &["--failover-on-retry"])?;

    let both = |web: &Service| FAMILIES.map(|family| web.at(family));
    let node_ports =
        |web| node_port(web, Tcp).map(|port| FAMILIES.map(|family| a1.host.ips.at(family, port)));
    let (to_alone, to_local) = (node_ports(&alone)?, node_ports(&local)?);
    let stays_unanswered =
        |from, to| Ok(fate(from, Tcp, to, Duration::from_millis(1500))? == Fate::Dropped);
    let cases: [&(dyn Fn() -> Result<bool> + Sync); 6] = [
        &|| Ok(after_one_retry(&a1.client, &both(&alone))? == [&*far.name]),
        &|| Ok(after_one_retry(&cluster.outside, &to_alone)? == [&*far.name]),
        &|| Ok(after_one_retry(&a1.client, &both(&with_sibling))? == [&*near.name]),
        &|| stays_unanswered(&a1.client, local.at(Family::V4)),
        &|| stays_unanswered(&cluster.outside, to_local[1]),
        // That node has not opted in.
        &|| stays_unanswered(&a2.client, alone.at(Family::V4)),
    ];
    let outcomes =
        thread::scope(|scope| cases.map(|case| scope.spawn(case)).map(|it| it.join().ok()));
    for (index, outcome) in outcomes.into_iter().enumerate() {
        ensure!(outcome.context("a case panicked")??, "case {index} went elsewhere");
    }
    a1.await_metric("zonelb_failovers_total", |count| (32.0..=48.0).contains(&count))
}
