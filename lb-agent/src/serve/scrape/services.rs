//! The metrics of each Service: its traffic, and the scope in force.

use std::collections::HashMap;

use anyhow::Result;
use lb_common::{FrontendKind, Locality};
use lb_core::{
    force::{InForce, Words},
    model::Preference,
    select::Scope,
    traffic_stats::{Entry, Nearness},
};
use prometheus::Registry;

use crate::{
    kernel::datapath::{
        Maps,
        named::{self, Named},
        outliers::Ejections,
    },
    tasks::metrics::{counters, gauges},
};

pub(super) fn read(maps: &Maps, to: &Registry) -> Result<()> {
    read_traffic(maps, to)?;
    read_zones(maps, to)?;
    read_skips(maps, to)?;
    read_scopes(maps, to)
}

fn read_skips(maps: &Maps, to: &Registry) -> Result<()> {
    let help = "Backends that get no new connections, as they leave SYNs unanswered: from all of this node's clients, or from some";
    let (skipped, skips) = (
        gauges(to, "zonelb_service_skipped_backends", help, &["namespace", "service", "clients"])?,
        Ejections::read(maps)?,
    );
    if skips.is_empty() {
        return Ok(());
    }
    let (mut sets, mut ejected) = (HashMap::new(), HashMap::<_, HashMap<_, bool>>::new());
    maps.frontends.for_each(|key, it| {
        sets.extend([it.cluster, it.local].map(|set| (set.id, (set, it.service, key.protocol))));
    })?;
    for (set, service, protocol) in sets.into_values() {
        for backend in maps.set(set)? {
            if let Some(first) = skips.of(backend.endpoint, protocol).first() {
                *ejected.entry(service).or_default().entry(backend.endpoint.addr).or_default() |=
                    first.client.is_none();
            }
        }
    }
    for (id, Named { name, .. }) in named::services(maps, |id| ejected.contains_key(&id))? {
        for is_for_all in ejected[&id].values() {
            skipped
                .with_label_values(&[
                    &*name.namespace,
                    &name.name,
                    if *is_for_all { "all" } else { "some" },
                ])
                .inc();
        }
    }
    Ok(())
}

fn read_traffic(maps: &Maps, to: &Registry) -> Result<()> {
    let labels = ["namespace", "service", "locality", "direction"];
    let help = "Bytes of IP packets, by where the backend is";
    let bytes = counters(to, "zonelb_service_bytes_total", help, &labels)?;
    let help = "Connections, by where the backend is";
    let connections = counters(to, "zonelb_service_connections_total", help, &labels[..3])?;
    for (name, traffic) in named::traffic(maps)? {
        for (locality, counters) in Locality::ALL.into_iter().zip(traffic.0) {
            let labels = |direction| [&*name.namespace, &*name.name, locality.name(), direction];
            bytes.with_label_values(&labels("request")).inc_by(counters.request_bytes);
            bytes.with_label_values(&labels("reply")).inc_by(counters.reply_bytes);
            connections.with_label_values(&labels("")[..3]).inc_by(counters.connections);
        }
    }
    Ok(())
}

fn read_zones(maps: &Maps, to: &Registry) -> Result<()> {
    let labels = ["namespace", "service", "client_zone", "backend_zone", "direction"];
    let bytes = counters(
        to,
        "zonelb_traffic_bytes_total",
        "Bytes of IP packets, by the zones of client and backend",
        &labels,
    )?;
    let traffic_stats = named::traffic_stats(maps, false)?;
    let near = traffic_stats.services.iter().filter(|it| it.key.locality != Nearness::CrossZone);
    for Entry { key, request_bytes, reply_bytes, .. } in near.chain(&traffic_stats.zones) {
        let zones = [traffic_stats.zone.as_deref(), key.zone_from(traffic_stats.zone.as_deref())];
        let [from, to] = zones.map(|zone| zone.unwrap_or("unknown"));
        for (direction, count) in [("request", request_bytes), ("reply", reply_bytes)] {
            bytes
                .with_label_values(&[&*key.namespace, &key.service, from, to, direction])
                .inc_by(*count);
        }
    }
    Ok(())
}

fn read_scopes(maps: &Maps, to: &Registry) -> Result<()> {
    let scopes = gauges(
        to,
        "zonelb_service_scope",
        "1 for each scope that is in force on a port of the Service's ClusterIPs",
        &["namespace", "service", "preference", "scope", "reason"],
    )?;
    let fallbacks = gauges(
        to,
        "zonelb_service_fallback_backends",
        "The ready endpoints of a Service that asks for locality, on a node that uses all of them",
        &["namespace", "service"],
    )?;
    let mut frontends = HashMap::new();
    maps.frontends.for_each(|_, frontend| {
        if frontend.kind == FrontendKind::CLUSTER_IP {
            frontends.insert(frontend.port, *frontend);
        }
    })?;
    maps.ports.for_each(|id, info| {
        let Some(frontend) = frontends.get(id) else { return };
        let in_force = InForce::of(frontend, info);
        let Words { scope, reason, .. } = in_force.words();
        let preference = Preference::from_code(info.preference).map_or("unknown", Preference::name);
        let (namespace, service) = (info.namespace.as_str(), info.service.as_str());
        scopes.with_label_values(&[namespace, service, preference, scope, reason]).set(1);
        let asks = Preference::from_code(info.preference) != Some(Preference::None);
        if asks
            && matches!(
                in_force,
                InForce::Selected(Scope::Everywhere(_)) | InForce::Steered(Scope::Everywhere(_), _)
            )
        {
            let most = fallbacks.with_label_values(&[namespace, service]);
            most.set(most.get().max(frontend.cluster.len.into()));
        }
    })
}
