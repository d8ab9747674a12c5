//! The node's own network: its devices, addresses, firewall, settings and sockets.

pub mod addresses;
pub mod conntrack;
pub mod devices;
pub mod firewall;
pub mod gaps;
pub mod links;
pub mod pods;
mod routes;
pub mod sockets;
pub mod sources;
mod sysctl;
pub mod xdp_features;

pub use sysctl::Sysctls;
