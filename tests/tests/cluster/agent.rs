//! The two programs as an operator meets them.

use std::{
    net::UdpSocket,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use lb_tests::{api::SLICES, objects::slice, process::Daemon, proxy::pin_dir};
use procfs::process::Process;

use crate::{clients::ask_unconnected, prelude::*};

scenarios! {
    each_missing_prerequisite_gets_its_remedy[FastPath, AnyNetwork],
    lbctl_shows_frontends_and_flows_with_the_agent_dead[FastPath, AnyNetwork, Alone],
    a_bad_slice_is_named_and_stops_nothing[Ours, AnyNetwork],
    no_connection_notices_updates_or_restarts[Ours, Alone],
    the_trace_names_each_packet[FastPath, AnyNetwork, Alone],
    both_programs_complete_their_flags[FastPath, AnyNetwork],
    the_memory_for_loading_the_programs_is_given_back[FastPath, AnyNetwork, Alone],
}

fn the_memory_for_loading_the_programs_is_given_back(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    cluster.restart_proxy(a1, &[])?;
    let status = Process::new(a1.with_proxy(Daemon::id)?.try_into()?)?.status()?;
    let kibibytes = status.rssanon.context("the agent has no memory figures")?;
    ensure!(kibibytes < 16 * 1024, "with few Services, the agent's heap takes {kibibytes} KiB");
    Ok(())
}

fn each_missing_prerequisite_gets_its_remedy(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let agent = |flags: &[&str]| proxy_command(a1, flags);
    let spare = "--pin-dir=/run/bpf/spare";
    for (flags, words) in [
        (&["--pin-dir=/run/plain"][..], "not a BPF filesystem (mount one with"),
        (
            &[spare, "--cgroup-root=/run"],
            "not a directory of a cgroup v2 filesystem (mount one with",
        ),
        (&[spare, "--kubeconfig=/run/absent"], "cannot use the kubeconfig /run/absent"),
        (&[spare, "--kubeconfig=/run/tokens"], "cannot use the kubeconfig /run/tokens"),
        (&[spare, "--cleanup"], "remove zonelb with `lbctl uninstall`"),
        (&[], "another lb-agent is using it"),
    ] {
        expect_failure(&mut agent(flags)?, words)?;
    }
    let usual = agent(&[spare])?;
    let mut unprivileged = a1.host.command("setpriv");
    unprivileged
        .args(["--bounding-set=-net_admin,-sys_admin,-bpf", "lb-agent"])
        .args(usual.get_args());
    expect_failure(&mut unprivileged, "missing CAP_NET_ADMIN and CAP_SYS_ADMIN (run as root")?;

    let lbctl = |dir: &str, more: &[&str]| {
        let mut command = Command::new("lbctl");
        command.args(["--pin-dir", dir, "dump"]).args(more);
        command
    };
    expect_failure(&mut lbctl("/run/bpf/spare", &[]), "no zonelb maps in /run/bpf/spare")?;
    expect_failure(
        &mut lbctl(&pin_dir(&a1.host), &["-s", "no/such"]),
        "no frontend of a Service named",
    )?;
    std::fs::create_dir("/run/bpf/spare/v999")?;
    expect_failure(&mut lbctl("/run/bpf/spare", &[]), "holds maps of layout 999")
}

fn lbctl_shows_frontends_and_flows_with_the_agent_dead(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let endpoints = [
        Endpoint::from(&a2.servers[0]).for_zone("a"),
        Endpoint::from(&b1.servers[0]).for_zone("b"),
    ];
    let web = cluster.service(&json!({}), &endpoints)?;
    let _other = cluster.service(&json!({}), &[])?;
    a1.kill_proxy();
    let client = Client::connect(&a1.client, Tcp, web.at(Family::V4))?;
    let (name, backend) =
        (format!("default/{}", web.name), a2.servers[0].ips.at(Family::V4, SERVER_PORT));

    let frontends = a1.dump(&format!("services --service {name}"))?;
    assert_eq!(frontends.as_array().map(Vec::len), Some(4));
    let expected = json!({
        "service": name, "port_name": "tcp", "frontend": web.at(Family::V4), "protocol": "TCP", "type": "ClusterIP",
        "policy": "Cluster", "scope": "same_zone", "reason": "zone_hints", "why": "hints name this zone",
        "algorithm": "random", "affinity_seconds": null, "source_ranges": [], "in_cluster_backends": null,
        "backends": [{ "address": backend, "locality": "same_zone", "terminating": false, "share": 1.0, "weighting": [], "connections": null, "skipped": [] }],
    });
    assert_eq!(frontends[0], expected);
    let table = a1.lbctl("dump")?;
    let row = table.lines().find(|line| line.starts_with(&name)).context("no row")?;
    assert_eq!(
        row.split_whitespace().collect::<Vec<_>>().join(" "),
        format!(
            "{name} {}/TCP ClusterIP Cluster same_zone hints name this zone {backend} (same_zone)",
            web.at(Family::V4)
        )
    );
    ensure!(table.contains("no endpoints: refused"), "{table}");

    let flows = a1.dump(&format!("flows -s {}", web.name))?;
    assert_eq!(flows.as_array().map(Vec::len), Some(1));
    let seen = ["client", "backend", "state", "translated_source"].map(|key| &flows[0][key]);
    assert_eq!(
        seen,
        [&json!(client.local()?), &json!(backend), &json!("established"), &Value::Null]
    );
    ensure!(a1.lbctl("dump flows")?.contains(&client.local()?.to_string()));
    ensure!(a1.lbctl("dump counters")?.contains("flows_opened"));
    Ok(())
}

fn a_bad_slice_is_named_and_stops_nothing(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = Service::create(&cluster.api, &json!({}))?;
    let wild = json!([{ "name": "tcp", "protocol": "TCP", "port": 70_000 }]);
    let name = format!("{}-wild", web.name);
    cluster
        .api
        .create(SLICES, &slice(&name, &web.name, Family::V4, &wild, &[(&a1.servers[1]).into()]))?;
    cluster.update(&web, &[(&a1.servers[0]).into()])?;
    expect_logged(
        a1,
        &format!("EndpointSlice default/{name}: ignoring a port: 70000 is not a port"),
    )?;
    expect_reach(&a1.client, Tcp, web.at(Family::V4), &[&a1.servers[0]])
}

fn no_connection_notices_updates_or_restarts(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let sets = [&a1.servers, &b1.servers].map(|servers| servers.each_ref().map(Endpoint::from));
    let web = cluster.service(&json!({}), &sets[0])?;
    let doomed = cluster.service(&json!({}), &sets[0])?;
    let (doomed_name, open) =
        (doomed.name.clone(), Client::connect(&a1.client, Tcp, web.at(Family::V6))?);
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        // UDP is not sent again, so one packet that found no hook or no backend would show.
        let traffic = scope.spawn(|| -> Result<()> {
            for _ in (0..20_000).take_while(|_| !done.load(Ordering::Relaxed)) {
                ask(&a1.client, Udp, web.at(Family::V4))?;
                let to = web.at(Family::V6);
                ask_unconnected(&a1.host.enter(|| Ok(UdpSocket::bind(any(to, 0))?))?, to)?;
                open.ask()?;
            }
            Ok(())
        });
        let changes = (|| {
            sets.iter().cycle().take(20).try_for_each(|set| web.set_endpoints(set))?;
            a1.kill_proxy();
            drop(doomed);
            web.set_endpoints(&sets[0][..1])?;
            cluster.restart_proxy(a1, &[])
        })();
        done.store(true, Ordering::Relaxed);
        changes.and(traffic.join().ok().context("the client panicked")?)
    })?;
    expect_reach(&a1.client, Tcp, web.at(Family::V4), &[&a1.servers[0]])?;
    ensure!(!a1.lbctl("dump")?.contains(&doomed_name));
    Ok(())
}

fn the_trace_names_each_packet(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&a1.servers[0]).into()])?;
    cluster.restart_proxy(a1, &["--trace"])?;
    for family in FAMILIES {
        let from = ask(&a1.client, Udp, web.at(family))?.client;
        expect_logged(a1, &format!("ingress UDP {from} > {}: stack_packets", web.at(family)))?;
    }
    Ok(())
}

fn both_programs_complete_their_flags(cluster: &Cluster) -> Result<()> {
    for shell in ["bash", "zsh", "fish"] {
        let host = &cluster.nodes[0].host;
        ensure!(host.run(&format!("lb-agent --completions {shell}"))?.contains("api-server"));
        ensure!(host.run(&format!("lbctl completions {shell}"))?.contains("dry-run"));
    }
    Ok(())
}
