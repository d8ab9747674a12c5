//! The zonelb agent, and the commands of `lbctl` that need a node. Each folder uses only those after it:
//!
//! ```text
//! agent -> config -> ctl, serve -> tasks -> kernel
//! ```

pub mod agent;
pub mod config;
pub mod ctl;
mod kernel;
mod serve;
mod tasks;

pub use kernel::datapath;

/// A shell's completion script for a command line.
pub fn completions(shell: clap_complete::Shell, mut command: clap::Command) -> Vec<u8> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    script
}
