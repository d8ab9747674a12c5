//! Carries the traffic's counts over. Layout 1 has each Service's in three maps, each a part of the one before.

use std::{collections::HashMap, hash::Hash, path::Path};

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use lb_common::{Addr, Locality, Place, ServiceId, Target, TrafficCounters, UsageKey};

use crate::kernel::datapath::{Counts, MapName, Maps};

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
struct ClientKey {
    target: Target,
    client: Addr,
}

fn read<K: Pod + Eq + Hash, V: Pod, const KEY: usize, const VALUE: usize>(
    old: &Path,
    name: &'static str,
) -> Result<HashMap<K, V>> {
    if !old.join(name).exists() {
        return Ok(HashMap::new());
    }
    Counts::<K, V, KEY, VALUE>::open(old, MapName(name))?.read()
}

/// It can be done again, until the new programs count.
pub(super) fn copy(old: &Path, maps: &Maps) -> Result<()> {
    let key = |it: Target, client| {
        UsageKey::of_service(it.service, it.place, client, UsageKey::INHERITED)
    };
    let whole = |service, locality| {
        key(Target::new(service, Place { locality, ..Place::default() }), Addr::default())
    };
    let mut rows = HashMap::new();
    for (service, all) in read::<ServiceId, [TrafficCounters; 4], 1, 12>(old, "traffic")? {
        rows.extend(Locality::ALL.into_iter().map(|it| whole(service, it)).zip(all));
    }
    let mut split = |from: &[UsageKey], to, part| {
        if let Some(from) = from.iter().find(|it| rows.contains_key(*it)).filter(|it| **it != to) {
            rows.insert(*from, rows[from].beyond(part));
            rows.insert(to, part);
        }
    };
    for (target, part) in read::<Target, TrafficCounters, 2, 3>(old, "zone_traffic")? {
        split(&[whole(target.service, target.place.locality)], key(target, Addr::default()), part);
    }
    let clients = read::<ClientKey, TrafficCounters, 4, 3>(old, "client_traffic")?;
    for (ClientKey { target, client }, part) in clients {
        // Here the zero address is for what has no client, and the other one for other hosts.
        let client = if client == Addr::default() { Addr::v4(0) } else { client };
        let parents = [key(target, Addr::default()), whole(target.service, target.place.locality)];
        split(&parents, key(target, client), part);
    }
    let mut usage = maps.usage()?;
    let mut counted = rows.into_iter().filter(|it| it.1 != TrafficCounters::default());
    counted.try_for_each(|(key, counters)| usage.put(key, counters))
}
