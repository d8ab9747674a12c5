//! Counts each backend's open connections, where a pick goes by them. The agent mends missed ends.

use lb_common::{Algorithm, Entry, Frontend, Tally};

use crate::{
    pick::algorithm,
    sys::{
        atomic,
        global::global,
        layout::rarely,
        maps::{LOADS, VACANCIES},
    },
};

global!(
    fn add_load(entry: &Entry, change: u64) {
        let (key, change) = (entry.service_backend(), change as u32);
        if entry.tally == Tally::LOAD {
            LOADS.get_or(&key, &0).map(|mut open| atomic::add(&mut open, change));
        } else {
            VACANCIES.get(&key).map(|mut left| atomic::add(&mut left, change.wrapping_neg()));
        }
    }
);

/// For a new connection to this frontend, once its backend is known.
#[inline(always)]
pub fn note_opening(entry: &mut Entry, frontend: &Frontend) {
    entry.tally = if algorithm::is_evening(entry.service, entry.key.protocol) {
        Tally::VACANCY
    } else if rarely(frontend.algorithm == Algorithm::LEAST_CONNECTIONS) {
        Tally::LOAD
    } else {
        return;
    };
    add_load(entry, 1);
}

#[inline(always)]
pub fn note_closing(entry: &mut Entry) {
    if rarely(entry.tally != Tally::NONE) {
        add_load(entry, u64::MAX);
        entry.tally = Tally::NONE;
    }
}
