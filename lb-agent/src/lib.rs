//! The zonelb agent. Data flows one way:
//!
//! ```text
//! api (watch) -> model -> select (pure) -> tables (plan, diff) -> datapath (maps)
//! ```
//!
//! Beside that, [`node`] follows the node's devices and addresses, [`health`] answers probes, and
//! [`dump`] reads the maps back for `lbctl`.

pub mod agent;
pub mod api;
pub mod cluster;
pub mod config;
pub mod datapath;
pub mod dump;
mod health;
pub mod model;
mod node;
mod reconcile;
pub mod select;
pub mod tables;
