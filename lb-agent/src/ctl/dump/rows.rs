//! The rows of `lbctl dump`. Their field names are the JSON that scripts rely on.

use std::{collections::HashMap, net::SocketAddr};

use anyhow::Result;
use jiff::Timestamp;
use lb_common::{
    Algorithm, Backend, Client, Frontend, FrontendFlags, FrontendKey, FrontendKind, Membership,
    PortId, PortInfo, Protocol, ServiceBackend, SetRef,
};
use lb_core::{force::InForce, model::ObjectName, tables::shares, traffic_stats};
use lb_plugin::output::rounded;
use serde::Serialize;

use crate::kernel::{
    datapath::{
        self, Maps, named,
        outliers::{Ejection, Ejections},
    },
    flows::{self, Flow},
};

/// The names of the Service ports that were asked for.
pub(super) struct Names {
    ports: HashMap<PortId, PortInfo>,
}

impl Names {
    pub(super) fn read(maps: &Maps, filter: Option<&str>) -> Result<Self> {
        let is_wanted = |info: &PortInfo| {
            filter.is_none_or(|name| name == info.service.as_str() || name == full_name(info))
        };
        let ports = maps.ports.entries()?.into_iter().filter(|(_, info)| is_wanted(info)).collect();
        Ok(Self { ports })
    }
}

fn full_name(info: &PortInfo) -> String {
    format!("{}/{}", info.namespace.as_str(), info.service.as_str())
}

#[derive(Serialize)]
pub(super) struct FrontendRow {
    pub service: String,
    pub port_name: String,
    pub frontend: SocketAddr,
    pub protocol: &'static str,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub policy: &'static str,
    #[serde(flatten)]
    pub in_force: InForce,
    pub algorithm: &'static str,
    pub affinity_seconds: Option<u32>,
    pub source_ranges: Vec<String>,
    pub backends: Vec<BackendRow>,
    /// Where pods and the node go instead, under the external Local policy.
    pub in_cluster_backends: Option<Vec<BackendRow>>,
}

#[derive(Serialize)]
pub(super) struct BackendRow {
    pub address: SocketAddr,
    pub locality: &'static str,
    pub terminating: bool,
    /// Of the new connections.
    pub share: f64,
    /// Why that is not what it would be without slow start and `adaptive`.
    pub weighting: Vec<String>,
    /// This node's, if the algorithm goes by them.
    pub connections: Option<u32>,
    pub skipped: Vec<SkipRow>,
}

#[derive(Serialize)]
pub(super) struct SkipRow {
    /// None stands for every client.
    pub client: Option<traffic_stats::Client>,
    pub since: String,
    pub for_seconds: u64,
}

pub(super) fn frontends(maps: &Maps, names: &Names) -> Result<Vec<FrontendRow>> {
    let ranges = maps.read_ranges()?;
    let (skips, mut rows) = (Ejections::read(maps)?, Vec::new());
    for (key, _) in maps.frontends.entries()? {
        // Read again, right before its sets: in a long dump the listed ones may have been freed.
        let Some(frontend) = maps.frontends.get(&key)? else { continue };
        let Some(info) = names.ports.get(&frontend.port) else { continue };
        let mut row = frontend_row(maps, &key, &frontend, info, &skips)?;
        if frontend.flags.contains(FrontendFlags::GUARDED) {
            row.source_ranges =
                ranges.get(&frontend.port).into_iter().flatten().map(ToString::to_string).collect();
        }
        rows.push((frontend.kind, row));
    }
    rows.sort_by_cached_key(|(kind, row)| (row.service.clone(), *kind, row.frontend, row.protocol));
    Ok(rows.into_iter().map(|(_, row)| row).collect())
}

fn frontend_row(
    maps: &Maps,
    key: &FrontendKey,
    frontend: &Frontend,
    info: &PortInfo,
    skips: &Ejections,
) -> Result<FrontendRow> {
    let is_local = frontend.flags.contains(FrontendFlags::LOCAL);
    let backends = read_set(maps, frontend, frontend.set(Client::Outside), skips, key.protocol)?;
    let short_circuits = is_local && frontend.kind != FrontendKind::CLUSTER_IP;
    Ok(FrontendRow {
        service: full_name(info),
        port_name: info.port.as_str().into(),
        frontend: key.endpoint().into(),
        protocol: key.protocol.name(),
        kind: frontend.kind.name(),
        policy: if is_local { "Local" } else { "Cluster" },
        in_force: InForce::of(frontend, info),
        algorithm: frontend.algorithm.name(),
        affinity_seconds: Some(frontend.affinity_seconds).filter(|seconds| *seconds != 0),
        source_ranges: Vec::new(),
        backends,
        in_cluster_backends: short_circuits
            .then(|| read_set(maps, frontend, frontend.cluster, skips, key.protocol))
            .transpose()?,
    })
}

