//! The node's own network: its devices, addresses, firewall, settings and sockets.

mod addresses;
pub mod conntrack;
pub mod devices;
pub mod firewall;
mod follow;
pub mod gaps;
pub mod links;
pub mod lookout;
pub mod placement;
pub mod pods;
mod routes;
pub mod sockets;
mod sources;
mod sysctl;
mod xdp;
mod xdp_features;

pub use follow::{Follower, Wake, Wired};
pub use sysctl::Sysctls;
