//! The metrics that the agent's threads set: kube-proxy's under their own names, and ours.

mod proxy;
mod register;

use std::sync::{Arc, OnceLock, atomic::AtomicU32};

use anyhow::Result;
use hyper::StatusCode;
use lb_core::prices::{PRICED, Provider};
use prometheus::{GaugeVec, IntCounter, IntGauge, IntGaugeVec, Opts, Registry};

use self::register::registered;
pub(crate) use self::{
    proxy::ProxyMetrics,
    register::{counters, gauge, gauges, level},
};
use super::{backends::Backends, books::Books};
use crate::kernel::datapath::{Maps, now_seconds};

/// A table whose use is reported.
#[derive(Clone, Copy)]
pub(crate) enum Counted {
    Frontends,
    Backends,
    Flows,
    Cache,
    Records,
    Affinity,
}

impl Counted {
    pub(crate) const fn label(self) -> &'static str {
        match self {
            Self::Frontends => "frontends",
            Self::Backends => "backends",
            Self::Flows => "flows",
            Self::Cache => "cache",
            Self::Records => "records",
            Self::Affinity => "affinity",
        }
    }
}

/// What the agent's threads report. What the maps hold is read from them at each scrape.
pub(crate) struct Metrics {
    pub node: String,
    pub registry: Registry,
    pub proxy: ProxyMetrics,
    entries: IntGaugeVec,
    list_prices: GaugeVec,
    pub fast_path_suspended: IntGaugeVec,
    pub rebuilds: IntCounter,
    pub left_out: IntGauge,
    pub unattached: IntGauge,
    /// Set once the maps exist.
    pub maps: OnceLock<Arc<Maps>>,
    /// Set once the programs count in those.
    pub books: OnceLock<Arc<Books>>,
    pub backends: Backends,
    /// When the tables were last known to match the API, on the datapath's clock.
    pub fresh_at: AtomicU32,
}

impl Metrics {
    pub(crate) fn new(node: &str) -> Result<Self> {
        let registry = Registry::new();
        let to = &registry;
        gauges(to, "zonelb_build_info", "The agent's version", &["version"])?
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        let list_prices = Opts::new(
            "zonelb_list_price_per_gb",
            "What this node's cloud charges for 10^9 bytes of a class of traffic, in USD",
        );
        Ok(Self {
            list_prices: registered(to, GaugeVec::new(list_prices, &["provider", "class"])?)?,
            proxy: ProxyMetrics::new(to)?,
            fast_path_suspended: gauges(
                to,
                "zonelb_fast_path_suspended",
                "1 for each reason for which the fast path steps aside",
                &["reason"],
            )?,
            rebuilds: registered(
                to,
                IntCounter::new(
                    "zonelb_table_rebuilds_total",
                    "Times that the nftables table was made again",
                )?,
            )?,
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
            node: node.into(),
            maps: OnceLock::new(),
            books: OnceLock::new(),
            backends: Backends::default(),
            fresh_at: now_seconds()?.into(),
            registry,
        })
    }

    pub(crate) fn set_entries(&self, table: Counted, count: usize) {
        self.entries.with_label_values(&[table.label()]).set(level(count));
    }

    /// A Node's provider never changes once it is set.
    pub(crate) fn set_prices(&self, provider: Provider) {
        for class in PRICED {
            self.list_prices
                .with_label_values(&[provider.name(), class.name()])
                .set(provider.per_gb(class));
        }
    }

    pub(crate) fn count_probe(&self, path: &str, status: StatusCode) {
        let probes = match path {
            "/healthz" => &self.proxy.healthz,
            "/livez" => &self.proxy.livez,
            _ => return,
        };
        probes.with_label_values(&[status.as_str()]).inc();
    }
}
