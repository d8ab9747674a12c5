//! Each Service's bytes and connections, and what shows them.

use std::net::SocketAddr;

use lb_tests::process::Daemon;

use crate::prelude::*;

scenarios! {
    a_known_volume_is_found_to_within_the_headers[Ours],
    counts_go_by_where_the_backend_is_and_not_by_its_hint[Ours, AnyNetwork],
    counts_outlive_the_agent_and_go_with_their_service[FastPath, AnyNetwork, Alone],
    top_puts_the_most_cross_zone_first[FastPath, AnyNetwork, Alone],
}

/// A Service's connections, request bytes and reply bytes to one locality, by the metrics.
fn counts(node: &Node, web: &Service, locality: &str) -> Result<[f64; 3]> {
    let labels = format!(r#"locality="{locality}",namespace="default",service="{}"}}"#, web.name);
    let names = [
        "connections_total{",
        r#"bytes_total{direction="request","#,
        r#"bytes_total{direction="reply","#,
    ];
    let metrics = node.metrics()?;
    Ok(names
        .map(|name| metrics.get(&format!("zonelb_service_{name}{labels}")).copied().unwrap_or(0.0)))
}

fn a_known_volume_is_found_to_within_the_headers(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    for (backend, locality) in [
        (&a1.servers[0], "same_node"),
        (&a1.host, "same_node"),
        (&a2.servers[0], "same_zone"),
        (&b1.servers[0], "cross_zone"),
    ] {
        let web = cluster.service(&json!({ "type": "NodePort" }), &[backend.into()])?;
        let mut before = [0.0; 3];
        for ((family, transport), is_outside) in
            every_way().flat_map(|way| [(way, false), (way, true)])
        {
            let (from, to): (_, SocketAddr) = if is_outside {
                (&cluster.outside, a1.host.ips.at(family, node_port(&web, transport)?))
            } else {
                (&a1.client, web.at(family))
            };
            let (client, size) = (
                Client::connect(from, transport, to)?,
                if transport == Tcp { 20_000 } else { 1000_u16 },
            );
            (0..20).try_for_each(|_| client.exchange(size.into()).map(drop))?;
            let after = counts(a1, &web, locality)?;
            let [opened, requests, replies] = [0, 1, 2].map(|at| after[at] - before[at]);
            // UDP's headers are known. TCP's include acknowledgements, and the last connection's end.
            let sent = 20.0 * f64::from(size);
            let wanted = match transport {
                Udp => sent + 20.0 * family.pick(28.0, 48.0)..sent + 1500.0,
                Tcp => sent..1.2 * sent,
            };
            ensure!(
                (opened - 1.0).abs() < 0.5
                    && wanted.contains(&requests)
                    && wanted.contains(&replies),
                "{transport:?} from {} to {}: {opened} connections, {requests} and {replies} bytes, not {wanted:?}",
                from.name,
                backend.name
            );
            before = after;
        }
        let rows = a1.dump(&format!("traffic -s {}", web.name))?;
        ensure!(
            rows.as_array().is_some_and(|rows| rows.len() == 1) && rows[0]["locality"] == locality,
            "{rows}"
        );
        assert_eq!(b1.dump(&format!("traffic -s {}", web.name))?, json!([]));
    }
    Ok(())
}

fn counts_go_by_where_the_backend_is_and_not_by_its_hint(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let spec = json!({ "trafficDistribution": "PreferSameZone" });
    let web = cluster.service(&spec, &[Endpoint::from(&b1.servers[0]).for_zone("a")])?;
    let scope = |labels| {
        format!(
            r#"zonelb_service_scope{{namespace="default",preference="PreferSameZone",{labels},service="{}"}}"#,
            web.name
        )
    };
    let to = web.at(Family::V4);
    ask(&a1.client, Tcp, to)?;
    ask(&a1.host, Tcp, to)?;
    a1.await_metric(&scope(r#"reason="zone_hints",scope="same_zone""#), |it| it > 0.0)?;

    cluster.update(&web, &[Endpoint::at(b1.servers[0].ips)])?;
    ask(&a1.client, Udp, to)?;
    a1.await_metric(&scope(r#"reason="no_hints",scope="everywhere""#), |it| it > 0.0)?;
    let rows = a1.dump(&format!("traffic -s {}", web.name))?;
    let rows = rows
        .as_array()
        .context("no rows")?
        .iter()
        .map(|it| json!([it["locality"], it["connections"]]));
    assert_eq!(rows.collect::<Value>(), json!([["unknown", 1], ["cross_zone", 2]]));
    Ok(())
}

fn counts_outlive_the_agent_and_go_with_their_service(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let create = |name: &str| {
        let web = Service::named(&cluster.api, name, &json!({}))?;
        cluster.update(&web, &[(&b1.servers[0]).into()]).map(|()| web)
    };
    let (kept, early, late) = (create("kept")?, create("early")?, create("late")?);
    let open =
        [&kept, &early, &late].map(|web| Client::connect(&a1.client, Tcp, web.at(Family::V4)));
    a1.kill_proxy();
    ask(&a1.client, Udp, kept.at(Family::V4))?;
    drop(early);
    cluster.restart_proxy(a1, &["--max-frontends=5000"])?;
    assert_eq!(a1.dump("traffic -s kept")?[0]["connections"], 2);

    drop(late);
    cluster.settle()?;
    for client in open {
        client?.ask()?;
    }
    ensure!(a1.metrics()?.keys().all(|name| !name.contains(r#"service="late""#)));
    for name in ["early", "late"] {
        let _again = create(name)?;
        assert_eq!(a1.dump(&format!("traffic -s {name}"))?, json!([]));
    }
    Ok(())
}

fn top_puts_the_most_cross_zone_first(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let near = cluster.service(&json!({}), &[(&a2.servers[0]).into()])?;
    let far = cluster.service(&json!({}), &[(&b1.servers[0]).into()])?;
    let [to_near, to_far] =
        [&near, &far].map(|web| Client::connect(&a1.client, Tcp, web.at(Family::V4)));
    let (to_near, to_far) = (to_near?, to_far?);
    let top = Daemon::start(
        "top",
        &mut a1.lbctl_command("top --interval 300ms --price-per-gb 0.02 -o json"),
    )?;
    let sample: Value = eventually("it has a sample", || {
        to_near.exchange(100_000)?;
        to_far.exchange(1000)?;
        Ok(serde_json::from_str(top.log().lines().next().context("not yet")?)?)
    })?;
    let rows = &sample["services"];
    assert_eq!(
        [&rows[0]["service"], &rows[1]["service"]],
        [&far, &near].map(|it| json!(format!("default/{}", it.name))).each_ref()
    );
    let figure = |row: usize, pointer| {
        rows[row].pointer(pointer).and_then(Value::as_f64).unwrap_or(f64::NAN)
    };
    let (crossing, staying) =
        (figure(0, "/bytes_per_second/cross_zone"), figure(1, "/bytes_per_second/same_zone"));
    ensure!(crossing > 0.0 && staying > crossing, "{sample}");
    ensure!(
        (figure(0, "/monthly_cost") - crossing * 730.0 * 3600.0 * 0.02 / 1e9).abs() < 0.01,
        "{sample}"
    );
    Ok(())
}
