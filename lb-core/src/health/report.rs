//! What one agent says of its node and of the backends that it uses. It serves this as JSON.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{Ailment, Evidence};

/// The path of a [`Status`] on the metrics port.
pub const STATUS_PATH: &str = "/status";
/// That of a [`Load`]. Asking for it has the node count by backend for a while.
pub const LOAD_PATH: &str = "/load";

/// How it is with a node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// Its name.
    pub node: String,
    /// Its zone.
    pub zone: Option<String>,
    /// For how long it has been out of touch with the API server, if it is.
    pub stale_seconds: Option<u32>,
    /// What `lbctl check` fails on there.
    pub failures: Vec<Failure>,
    /// The backends that its clients have lately used.
    pub backends: Vec<BackendStatus>,
}

/// A finding of `lbctl check`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The finding's name.
    pub name: String,
    /// What is wrong.
    pub detail: String,
}

/// One backend of a Service, as a node sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendStatus {
    /// The Service's namespace.
    pub namespace: String,
    /// The Service's name.
    pub service: String,
    /// Its address and port.
    pub address: SocketAddr,
    /// Its zone.
    pub zone: Option<String>,
    /// What it has lately done.
    pub evidence: Evidence,
    /// What the node makes of that alone.
    pub ailment: Option<Ailment>,
    /// Whether the node gives it less than its share for that.
    pub is_avoided: bool,
    /// Whether it has answered within the last few seconds.
    pub is_answering: bool,
}

/// What a node's clients have exchanged with each backend, since it began to count that.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    /// One for each backend that has had any traffic.
    pub backends: Vec<BackendLoad>,
}

/// A row of a [`Load`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendLoad {
    /// The Service's namespace.
    pub namespace: String,
    /// The Service's name.
    pub service: String,
    /// The backend.
    pub address: SocketAddr,
    /// Of IP packets in both directions.
    pub bytes: u64,
}
