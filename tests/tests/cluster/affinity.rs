//! `sessionAffinity: ClientIP`.

use std::{collections::BTreeSet, thread::sleep};

use crate::prelude::*;

scenarios! {
    a_client_sticks_until_its_backend_leaves_the_set,
    affinity_lapses_after_its_timeout[AnyNetwork],
}

fn a_client_sticks_until_its_backend_leaves_the_set(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let servers: Vec<_> = cluster.nodes.iter().map(|node| &node.servers[0]).collect();
    let all: Vec<_> = servers.iter().copied().map(Endpoint::from).collect();
    let web =
        cluster.service(&json!({ "type": "NodePort", "sessionAffinity": "ClientIP" }), &all)?;
    let only_server = |from: &Host, transport, to| {
        let counts = spread(from, transport, to, 20)?;
        ensure!(counts.len() == 1, "{} to {to} reached {counts:?}", from.name);
        counts.into_keys().next().context("no server")
    };
    for (family, transport) in every_way() {
        let on_node = a1.host.ips.at(family, node_port(&web, transport)?);
        for from in [&a1.client, &a1.host, &cluster.outside] {
            assert_eq!(
                only_server(from, transport, web.at(family))?,
                only_server(from, transport, on_node)?
            );
        }
    }
    let to = web.at(Family::V4);
    let first = only_server(&a1.client, Tcp, to)?;
    let drain = |server: &&Host| {
        if server.name == first {
            Endpoint::from(*server).draining()
        } else {
            Endpoint::from(*server)
        }
    };
    cluster.update(&web, &servers.iter().map(drain).collect::<Vec<_>>())?;
    assert_ne!(only_server(&a1.client, Tcp, to)?, first);

    cluster.update(&web, &all)?;
    web.patch(&json!({ "spec": { "sessionAffinity": "None", "sessionAffinityConfig": null } }))?;
    cluster.settle()?;
    expect_reach(&a1.client, Tcp, to, &servers)
}

fn affinity_lapses_after_its_timeout(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let all: Vec<_> =
        cluster.nodes.iter().flat_map(|node| &node.servers).map(Endpoint::from).collect();
    let spec = json!({ "sessionAffinity": "ClientIP", "sessionAffinityConfig": { "clientIP": { "timeoutSeconds": 1 } } });
    let web = cluster.service(&spec, &all)?;
    let mut reached = [BTreeSet::new(), BTreeSet::new()];
    eventually("both clients have moved", || {
        // The passing of the timeout is the very thing under test.
        sleep(Duration::from_millis(1100));
        reached[0].insert(ask(&a1.client, Tcp, web.at(Family::V4))?.server);
        reached[1].insert(ask(&a1.host, Tcp, web.at(Family::V6))?.server);
        ensure!(reached.iter().all(|servers| servers.len() > 1), "{reached:?}");
        Ok(())
    })
}
