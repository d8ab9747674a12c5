//! The commands of `lbctl`. None of them needs the agent to be running.

pub mod check;
pub mod dump;
pub mod explain;
mod output;
pub mod top;
pub mod uninstall;

pub use output::Format;
