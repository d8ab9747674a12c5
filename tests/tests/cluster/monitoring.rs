//! The alerts under promtool, and the dashboard against a real Prometheus that scrapes an agent.

use std::{fs, process::Command};

use lb_tests::{load, objects::Pod, process::output, prometheus::Prometheus};

use crate::prelude::*;

scenarios! {
    the_alerts_fire_for_faults_and_for_nothing_else[FastPath, AnyNetwork],
    every_query_of_the_dashboard_has_data_in_a_real_prometheus[FastPath, AnyNetwork],
}

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn the_alerts_fire_for_faults_and_for_nothing_else(_: &Cluster) -> Result<()> {
    let cases = format!("{ROOT}/tests/tests/cluster/alerts.yaml");
    let report = output(Command::new("promtool").args(["test", "rules", &cases]))?;
    ensure!(report.contains("SUCCESS"), "{report}");
    Ok(())
}

/// The panels' queries, with the values that Grafana would give the variables.
fn queries() -> Result<Vec<String>> {
    let text = fs::read_to_string(format!("{ROOT}/manifests/monitoring/dashboard.json"))?;
    let variables =
        [("$__rate_interval", "1m"), ("$namespace", ".*"), ("$instance", ".*"), ("$price", "")];
    let text = variables.iter().fold(text, |text, (name, value)| text.replace(name, value));
    let dashboard: Value = serde_json::from_str(&text)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    let targets = panels.iter().filter_map(|it| it["targets"].as_array()).flatten();
    targets.map(|it| Ok(it["expr"].as_str().context("no query")?.into())).collect()
}

fn every_query_of_the_dashboard_has_data_in_a_real_prometheus(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    cluster.patch_node(a1, &json!({ "spec": { "providerID": "gce://shop/a/a1" } }))?;
    let _client = Pod::create(&cluster.api, "watched", &a1.client)?;
    let database = cluster.service(
        &json!({ "trafficDistribution": "PreferSameZone" }),
        &[Endpoint::from(&b1.servers[0]).for_zone("b")],
    )?;
    let prometheus = Prometheus::start(&a1.host, 9090, &["127.0.0.1:10249".into()], "")?;
    let values = |query: &str| prometheus.values(query);
    let queries = queries()?;
    ensure!(queries.len() >= 16, "{queries:?}");
    load::repeating(
        || ask(&a1.client, Tcp, database.at(Family::V4)).map(drop),
        || {
            queries.iter().try_for_each(|query| {
                eventually(query, || {
                    ensure!(!values(query)?.is_empty(), "it has no data");
                    Ok(())
                })
            })
        },
    )?;
    let price = r#"round(zonelb_list_price_per_gb{provider="gcp", class="cross_zone"} * 2^30 / 1e9, 0.0001)"#;
    assert_eq!(values(price)?, [0.01]);
    let own = format!(r#"{{service="{}"}}"#, database.name);
    assert_eq!(values(&format!("zonelb_service_fallback_backends{own}"))?, [1.0]);
    assert_eq!(values(&format!("ALERTS{own}"))?, [0.0; 0]);
    Ok(())
}
