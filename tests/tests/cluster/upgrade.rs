//! Restarts, resizes and failed upgrades, under load.

use std::{fs, path::Path, thread};

use aya::programs::{SchedClassifier, TcAttachType};
use lb_agent::datapath::Maps;
use lb_tests::{load, process::Daemon, proxy::pin_dir};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::prelude::*;

scenarios! {
    a_signal_at_any_moment_of_a_restart_or_resize_loses_nothing[FastPath, Alone],
    a_table_does_not_shrink_below_what_it_holds[FastPath, AnyNetwork, Alone],
    a_resize_that_cannot_finish_leaves_a_working_agent[FastPath, AnyNetwork, Alone, Slow],
    a_device_that_takes_no_hooks_stops_no_resize[Clsact, Alone, Slow],
    a_failed_upgrade_leaves_the_old_datapath_running[FastPath, AnyNetwork, Alone],
    changing_the_way_of_attaching_adds_no_second_program[FastPath, AnyNetwork, Alone],
}

/// How many programs are on each side of a device, by TCX and by clsact together.
pub(crate) fn programs_on(host: &Host, device: &str) -> Result<[usize; 2]> {
    let count = |side, name| {
        let (_, by_tcx) = host.enter(|| Ok(SchedClassifier::query_tcx(device, side)?))?;
        let filters = host.run(&format!("tc filter show dev {device} {name}"))?;
        anyhow::Ok(by_tcx.len() + filters.matches("direct-action").count())
    };
    Ok([count(TcAttachType::Ingress, "ingress")?, count(TcAttachType::Egress, "egress")?])
}

pub(crate) fn expect_one_on_each_hook(node: &Node) -> Result<()> {
    for device in ["eth0", &node.client.name, &node.servers[0].name] {
        assert_eq!(programs_on(&node.host, device)?, [1, 1], "on {device}");
    }
    Ok(())
}

fn spawn_with_size(node: &Node, size: u32) -> Result<()> {
    let tables = ["frontends", "backends", "flows", "outside-flows", "affinity"];
    let flags = tables.map(|table| format!("--max-{table}={size}"));
    node.spawn_proxy(&flags.each_ref().map(String::as_str))
}

fn a_signal_at_any_moment_of_a_restart_or_resize_loses_nothing(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let (web, sticky) = (spread_out(cluster, 30_020)?, spread_out(cluster, 30_021)?);
    sticky.patch(&json!({ "spec": { "sessionAffinity": "ClientIP" } }))?;
    cluster.settle()?;
    let chosen = ask(&a1.client, Tcp, sticky.at(Family::V4))?.server;
    let mut random = StdRng::seed_from_u64(5);
    load::during(&ways_to(cluster, &web)?, || {
        for (size, stage) in (40_000..).zip(["draft", "reading", "filling"]) {
            spawn_with_size(a1, size)?;
            let folder = Path::new(&pin_dir(&a1.host)).join(format!("resize-{stage}"));
            eventually(stage, || Ok(folder.metadata()?))?;
            a1.kill_proxy();
        }
        for (size, signal) in
            (50_000..50_004).zip([Signal::SIGKILL, Signal::SIGTERM].iter().cycle())
        {
            spawn_with_size(a1, size)?;
            thread::sleep(Duration::from_millis(random.random_range(0..900)));
            kill(Pid::from_raw(a1.with_proxy(Daemon::id)?.try_into()?), *signal)?;
            eventually("it has ended", || a1.metrics().err().context("it answers"))?;
        }
        spawn_with_size(a1, 60_000)?;
        a1.await_proxy()
    })?;
    for table in ["frontends", "backends", "flows", "outside_flows", "affinity"] {
        a1.await_metric(&format!("zonelb_table_capacity{{table=\"{table}\"}}"), |it| {
            it > 59_999.0 && it < 60_001.0
        })?;
    }
    let after = spread(&a1.client, Tcp, sticky.at(Family::V4), 20)?;
    assert_eq!(after.into_keys().collect::<Vec<_>>(), [chosen]);
    assert_eq!(a1.counter("dropped_error")?, 0);
    expect_one_on_each_hook(a1)
}

fn a_table_does_not_shrink_below_what_it_holds(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = spread_out(cluster, 30_020)?;
    let held = load::Held::open(&[(&a1.client, web.at(Family::V4)); 10])?;
    cluster.restart_proxy(a1, &["--max-flows=10", "--max-outside-flows=70000"])?;
    expect_logged(a1, "--max-flows stays at 262144")?;
    a1.await_metric("zonelb_table_capacity{table=\"outside_flows\"}", |it| it < 70_001.0)?;
    held.check()
}

