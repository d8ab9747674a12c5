//! A pinned map with typed keys and values. aya has no batch calls, and a table of half a million
//! entries is too slow to read one system call at a time.

use std::{
    collections::BTreeMap,
    io,
    marker::PhantomData,
    path::Path,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard},
};

use anyhow::{Context, Result, ensure};
use aya::maps::{MapData, MapType};
use bytemuck::Pod;

use super::{
    growth::Growth,
    name::MapName,
    sys::{DELETE, EntryAttr, LOOKUP, UPDATE, bpf, fd, readable, writable},
};

const NEXT_KEY: i32 = 4;
const LOOKUP_BATCH: i32 = 24;
const UPDATE_BATCH: i32 = 26;
const BATCH: u32 = 1024;
const ONLY_IF_ABSENT: u64 = 1;

/// `bpf_attr` for the batch commands.
#[repr(C)]
#[derive(Default)]
struct BatchAttr {
    from: u64,
    next: u64,
    keys: u64,
    values: u64,
    count: u32,
    fd: u32,
    flags: [u64; 2],
}

/// One of the datapath's maps.
pub struct Table<K, V> {
    name: MapName,
    /// Locked for writing only while the map is replaced by one of another size.
    map: RwLock<Arc<MapData>>,
    growth: Option<Growth>,
    kind: MapType,
    max_entries: u32,
    layout: PhantomData<fn() -> (K, V)>,
}

fn is_full(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(io::Error::raw_os_error) == Some(libc::E2BIG)
}

impl<K: Pod, V: Pod> Table<K, V> {
    /// Opens the map pinned under `name`, and checks that it has this layout.
    pub(crate) fn open(dir: &Path, name: MapName) -> Result<Self> {
        let path = dir.join(name);
        let map =
            MapData::from_pin(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let info = map.info()?;
        let found = (info.key_size() as usize, info.value_size() as usize);
        let wanted = (size_of::<K>(), size_of::<V>());
        ensure!(
            found == wanted,
            "{} has keys and values of {found:?} bytes, not {wanted:?}: it is not zonelb's map",
            path.display(),
        );
        let (kind, max_entries) = (info.map_type()?, info.max_entries());
        // Such a map has a value for each CPU, which would overrun our buffers.
        let per_cpu =
            matches!(kind, MapType::PerCpuArray | MapType::PerCpuHash | MapType::LruPerCpuHash);
        ensure!(!per_cpu, "{} is a per-CPU map: it is not zonelb's map", path.display());
        let growth = Growth::of(dir, name).filter(|_| Growth::are_limits_in(dir));
        let limit = growth.as_ref().map(Growth::limit).transpose()?;
        let (map, max_entries) = (RwLock::new(map.into()), limit.unwrap_or(max_entries));
        Ok(Self { name, map, growth, kind, max_entries, layout: PhantomData })
    }

    /// How many entries it can hold.
    pub const fn max_entries(&self) -> u32 {
        self.max_entries
    }

    fn map(&self) -> RwLockReadGuard<'_, Arc<MapData>> {
        self.map.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives a table that grows the size that suits what it holds. Returns whether that is another.
    fn refit(&self) -> Result<bool> {
        let Some(growth) = &self.growth else { return Ok(false) };
        let mut map = self.map.write().unwrap_or_else(PoisonError::into_inner);
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        self.for_each_in(&map, |key, value| {
            keys.push(*key);
            values.push(*value);
        })?;
        let size = growth.size_for(keys.len(), self.max_entries);
        if size == map.info()?.max_entries() || (size as usize) < keys.len() {
            return Ok(false);
        }
        let new = growth.create::<K, V>(size)?;
        self.put_all_in(&new, &keys, &values)?;
        growth.install(&new)?;
        *map = new.into();
        Ok(true)
    }

    /// # Safety
    /// `key` and `value` are null or point to buffers of the types that `command` expects there.
    unsafe fn call(&self, command: i32, key: u64, value: u64, doing: &str) -> Result<bool> {
        let map = self.map();
        let mut attr = EntryAttr { fd: fd(&map), key, value, ..EntryAttr::default() };
        // SAFETY: as the caller promises, and `open` has checked the sizes.
        unsafe { bpf(command, &mut attr) }
            .map(|found| found.is_some())
            .with_context(|| format!("cannot {doing} the {} map", self.name))
    }

    /// The value of `key`.
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let mut value = V::zeroed();
        // SAFETY: a key, and room for a value.
        let found = unsafe { self.call(LOOKUP, readable(key), writable(&mut value), "read") }?;
        Ok(found.then_some(value))
    }

    /// Adds or replaces an entry, atomically.
    pub fn put(&self, key: &K, value: &V) -> Result<()> {
        // SAFETY: a key and a value.
        let put = || unsafe { self.call(UPDATE, readable(key), readable(value), "write to") };
        match put() {
            Err(error) if is_full(&error) && self.refit()? => put(),
            outcome => outcome,
        }
        .map(drop)
    }

