//! The commands that need only a cluster's API, and so run on any laptop. They are the kubectl plugin
//! `kubectl-zonelb`, and `lbctl` has them too.

mod api;
pub mod arguments;
mod balance;
pub mod bill;
mod defaults;
pub mod deployment;
pub mod explain;
mod fleet;
pub mod kubectl;
pub mod output;
pub mod program;
pub mod rebalance;
mod status;
mod why;
mod zone;

pub use api::Access;