fn read_set(
    maps: &Maps,
    frontend: &Frontend,
    set: SetRef,
    skips: &Ejections,
    protocol: Protocol,
) -> Result<Vec<BackendRow>> {
    let backends = maps.set(set)?;
    let skip_row = |Ejection { client, age }: &Ejection| SkipRow {
        client: *client,
        since: format!("{:.0}", Timestamp::now() - *age),
        for_seconds: age.as_secs(),
    };
    let load = |backend: &Backend| {
        let open = maps.loads.get(&ServiceBackend::new(frontend.service, backend.endpoint))?;
        anyhow::Ok(open.unwrap_or(0).cast_signed().try_into().unwrap_or(0))
    };
    let row = |(backend, share): (&Backend, f64)| {
        Ok(BackendRow {
            address: backend.endpoint.into(),
            locality: backend.locality.name(),
            terminating: backend.membership.contains(Membership::TERMINATING),
            share: rounded(share),
            weighting: backend.weighting.iter_names().map(|it| it.0.to_lowercase()).collect(),
            connections: (frontend.algorithm == Algorithm::LEAST_CONNECTIONS)
                .then(|| load(backend))
                .transpose()?,
            skipped: skips.of(frontend, backend.endpoint, protocol).iter().map(skip_row).collect(),
        })
    };
    backends.iter().zip(shares(&backends)).map(row).collect()
}

#[derive(Serialize)]
pub(super) struct TrafficRow {
    pub service: String,
    pub locality: &'static str,
    pub connections: u64,
    pub request_bytes: u64,
    pub reply_bytes: u64,
}

pub(super) fn traffic(maps: &Maps, filter: Option<&str>) -> Result<Vec<TrafficRow>> {
    let is_wanted =
        |name: &ObjectName| filter.is_none_or(|it| it == &*name.name || it == name.to_string());
    let mut rows = Vec::new();
    for row in named::ledger(maps)?.traffic_stats().services {
        let traffic_stats::Entry { key, request_bytes, reply_bytes, connections } = row;
        let name = ObjectName::new(&key.namespace, &key.service);
        rows.extend(is_wanted(&name).then(|| TrafficRow {
            service: name.to_string(),
            locality: key.locality.name(),
            connections,
            request_bytes,
            reply_bytes,
        }));
    }
    Ok(rows)
}

#[derive(Serialize)]
pub(super) struct FlowRow {
    /// None once the Service is gone.
    pub service: Option<String>,
    pub protocol: &'static str,
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    pub backend: SocketAddr,
    pub locality: &'static str,
    pub translated_source: Option<SocketAddr>,
    pub origin: &'static str,
    pub state: &'static str,
    pub path: &'static str,
    pub expires_in_seconds: u64,
    pub age_seconds: u64,
    /// Of IP packets, in both directions. None if the hooks have not seen all of it.
    pub bytes: Option<u64>,
}

pub(super) fn flows(maps: &Maps, filter: Option<&str>) -> Result<Vec<FlowRow>> {
    let (now, mut names, mut rows) =
        (datapath::now()?, named::services(maps, |_| true)?, Vec::new());
    names.retain(|_, it| {
        filter.is_none_or(|name| name == &*it.name.name || name == it.name.to_string())
    });
    flows::for_each(maps, |flow| {
        let service = names.get(&flow.service()).map(|it| it.name.to_string());
        if service.is_some() || filter.is_none() {
            rows.push(flow_row(maps, &flow, service, now)?);
        }
        Ok(())
    })?;
    rows.sort_by(|a, b| {
        (&a.service, a.client, a.frontend).cmp(&(&b.service, b.client, b.frontend))
    });
    Ok(rows)
}

fn flow_row(maps: &Maps, flow: &Flow, service: Option<String>, now: u64) -> Result<FlowRow> {
    let connection = &flow.connection;
    Ok(FlowRow {
        service,
        protocol: connection.protocol().name(),
        client: connection.client().into(),
        frontend: connection.frontend().into(),
        backend: connection.backend().into(),
        locality: flow.locality(maps)?.name(),
        translated_source: (connection.source() != connection.client())
            .then(|| connection.source().into()),
        origin: flow.origin(maps)?.name(),
        state: flow.state().name(),
        path: if flow.is_leased(now) { "shortcut" } else { "stack" },
        expires_in_seconds: connection.seconds_left.into(),
        age_seconds: flow.age(now).as_secs(),
        bytes: flow.bytes(),
    })
}
