//! The kernel's side of the agent: the programs, their maps and their hooks.

pub(crate) mod cgroup;
mod clock;
pub(crate) mod clsact;
mod config_cache;
pub(crate) mod drops;
pub(crate) mod events;
mod growth;
mod hooks;
mod maps;
mod name;
pub(crate) mod named;
pub(crate) mod outliers;
pub(crate) mod pin_guard;
pub(crate) mod pins;
pub(crate) mod preflight;
mod programs;
mod resize;
mod sieve;
pub(crate) mod site;
mod status;
mod store;
mod sweep;
mod sys;
mod table;
mod trace;
mod traffic;

pub use clock::{now, now_seconds};
pub(crate) use hooks::{Hooks, XdpAttachment};
pub use maps::{Maps, Sizes};
pub use programs::Programs;
pub(crate) use programs::SOCKET_HOOKS;
pub(crate) use resize::{Attached, STAGES as RESIZE_STAGES, needs_resize, resize};
pub use store::MapStore;
pub use sweep::Reaper;
pub use table::Table;
pub use traffic::TrafficMap;
