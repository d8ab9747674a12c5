//! kube-proxy's metrics, with its labels and buckets, so that its dashboards and alerts go on working.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use lb_core::{
    cluster::{Change, Cluster, Update},
    model::Family,
};
use prometheus::{
    GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
    exponential_buckets,
};

use super::register::{counters, gauge, registered};

const BY_FAMILY: &[&str] = &["ip_family"];

/// The changes to one kind of object.
struct Changes {
    total: IntCounter,
    pending: IntGauge,
}

impl Changes {
    fn new(to: &Registry, kind: &str) -> Result<Self> {
        let name = |end| format!("kubeproxy_sync_proxy_rules_{kind}_changes_{end}");
        Ok(Self {
            total: registered(to, IntCounter::new(name("total"), "Changes received")?)?,
            pending: gauge(to, &name("pending"), "Changes not yet in the tables")?,
        })
    }
}

pub(crate) struct ProxyMetrics {
    any_sync: HistogramVec,
    full_sync: HistogramVec,
    partial_sync: HistogramVec,
    programming: HistogramVec,
    last_sync: GaugeVec,
    last_queued: GaugeVec,
    services: Changes,
    endpoints: Changes,
    pub(super) healthz: IntCounterVec,
    pub(super) livez: IntCounterVec,
    started: Timestamp,
}

fn stamp(gauges: &GaugeVec) {
    let now = Timestamp::now().as_duration().as_secs_f64();
    for family in Family::ALL {
        gauges.with_label_values(&[family.name()]).set(now);
    }
}

impl ProxyMetrics {
    pub(super) fn new(to: &Registry) -> Result<Self> {
        let histograms = |name: &str, help: &str, buckets: Vec<f64>| {
            let options = HistogramOpts::new(format!("kubeproxy_{name}_duration_seconds"), help);
            let all = registered(to, HistogramVec::new(options.buckets(buckets), BY_FAMILY)?)?;
            for family in Family::ALL {
                all.with_label_values(&[family.name()]);
            }
            anyhow::Ok(all)
        };
        let syncs = |name, help| histograms(name, help, exponential_buckets(0.001, 2.0, 15)?);
        let times = |name: &str, help: &str| {
            let name = format!("kubeproxy_sync_proxy_rules_{name}_timestamp_seconds");
            registered(to, GaugeVec::new(Opts::new(name, help), BY_FAMILY)?)
        };
        let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
        let latencies = [0.25, 0.5].into_iter().chain(seconds.map(f64::from)).collect();
        Ok(Self {
            any_sync: syncs("sync_proxy_rules", "The time that a sync takes")?,
            full_sync: syncs("sync_full_proxy_rules", "The time that a sync of everything takes")?,
            partial_sync: syncs(
                "sync_partial_proxy_rules",
                "The time that a sync of changes takes",
            )?,
            programming: histograms(
                "network_programming",
                "From a change to a Pod or a Service until it is in the tables",
                latencies,
            )?,
            last_sync: times("last", "When the tables were last brought up to date")?,
            last_queued: times("last_queued", "When a change last arrived")?,
            services: Changes::new(to, "service")?,
            endpoints: Changes::new(to, "endpoint")?,
            healthz: counters(
                to,
                "kubeproxy_proxy_healthz_total",
                "Answers to /healthz",
                &["code"],
            )?,
            livez: counters(to, "kubeproxy_proxy_livez_total", "Answers to /livez", &["code"])?,
            started: Timestamp::now(),
        })
    }

    /// Counts an update that `cluster` has yet to take in. Returns when its cause happened, if it
    /// tells of a new one.
    pub(crate) fn arrived(
        &self,
        update: &Update,
        cluster: &Cluster,
    ) -> Option<(Family, Timestamp)> {
        let changes = match update {
            Update::Service(Change::Set(..)) => &self.services,
            Update::Slice(Change::Set(..)) => &self.endpoints,
            _ => return None,
        };
        changes.total.inc();
        changes.pending.inc();
        stamp(&self.last_queued);
        let Update::Slice(Change::Set(name, Some(slice))) = update else { return None };
        let is_new = || cluster.slice(name).is_none_or(|old| old.triggered != slice.triggered);
        slice.triggered.filter(|(_, at)| !slice.is_headless && *at > self.started && is_new())
    }

    /// One sync covers both families, so it counts for each.
    pub(crate) fn synced(&self, took: Duration, is_full: bool) {
        let of_kind = if is_full { &self.full_sync } else { &self.partial_sync };
        for family in Family::ALL {
            for histograms in [&self.any_sync, of_kind] {
                histograms.with_label_values(&[family.name()]).observe(took.as_secs_f64());
            }
        }
    }

    /// All that has arrived is in the tables, these `causes` among it.
    pub(crate) fn caught_up(&self, causes: impl Iterator<Item = (Family, Timestamp)>) {
        for (family, at) in causes {
            let delay = Timestamp::now().duration_since(at).as_secs_f64().max(0.0);
            self.programming.with_label_values(&[family.name()]).observe(delay);
        }
        self.services.pending.set(0);
        self.endpoints.pending.set(0);
        stamp(&self.last_sync);
    }
}
