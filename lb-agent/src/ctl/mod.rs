//! The commands of `lbctl`. None of them needs the agent to be running.

pub mod check;
pub mod dump;
mod output;
pub mod uninstall;

pub use output::Format;
