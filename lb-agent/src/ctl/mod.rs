//! The commands of `lbctl` that need the node. None of them needs the agent to be running.

pub mod bpffs;
pub mod check;
pub mod dump;
pub mod rebalance;
pub mod top;
pub mod trace;
pub mod uninstall;
