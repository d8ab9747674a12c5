//! How it is with the backends that this node's clients use, and how busy they are.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use lb_common::{Algorithm, Locality, Protocol, ServiceBackend, Target};
use lb_core::{
    health::{
        Ailment,
        report::{BackendLoad, BackendStatus, Load},
    },
    peers::UNKNOWN_ZONE,
};
use prometheus::Registry;

use crate::{
    kernel::datapath::{Maps, named, outliers::Ejections},
    tasks::{backends::Backends, metrics::gauges},
};

/// In seconds: older evidence is not shown, and an older answer is no sign of life.
const RECENT: u32 = 15;
const ALIVE: u32 = 2;

pub(super) fn own_zone(maps: &Maps) -> Result<Option<String>> {
    Ok(maps.zones.get(&Maps::OWN_ZONE)?.map(|it| it.as_str().into()))
}

/// Those that are still endpoints, and have lately been used.
pub(super) fn statuses(maps: &Maps, backends: &Backends) -> Result<Vec<BackendStatus>> {
    let (mut findings, mut all) = (backends.findings(), Vec::new());
    findings.retain(|it| it.1.idle <= RECENT);
    if findings.is_empty() {
        return Ok(all);
    }
    let (wanted, mut adaptive): (HashSet<_>, _) =
        (findings.iter().map(|it| it.0.service).collect(), HashSet::new());
    maps.frontends.for_each(|_, it| {
        adaptive.extend((it.algorithm == Algorithm::ADAPTIVE).then_some(it.service));
    })?;
    let (names, ejections) =
        (named::services(maps, |id| wanted.contains(&id))?, Ejections::read(maps)?);
    for (ServiceBackend { service, endpoint, .. }, finding) in findings {
        let target = maps.targets.get(&Target::key(&endpoint, Protocol::TCP))?;
        let Some((owner, Target { place, .. })) = names.get(&service).zip(target) else { continue };
        let is_answering = finding.since_answer.is_some_and(|it| it <= ALIVE);
        let ailment = if !is_answering && ejections.is_dark(endpoint) {
            Some(Ailment::Dark)
        } else {
            finding.ailment
        };
        all.push(BackendStatus {
            namespace: owner.name.namespace.to_string(),
            service: owner.name.name.to_string(),
            address: endpoint.into(),
            zone: match place.locality {
                Locality::CROSS_ZONE => {
                    maps.zones.get(&place.zone.into())?.map(|it| it.as_str().into())
                }
                Locality::UNKNOWN => None,
                _ => own_zone(maps)?,
            },
            evidence: finding.evidence,
            ailment,
            is_avoided: ailment.is_some_and(|it| {
                adaptive.contains(&service) || it == Ailment::Dark && ejections.fails_over
            }),
            is_answering,
        });
    }
    Ok(all)
}

pub(super) fn read(maps: &Maps, backends: &Backends, to: &Registry) -> Result<()> {
    let outliers = gauges(
        to,
        "zonelb_service_outlier_backends",
        "Backends that this node's clients find dark, failing, lossy or slow",
        &["namespace", "service", "backend_zone", "ailment"],
    )?;
    for BackendStatus { namespace, service, zone, ailment, .. } in statuses(maps, backends)? {
        if let Some(ailment) = ailment {
            outliers
                .with_label_values(&[
                    &*namespace,
                    &service,
                    zone.as_deref().unwrap_or(UNKNOWN_ZONE),
                    ailment.name(),
                ])
                .inc();
        }
    }
    Ok(())
}

pub(super) fn load(maps: &Maps, backends: &Backends) -> Result<Load> {
    backends.measure(maps)?;
    let rows = maps.backend_bytes.entries()?;
    let wanted: HashSet<_> = rows.iter().map(|it| it.0.service).collect();
    let names: HashMap<_, _> = named::services(maps, |id| wanted.contains(&id))?;
    let row = |(key, bytes): (ServiceBackend, u64)| {
        let name = &names.get(&key.service)?.name;
        Some(BackendLoad {
            namespace: name.namespace.to_string(),
            service: name.name.to_string(),
            address: key.endpoint.into(),
            bytes,
        })
    };
    Ok(Load { backends: rows.into_iter().filter_map(row).collect() })
}
