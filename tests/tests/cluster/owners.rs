//! Whose the bytes are, as pods come and go.

use lb_tests::{api::PODS, metrics, objects::Pod, process::Daemon, prometheus::Prometheus};

use crate::{
    bill::Opened,
    every_byte::{Discovery, exchange, workload_bytes},
    prelude::*,
};

scenarios! {
    a_jobs_bytes_stay_its_own_when_another_pod_gets_its_address[FastPath, AnyNetwork, Alone],
    a_job_that_ran_with_the_agent_down_is_billed_and_no_restart_counts_twice[FastPath, Alone],
    opencosts_queries_find_what_each_pod_has_sent[FastPath, AnyNetwork, Alone],
    without_the_pods_all_is_still_counted[FastPath, AnyNetwork, Alone],
}

/// What [`exchange`] carries over TCP in each direction, with its headers.
pub(crate) const EXCHANGED: std::ops::Range<f64> = 300_000.0..400_000.0;

/// A Pod for one run of a CronJob, with the label `team`.
pub(crate) fn run_of(cluster: &Cluster, job: &str, run: u8, host: &Host) -> Result<Pod> {
    let pod = Pod::create(&cluster.api, &format!("{job}-{run}"), host)?;
    let owner = json!({ "apiVersion": "batch/v1", "kind": "Job", "name": format!("{job}-2931204{run}"), "uid": "1", "controller": true });
    let patch = json!({ "metadata": { "ownerReferences": [owner], "labels": { "team": "data" } } });
    cluster.api.patch(&format!("{PODS}/{job}-{run}-{}", host.name), &patch)?;
    await_workload(cluster, host, job).map(|()| pod)
}

/// Waits until the first node counts a pod's traffic for this workload.
fn await_workload(cluster: &Cluster, host: &Host, workload: &str) -> Result<()> {
    let [a1, _, _, c1] = cluster.nodes()?;
    eventually("the agent knows the pod", || {
        let before = sent(a1, &[("workload", workload)]);
        ask(host, Udp, c1.host.ips.at(Family::V4, SERVER_PORT))?;
        ensure!(sent(a1, &[("workload", workload)]) > before);
        Ok(())
    })
}

fn sent(node: &Node, labels: &[(&str, &str)]) -> f64 {
    let labels = [labels, &[("direction", "request")]].concat();
    workload_bytes(node).iter().filter(|it| it.is(&it.name, &labels)).map(|it| it.value).sum()
}

fn a_jobs_bytes_stay_its_own_when_another_pod_gets_its_address(cluster: &Cluster) -> Result<()> {
    let ([a1, _, b1, _], agents) =
        (cluster.nodes()?, Opened::with(cluster, &["--pod-labels=team"])?);
    let (web, host) = (cluster.service(&json!({}), &[(&b1.servers[0]).into()])?, a1.add_pod()?);
    crate::foreign::await_hooks(a1, &host)?;
    let mut report =
        Daemon::start("report", &mut agents.command("kubectl-zonelb report --for 6s -o -"))?;
    eventually("it measures", || {
        report.log().contains("Measuring").then_some(()).context("not yet")
    })?;
    for run in [1, 2] {
        let _job = run_of(cluster, "pull", run, &host)?;
        exchange(&host, Tcp, web.at(Family::V4))?;
    }
    let _idle = Pod::create(&cluster.api, "idle", &host)?;
    await_workload(cluster, &host, &format!("idle-{}", host.name))?;

    let peer = format!("default/{}", web.name);
    let labels =
        [("namespace", "default"), ("peer", &peer), ("client_zone", "a"), ("backend_zone", "b")];
    let of_job = sent(a1, &[&labels[..], &[("workload", "pull"), ("label_team", "data")]].concat());
    ensure!(EXCHANGED.contains(&(of_job / 2.0)), "the job has sent {of_job}");
    ensure!(sent(a1, &labels) - of_job < 200.0, "{:?}", workload_bytes(a1));
    ensure!(report.wait()?.success(), "{}", report.tail());
    let page = report.log();
    ensure!(
        page.contains(&format!("<td>default/pull</td><td>{peer}</td><td>a -&gt; b</td>")),
        "{page}"
    );
    ensure!(page.matches(&format!("</td><td>{peer}</td>")).count() == 1, "{page}");
    Ok(())
}

