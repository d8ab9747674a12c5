//! Where the Service tables live: the kernel's maps, or in tests a model of them.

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
        let mut places = (0..).zip(backends);
        places.try_for_each(|(index, it)| self.put(Entry::Backend(BackendKey { set, index }, *it)))
    }

    /// Deletes an entry, if it is there.
    fn delete(&mut self, key: Key) -> Result<()>;
}
