//! Which backends a Service's connections go to, and what the tables must hold for that. All of it is
//! pure: there is no kernel, no API client and no I/O here.
//!
//! ```text
//! model -> cluster -> select (with overload) -> tables (plan, diff) -> a Store
//! ```

pub mod checks;
pub mod cluster;
pub mod correlator;
pub mod defaults;
pub mod demand;
pub mod discovery;
pub mod even;
pub mod force;
pub mod health;
pub mod limits;
pub mod model;
pub mod overload;
pub mod peers;
pub mod prices;
pub mod select;
pub mod settings;
pub mod steering;
pub mod tables;
pub mod targets;
pub mod text;
mod tiers;
pub mod traffic_stats;
pub mod usage;
pub mod warmup;
pub mod workload;
pub mod zone_config;
