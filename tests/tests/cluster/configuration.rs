//! kube-proxy's configuration file and command line.

use std::fs;

use lb_tests::{
    cluster::{KUBECONFIG, http_get},
    process::Daemon,
};

use crate::{external::add_nic, prelude::*};

scenarios! {
    a_configuration_file_replaces_the_flags[AnyNetwork, Alone],
    an_agent_goes_on_past_a_file_that_it_cannot_use[FastPath, AnyNetwork, Alone],
    what_does_not_apply_gets_one_warning[FastPath, AnyNetwork, Alone],
}

pub(crate) fn write_file(more: &str) -> Result<&'static str> {
    let text = format!(
        "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\noomScoreAdj: 0
clientConnection: {{kubeconfig: {KUBECONFIG}}}\n{more}\n"
    );
    fs::write("/run/proxy.conf", text)?;
    Ok("--config=/run/proxy.conf")
}

fn a_configuration_file_replaces_the_flags(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    let (neighbour, nic) = add_nic(cluster, a1, spare_lan(), 1500)?;
    let file = write_file(
        "mode: nftables\nmetricsBindAddress: 0.0.0.0:10300\nnftables: {masqueradeAll: true}
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 2h0m0s, tcpCloseWaitTimeout: 0s, udpTimeout: 31s}",
    )?;
    a1.host.sysctl(&["netfilter/nf_conntrack_tcp_timeout_close_wait=77"])?;
    cluster.restart_proxy(a1, &[file, "--healthz-bind-address=127.0.0.1:9"])?;

    let timeouts = ["tcp_timeout_established", "tcp_timeout_close_wait", "udp_timeout"];
    let timeouts =
        timeouts.map(|name| a1.host.read_sysctl(&format!("netfilter/nf_conntrack_{name}")));
    assert_eq!(timeouts.into_iter().collect::<Result<Vec<_>>>()?, ["7200", "77", "31"]);
    assert_eq!(ask(&a1.client, Tcp, web.at(Family::V4))?.client.ip(), a1.host.ips.of(Family::V4));
    assert_eq!(
        http_get(&cluster.outside, a1.host.ips.at(Family::V4, 10300), "/metrics")?.status,
        200
    );
    // nftables mode has NodePorts on the primary addresses alone.
    let port = node_port(&web, Tcp)?;
    ask(&cluster.outside, Tcp, a1.host.ips.at(Family::V4, port))?;
    expect_refused(&neighbour, Tcp, nic.at(Family::V4, port))?;
    expect_refused(&a1.host, Tcp, ([127, 0, 0, 1], port).into())?;

    write_file("mode: nftables")?;
    eventually("it exits, to be started with the new file", || {
        expect_refused(&a1.host, Tcp, ([127, 0, 0, 1], 10256).into())
    })
}

fn an_agent_goes_on_past_a_file_that_it_cannot_use(cluster: &Cluster) -> Result<()> {
    const GOOD: &str = "conntrack: {maxPerCore: 0}";
    let [a1, _, b1, _] = cluster.nodes()?;
    cluster.restart_proxy(a1, &[write_file(GOOD)?])?;
    for (more, words) in [
        ("nodePortAddresses: [second]", "nodePortAddresses is"),
        ("clientConnection: {kubeconfig: /run/absent}", "/run/absent"),
    ] {
        write_file(more)?;
        expect_logged(a1, words)?;
        eventually("check says so", || expect_check_fails(a1, "config", words))?;
    }
    let web = cluster.service(&json!({}), &[(&b1.servers[0]).into()])?;
    ask(&a1.client, Tcp, web.at(Family::V4))?;
    write_file(GOOD)?;
    eventually("check passes again", || a1.lbctl("check"))?;
    write_file("mode: nftables")?;
    expect_logged(a1, "the configuration file has changed")
}

fn what_does_not_apply_gets_one_warning(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let file = write_file(
        "udpIdleTimeout: 250ms\nipvs: {scheduler: rr, syncPeriod: 0s}\nconntrack: {min: 2000000000}",
    )?;
    let size = a1.host.read_sysctl("netfilter/nf_conntrack_max")?;
    cluster.restart_proxy(a1, &[file, "--v=2", "--iptables-sync-period", "30s", "--profiling"])?;
    let log = a1.with_proxy(Daemon::log)?;
    let warnings: Vec<_> = log.lines().filter(|line| line.contains("WARN")).collect();
    let [ignored, read_only] = warnings[..] else { anyhow::bail!("{log}") };
    for name in [
        "--iptables-sync-period",
        "--profiling",
        "--cluster-cidr",
        "udpIdleTimeout",
        "ipvs.scheduler",
    ] {
        ensure!(ignored.contains(name), "{ignored}");
    }
    ensure!(!ignored.contains("syncPeriod"), "{ignored}");
    // The table's size belongs to the machine, and a network namespace cannot change it.
    ensure!(read_only.contains("nf_conntrack_max to 2000000000"), "{read_only}");
    assert_eq!(a1.host.read_sysctl("netfilter/nf_conntrack_max")?, size);
    Ok(())
}
