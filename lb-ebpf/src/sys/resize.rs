//! A map cannot change its size, so for a moment flows live in an old one and a new one at once.

use aya_ebpf::{Global, maps::HashMap};

use super::{
    layout::rarely,
    maps::{Refusal, Table},
};

/// Set by the agent in the programs that run during a resize. In all others the verifier removes
/// what depends on it.
#[unsafe(no_mangle)]
static RESIZING: Global<u8> = Global::new(0);

/// A map, and during a resize its counterpart of the other size.
pub struct Pair<K: 'static, V: 'static> {
    main: &'static HashMap<K, V>,
    other: &'static HashMap<K, V>,
}

impl<K, V> Pair<K, V> {
    pub const fn new(main: &'static HashMap<K, V>, other: &'static HashMap<K, V>) -> Self {
        Self { main, other }
    }

    #[inline(always)]
    fn in_other(&self, key: &K) -> Option<&'static mut V> {
        if rarely(RESIZING.load() != 0) { self.other.entry(key) } else { None }
    }

    #[inline(always)]
    pub fn entry(&self, key: &K) -> Option<&'static mut V> {
        match self.main.entry(key) {
            None => self.in_other(key),
            found => found,
        }
    }

    #[inline(always)]
    pub fn add(&self, key: &K, value: &V) -> Result<(), Refusal> {
        if self.in_other(key).is_some() { Err(Refusal::Taken) } else { self.main.add(key, value) }
    }

    #[inline(always)]
    pub fn delete(&self, key: &K) {
        if RESIZING.load() != 0 {
            self.other.delete(key);
        }
        self.main.delete(key);
    }
}
