//! What a Service's health check node port says.

use std::collections::HashSet;

use crate::{
    cluster::Cluster,
    model::{Family, ObjectName, Slice, is_local},
    tables::{Store, Tables},
};

/// What a load balancer is told about one Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    /// Where it asks.
    pub port: u16,
    /// For each of its families, how many ready endpoints it has on this node.
    pub local_endpoints: Vec<(Family, usize)>,
}

impl Check {
    /// The check of a Service, if it has one. It counts only endpoints that the tables lead to.
    pub fn of(cluster: &Cluster, tables: &Tables<impl Store>, name: &ObjectName) -> Option<Self> {
        let service = cluster.service(name)?;
        let (port, here) = (service.health_check_port?, cluster.viewpoint());
        let stale = tables.stale_backends(cluster, name);
        let ports: HashSet<_> = service.ports.iter().map(|it| (&it.name, it.protocol)).collect();
        let has_a_port =
            |slice: &&Slice| slice.ports.iter().any(|it| ports.contains(&(&it.name, it.protocol)));
        let slices = cluster.slices(name).filter(|it| !it.is_headless).filter(has_a_port);
        let local: HashSet<_> = slices
            .flat_map(|it| &it.endpoints)
            .filter(|it| it.ready && is_local(it, here))
            .map(|it| it.ip)
            .filter(|ip| stale.as_ref().is_none_or(|it| it.contains(ip)))
            .collect();
        let count = |family| (family, local.iter().filter(|ip| Family::of(**ip) == family).count());
        let families = service.cluster_ips.iter().map(|ip| Family::of(*ip));
        Some(Self { port, local_endpoints: families.map(count).collect() })
    }
}
