//! What the agent and `lbctl` ask of the kernel. Nothing here knows of flags, threads or the API.

pub mod datapath;
mod netlink;
pub(crate) mod node;
