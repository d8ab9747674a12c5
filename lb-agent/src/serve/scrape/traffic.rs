//! The metrics of traffic: by Service, by zone, by workload, and for OpenCost by pod.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use lb_common::Locality;
use lb_core::{
    peers::UNKNOWN_ZONE,
    traffic_stats::{Entry, Nearness, TrafficStats},
    usage::{Ledger, PodKey, SeriesKey},
    workload::metric_label,
};
use prometheus::Registry;

use crate::tasks::metrics::{counters, gauge, gauges};

const DIRECTIONS: [&str; 2] = ["request", "reply"];

pub(super) fn read(ledger: &Ledger, to: &Registry) -> Result<()> {
    let stats = ledger.traffic_stats();
    by_locality(&stats, to)?;
    by_zone(&stats, to)?;
    by_workload(ledger, to)?;
    if ledger.is_by_pod { by_pod(ledger, to) } else { Ok(()) }
}

fn by_locality(stats: &TrafficStats, to: &Registry) -> Result<()> {
    let labels = ["namespace", "service", "locality", "direction"];
    let help = "Bytes of IP packets, by where the backend is";
    let bytes = counters(to, "zonelb_service_bytes_total", help, &labels)?;
    let help = "Connections, by where the backend is";
    let connections = counters(to, "zonelb_service_connections_total", help, &labels[..3])?;
    for row in &stats.services {
        // The other localities have series too, so that their first bytes are an increase.
        for locality in Locality::ALL {
            let times = u64::from(Nearness::from(locality) == row.key.locality);
            let labels =
                |direction| [&*row.key.namespace, &row.key.service, locality.name(), direction];
            bytes.with_label_values(&labels("request")).inc_by(times * row.request_bytes);
            bytes.with_label_values(&labels("reply")).inc_by(times * row.reply_bytes);
            connections.with_label_values(&labels("")[..3]).inc_by(times * row.connections);
        }
    }
    Ok(())
}

fn by_zone(stats: &TrafficStats, to: &Registry) -> Result<()> {
    let labels = ["namespace", "service", "client_zone", "backend_zone", "direction"];
    let help = "Bytes of IP packets, by the zones of client and backend";
    let bytes = counters(to, "zonelb_traffic_bytes_total", help, &labels)?;
    let near = stats.services.iter().filter(|it| it.key.locality != Nearness::CrossZone);
    for Entry { key, request_bytes, reply_bytes, .. } in near.chain(&stats.zones) {
        let zones = [stats.zone.as_deref(), key.zone_from(stats.zone.as_deref())];
        let [from, to] = zones.map(|zone| zone.unwrap_or(UNKNOWN_ZONE));
        for (direction, count) in DIRECTIONS.into_iter().zip([request_bytes, reply_bytes]) {
            bytes
                .with_label_values(&[&*key.namespace, &key.service, from, to, direction])
                .inc_by(*count);
        }
    }
    Ok(())
}

fn by_workload(ledger: &Ledger, to: &Registry) -> Result<()> {
    let help = "When this node began to count each workload's traffic, in seconds since 1970";
    gauge(to, "zonelb_counting_start_time_seconds", help)?.set(ledger.since);
    let regions = gauges(
        to,
        "zonelb_zone_info",
        "1 for each zone whose region is known",
        &["zone", "region"],
    )?;
    ledger
        .regions
        .0
        .iter()
        .for_each(|(zone, region)| regions.with_label_values(&[zone, region]).set(1));

    // A series keeps the labels that it began with, even if others have been chosen since.
    let keys: BTreeSet<_> = ledger.series().flat_map(|(key, _)| key.labels.keys()).collect();
    let chosen: BTreeMap<_, _> = keys.into_iter().map(|it| (metric_label(it), it)).collect();
    let usual = ["namespace", "workload", "peer", "client_zone", "backend_zone", "direction"];
    let labels: Vec<_> = usual.into_iter().chain(chosen.keys().map(String::as_str)).collect();
    let help = "Bytes of IP packets between this node and other hosts, under the side that has opened the connection";
    let bytes = counters(to, "zonelb_workload_bytes_total", help, &labels)?;
    for (SeriesKey { namespace, workload, labels, peer, client_zone, backend_zone }, counts) in
        ledger.series()
    {
        for (direction, count) in DIRECTIONS.into_iter().zip(counts) {
            let usual = [&**namespace, workload, peer, client_zone, backend_zone, direction];
            let more = chosen.values().map(|it| labels.get(*it).map_or("", String::as_str));
            bytes
                .with_label_values(&usual.into_iter().chain(more).collect::<Vec<_>>())
                .inc_by(count);
        }
    }
    Ok(())
}

fn by_pod(ledger: &Ledger, to: &Registry) -> Result<()> {
    let labels =
        ["namespace", "pod_name", "internet", "same_region", "same_zone", "nat_gateway", "service"];
    let both = [
        counters(
            to,
            "kubecost_pod_network_egress_bytes_total",
            "Bytes that a pod has sent to other hosts",
            &labels,
        )?,
        counters(
            to,
            "kubecost_pod_network_ingress_bytes_total",
            "Bytes that a pod has received from other hosts",
            &labels,
        )?,
    ];
    // OpenCost has no class for what is not known, and would put a price on any but the same zone.
    for (PodKey { namespace, pod, nearness, has_gateway }, counts) in
        ledger.by_pod().filter(|it| it.0.nearness != Nearness::Unknown)
    {
        let [internet, same_region, same_zone, nat_gateway] = [
            *nearness == Nearness::Internet || *has_gateway,
            matches!(nearness, Nearness::SameZone | Nearness::CrossZone),
            *nearness == Nearness::SameZone,
            *has_gateway,
        ]
        .map(|it| if it { "true" } else { "false" });
        for (counter, count) in both.iter().zip(counts) {
            counter
                .with_label_values(&[
                    namespace,
                    pod,
                    internet,
                    same_region,
                    same_zone,
                    nat_gateway,
                    "",
                ])
                .inc_by(count);
        }
    }
    Ok(())
}
