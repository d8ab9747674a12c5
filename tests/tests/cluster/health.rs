//! Port 10256 and health check node ports.

use std::{io::Write, net::TcpListener};

use lb_tests::cluster::{Page, http_get};

use crate::prelude::*;

scenarios! {
    a_health_check_counts_ready_local_endpoints[AnyNetwork],
    a_busy_health_check_port_is_retried[AnyNetwork],
    idle_clients_hold_up_nobody[AnyNetwork],
    a_node_that_is_to_be_deleted_fails_healthz_only[AnyNetwork, Alone],
}

pub(crate) fn local_balancer(port: Option<u16>) -> Value {
    json!({ "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": port })
}

fn json_of(page: &Page) -> Result<Value> {
    assert_eq!(page.headers["content-type"], "application/json");
    assert_eq!(page.headers["x-content-type-options"], "nosniff");
    Ok(serde_json::from_str(&page.body)?)
}

fn a_health_check_counts_ready_local_endpoints(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let endpoints = [
        (&a1.servers[0]).into(),
        (&a1.servers[1]).into(),
        Endpoint::from(&a2.servers[0]).draining(),
    ];
    let web = cluster.service(&local_balancer(None), &endpoints)?;
    let port = web.allocated("/healthCheckNodePort")?;
    for family in FAMILIES {
        for (node, status, count) in [(a1, 200, 2), (a2, 503, 0), (b1, 503, 0)] {
            let page = eventually("the check is up to date", || {
                let page = http_get(&cluster.outside, node.host.ips.at(family, port), "/any/path")?;
                ensure!(
                    page.headers["x-load-balancing-endpoint-weight"] == count.to_string(),
                    "{page:?}"
                );
                Ok(page)
            })?;
            json_of(&page)?;
            let body = format!(
                "{{\n\t\"service\": {{\n\t\t\"namespace\": \"default\",\n\t\t\"name\": \"{}\"\n\t}},\n\t\"localEndpoints\": {count},\n\t\"serviceProxyHealthy\": true\n}}",
                web.name
            );
            assert_eq!((page.status, page.body), (status, body));
        }
    }
    web.patch(
        &json!({ "spec": { "externalTrafficPolicy": "Cluster", "healthCheckNodePort": null } }),
    )?;
    eventually("the port closes", || {
        expect_refused(&cluster.outside, Tcp, a1.host.ips.at(Family::V4, port))
    })
}

fn a_busy_health_check_port_is_retried(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    // Ports this low are not handed out unasked.
    let address = a1.host.ips.at(Family::V4, 30_007);
    let squatter = a1.host.enter(|| Ok(TcpListener::bind(address)?))?;
    let _web =
        cluster.service(&local_balancer(Some(address.port())), &[(&a1.servers[0]).into()])?;
    expect_logged(a1, "30007")?;
    drop(squatter);
    eventually("the port answers", || {
        cluster.settle()?;
        ensure!(http_get(&cluster.outside, address, "/")?.status == 200);
        Ok(())
    })
}

fn idle_clients_hold_up_nobody(cluster: &Cluster) -> Result<()> {
    let [_, a2, ..] = cluster.nodes()?;
    let address = a2.host.ips.at(Family::V4, 10256);
    let mut idle = Vec::new();
    for _ in 0..300 {
        let mut client = Client::connect(&cluster.outside, Tcp, address)?.socket;
        client.write_all(b"GET /healthz HTTP/1.1\r\nHost: slo")?;
        idle.push(client);
    }
    assert_eq!(http_get(&cluster.outside, address, "/healthz")?.status, 200);
    assert_eq!(
        http_get(&cluster.outside, a2.host.ips.at(Family::V6, 10256), "/nothing")?.status,
        404
    );
    Ok(())
}

fn a_node_that_is_to_be_deleted_fails_healthz_only(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let get = |path| http_get(&cluster.outside, a1.host.ips.at(Family::V4, 10256), path);
    let taint = json!([{ "key": "ToBeDeletedByClusterAutoscaler", "effect": "PreferNoSchedule" }]);
    for (taints, status) in [(taint, 503), (Value::Null, 200)] {
        cluster.patch_node(a1, &json!({ "spec": { "taints": taints, "unschedulable": true } }))?;
        let page = eventually("the taint counts", || {
            get("/healthz").and_then(|it| (it.status == status).then_some(it).context("not yet"))
        })?;
        let body = json_of(&page)?;
        let keys: Vec<_> = body.as_object().context("not an object")?.keys().collect();
        assert_eq!(keys, ["currentTime", "healthy", "lastUpdated", "nodeEligible", "status"]);
        assert_eq!(
            (&body["nodeEligible"], &body["healthy"]),
            (&json!(status == 200), &json!(true))
        );
        assert_eq!(body["status"]["IPv6"]["healthy"], true);
        let live = get("/livez")?;
        assert_eq!((live.status, json_of(&live)?.get("nodeEligible")), (200, None));
    }
    Ok(())
}
