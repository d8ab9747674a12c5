//! The map of each Service's traffic, which has a value for each CPU.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapError, PerCpuHashMap};
use lb_common::{ServiceId, Traffic};

use super::name::MapName;

/// A [`Traffic`], as a type that aya knows.
type Words = [u64; size_of::<Traffic>() / 8];

pub(super) const NAME: MapName = MapName("traffic");

/// The counts of the Services that have had a connection.
pub struct TrafficMap(PerCpuHashMap<MapData, u64, Words>);

impl TrafficMap {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(NAME);
        let open = || PerCpuHashMap::try_from(Map::from_map_data(MapData::from_pin(&path)?)?);
        open().map(Self).with_context(|| format!("cannot open {}", path.display()))
    }

    /// Each Service's, summed over the CPUs.
    pub fn read(&self) -> Result<HashMap<ServiceId, Traffic>> {
        let mut all = HashMap::new();
        for entry in &self.0 {
            let (id, per_cpu) = entry.context("cannot read the traffic map")?;
            let add =
                |sum: Words, one: &Words| std::array::from_fn(|at| sum[at].wrapping_add(one[at]));
            all.insert(ServiceId(id), bytemuck::cast(per_cpu.iter().fold(Words::default(), add)));
        }
        Ok(all)
    }

    /// Deletes a Service's, if it has any.
    pub fn forget(&mut self, service: ServiceId) -> Result<()> {
        match self.0.remove(&service.0) {
            Err(MapError::SyscallError(error))
                if error.io_error.raw_os_error() == Some(libc::ENOENT) =>
            {
                Ok(())
            }
            result => result.context("cannot delete from the traffic map"),
        }
    }
}
