//! Port 10249: kube-proxy's metrics under their own names, and ours.

mod datapath;
mod proxy;
mod services;
mod warnings;

use std::{
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::Result;
use hyper::StatusCode;
use lb_kube::Servers;
use prometheus::{
    IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder, core::Collector,
};

pub use self::{proxy::ProxyMetrics, warnings::Warnings};
use crate::{
    datapath::{Maps, now_seconds},
    http::{Reply, Stack, not_found, reply, serve, text_reply},
};

/// What the agent's threads report. What the maps hold is read from them at each scrape.
pub struct Metrics {
    registry: Registry,
    pub proxy: ProxyMetrics,
    pub warnings: Warnings,
    entries: IntGaugeVec,
    pub left_out: IntGauge,
    pub unattached: IntGauge,
    /// Set once the maps exist.
    pub maps: OnceLock<Arc<Maps>>,
    /// When the tables were last known to match the API, on the datapath's clock.
    pub fresh_at: AtomicU32,
}

fn registered<T: Collector + Clone + 'static>(to: &Registry, metric: T) -> Result<T> {
    to.register(Box::new(metric.clone()))?;
    Ok(metric)
}

fn gauges(to: &Registry, name: &str, help: &str, labels: &[&str]) -> Result<IntGaugeVec> {
    registered(to, IntGaugeVec::new(Opts::new(name, help), labels)?)
}

fn counters(to: &Registry, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
    registered(to, IntCounterVec::new(Opts::new(name, help), labels)?)
}

fn gauge(to: &Registry, name: &str, help: &str) -> Result<IntGauge> {
    registered(to, IntGauge::new(name, help)?)
}

/// A count as a gauge holds it.
pub fn level(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        let to = &registry;
        gauges(to, "zonelb_build_info", "The agent's version", &["version"])?
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        Ok(Self {
            proxy: ProxyMetrics::new(to)?,
            warnings: Warnings::default(),
            entries: gauges(to, "zonelb_table_entries", "Entries in use", &["table"])?,
            left_out: gauge(
                to,
                "zonelb_services_left_out",
                "Services that do not fit in the tables",
            )?,
            unattached: gauge(
                to,
                "zonelb_devices_unattached",
                "Devices whose hooks cannot be attached",
            )?,
            maps: OnceLock::new(),
            fresh_at: now_seconds()?.into(),
            registry,
        })
    }

    pub fn set_entries(&self, table: &str, count: usize) {
        self.entries.with_label_values(&[table]).set(level(count));
    }

    pub fn count_probe(&self, path: &str, status: StatusCode) {
        let probes = match path {
            "/healthz" => &self.proxy.healthz,
            "/livez" => &self.proxy.livez,
            _ => return,
        };
        probes.with_label_values(&[status.as_str()]).inc();
    }

    fn scrape(&self, is_watching: bool) -> Result<String> {
        let now = Registry::new();
        let age = now_seconds()?.saturating_sub(self.fresh_at.load(Ordering::Relaxed));
        gauge(&now, "zonelb_api_connected", "1 while an API server serves every watch")?
            .set(is_watching.into());
        gauge(
            &now,
            "zonelb_api_staleness_seconds",
            "How long ago the tables were last known to match the API, or 0 while it is watched",
        )?
        .set(if is_watching { 0 } else { age.into() });
        self.warnings.read(&now)?;
        if let Some(maps) = self.maps.get() {
            datapath::read(maps, &now)?;
            services::read(maps, &now)?;
        }
        Ok(TextEncoder::new().encode_to_string(
            &self.registry.gather().into_iter().chain(now.gather()).collect::<Vec<_>>(),
        )?)
    }

    fn answer(&self, path: &str, servers: &Servers) -> Reply {
        match path {
            "/metrics" => match self.scrape(servers.is_watching()) {
                Ok(text) => reply(StatusCode::OK, TEXT_FORMAT, text),
                Err(error) => text_reply(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
            },
            "/proxyMode" => text_reply(StatusCode::OK, "zonelb".into()),
            "/healthz" => text_reply(StatusCode::OK, "ok".into()),
            _ => not_found(),
        }
    }
}

/// Answers `/metrics` and `/proxyMode`, and never returns. A scrape of many Services takes a while,
/// so this wants a thread of its own.
pub fn serve_metrics(
    address: SocketAddr,
    metrics: Arc<Metrics>,
    servers: Arc<Servers>,
) -> Result<()> {
    let answer = move |path: &str| metrics.answer(path, &servers);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(address, Stack::Dual, "the metrics".into(), answer));
    Ok(())
}
