//! The node's own network: its devices, addresses, settings and sockets.

pub mod conntrack;
pub mod devices;
mod follow;
pub mod links;
pub mod rules;
pub mod sockets;
mod sysctl;
mod xdp_features;

pub use follow::{Follower, Wake, Wired};
pub use sysctl::Sysctls;
