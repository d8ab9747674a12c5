//! The Service tables in memory. After every step it checks what a packet could see.

use std::{cell::RefCell, collections::BTreeMap, net::SocketAddr, rc::Rc};

use anyhow::{Result, ensure};
use lb_common::{Backend, BackendKey, FrontendFlags, SetRef};
use lb_core::{
    select::Scope,
    tables::{Capacity, Entry, Key, Store},
};

/// Clones share their entries, as two agents share pinned maps.
#[derive(Clone)]
pub(crate) struct ModelStore {
    capacity: Capacity,
    pub entries: Rc<RefCell<BTreeMap<Key, Entry>>>,
    /// How many more steps succeed before the agent "crashes".
    pub steps_left: Rc<RefCell<usize>>,
}

impl ModelStore {
    pub(crate) fn new(frontends: usize, backends: usize) -> Self {
        let capacity = Capacity { frontends, backends };
        Self { capacity, entries: Rc::default(), steps_left: Rc::new(usize::MAX.into()) }
    }

    fn set(&self, set: SetRef) -> Vec<Backend> {
        let backend = |index| match self
            .entries
            .borrow()
            .get(&Key::Backend(BackendKey { set: set.id, index }))
        {
            Some(Entry::Backend(_, backend)) => *backend,
            _ => panic!("a frontend's set has a hole: place {index} of {set:?}"),
        };
        (0..set.len).map(backend).collect()
    }

    /// One line for each frontend. It panics if one of them is not whole.
    pub(crate) fn describe(&self) -> Vec<String> {
        let entries = self.entries.borrow();
        let mut lines = Vec::new();
        for entry in entries.values() {
            let Entry::Frontend(key, frontend) = entry else { continue };
            let Some(Entry::Port(_, info)) = entries.get(&Key::Port(frontend.port)) else {
                panic!("a frontend has no name");
            };
            let mut words = vec![
                format!("{}/{}", SocketAddr::from(key.endpoint()), key.protocol.name()),
                info.service.as_str().into(),
                Scope::from_code(info.scope).unwrap().reason().0.into(),
            ];
            for (name, set) in [
                ("cluster", frontend.cluster),
                ("local", frontend.local),
                ("wider", frontend.wider),
            ] {
                words.extend((set.len > 0).then(|| format!("{name}:")));
                words.extend(
                    self.set(set).iter().map(|it| SocketAddr::from(it.endpoint).to_string()),
                );
            }
            if frontend.flags.contains(FrontendFlags::GUARDED) {
                let is_own =
                    |key: &&Key| matches!(key, Key::Range(range) if range.owner() == frontend.port);
                words.push(format!("ranges={}", entries.keys().filter(is_own).count()));
            }
            lines.push(words.join(" "));
        }
        lines.sort();
        lines
    }

    fn step(&self, change: impl FnOnce(&mut BTreeMap<Key, Entry>)) -> Result<()> {
        ensure!(*self.steps_left.borrow() > 0, "crashed");
        *self.steps_left.borrow_mut() -= 1;
        change(&mut self.entries.borrow_mut());
        self.describe();
        let places =
            self.entries.borrow().keys().filter(|key| matches!(key, Key::Backend(_))).count();
        assert!(places <= 2 * self.capacity.backends, "the backend map would be full");
        Ok(())
    }
}

impl Store for ModelStore {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn entries(&self) -> Result<impl Iterator<Item = Entry>> {
        Ok(self.entries.borrow().clone().into_values())
    }

    fn put(&mut self, entry: Entry) -> Result<()> {
        let key = match &entry {
            Entry::Port(id, _) => Key::Port(*id),
            Entry::Backend(key, _) => Key::Backend(*key),
            Entry::Member(key, _) => Key::Member(*key),
            Entry::Range(key) => Key::Range(*key),
            Entry::Frontend(key, _) => Key::Frontend(*key),
        };
        self.step(|entries| {
            let old = entries.insert(key, entry);
            assert!(!matches!(old, Some(Entry::Backend(..))), "a set was edited in place");
        })
    }

    fn delete(&mut self, key: Key) -> Result<()> {
        self.step(|entries| drop(entries.remove(&key)))
    }
}
