//! From zonelb back to kube-proxy, or to nothing.

use std::fs;

use lb_tests::{load, process::Daemon, proxy::pin_dir};

use crate::{migration::KubeProxy, prelude::*, upgrade::programs_on};

scenarios! {
    draining_back_to_kube_proxy_breaks_no_connection[FastPath, AnyNetwork, Alone, Slow],
    uninstall_removes_all_that_is_ours_and_no_more[FastPath, Alone],
    a_required_proxy_has_to_be_running[FastPath, AnyNetwork, Alone],
    an_agent_that_starts_during_a_drain_wins[FastPath, AnyNetwork, Alone],
    flows_that_cannot_be_counted_are_not_called_none[FastPath, AnyNetwork, Alone],
}

/// Starts a drain with these flags too, each after a space, and waits until it waits.
pub(crate) fn start_drain(node: &Node, flags: &str) -> Result<Daemon> {
    let drain =
        Daemon::start("drain", &mut node.lbctl_command(&format!("uninstall --drain=40s{flags}")))?;
    eventually("it waits", || {
        drain.log().contains(", idle for").then_some(()).with_context(|| drain.tail())
    })?;
    Ok(drain)
}

fn draining_back_to_kube_proxy_breaks_no_connection(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = spread_out(cluster, 30_020)?;
    a1.wipe_proxy()?;
    // The UDP flow may last long enough to count as a stream, and must still end within the drain.
    cluster.restart_proxy(a1, &["--conntrack-udp-timeout-stream=30s"])?;
    let ways = ways_to(cluster, &web)?;
    let ours = ways.iter().map(|(from, to)| Client::connect(from, Tcp, *to));
    let ours: Vec<_> = ours.collect::<Result<_>>()?;
    let datagrams = Client::connect(&a1.client, Udp, web.at(Family::V4))?;
    let first = datagrams.ask()?;
    // The UDP flow is left due for a check of its backend.
    let _other = cluster.service(&json!({}), &[])?;
    let _kube_proxy = KubeProxy::start(a1, &web)?;
    a1.kill_proxy();

    let mut drain = start_drain(a1, " --require-proxy")?;
    for words in ["New flows are left to kube-proxy", &format!("(default/{})", web.name)] {
        ensure!(drain.log().contains(words), drain.tail());
    }
    assert_eq!(datagrams.ask()?, first);
    let opened = a1.counter("flows_opened")?;
    load::during(&ways, || {
        ours.iter().try_for_each(|client| client.exchange(100_000).map(drop))?;
        assert_eq!(a1.counter("flows_opened")?, opened);
        drop(ours);
        ensure!(drain.wait()?.success() && drain.log().contains(" 0 flows cut"), drain.tail());
        Ok(())
    })?;
    assert_eq!(programs_on(&a1.host, "eth0")?, [0, 0]);
    Ok(())
}

fn uninstall_removes_all_that_is_ours_and_no_more(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let (web, dir) = (spread_out(cluster, 30_020)?, pin_dir(&a1.host));
    a1.wipe_proxy()?;
    let state = || Ok::<_, anyhow::Error>(a1.host.run("tc qdisc show")? + &a1.host.run("ip link")?);
    let before = state()?;
    a1.spawn_proxy(&[])?;
    a1.await_proxy()?;
    let open: Vec<_> = (0..3)
        .map(|_| Client::connect(&a1.client, Tcp, web.at(Family::V4)))
        .collect::<Result<_>>()?;
    expect_failure(&mut a1.lbctl_command("uninstall"), "stop it first")?;
    let plan = a1.lbctl("uninstall --dry-run")?;
    ensure!(plan.contains("and cut 3 flows") && plan.contains("v1/frontends"), "{plan}");
    open[0].ask()?;

    a1.kill_proxy();
    fs::hard_link(format!("{dir}/v1/settings"), format!("{dir}/theirs"))?;
    let report = a1.lbctl("uninstall --drain=300ms")?;
    ensure!(
        report.contains("kube-proxy has no rules")
            && !report.contains("left to")
            && report.contains("3 flows cut"),
        "{report}"
    );
    assert_eq!(
        fs::read_dir(&dir)?.map(|it| Ok(it?.file_name())).collect::<Result<Vec<_>>>()?,
        ["theirs"]
    );
    assert_eq!((state()?, programs_on(&a1.host, &a1.client.name)?), (before, [0, 0]));
    expect_dropped(&a1.client, Tcp, web.at(Family::V4))?;
    expect_dropped(&a1.host, Tcp, web.at(Family::V4))?;
    fs::remove_file(format!("{dir}/theirs"))?;
    for _ in 0..2 {
        ensure!(a1.lbctl("uninstall")?.starts_with("Nothing to remove"));
    }
    Ok(())
}

fn a_required_proxy_has_to_be_running(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = spread_out(cluster, 30_020)?;
    let refuses = |words| {
        expect_failure(&mut a1.lbctl_command("uninstall --drain --require-proxy"), words)?;
        ask(&a1.client, Tcp, web.at(Family::V4)).map(drop)
    };
    let plan = a1.lbctl("uninstall --drain --dry-run")?;
    ensure!(plan.contains("New connections to Services would fail"), "{plan}");
    // The agent has kube-proxy's ports, and answers there much as kube-proxy would.
    let mut kube_proxy = KubeProxy::with(a1, &web, &[])?;
    let plan = a1.lbctl("uninstall --drain --dry-run")?;
    ensure!(plan.contains("no running kube-proxy answers"), "{plan}");
    a1.kill_proxy();
    let plan = a1.lbctl("uninstall --dry-run --require-proxy")?;
    ensure!(plan.contains("New flows would be left to kube-proxy"), "{plan}");

    kube_proxy.1 = None;
    refuses("no running kube-proxy answers on this node, though it has left rules")?;
    drop(kube_proxy);
    refuses("kube-proxy has no rules")
}

fn an_agent_that_starts_during_a_drain_wins(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = spread_out(cluster, 30_020)?;
    let held = load::Held::open(&[(&a1.client, web.at(Family::V4))])?;
    a1.kill_proxy();
    let mut drain = start_drain(a1, "")?;
    expect_check_fails(a1, "tables", "--drain")?;
    cluster.restart_proxy(a1, &[])?;
    let status = drain.wait()?;
    ensure!(status.code() == Some(1) && drain.log().contains("lb-agent has started"), drain.tail());
    ask(&a1.client, Tcp, web.at(Family::V4))?;
    a1.lbctl("check")?;
    held.check()
}

fn flows_that_cannot_be_counted_are_not_called_none(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    a1.kill_proxy();
    fs::remove_file(format!("{}/v1/pod_flows", pin_dir(&a1.host)))?;
    expect_failure(&mut a1.lbctl_command("uninstall --drain"), "cannot drain: cannot open")?;
    let report = a1.lbctl("uninstall")?;
    ensure!(report.contains("An unknown number of flows cut"), "{report}");
    Ok(())
}