fn a_job_that_ran_with_the_agent_down_is_billed_and_no_restart_counts_twice(
    cluster: &Cluster,
) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let (web, host) = (cluster.service(&json!({}), &[(&b1.servers[0]).into()])?, a1.add_pod()?);
    crate::foreign::await_hooks(a1, &host)?;
    let job = run_of(cluster, "nightly", 1, &host)?;
    exchange(&host, Tcp, web.at(Family::V4))?;
    ensure!(EXCHANGED.contains(&sent(a1, &[("workload", "nightly")])));
    a1.kill_proxy();
    exchange(&host, Tcp, web.at(Family::V6))?;
    a1.host.ip(&format!("link del {}", host.name))?;
    drop(job);
    let _idle = Pod::create(&cluster.api, "idle", &host)?;
    for _ in 0..2 {
        cluster.restart_proxy(a1, &[])?;
        eventually("the job has both exchanges", || {
            let of_job = sent(a1, &[("workload", "nightly")]);
            ensure!(EXCHANGED.contains(&(of_job / 2.0)), "{:?}", workload_bytes(a1));
            Ok(())
        })?;
        ensure!(sent(a1, &[("workload", &format!("idle-{}", host.name))]) < 1.0);
    }
    Ok(())
}

fn opencosts_queries_find_what_each_pod_has_sent(cluster: &Cluster) -> Result<()> {
    let ([a1, _, b1, _], api, _agents) =
        (cluster.nodes()?, &cluster.api, Opened::with(cluster, &["--opencost-metrics"])?);
    let _pods = [Pod::create(api, "cost", &b1.client)?, Pod::create(api, "cost", &a1.servers[0])?];
    let (zones, web) =
        (Discovery::start(cluster)?, cluster.service(&json!({}), &[(&a1.servers[0]).into()])?);
    let targets = [a1, b1].map(|it| it.host.ips.at(Family::V4, 10249).to_string());
    let prometheus = Prometheus::start(&cluster.outside, 9091, &targets, "")?;
    // The form of OpenCost's own queries, with a shorter range and step.
    let bytes = |direction: &str, class: &str, pod: &str| {
        let metric = format!(
            "kubecost_pod_network_{direction}_bytes_total{{{class}, pod_name=\"cost-{pod}\"}}"
        );
        prometheus.values(&format!(
            "sum(increase({metric}[2m:1s])) by (pod_name, namespace, uid, cluster_id)"
        ))
    };
    let (zone, region) = (
        r#"internet="false", same_zone="false", same_region="true""#,
        r#"internet="false", same_zone="false", same_region="false""#,
    );
    let (internet, gateway) = (r#"internet="true""#, r#"nat_gateway="true""#);
    for pod in ["a1-web0", "b1-client"] {
        eventually("its series begin at zero", || {
            (bytes("egress", zone, pod)? == [0.0]).then_some(()).context("not yet")
        })?;
    }
    let far = cluster.outside.ips.at(Family::V4, SERVER_PORT);
    for to in [web.at(Family::V4), far, far, zones.storage.at(Family::V4, SERVER_PORT + 1)] {
        exchange(&b1.client, Tcp, to)?;
    }
    for (direction, class, pod, times) in [
        ("egress", zone, "b1-client", 1.0),
        ("ingress", zone, "b1-client", 1.0),
        ("egress", zone, "a1-web0", 1.0),
        ("ingress", zone, "a1-web0", 1.0),
        ("egress", region, "b1-client", 2.0),
        ("egress", internet, "b1-client", 1.0),
        ("ingress", gateway, "b1-client", 1.0),
    ] {
        eventually(&format!("the {direction} of {pod} with {class}"), || {
            let found = bytes(direction, class, pod)?;
            ensure!(matches!(found[..], [it] if EXCHANGED.contains(&(it / times))), "{found:?}");
            Ok(())
        })?;
    }
    assert_eq!(bytes("egress", internet, "a1-web0")?, [0.0]);
    // The backend's node has counted that connection for OpenCost alone.
    ensure!(sent(a1, &[("client_zone", "b")]) < 1.0, "{:?}", workload_bytes(a1));
    Ok(())
}

fn without_the_pods_all_is_still_counted(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let (web, _pod) = (
        cluster.service(&json!({}), &[(&b1.servers[0]).into()])?,
        Pod::create(&cluster.api, "hidden", &a1.client)?,
    );
    cluster.restart_proxy(a1, &["--watch-pods=false"])?;
    exchange(&a1.client, Tcp, web.at(Family::V4))?;
    let unnamed =
        sent(a1, &[("workload", "(unknown)"), ("peer", &format!("default/{}", web.name))]);
    ensure!(EXCHANGED.contains(&unnamed), "{:?}", workload_bytes(a1));
    ensure!(metrics::scrape(&a1.host, 10249)?.iter().all(|it| !it.name.starts_with("kubecost")));
    Ok(())
}
