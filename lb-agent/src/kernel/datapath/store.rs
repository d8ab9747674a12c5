//! The maps, as the store of the Service tables.

use anyhow::Result;
use lb_common::{Backend, BackendKey, PortId, Sieve};
use lb_core::tables::{Capacity, Entry, Key, SharedStore};

use super::Maps;

impl SharedStore for Maps {
    fn capacity(&self) -> Capacity {
        Capacity {
            frontends: self.frontends.max_entries() as usize / 2,
            backends: self.backends.max_entries() as usize / 2,
        }
    }

    fn entries(&self) -> Result<impl Iterator<Item = Entry>> {
        let ports = self.ports.entries()?.into_iter();
        let ranges = self.ranges.entries()?.into_iter().map(|(key, _)| key);
        Ok(ports
            .map(|(id, info)| Entry::Port(id, Box::new(info)))
            .chain(ranges.filter(|key| key.owner() != PortId::NONE).map(Entry::Range))
            .chain(self.backends.entries()?.into_iter().map(|(key, it)| Entry::Backend(key, it)))
            .chain(self.members.entries()?.into_iter().map(|(key, it)| Entry::Member(key, it)))
            .chain(self.frontends.entries()?.into_iter().map(|(key, it)| Entry::Frontend(key, it))))
    }

    fn put(&self, entry: Entry) -> Result<()> {
        match entry {
            Entry::Port(id, info) => self.ports.put(&id, &info),
            Entry::Backend(key, backend) => self
                .admit(Sieve::for_endpoint(&backend.endpoint))
                .and_then(|()| self.backends.put(&key, &backend)),
            Entry::Member(key, member) => self
                .admit(Sieve::for_endpoint(&key.endpoint))
                .and_then(|()| self.members.put(&key, &member)),
            Entry::Range(key) => self.ranges.put(&key, &1),
            Entry::Frontend(key, frontend) => self
                .admit(Sieve::for_frontend(&key.endpoint()))
                .and_then(|()| self.frontends.put(&key, &frontend)),
        }
    }

    fn put_set(&self, set: u32, backends: &[Backend]) -> Result<()> {
        backends.iter().try_for_each(|it| self.admit(Sieve::for_endpoint(&it.endpoint)))?;
        let keys: Vec<_> =
            (0..).zip(backends).map(|(index, _)| BackendKey { set, index }).collect();
        self.backends.put_all(&keys, backends)
    }

    fn delete(&self, key: Key) -> Result<()> {
        match key {
            Key::Port(id) => self.ports.delete(&id),
            Key::Backend(key) => self.backends.delete(&key),
            Key::Member(key) => self.members.delete(&key),
            Key::Range(key) => self.ranges.delete(&key),
            Key::Frontend(key) => self.frontends.delete(&key),
        }
    }
}
