//! Forgets the traffic of Services that have gone.

use std::collections::BTreeSet;

use anyhow::Result;
use lb_common::ServiceId;
use lb_core::{cluster::Cluster, model::ObjectName, tables::service_id};

use crate::kernel::datapath::TrafficMap;

/// The Services whose counts are to go. At the first sync, `touched` has all that there are.
pub fn gone(
    traffic: &TrafficMap,
    cluster: &Cluster,
    touched: &BTreeSet<ObjectName>,
    is_first: bool,
) -> Result<Vec<ServiceId>> {
    let (kept, gone): (Vec<_>, Vec<_>) =
        touched.iter().partition(|name| cluster.service(name).is_some());
    if !is_first {
        return Ok(gone.into_iter().map(service_id).collect());
    }
    let mut counted = traffic.read()?;
    for name in kept {
        counted.remove(&service_id(name));
    }
    Ok(counted.into_keys().collect())
}
