//! The eBPF side of the agent: the programs, their maps and their hooks.

mod btf;
pub(crate) mod cgroup;
mod clock;
pub(crate) mod clsact;
mod config_cache;
pub(crate) mod events;
mod growth;
mod hooks;
mod ledger;
mod maps;
mod name;
pub(crate) mod named;
pub(crate) mod outliers;
mod packet_log;
pub(crate) mod pin_guard;
pub(crate) mod pins;
pub(crate) mod preflight;
mod programs;
pub(crate) mod resize;
pub(crate) mod site;
mod status;
mod store;
mod sys;
mod table;
mod traffic;

pub use clock::{now, now_seconds};
pub(crate) use hooks::{Hooks, XdpAttachment};
pub use maps::{Maps, Sizes};
pub(crate) use name::MapName;
pub use programs::{Program, Programs};
pub use store::MapStore;
pub use table::Table;
pub(crate) use traffic::Counts;
pub use traffic::UsageMaps;
