//! The agent's threads, which keep the kernel in step, and what they report of it.

pub(crate) mod attribution;
pub(crate) mod backends;
pub(crate) mod books;
pub(crate) mod devices;
pub(crate) mod fast_path;
pub(crate) mod health;
pub(crate) mod metrics;
pub(crate) mod mode;
pub(crate) mod stale;
pub(crate) mod tables;
pub(crate) mod tidy;
pub(crate) mod usage;
