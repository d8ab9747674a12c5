//! A real Prometheus, on a host's loopback.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    cluster::http_get,
    host::Host,
    process::{Daemon, output},
};

/// The files that the chart has for Prometheus and Grafana.
const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../manifests/monitoring");

/// It stops when it is dropped.
pub struct Prometheus<'a> {
    _daemon: Daemon,
    /// Where its host reaches it.
    pub url: String,
    host: &'a Host,
}

impl<'a> Prometheus<'a> {
    /// Scrapes these `targets` each second, with the shipped rules. It begins with the samples of
    /// `history`, which is in the OpenMetrics format.
    pub fn start(host: &'a Host, port: u16, targets: &[String], history: &str) -> Result<Self> {
        let dir = format!("/run/prometheus-{}-{port}", host.name);
        fs::create_dir_all(&dir)?;
        if !history.is_empty() {
            fs::write(format!("{dir}/history"), format!("{history}# EOF\n"))?;
            let line = format!(
                "tsdb create-blocks-from --max-block-duration=2000h openmetrics {dir}/history {dir}/data"
            );
            output(Command::new("promtool").args(line.split(' ')))?;
        }
        let job = json!({ "job_name": "agents", "honor_labels": true, "static_configs": [{ "targets": targets }] });
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": (["alerts", "rules"].map(|it| format!("{MONITORING}/{it}.yaml"))),
            "scrape_configs": [job],
        });
        fs::write(format!("{dir}/config.json"), config.to_string())?;
        let line = format!(
            "--config.file={dir}/config.json --storage.tsdb.path={dir}/data --storage.tsdb.retention.time=100y --web.listen-address=0.0.0.0:{port}"
        );
        let mut daemon = Daemon::start(
            &format!("prometheus-{port}"),
            host.command("prometheus").args(line.split(' ')),
        )?;
        daemon.until("Prometheus is ready", || {
            ensure!(http_get(host, ([127, 0, 0, 1], port).into(), "/-/ready")?.status == 200);
            Ok(())
        })?;
        Ok(Self { _daemon: daemon, url: format!("http://127.0.0.1:{port}"), host })
    }

    /// The values of a query's series now.
    pub fn values(&self, query: &str) -> Result<Vec<f64>> {
        let mut promtool = self.host.command("promtool");
        let series: Vec<Value> = serde_json::from_str(&output(
            promtool.args(["query", "instant", "-o", "json", &self.url, query]),
        )?)?;
        series.iter().map(|it| Ok(it["value"][1].as_str().unwrap_or_default().parse()?)).collect()
    }
}
