//! What the maps have counted, by name. `lbctl`, the metrics and the cluster's `top` all show it.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use lb_common::{DeviceFlags, Locality, Place, PortInfo, ServiceId, Target};
use lb_core::{
    model::ObjectName,
    tables::{domain, service_id},
    traffic_stats::{Key, TrafficStats},
    usage::{Ledger, Moment, Reading, ServiceName},
};

use super::{Maps, now, now_seconds, outliers::Ejections};

pub(crate) fn service_name(info: &PortInfo) -> ObjectName {
    ObjectName::new(info.namespace.as_str(), info.service.as_str())
}

pub(crate) struct Named {
    pub name: ObjectName,
    pub is_headless: bool,
}

/// The names of those Services that are wanted.
pub(crate) fn services(
    maps: &Maps,
    is_wanted: impl Fn(ServiceId) -> bool,
) -> Result<HashMap<ServiceId, Named>> {
    let mut all = HashMap::new();
    let mut add = |name: ObjectName, is_headless| {
        let id = service_id(&name);
        all.extend(is_wanted(id).then_some((id, Named { name, is_headless })));
    };
    maps.ports.for_each(|_, info| add(service_name(info), false))?;
    maps.headless.for_each(|_, it| {
        add(ObjectName::new(it.namespace.as_str(), it.service.as_str()), true);
    })?;
    Ok(all)
}

/// The Service that a user means.
pub(crate) fn find(maps: &Maps, wanted: &str) -> Result<ServiceId> {
    let mut services = services(maps, |_| true)?;
    services.retain(|_, it| *wanted == *it.name.name || wanted == it.name.to_string());
    match services.keys().collect::<Vec<_>>()[..] {
        [id] => Ok(*id),
        [] => bail!("this node knows no Service named {wanted:?}"),
        _ => bail!("several namespaces have a Service named {wanted:?} (give NAMESPACE/NAME)"),
    }
}

/// Those of the cross-zone `rows` whose zone gets none of this node's new connections to their Service.
fn outdated<'a>(maps: &Maps, rows: impl Iterator<Item = &'a Key>) -> Result<Vec<Key>> {
    let target = |key: &Key| {
        let zone = key.backend_zone.as_ref().map(|it| domain(it.as_bytes())).unwrap_or_default();
        let service = service_id(&ObjectName::new(&key.namespace, &key.service));
        Target::new(service, Place::new(Locality::CROSS_ZONE, zone))
    };
    let mut outdated: HashMap<_, _> =
        rows.filter(|it| !it.direct).map(|it| (target(it), it)).collect();
    let (services, mut sets): (HashSet<_>, _) =
        (outdated.keys().map(|it| it.service).collect(), HashMap::new());
    maps.frontends.for_each(|key, it| {
        sets.extend(services.contains(&it.service).then_some((it.cluster.id, (*it, key.protocol))));
    })?;
    let (skips, mut unplaced) = (Ejections::read(maps)?, HashSet::new());
    for (frontend, protocol) in sets.into_values() {
        let mut backends = maps.set(frontend.cluster)?;
        if backends.iter().any(|it| !skips.of(&frontend, it.endpoint, protocol).is_empty()) {
            backends.extend(maps.set(frontend.wider)?);
        }
        // Counting may know a zone that selection does not.
        if backends.iter().any(|it| it.locality == Locality::UNKNOWN) {
            unplaced.insert(frontend.service);
        }
        for backend in backends {
            outdated.remove(&Target::new(
                frontend.service,
                Place::new(backend.locality, backend.domain),
            ));
        }
    }
    outdated.retain(|it, _| !unplaced.contains(&it.service));
    Ok(outdated.into_values().cloned().collect())
}

/// What the programs have counted, with what `ledger` needs to book that.
pub(crate) fn reading(maps: &Maps, ledger: &Ledger) -> Result<Reading> {
    let (rows, mut reading) = (maps.usage()?.read()?, Reading::default());
    let pods = maps.devices.entries()?.into_iter().filter(|it| it.1.contains(DeviceFlags::POD));
    reading.moment = Moment { now: now_seconds()?, links: pods.map(|it| it.0).collect() };
    maps.zones.for_each(|code, name| match u16::try_from(*code) {
        Ok(code) => _ = reading.zones.insert(code, name.as_str().into()),
        Err(_) => reading.zone = Some(name.as_str().into()),
    })?;
    for address in rows.keys().map(|it| it.local).collect::<HashSet<_>>() {
        reading.own.extend(maps.is_own(address)?.then_some(address));
    }
    let unnamed = ledger.unnamed(&rows);
    if !unnamed.is_empty() {
        let found = services(maps, |id| unnamed.contains(&id))?.into_iter();
        reading
            .services
            .extend(found.map(|(id, it)| (id, ServiceName::new(&it.name, it.is_headless))));
    }
    Ok(Reading { rows, ..reading })
}

/// The ledger as the agent would have it now, whether or not one is running.
pub(crate) fn ledger(maps: &Maps) -> Result<Ledger> {
    loop {
        let edition = maps.ledger_edition()?;
        let outcome = maps.load_ledger(edition).and_then(|mut ledger| {
            ledger.absorb(&reading(maps, &ledger)?);
            Ok(ledger)
        });
        if maps.ledger_edition()? == edition {
            return outcome;
        }
    }
}

/// Adds to a ledger's figures how the node routes now.
pub(crate) fn complete(maps: &Maps, stats: TrafficStats) -> Result<TrafficStats> {
    Ok(TrafficStats {
        seconds: std::time::Duration::from_nanos(now()?).as_secs_f64(),
        observing: maps.read_settings()?.is_observing(),
        outdated: outdated(maps, stats.zones.iter().map(|it| &it.key))?,
        ..stats
    })
}
