//! `bill`, against a real Prometheus and against the agents.

use std::{collections::BTreeMap, fmt::Write, process::Command};

use lb_tests::{
    api::SERVICES, cluster::KUBECONFIG, objects::Pod, process::output, prometheus::Prometheus,
};

use crate::{
    bill::Opened,
    every_byte::exchange,
    owners::{EXCHANGED, run_of},
    prelude::*,
};

scenarios! {
    a_months_bill_is_exact_across_short_jobs_restarts_reboots_and_nodes_that_go[FastPath, AnyNetwork],
    the_rules_add_nothing_to_a_short_bill_whose_scrapes_have_stopped[FastPath, AnyNetwork],
    the_recording_rules_count_as_the_bill_does[FastPath, AnyNetwork],
    the_bill_of_running_agents_is_the_same_from_prometheus_and_from_themselves[FastPath, AnyNetwork, Alone],
}

const DAY: u64 = 86_400;
/// The first second of February 2024, which has 29 days.
const FEBRUARY: u64 = 1_706_745_600;
const SCRAPES: u64 = 300;

/// Each row of a CSV bill, by its key.
fn rows(csv: &str) -> BTreeMap<String, String> {
    csv.lines()
        .filter_map(|it| it.split_once(','))
        .map(|(key, rest)| (key.into(), rest.into()))
        .collect()
}

