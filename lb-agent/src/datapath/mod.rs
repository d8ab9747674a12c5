//! The kernel's side of the agent: the programs, their maps and their hooks.

mod hooks;
mod maps;
mod preflight;
mod programs;
mod sweep;
mod sys;
mod table;
mod trace;

pub(crate) use hooks::{Framing, Hooks, XdpAttachment};
pub use maps::{Maps, Sizes};
pub(crate) use preflight::{cgroup_root, check_kernel, claim_pin_dir};
pub use programs::Programs;
pub use sweep::{Reaper, now};
pub use table::Table;
