//! Where the Service tables live: the kernel's maps, or in tests a model of them.

use std::sync::Arc;

use anyhow::Result;
use lb_common::{
    Backend, BackendKey, Frontend, FrontendKey, MemberKey, PortId, PortInfo, RangeKey,
};

use super::Capacity;

/// An entry of one of the Service tables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A Service port's names.
    Port(PortId, Box<PortInfo>),
    /// One place in a backend set.
    Backend(BackendKey, Backend),
    /// An endpoint that serves a port.
    Member(MemberKey, Backend),
    /// A range of allowed sources.
    Range(RangeKey),
    /// A frontend.
    Frontend(FrontendKey, Frontend),
}

/// The key of an [`Entry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "each is the key of the entry with the same name")]
pub enum Key {
    Port(PortId),
    Backend(BackendKey),
    Member(MemberKey),
    Range(RangeKey),
    Frontend(FrontendKey),
}

fn places(set: u32, backends: &[Backend]) -> impl Iterator<Item = Entry> {
    (0..).zip(backends).map(move |(index, it)| Entry::Backend(BackendKey { set, index }, *it))
}

/// Each call is one atomic step, and packets may look between any two.
pub trait Store {
    /// What may be in use at once. The store holds twice that, so that the old and the new fit
    /// side by side during a change.
    fn capacity(&self) -> Capacity;

    /// Every entry.
    fn entries(&self) -> Result<impl Iterator<Item = Entry>>;

    /// Adds or replaces an entry.
    fn put(&mut self, entry: Entry) -> Result<()>;

    /// Adds the places of a new backend set in order, each in a step of its own.
    fn put_set(&mut self, set: u32, backends: &[Backend]) -> Result<()> {
        places(set, backends).try_for_each(|it| self.put(it))
    }

    /// Deletes an entry, if it is there.
    fn delete(&mut self, key: Key) -> Result<()>;
}

/// A [`Store`] that others read while it is written, as the kernel's maps are.
#[expect(missing_docs, reason = "each method is that of `Store`")]
pub trait SharedStore {
    fn capacity(&self) -> Capacity;
    fn entries(&self) -> Result<impl Iterator<Item = Entry>>;
    fn put(&self, entry: Entry) -> Result<()>;
    fn put_set(&self, set: u32, backends: &[Backend]) -> Result<()> {
        places(set, backends).try_for_each(|it| self.put(it))
    }
    fn delete(&self, key: Key) -> Result<()>;
}

impl<S: SharedStore> Store for Arc<S> {
    fn capacity(&self) -> Capacity {
        S::capacity(self)
    }

    fn entries(&self) -> Result<impl Iterator<Item = Entry>> {
        S::entries(self)
    }

    fn put(&mut self, entry: Entry) -> Result<()> {
        S::put(self, entry)
    }

    fn put_set(&mut self, set: u32, backends: &[Backend]) -> Result<()> {
        S::put_set(self, set, backends)
    }

    fn delete(&mut self, key: Key) -> Result<()> {
        S::delete(self, key)
    }
}
