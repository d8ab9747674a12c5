//! The agent's threads, which keep the kernel in step, and what they report of it.

pub mod attribution;
pub mod devices;
pub mod health;
pub mod metrics;
pub mod mode;
pub mod node_monitor;
pub mod sweep;
pub mod tables;
mod tidy;