    /// [`Self::put`], for each key in turn with its value.
    pub(super) fn put_all(&self, keys: &[K], values: &[V]) -> Result<()> {
        let put = || self.put_all_in(&self.map(), keys, values);
        loop {
            match put() {
                Err(error) if is_full(&error) && self.refit()? => {}
                outcome => return outcome,
            }
        }
    }

    fn put_all_in(&self, map: &MapData, keys: &[K], values: &[V]) -> Result<()> {
        let count = keys.len().min(values.len()).try_into()?;
        let (keys, values) = (readable(keys), readable(values));
        let mut attr = BatchAttr { keys, values, count, fd: fd(map), ..BatchAttr::default() };
        // SAFETY: `count` keys and values, of the sizes that the map was made with.
        unsafe { bpf(UPDATE_BATCH, &mut attr) }
            .map(drop)
            .with_context(|| format!("cannot write to the {} map", self.name))
    }

    /// Deletes an entry, if it is there.
    pub fn delete(&self, key: &K) -> Result<()> {
        // SAFETY: a key.
        unsafe { self.call(DELETE, readable(key), 0, "delete from") }.map(drop)
    }

    /// Deletes every entry.
    pub(crate) fn clear(&self) -> Result<()> {
        self.entries()?.iter().try_for_each(|(key, _)| self.delete(key))
    }

    /// Every entry.
    pub fn entries(&self) -> Result<Vec<(K, V)>> {
        let mut entries = Vec::new();
        self.for_each(|key, value| entries.push((*key, *value)))?;
        Ok(entries)
    }

    /// How many entries it holds.
    pub fn count(&self) -> Result<usize> {
        let mut count = 0;
        self.for_each(|_, _| count += 1)?;
        Ok(count)
    }

    /// Adds an entry, unless there is one with its key or there is no room.
    pub(crate) fn offer(&self, key: &K, value: &V) -> Result<()> {
        let (key, value) = (readable(key), readable(value));
        let mut attr = EntryAttr { fd: fd(&self.map()), pad: 0, key, value, flags: ONLY_IF_ABSENT };
        // SAFETY: a key and a value, whose sizes `open` has checked.
        match unsafe { bpf(UPDATE, &mut attr) } {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EEXIST | libc::E2BIG)) => {
                Err(error).context(format!("cannot write to the {} map", self.name))
            }
            _ => Ok(()),
        }
    }

    /// Makes a small table equal to `wanted`. The greatest keys go in first: in a trie those are the
    /// longest prefixes, so no exception is missing while its rule is in force.
    pub(crate) fn replace_all(&self, wanted: &BTreeMap<K, V>) -> Result<()>
    where
        K: Ord,
        V: Eq,
    {
        let held: BTreeMap<_, _> = self.entries()?.into_iter().collect();
        for (key, value) in wanted.iter().rev().filter(|(key, value)| held.get(key) != Some(value))
        {
            self.put(key, value)?;
        }
        held.keys().filter(|key| !wanted.contains_key(key)).try_for_each(|key| self.delete(key))
    }

    /// Visits every entry that is there throughout, without holding them all.
    pub fn for_each(&self, visit: impl FnMut(&K, &V)) -> Result<()> {
        if self.kind == MapType::LpmTrie {
            return self.for_each_singly(visit);
        }
        let map = Arc::clone(&self.map());
        self.for_each_in(&map, visit)
    }

    fn for_each_in(&self, map: &MapData, mut visit: impl FnMut(&K, &V)) -> Result<()> {
        let mut keys = vec![K::zeroed(); BATCH as usize];
        let mut values = vec![V::zeroed(); BATCH as usize];
        let mut cursor = 0_u64;
        let mut attr = BatchAttr { fd: fd(map), ..BatchAttr::default() };
        loop {
            (attr.keys, attr.values) = (writable(&mut *keys), writable(&mut *values));
            (attr.next, attr.count) = (writable(&mut cursor), BATCH);
            // SAFETY: room for `BATCH` keys and values, and for a hash map's or array's cursor.
            let more = unsafe { bpf(LOOKUP_BATCH, &mut attr) }
                .with_context(|| format!("cannot list the {} map", self.name))?;
            for (key, value) in keys.iter().zip(&values).take(attr.count as usize) {
                visit(key, value);
            }
            if more.is_none() {
                return Ok(());
            }
            attr.from = attr.next;
        }
    }

    fn for_each_singly(&self, mut visit: impl FnMut(&K, &V)) -> Result<()> {
        let (mut last, mut next) = (None, K::zeroed());
        // SAFETY: a key or null, and room for a key.
        while unsafe {
            self.call(NEXT_KEY, last.as_ref().map_or(0, readable), writable(&mut next), "list")
        }? {
            if let Some(value) = self.get(&next)? {
                visit(&next, &value);
            }
            last = Some(next);
        }
        Ok(())
    }
}
