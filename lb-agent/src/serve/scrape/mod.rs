//! Port 10249: what the tasks report, and what the maps hold at each scrape.

mod backends;
mod checks;
mod datapath;
mod services;
mod traffic;

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
};

use anyhow::{Context, Result};
use hyper::StatusCode;
use lb_core::{
    health::report::{LOAD_PATH, STATUS_PATH, Status},
    traffic_stats::{self, TrafficStats},
    usage,
};
use lb_kube::Servers;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};

pub(crate) use self::checks::Checks;
use super::http::{Reply, Stack, not_found, reply, serve, text_reply};
use crate::{
    kernel::{
        datapath::{Maps, named, now_seconds},
        node::uplinks,
    },
    tasks::{
        books::Books,
        metrics::{Metrics, gauge},
    },
};

fn seconds_since_fresh(metrics: &Metrics) -> Result<u32> {
    Ok(now_seconds()?.saturating_sub(metrics.fresh_at.load(Ordering::Relaxed)))
}

fn status(metrics: &Metrics, maps: &Maps, is_watching: bool, checks: &Checks) -> Result<Status> {
    // A watch that begins again is no outage, and two heartbeats that are missed are one.
    let patience = if is_watching { 22 } else { 10 };
    Ok(Status {
        node: metrics.node.clone(),
        zone: backends::own_zone(maps)?,
        stale_seconds: Some(seconds_since_fresh(metrics)?).filter(|it| *it > patience),
        failures: checks.failures(maps)?,
        backends: backends::statuses(maps, &metrics.backends)?,
    })
}

fn scrape(metrics: &Metrics, is_watching: bool, checks: &Checks) -> Result<String> {
    let (now, age) = (Registry::new(), seconds_since_fresh(metrics)?);
    gauge(&now, "zonelb_api_connected", "1 while an API server serves every watch")?
        .set(is_watching.into());
    gauge(
        &now,
        "zonelb_api_staleness_seconds",
        "Seconds since the tables last matched the API server. It is 0 while the agent is connected",
    )?
    .set(if is_watching { 0 } else { age.into() });
    if let Some(maps) = metrics.maps.get() {
        datapath::read(maps, metrics, &now)?;
        services::read(maps, &now)?;
        checks.read(maps, &now)?;
        backends::read(maps, &metrics.backends, &now)?;
    }
    if let Some(books) = metrics.books.get() {
        books.with(|ledger, _| traffic::read(ledger, &now))??;
    }
    Ok(TextEncoder::new().encode_to_string(
        &metrics.registry.gather().into_iter().chain(now.gather()).collect::<Vec<_>>(),
    )?)
}

fn traffic_stats(books: &Books, node: &str) -> Result<TrafficStats> {
    let stats = books.with(|ledger, _| {
        let uplink_bytes = uplinks::bytes(&books.maps).ok();
        TrafficStats { node: Some(node.into()), uplink_bytes, ..ledger.traffic_stats() }
    })?;
    named::complete(&books.maps, stats)
}

fn json<T: serde::Serialize>(metrics: &Metrics, read: impl Fn(&Books, &str) -> Result<T>) -> Reply {
    let books = metrics.books.get().context("the agent is starting");
    match books.and_then(|it| Ok(serde_json::to_string(&read(it, &metrics.node)?)?)) {
        Ok(text) => reply(StatusCode::OK, "application/json", text),
        Err(error) => text_reply(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")),
    }
}

fn answer(metrics: &Metrics, path: &str, servers: &Servers, checks: &Checks) -> Reply {
    match path {
        "/metrics" => match scrape(metrics, servers.is_watching(), checks) {
            Ok(text) => reply(StatusCode::OK, TEXT_FORMAT, text),
            Err(error) => text_reply(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
        },
        traffic_stats::PATH => json(metrics, traffic_stats),
        usage::PATH => json(metrics, |books, node| books.with(|ledger, _| ledger.held(node))),
        STATUS_PATH => {
            json(metrics, |books, _| status(metrics, &books.maps, servers.is_watching(), checks))
        }
        LOAD_PATH => json(metrics, |books, _| backends::load(&books.maps, &metrics.backends)),
        "/proxyMode" => text_reply(StatusCode::OK, "zonelb".into()),
        "/healthz" => text_reply(StatusCode::OK, "ok".into()),
        _ => not_found(),
    }
}

/// It never returns. A scrape of many Services takes a while, so this wants a thread of its own.
pub(crate) fn serve_metrics(
    address: SocketAddr,
    metrics: Arc<Metrics>,
    servers: Arc<Servers>,
    checks: Checks,
) -> Result<()> {
    let checks = Arc::new(checks);
    let answer = move |path: &str| answer(&metrics, path, &servers, &checks);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(address, Stack::Dual, "the metrics".into(), answer));
    Ok(())
}