fn a_resize_that_cannot_finish_leaves_a_working_agent(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let (web, dir) = (spread_out(cluster, 30_020)?, pin_dir(&a1.host));
    load::during(&ways_to(cluster, &web)?, || {
        for stage in ["reading", "filling"] {
            // No program can be loaded over such a flow table.
            fs::create_dir(format!("{dir}/resize-{stage}"))?;
            fs::hard_link(
                format!("{dir}/v1/tcp_sockets"),
                format!("{dir}/resize-{stage}/pod_flows"),
            )?;
            cluster.restart_proxy(a1, &["--max-flows=300000"])?;
            expect_logged(a1, "the tables keep their old sizes, as the resize failed")?;
            let (sizes, _) = finding(a1, "", "sizes")?;
            ensure!(sizes["status"] == "warning", "{sizes}");
        }
        cluster.restart_proxy(a1, &["--max-flows=300000"])
    })?;
    a1.await_metric("zonelb_table_capacity{table=\"flows\"}", |it| it > 299_999.0)?;
    ensure!(!a1.lbctl("check")?.contains("sizes"));
    Ok(())
}

fn a_device_that_takes_no_hooks_stops_no_resize(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = spread_out(cluster, 30_020)?;
    a1.kill_proxy();
    // Its ingress qdisc leaves no place for a clsact one, and it leads to no pod.
    a1.host.ip("link add odd type vxlan id 77 dstport 4790")?;
    a1.host.run("tc qdisc add dev odd ingress")?;
    let outcome = load::during(&ways_to(cluster, &web)?, || {
        a1.spawn_proxy(&["--max-flows=300000"])?;
        a1.await_metric("zonelb_devices_unattached", |it| it > 0.0)?;
        a1.await_metric("zonelb_table_capacity{table=\"flows\"}", |it| it > 299_999.0)
    });
    a1.host.ip("link del odd")?;
    outcome.and_then(|()| a1.await_proxy())
}

fn a_failed_upgrade_leaves_the_old_datapath_running(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let (web, dir) = (spread_out(cluster, 30_020)?, pin_dir(&a1.host));
    a1.kill_proxy();
    load::during(&ways_to(cluster, &web)?, || {
        fs::create_dir(format!("{dir}/v2"))?;
        let newer = expect_failure(
            &mut proxy_command(a1, &[])?,
            "reads layout 1 (use the release that wrote them); the old datapath is left running",
        );
        fs::remove_dir(format!("{dir}/v2"))?;
        newer?;
        // With a map of the wrong kind, the verifier refuses the socket hooks.
        fs::remove_file(format!("{dir}/v1/tcp_sockets"))?;
        fs::hard_link(format!("{dir}/v1/settings"), format!("{dir}/v1/tcp_sockets"))?;
        // As under an earlier release, one map is missing.
        fs::remove_file(format!("{dir}/v1/last_drops"))?;
        let state = || {
            let maps = Maps::open(dir.as_ref())?;
            let pins = fs::read_dir(format!("{dir}/v1"))?.count();
            anyhow::Ok((maps.read_settings()?, maps.sizes(), pins))
        };
        let before = state()?;
        for words in ["the kernel refuses the program sock_", "the old datapath is left running"] {
            let flags = ["--masquerade-all", "--snat-ports=20000-20001"];
            expect_failure(&mut proxy_command(a1, &flags)?, words)?;
        }
        for flag in ["--max-flows=300000", "--max-backends=300000"] {
            expect_failure(&mut proxy_command(a1, &[flag])?, "is left running")?;
        }
        assert_eq!(state()?, before);
        Ok(())
    })?;
    expect_one_on_each_hook(a1)
}

fn changing_the_way_of_attaching_adds_no_second_program(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = spread_out(cluster, 30_020)?;
    for [first, then] in [["--tc=auto", "--tc=clsact"], ["--tc=clsact", "--tc=auto"]] {
        a1.wipe_proxy()?;
        cluster.restart_proxy(a1, &[first])?;
        load::during(&ways_to(cluster, &web)?, || cluster.restart_proxy(a1, &[then]))?;
        expect_one_on_each_hook(a1)?;
    }
    // Unlike a link, a filter can be deleted by anyone.
    a1.host.run("tc qdisc del dev eth0 clsact")?;
    eventually("the hooks are back", || {
        ensure!(programs_on(&a1.host, "eth0")? == [1, 1]);
        Ok(())
    })
}
