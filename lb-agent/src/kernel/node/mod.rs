//! The node's own network: its devices, addresses, firewall, settings and sockets.

pub(crate) mod addresses;
pub(crate) mod bridges;
pub(crate) mod conntrack;
pub(crate) mod devices;
pub(crate) mod firewall;
pub(crate) mod forge;
pub(crate) mod handover;
pub(crate) mod ipsec;
pub(crate) mod ipvs;
pub(crate) mod links;
mod name;
pub(crate) mod neighbours;
pub(crate) mod node_ports;
pub(crate) mod routes;
pub(crate) mod sockets;
mod sysctl;
pub(crate) mod uplinks;
pub(crate) mod xdp_features;

pub(crate) use name::node_name;
pub(crate) use sysctl::{PortRange, Sysctls};
