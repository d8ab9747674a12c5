//! The zonelb agent. Data flows one way:
//!
//! ```text
//! api (watch) -> model -> select (pure) -> tables (plan, diff) -> datapath (maps)
//! ```
//!
//! Beside that, `node` follows the node's devices and addresses, and `health` and `metrics` answer
//! over HTTP. [`ctl`] holds the commands of `lbctl`.

pub mod agent;
pub mod config;
pub mod ctl;
pub mod datapath;
mod health;
mod http;
mod metrics;
mod netlink;
mod node;
mod reconcile;
mod report;
mod sweeper;

// The paths by which the first release offered what has since moved.
#[doc(hidden)]
pub use lb_core::{cluster, model, overload, select, tables};
#[doc(hidden)]
pub mod api {
    pub use lb_kube::{Kind, Object, simulate_agent};
}

/// A shell's completion script for a command line.
pub fn completions(shell: clap_complete::Shell, mut command: clap::Command) -> Vec<u8> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    script
}
