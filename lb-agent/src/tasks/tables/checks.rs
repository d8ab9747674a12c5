//! What each Service's health check says. It is pinned too, so that an agent that starts while the
//! API is down goes on answering.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use lb_common::{HealthCheck, Name};
use lb_core::{
    checks::Check,
    cluster::Cluster,
    model::{Family, ObjectName},
    tables::Tables,
};
use tokio::sync::watch;

use crate::{
    kernel::datapath::{MapStore, Maps},
    tasks::health::Health,
};

/// At the first sync, checks that an earlier agent left may be for Services that have gone.
pub(super) fn update(
    health: &watch::Sender<Health>,
    cluster: &Cluster,
    tables: &Tables<MapStore>,
    mut touched: BTreeSet<ObjectName>,
    is_first: bool,
) -> Result<()> {
    if is_first {
        touched.extend(health.borrow().checks.keys().cloned());
    }
    let mut changed = is_first;
    for name in touched {
        let check = Check::of(cluster, tables, &name);
        changed |= health.send_if_modified(|health| match check {
            Some(check) => health.checks.insert(name, check.clone()) != Some(check),
            None => health.checks.remove(&name).is_some(),
        });
    }
    if changed { save(&tables.store().0, &health.borrow().checks) } else { Ok(()) }
}

fn save(maps: &Maps, checks: &BTreeMap<ObjectName, Check>) -> Result<()> {
    let entry = |(name, check): (&ObjectName, &Check)| {
        let count = |family| {
            let found = check.local_endpoints.iter().find(|(of, _)| *of == family);
            found.map_or(-1, |(_, count)| i32::try_from(*count).unwrap_or(i32::MAX))
        };
        let (namespace, service) = (Name::new(&name.namespace), Name::new(&name.name));
        let local_endpoints = Family::ALL.map(count);
        (check.port.into(), HealthCheck { namespace, service, local_endpoints })
    };
    maps.checks.replace_all(&checks.iter().map(entry).collect())
}

pub(super) fn load(maps: &Maps) -> Result<BTreeMap<ObjectName, Check>> {
    let entry = |(port, saved): (u32, HealthCheck)| {
        let counts = Family::ALL.into_iter().zip(saved.local_endpoints);
        let counts = counts.filter_map(|(family, count)| Some((family, count.try_into().ok()?)));
        let name = ObjectName::new(saved.namespace.as_str(), saved.service.as_str());
        Ok((name, Check { port: port.try_into()?, local_endpoints: counts.collect() }))
    };
    maps.checks.entries()?.into_iter().map(entry).collect()
}