/// February as Prometheus has scraped it, but for the 26th and 27th, and then two days of March
/// that only the recording rules have kept.
fn two_months() -> String {
    let mut text = String::new();
    let mut series =
        |name: &str, labels: &str, days: [u64; 2], value: &dyn Fn(u64) -> Option<u64>| {
            let times =
                (FEBRUARY + days[0] * DAY - DAY + 7..FEBRUARY + days[1] * DAY - DAY).step_by(300);
            for time in times.filter(|it| !(FEBRUARY + 25 * DAY..FEBRUARY + 27 * DAY).contains(it))
            {
                // The number of the scrape, from a day before the month.
                if let Some(value) = value((time + DAY - FEBRUARY) / SCRAPES) {
                    let _ = writeln!(text, "{name}{{{labels}}} {value} {time}");
                }
            }
        };
    let of = |node: &str, workload: &str, to: &str| {
        let peer = if to == "internet" { "(internet)" } else { "shop/db" };
        format!(
            r#"{node},namespace="shop",workload="{workload}",label_team="={workload}",peer="{peer}",client_zone="a",backend_zone="{to}",direction="request""#
        )
    };
    let (bytes, day) = ("zonelb_workload_bytes_total", DAY / SCRAPES);
    // Its agent is replaced on the 10th, and it reboots on the 20th.
    let [first, second] = [r#"instance="n1",pod="one""#, r#"instance="n1",pod="two""#];
    series(bytes, &of(first, "steady", "b"), [0, 10], &|it| Some(1_000_000 + it));
    series(bytes, &of(second, "steady", "b"), [10, 30], &|it| {
        Some(if it < 20 * day { 1_000_000 + it } else { it - 20 * day + 1 })
    });
    series(bytes, &of(second, "nightly", "far"), [10, 13], &|it| {
        [Some(500), Some(0)].get(usize::try_from(it % day).ok()?).copied()?
    });
    // It comes on the 3rd, and goes on the 6th.
    let brief = r#"instance="n2""#;
    series(bytes, &of(brief, "once", "b"), [4, 5], &|it| (it == 4 * day + 9).then_some(31_000_000));
    series(bytes, &of(brief, "upload", "internet"), [3, 6], &|_| Some(2_000_000_000));
    // It is old when it is first scraped.
    let late = r#"instance="n3""#;
    series(bytes, &of(late, "late", "b"), [15, 16], &|it| Some(9_000_000 + it));
    for (node, days, since) in [
        (first, [0, 10], 0),
        (second, [10, 30], 0),
        (brief, [3, 6], FEBRUARY + 2 * DAY),
        (late, [15, 16], 0),
    ] {
        series("zonelb_counting_start_time_seconds", node, days, &|_| Some(since));
    }
    // The far zone goes on the 13th.
    for (zone, region, day) in [("a", "here", 29), ("b", "here", 29), ("far", "there", 12)] {
        series(
            "zonelb_zone_info",
            &format!(r#"zone="{zone}",region="{region}""#),
            [day, day + 1],
            &|_| Some(1),
        );
    }
    series("zonelb_list_price_per_gb", r#"provider="aws",class="internet""#, [29, 30], &|_| {
        Some(1)
    });
    let recorded = r#"namespace="shop",client_zone="a",backend_zone="b",direction="reply""#;
    for zone in [r#"zone="a",region="here""#, r#"zone="b",region="moved""#] {
        series("zone_region:zonelb_zone_info:max", zone, [32, 33], &|_| Some(1));
    }
    series("namespace:zonelb_bytes:increase5m", recorded, [32, 34], &|_| Some(1000));
    series("cluster:zonelb_counting_nodes:count", "", [32, 34], &|_| Some(1000));
    text
}

fn a_months_bill_is_exact_across_short_jobs_restarts_reboots_and_nodes_that_go(
    cluster: &Cluster,
) -> Result<()> {
    let host = &cluster.outside;
    let prometheus = Prometheus::start(host, 9092, &[], &two_months())?;
    let bill = |more: &str| host.run(&format!("lbctl bill --prometheus {} {more}", prometheus.url));
    // Of 27 days of scrapes, the first after the gap has nothing to grow from.
    let steady = 27 * DAY / SCRAPES - 1;
    let expected = format!(
        "team,cross_zone_bytes,cross_region_bytes,internet_bytes,same_zone_bytes,unknown_bytes,cost
'=upload,0,0,2000000000,0,0,0.180000
'=once,31000000,0,0,0,0,0.000620
'=steady,{steady},0,0,0,0,0.000000
'=late,287,0,0,0,0,0.000000
'=nightly,0,1500,0,0,0,0.000000
"
    );
    assert_eq!(bill("--month 2024-02 --by label:team -o csv")?, expected);
    let february: Value = serde_json::from_str(&bill("--month 2024-02 --by zones -o json")?)?;
    ensure!(
        february["covered_share"].as_f64().is_some_and(|it| (it - 27.0 / 29.0).abs() < 0.005),
        "{february}"
    );
    assert_eq!(
        (&february["rows"][0]["zones"], &february["total"]["cross_zone_bytes"]),
        (&json!("a -> internet"), &json!(31_000_287 + steady))
    );
    let page = bill("--month 2024-02 --by workload -o html")?;
    ensure!(
        ["shop/once", "0.18 USD", "Feb 26: no data", "93% of the period"]
            .iter()
            .all(|it| page.contains(it)),
        "{page}"
    );

    assert_eq!(rows(&bill("--month 2024-03 -o csv")?)["shop"], "0,576000,0,0,0,");
    let line = format!("bill --prometheus {} --month 2023-01", prometheus.url);
    expect_failure(
        host.command("lbctl").args(line.split(' ')),
        "has no zonelb_workload_bytes_total from 2023-01-01",
    )?;
    let line = format!("bill --prometheus {}/elsewhere", prometheus.url);
    expect_failure(host.command("lbctl").args(line.split(' ')), "404 Not Found")
}

fn the_rules_add_nothing_to_a_short_bill_whose_scrapes_have_stopped(
    cluster: &Cluster,
) -> Result<()> {
    let start = std::time::UNIX_EPOCH.elapsed()?.as_secs() - 1500;
    let labels = r#"namespace="shop",client_zone="a",backend_zone="b",direction="reply""#;
    let mut text = String::new();
    // They end just after one of the rules' steps has begun.
    for (series, first, step, count, value) in [
        (format!(r#"zonelb_workload_bytes_total{{instance="n1",{labels}}}"#), 0, 10, 61, None),
        (r#"zonelb_counting_start_time_seconds{instance="n1"}"#.into(), 0, 10, 61, Some(start)),
        (format!("namespace:zonelb_bytes:increase5m{{{labels}}}"), 350, 300, 3, Some(30)),
        ("cluster:zonelb_counting_nodes:count".into(), 350, 300, 3, Some(1)),
    ] {
        for number in 0..count {
            writeln!(
                text,
                "{series} {} {}",
                value.unwrap_or(number),
                start + first + step * number
            )?;
        }
    }
    let prometheus = Prometheus::start(&cluster.outside, 9093, &[], &text)?;
    let line = format!("lbctl bill --prometheus {} --since 30m -o json", prometheus.url);
    let bill: Value = serde_json::from_str(&cluster.outside.run(&line)?)?;
    assert_eq!(bill["total"]["cross_zone_bytes"], 60);
    Ok(())
}

fn the_recording_rules_count_as_the_bill_does(_: &Cluster) -> Result<()> {
    let cases = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/rules.yaml");
    let report = output(Command::new("promtool").args(["test", "rules", cases]))?;
    ensure!(report.contains("SUCCESS"), "{report}");
    Ok(())
}

fn the_bill_of_running_agents_is_the_same_from_prometheus_and_from_themselves(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, _, b1, _], flags) =
        (cluster.nodes()?, ["--metrics-bind-address=0.0.0.0:10249", "--pod-labels=team"]);
    a1.wipe_proxy()?;
    let (agents, web) =
        (Opened::with(cluster, &flags)?, cluster.service(&json!({}), &[(&b1.servers[0]).into()])?);
    let prometheus = Prometheus::start(
        &cluster.outside,
        9090,
        &[a1.host.ips.at(Family::V4, 10249).to_string()],
        "",
    )?;
    let expect = |csv: &str, times: f64| {
        let row = rows(csv).remove("data").with_context(|| csv.to_owned())?;
        let bytes: f64 = row.split(',').next().unwrap_or_default().parse()?;
        ensure!(EXCHANGED.contains(&(bytes / 2.0 / times)), "{csv}");
        anyhow::Ok(row)
    };
    let scraped = |more: &str| {
        cluster
            .outside
            .run(&format!("kubectl-zonelb bill --since 30d --by label:team -o csv {more}"))
    };
    let by_url = format!("--prometheus {}", prometheus.url);
    for run in [1, 2] {
        let _job = run_of(cluster, "export", run, &a1.client)?;
        exchange(&a1.client, Tcp, web.at(Family::V4))?;
        eventually("the job is in the bill", || expect(&scraped(&by_url)?, run.into()))?;
        cluster.restart_proxy(a1, &flags)?;
    }
    let held = expect(&agents.run("kubectl-zonelb bill --by label:team -o csv")?, 2.0)?;
    eventually("both agree", || {
        (expect(&scraped(&by_url)?, 2.0)? == held).then_some(()).context("not yet")
    })?;
    let table = agents.run("lbctl bill --by workload")?;
    ensure!(
        table.contains("default/export") && table.contains("4 running agents have counted since"),
        "{table}"
    );

    // The API server is the way to a Prometheus that it finds, also once the node has gone.
    a1.kill_proxy();
    let (api, ports) = (&cluster.api, json!([{ "name": "web", "port": 9090 }]));
    api.create(
        SERVICES,
        &json!({ "metadata": { "name": "prometheus-k8s" }, "spec": { "ports": ports } }),
    )?;
    let _pod = Pod::create(api, "prometheus", &cluster.outside)?;
    let pod = json!({ "kind": "Pod", "namespace": "default", "name": "prometheus-outside" });
    let subset = json!({ "addresses": [{ "ip": cluster.outside.ips.0[0], "targetRef": pod }], "ports": ports });
    let endpoints = "/api/v1/namespaces/default/endpoints";
    api.create(
        endpoints,
        &json!({ "metadata": { "name": "prometheus-k8s" }, "subsets": [subset] }),
    )?;
    let outcome = ["", " --prometheus default/prometheus-k8s:9090"].iter().try_for_each(|more| {
        eventually("it is read through the cluster", || {
            expect(&scraped(&format!("--kubeconfig {KUBECONFIG}{more}"))?, 2.0)
        })
        .map(drop)
    });
    api.delete(&format!("{SERVICES}/prometheus-k8s")).and(outcome)
}
