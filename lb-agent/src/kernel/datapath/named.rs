//! What the maps say about each Service, by name. `lbctl` and the metrics both show it.

use std::collections::BTreeMap;

use anyhow::Result;
use lb_common::{PortInfo, Traffic};
use lb_core::{model::ObjectName, tables::service_id};

use super::Maps;

pub fn service_name(info: &PortInfo) -> ObjectName {
    ObjectName::new(info.namespace.as_str(), info.service.as_str())
}

/// The traffic of each Service that has had a connection.
pub fn traffic(maps: &Maps) -> Result<BTreeMap<ObjectName, Traffic>> {
    let (mut counted, mut named) = (maps.traffic()?.read()?, BTreeMap::new());
    maps.ports.for_each(|_, info| {
        if !counted.is_empty() {
            let name = service_name(info);
            named.extend(counted.remove(&service_id(&name)).map(|traffic| (name, traffic)));
        }
    })?;
    Ok(named)
}
