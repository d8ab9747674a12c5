//! `--observe` beside kube-proxy, and the ways from there to being the proxy and back.

use lb_tests::{
    cluster::http_get,
    load::{self, Held},
    process::Daemon,
    proxy::Proxy,
};

use crate::{
    foreign::{Neighbour, await_hooks},
    migration::KubeProxy,
    prelude::*,
    traffic_stats::{bytes, expect_counted},
};

scenarios! {
    an_observer_counts_what_kube_proxy_carries_and_changes_nothing[FastPath, Alone],
    an_observer_books_a_filtered_pod_to_its_zone_and_adds_no_rule[FastPath, Alone],
    an_observer_counts_beside_iptables_mode[FastPath, AnyNetwork, Alone],
    an_observer_becomes_the_proxy_and_gives_way_only_to_kube_proxy[FastPath, AnyNetwork, Alone],
}

const PORT: u16 = 10349;

fn readiness(node: &Node) -> Result<(u16, String)> {
    http_get(&node.host, ([127, 0, 0, 1], 10346).into(), "/readyz").map(|it| (it.status, it.body))
}

pub(crate) fn observe(node: &Node) -> Result<()> {
    node.spawn_proxy(&["--observe"])?;
    eventually("the observer is ready", || {
        readiness(node).and_then(|it| (it.0 == 200).then_some(()).context(it.1))
    })
}

fn expect_all_counted(cluster: &Cluster, web: &Service) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let count = || Ok(bytes(a1, PORT, &web.name, "b")? + bytes(b1, 10249, &web.name, "b")?);
    for (family, transport) in every_way() {
        expect_counted(cluster, &a1.client, transport, web.at(family), count)?;
        expect_counted(cluster, &a1.host, transport, web.at(family), count)?;
        expect_counted(
            cluster,
            &cluster.outside,
            transport,
            a1.host.ips.at(family, node_port(web, transport)?),
            count,
        )?;
    }
    Ok(())
}

fn an_observer_counts_what_kube_proxy_carries_and_changes_nothing(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let shared = [Endpoint::from(&b1.add_pod()?)];
    let _older = cluster.service(&json!({}), &shared)?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &shared)?;
    a1.wipe_proxy()?;
    let _kube_proxy = KubeProxy::with(a1, &web, &[])?;
    let earlier = Client::connect(&a1.client, Tcp, web.at(Family::V4))?;
    a1.host.sysctl(&["netfilter/nf_conntrack_tcp_be_liberal=0"])?;
    let settings = || a1.host.run("sysctl -a -r ^net.(netfilter.nf_conntrack_(tcp|udp)|ipv4.conf)");
    let before = settings()?;
    observe(a1)?;

    expect_all_counted(cluster, &web)?;
    let counted = bytes(a1, PORT, &web.name, "b")?;
    earlier.exchange(500_000)?;
    let growth = bytes(a1, PORT, &web.name, "b")? - counted;
    ensure!((1e6..1.5e6).contains(&growth), "an earlier connection has added {growth}");

    assert_eq!(settings()?, before);
    for counter in ["flows_opened", "stack_packets", "shortcut_packets"] {
        assert_eq!(a1.counter(counter)?, 0, "{counter}");
    }
    let ours = a1.host.run("ss -Hltnp")?;
    let mut ours = ours.lines().filter(|it| it.contains("lb-agent"));
    ensure!(
        ours.all(|it| it.contains(":10349 ") || it.contains(":10346 ")),
        "it listens on a port of kube-proxy's"
    );
    for command in ["dump", "top -n 1 -i 100ms", "check"] {
        ensure!(a1.lbctl(command)?.contains("only observes"), "{command} does not say so");
    }
    let (held, _) = finding(a1, "", "kube-proxy")?;
    ensure!(
        held["status"] == "ok" && held["detail"].to_string().contains("holds 1 TCP connection "),
        "{held}"
    );
    Ok(())
}

fn an_observer_books_a_filtered_pod_to_its_zone_and_adds_no_rule(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&b1.add_pod()?).into()])?;
    a1.wipe_proxy()?;
    let mut kube_proxy = KubeProxy::with(a1, &web, &[])?;
    let pod = a1.add_pod()?;
    let filter = Neighbour::guarding(a1, &pod)?;
    // Its rules stay, and from here on only the observer could change any.
    kube_proxy.1 = None;
    let rules = || a1.host.run("nft --stateless list ruleset");
    let before = rules()?;
    a1.spawn_proxy(&["--observe"])?;
    expect_logged(a1, "the tables are complete")?;
    await_hooks(a1, &pod)?;

    let count = |zone| bytes(a1, PORT, &web.name, zone);
    eventually("the observer counts", || {
        ask(&a1.client, Udp, web.at(Family::V6))?;
        (count("b")? > 0.0).then_some(()).context("not yet")
    })?;
    let unknown = count("unknown")?;
    for (family, transport) in every_way() {
        expect_counted(cluster, &pod, transport, web.at(family), || count("b"))?;
    }
    ensure!(count("unknown")? <= unknown, "some bytes are booked to no zone");
    assert_eq!(rules()?, before);
    filter.remove_from(&a1.host)
}

fn an_observer_counts_beside_iptables_mode(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.add_pod()?).into()])?;
    a1.wipe_proxy()?;
    let command = Proxy::KubeProxy("iptables")
        .command(&a1.host, &["--iptables-localhost-nodeports=false"])?;
    let kube_proxy = Daemon::start("kube-proxy", &mut command.context("none")?)?;
    let outcome = (|| {
        observe(a1)?;
        cluster.settle()?;
        expect_all_counted(cluster, &web)
    })();
    drop(kube_proxy);
    crate::migration::remove_iptables_mode(a1).and(outcome)
}

fn an_observer_becomes_the_proxy_and_gives_way_only_to_kube_proxy(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = spread_out(cluster, 30_070)?;
    let ways = ways_to(cluster, &web)?;
    let is_ours = || {
        let before = a1.counter("flows_opened")?;
        ask(&a1.client, Tcp, web.at(Family::V4))?;
        anyhow::Ok(a1.counter("flows_opened")? > before)
    };
    let ours = Held::open(&ways)?;
    a1.spawn_proxy(&["--observe"])?;
    expect_logged(a1, "the tables are complete")?;
    let (status, body) = readiness(a1)?;
    ensure!(status == 503 && body.contains("no running kube-proxy") && is_ours()?, "{body}");
    expect_check_fails(a1, "mode", "goes on proxying")?;

    // Connections that open from here on find kube-proxy's rules whole.
    let _kube_proxy = KubeProxy::with(a1, &web, &[])?;
    eventually("it gives way", || {
        (readiness(a1)?.0 == 200 && !is_ours()?).then_some(()).context("not yet")
    })?;
    ours.check()?;
    eventually("its table has gone", || expect_no_table(a1))?;
    let (theirs, counted) = (Held::open(&ways)?, a1.dump(&format!("traffic -s {}", web.name))?);
    load::during(&ways, || {
        a1.spawn_proxy(&[])?;
        expect_logged(a1, "the tables are complete")
    })?;
    ensure!(is_ours()?);
    let again = Held::open(&ways)?;
    load::during(&ways, || observe(a1))?;
    ensure!(!is_ours()?);
    let connections = |rows: &Value| {
        rows.as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it["connections"].as_u64())
            .sum::<u64>()
    };
    ensure!(
        connections(&a1.dump(&format!("traffic -s {}", web.name))?) >= connections(&counted) + 36,
        "the counts are lost"
    );
    [ours, theirs, again].iter().try_for_each(Held::check)
}
