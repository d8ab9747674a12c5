//! What a Service's health check node port says.

use std::collections::HashSet;

use crate::{
    cluster::Cluster,
    model::{Family, ObjectName, is_local},
    select::select,
    steering::Steering,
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
        let count = |family| {
            let ports = service.ports.iter();
            let all = ports.flat_map(|port| {
                select(port, family, cluster.slices(name), here, &Steering::default()).all
            });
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
