//! What each Service's health check says. It is pinned too, so that an agent that starts while the
//! API is down goes on answering.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use anyhow::Result;
use lb_common::{HealthCheck, Name};

use crate::{
    cluster::Cluster,
    datapath::Maps,
    model::{Family, ObjectName},
    select::{is_local, select},
    tables::Tables,
};

/// What a load balancer is told about one Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub port: u16,
    /// For each of its families, how many ready endpoints it has on this node.
    pub local_endpoints: Vec<(Family, usize)>,
}

impl Check {
    /// The check of a Service, if it has one. It counts only endpoints that the tables lead to.
    pub fn of(cluster: &Cluster, tables: &Tables<Arc<Maps>>, name: &ObjectName) -> Option<Self> {
        let service = cluster.service(name)?;
        let (port, here) = (service.health_check_port?, cluster.viewpoint());
        let stale = tables.stale_backends(cluster, name);
        let count = |family| {
            let ports = service.ports.iter();
            let all =
                ports.flat_map(|port| select(port, family, cluster.slices(name), here, None).all);
            let ready = all.filter(|it| it.endpoint.ready && is_local(it.endpoint, here));
            let installed = ready
                .map(|it| it.endpoint.ip)
                .filter(|ip| stale.as_ref().is_none_or(|it| it.contains(ip)));
            (family, installed.collect::<HashSet<_>>().len())
        };
        let families = service.cluster_ips.iter().map(|ip| Family::of(*ip));
        Some(Self { port, local_endpoints: families.map(count).collect() })
    }
}

pub fn save_checks(maps: &Maps, checks: &BTreeMap<ObjectName, Check>) -> Result<()> {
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

pub fn load_checks(maps: &Maps) -> Result<BTreeMap<ObjectName, Check>> {
    let entry = |(port, saved): (u32, HealthCheck)| {
        let counts = Family::ALL.into_iter().zip(saved.local_endpoints);
        let counts = counts.filter_map(|(family, count)| Some((family, count.try_into().ok()?)));
        let name = ObjectName::new(saved.namespace.as_str(), saved.service.as_str());
        Ok((name, Check { port: port.try_into()?, local_endpoints: counts.collect() }))
    };
    maps.checks.entries()?.into_iter().map(entry).collect()
}
