//! API servers that fail.

use std::fs;

use lb_tests::{
    cluster::http_get,
    control_plane::{TOKEN, kubeconfig},
};

use crate::prelude::*;

scenarios! {
    an_absent_api_server_is_waited_for[FastPath, AnyNetwork, Alone],
    a_dead_or_silent_api_server_is_left_for_the_next[FastPath, AnyNetwork, Alone, Slow],
    a_new_token_is_picked_up[FastPath, AnyNetwork, Alone],
}

const STALENESS: &str = "zonelb_api_staleness_seconds";

fn status(node: &Node, port: u16, path: &str) -> Result<u16> {
    Ok(http_get(&node.host, ([127, 0, 0, 1], port).into(), path)?.status)
}

fn an_absent_api_server_is_waited_for(cluster: &Cluster) -> Result<()> {
    let [a1, a2, ..] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&a1.servers[0]).into()])?;
    let spec = json!({ "type": "LoadBalancer", "externalTrafficPolicy": "Local" });
    let checked = cluster.service(&spec, &[(&a2.servers[0]).into()])?;
    let check_port = checked.allocated("/healthCheckNodePort")?;
    a2.await_metric(STALENESS, |age| age == 0.0)?;
    cluster.stop_api_server();
    let meanwhile = (|| {
        a1.wipe_proxy()?;
        a1.spawn_proxy(&[])?;
        expect_logged(a1, "cannot watch services on the API server, retrying")?;
        ensure!((status(a1, 10256, "/healthz")?, status(a1, 10256, "/livez")?) == (503, 200));
        // An agent that finds complete tables goes on from there, and knows how old they are.
        a2.await_metric(STALENESS, |age| age >= 3.0)?;
        a2.spawn_proxy(&[])?;
        a2.await_proxy()?;
        ensure!(a2.metrics()?[STALENESS] >= 3.0);
        ensure!(eventually("the check listens", || status(a2, check_port, "/"))? == 200);
        expect_reach(&a2.client, Tcp, web.at(Family::V4), &[&a1.servers[0]])
    })();
    cluster.start_api_server()?;
    meanwhile?;
    a1.await_proxy()?;
    cluster.update(&web, &[(&a1.servers[1]).into()])?;
    for node in &cluster.nodes {
        expect_reach(&node.client, Tcp, web.at(Family::V4), &[&a1.servers[1]])?;
        node.await_metric(STALENESS, |age| age == 0.0)?;
    }
    Ok(())
}

fn a_dead_or_silent_api_server_is_left_for_the_next(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&a1.servers[0]).into()])?;
    // One server under two addresses stands for two, and nothing listens on the third.
    let [dead, first, second] = [(Family::V4, 6444), (Family::V4, 6443), (Family::V6, 6443)]
        .map(|(family, port)| cluster.switch.ips.at(family, port));
    // The agent begins with any of them.
    eventually("the dead one has been left for the next", || {
        cluster.restart_proxy(a1, &[&format!("--api-server={dead},https://{first},{second}")])?;
        ensure!(a1.with_proxy(|it| it.log().contains(&dead.to_string()))?);
        Ok(())
    })?;
    let received = || {
        Ok::<_, anyhow::Error>(a1.metrics()?["kubeproxy_sync_proxy_rules_service_changes_total"])
    };
    let before = received()?;

    a1.host.nft(
        "table ip cut { chain in { type filter hook input priority 0; tcp sport 6443 drop; }; }",
    )?;
    let outcome = web.set_endpoints(&[(&a1.servers[1]).into()]).and_then(|()| {
        eventually("the change arrives", || {
            expect_reach(&a1.client, Tcp, web.at(Family::V4), &[&a1.servers[1]])
        })
    });
    a1.host.nft("delete table ip cut")?;
    outcome?;
    expect_logged(a1, &format!("trying the API server at https://{second}"))?;
    a1.await_metric(STALENESS, |age| age == 0.0)?;
    // At most the deletion of the marker of `restart_proxy` has come since.
    ensure!(received()? <= before + 1.0, "the Services were listed again");
    Ok(())
}

fn a_new_token_is_picked_up(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let server = cluster.switch.ips.at(Family::V4, 6443).to_string();
    fs::write("/run/rotating", kubeconfig(&server, "tokenFile: /run/rotating-token"))?;
    fs::write("/run/rotating-token", "expired")?;
    a1.spawn_proxy(&["--kubeconfig=/run/rotating"])?;
    expect_logged(a1, "Unauthorized")?;
    fs::write("/run/rotating-token", TOKEN)?;
    cluster.settle()
}
