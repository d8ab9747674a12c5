//! The maps that the programs count traffic in, which have a value for each CPU.

use std::{collections::HashMap, hash::Hash, marker::PhantomData, path::Path};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapError, PerCpuHashMap, PerCpuValues};
use bytemuck::Pod;
use lb_common::{TrafficCounters, UsageKey};

use super::name::MapName;

pub(super) const USAGE: MapName = MapName("usage");
pub(super) const USAGE_REST: MapName = MapName("usage_rest");

/// A map whose keys and values are so many words, which are types that aya knows.
pub(crate) struct Counts<K, V, const KEY: usize, const VALUE: usize> {
    map: PerCpuHashMap<MapData, [u64; KEY], [u64; VALUE]>,
    layout: PhantomData<(K, V)>,
}

fn is_absent(error: &MapError) -> bool {
    matches!(error, MapError::SyscallError(it) if it.io_error.raw_os_error() == Some(libc::ENOENT))
}

impl<K: Pod + Eq + Hash, V: Pod, const KEY: usize, const VALUE: usize> Counts<K, V, KEY, VALUE> {
    pub(crate) fn open(dir: &Path, name: MapName) -> Result<Self> {
        let path = dir.join(name);
        let open = || PerCpuHashMap::try_from(Map::from_map_data(MapData::from_pin(&path)?)?);
        let map = open().with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { map, layout: PhantomData })
    }

    /// Each entry, summed over the CPUs.
    pub(crate) fn read(&self) -> Result<HashMap<K, V>> {
        let mut all = HashMap::new();
        for entry in &self.map {
            let (key, per_cpu) = entry.context("cannot read the traffic's counts")?;
            let add = |sum: [u64; VALUE], one: &[u64; VALUE]| {
                std::array::from_fn(|at| sum[at].wrapping_add(one[at]))
            };
            all.insert(bytemuck::cast(key), bytemuck::cast(per_cpu.iter().fold([0; VALUE], add)));
        }
        Ok(all)
    }

    fn put(&mut self, key: K, value: V) -> Result<()> {
        let mut per_cpu = vec![[0; VALUE]; aya::util::nr_cpus().map_err(|it| it.1)?];
        per_cpu[0] = bytemuck::cast(value);
        let key: [u64; KEY] = bytemuck::cast(key);
        self.map
            .insert(key, PerCpuValues::try_from(per_cpu)?, 0)
            .context("cannot write a count of traffic")
    }

    fn delete(&mut self, key: K) -> Result<()> {
        match self.map.remove(&bytemuck::cast(key)) {
            Err(error) if !is_absent(&error) => {
                Err(error).context("cannot delete a count of traffic")
            }
            _ => Ok(()),
        }
    }
}

/// All that the programs have counted, until the ledger lets a row go.
pub struct UsageMaps {
    detailed: Counts<UsageKey, TrafficCounters, 4, 3>,
    rest: Counts<UsageKey, TrafficCounters, 4, 3>,
}

impl UsageMaps {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        Ok(Self { detailed: Counts::open(dir, USAGE)?, rest: Counts::open(dir, USAGE_REST)? })
    }

    /// Each row, summed over the CPUs.
    pub fn read(&self) -> Result<HashMap<UsageKey, TrafficCounters>> {
        let mut all = self.detailed.read()?;
        all.extend(self.rest.read()?);
        Ok(all)
    }

    fn map_of(&mut self, key: &UsageKey) -> &mut Counts<UsageKey, TrafficCounters, 4, 3> {
        let is_rest = key.link >= UsageKey::INHERITED && key.local == lb_common::Addr::default();
        if is_rest { &mut self.rest } else { &mut self.detailed }
    }

    pub(crate) fn put(&mut self, key: UsageKey, counters: TrafficCounters) -> Result<()> {
        self.map_of(&key).put(key, counters)
    }

    pub(crate) fn delete(&mut self, key: UsageKey) -> Result<()> {
        self.map_of(&key).delete(key)
    }
}
