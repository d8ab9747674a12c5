//! The node's own network: its devices, addresses, settings and sockets.

pub mod conntrack;
mod devices;
mod follow;
mod links;
mod netlink;
pub mod sockets;
pub mod sysctl;
mod xdp_features;

pub use follow::{Follower, Wake, Wired};
