//! A connection's entries in the cache: finding them, opening them, and keeping them true.

pub mod attribution;
pub mod cache;
pub mod events;
pub mod lease;
pub mod load;
pub mod meter;
pub mod open;
pub mod peer;
pub mod review;
pub mod vitals;
pub mod work;
