//! The node's own network: its devices, addresses, firewall, settings and sockets.

pub mod addresses;
pub mod conntrack;
pub mod devices;
pub mod firewall;
pub mod handover;
pub mod links;
mod name;
pub mod node_ports;
pub mod pods;
pub mod reset;
mod routes;
pub mod sockets;
pub mod sources;
mod sysctl;
pub mod unsupported;
pub mod xdp_features;

pub use name::node_name;
pub use sysctl::{PortRange, Sysctls};
