//! Port 10249: what the tasks report, and what the maps hold at each scrape.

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
    traffic_stats::{self, TrafficStats},
    usage,
};
use lb_kube::Servers;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};

use super::http::{Reply, Stack, not_found, reply, serve, text_reply};
use crate::{
    kernel::{
        datapath::{named, now_seconds},
        node::uplinks,
    },
    tasks::{
        books::Books,
        metrics::{Metrics, gauge},
    },
};

fn scrape(metrics: &Metrics, is_watching: bool) -> Result<String> {
    let now = Registry::new();
    let age = now_seconds()?.saturating_sub(metrics.fresh_at.load(Ordering::Relaxed));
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

fn answer(metrics: &Metrics, path: &str, servers: &Servers) -> Reply {
    match path {
        "/metrics" => match scrape(metrics, servers.is_watching()) {
            Ok(text) => reply(StatusCode::OK, TEXT_FORMAT, text),
            Err(error) => text_reply(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
        },
        traffic_stats::PATH => json(metrics, traffic_stats),
        usage::PATH => json(metrics, |books, node| books.with(|ledger, _| ledger.held(node))),
        "/proxyMode" => text_reply(StatusCode::OK, "zonelb".into()),
        "/healthz" => text_reply(StatusCode::OK, "ok".into()),
        _ => not_found(),
    }
}

/// Answers `/metrics`, `/traffic`, `/usage` and `/proxyMode`, and never returns. A scrape of many Services takes a while,
/// so this wants a thread of its own.
pub(crate) fn serve_metrics(
    address: SocketAddr,
    metrics: Arc<Metrics>,
    servers: Arc<Servers>,
) -> Result<()> {
    let answer = move |path: &str| answer(&metrics, path, &servers);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(address, Stack::Dual, "the metrics".into(), answer));
    Ok(())
}
