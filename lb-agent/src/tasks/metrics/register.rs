//! Makes metrics, and adds them to a registry.

use anyhow::Result;
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, core::Collector};

pub(super) fn registered<T: Collector + Clone + 'static>(to: &Registry, metric: T) -> Result<T> {
    to.register(Box::new(metric.clone()))?;
    Ok(metric)
}

pub(crate) fn gauges(
    to: &Registry,
    name: &str,
    help: &str,
    labels: &[&str],
) -> Result<IntGaugeVec> {
    registered(to, IntGaugeVec::new(Opts::new(name, help), labels)?)
}

pub(crate) fn counters(
    to: &Registry,
    name: &str,
    help: &str,
    labels: &[&str],
) -> Result<IntCounterVec> {
    registered(to, IntCounterVec::new(Opts::new(name, help), labels)?)
}

pub(crate) fn gauge(to: &Registry, name: &str, help: &str) -> Result<IntGauge> {
    registered(to, IntGauge::new(name, help)?)
}

/// A count as a gauge holds it.
pub(crate) fn level(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
