//! One copy of each node's and zone's name, however many endpoints and hints have it.

use std::{cell::RefCell, collections::HashSet, sync::Arc};

thread_local! {
    static KNOWN: RefCell<HashSet<Arc<str>>> = RefCell::default();
}

pub(crate) fn shared(name: &str) -> Arc<str> {
    KNOWN.with_borrow_mut(|known| {
        if let Some(shared) = known.get(name) {
            return Arc::clone(shared);
        }
        // Nodes come and go, so the names that nothing has any more go before the set would grow.
        if known.len() == known.capacity() {
            known.retain(|it| Arc::strong_count(it) > 1);
            known.reserve(known.len());
        }
        let shared = Arc::from(name);
        known.insert(Arc::clone(&shared));
        shared
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_in_use_is_shared_and_the_others_do_not_pile_up() {
        let kept = shared("zone-a");
        (0..10_000).for_each(|node| drop(shared(&node.to_string())));
        assert!(Arc::ptr_eq(&kept, &shared("zone-a")));
        assert!(KNOWN.with_borrow(HashSet::len) < 20);
    }
}
