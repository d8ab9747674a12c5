//! What one node has counted. The agent serves it as JSON, for `top`, `report` and `explain`.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use lb_common::{Locality, TrafficCounters};
use serde::{Deserialize, Serialize};

use crate::{
    peers::{INTERNET, INTERNET_ZONE, Peer, Side, UNKNOWN_ZONE},
    workload::Workload,
};

/// The path on the metrics port.
pub const PATH: &str = "/traffic";
/// The metrics port of an agent that is the proxy.
pub const PROXY_PORT: u16 = 10_249;
/// That of an agent that only observes.
pub const OBSERVER_PORT: u16 = 10_349;

/// The first three lists have the Services' traffic, and each divides the one before it further. All
/// counts are totals so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrafficStats {
    /// The node's name, where it is known.
    pub node: Option<String>,
    /// Its zone, and so that of the clients.
    pub zone: Option<String>,
    /// Whether another proxy gets the new connections.
    pub observing: bool,
    /// When it was read, on a clock of that node's.
    pub seconds: f64,
    /// For each Service and locality.
    pub services: Vec<Entry>,
    /// The cross-zone traffic, for each Service and zone.
    pub zones: Vec<Entry>,
    /// For each client too.
    pub clients: Vec<Entry>,
    /// The rows of `zones` whose zone gets none of this node's new connections to that Service.
    pub outdated: Vec<Key>,
    /// The traffic with other hosts that is no Service's, for each client.
    #[serde(default)]
    pub others: Vec<Entry<OtherKey>>,
    /// Whether the agent may watch its pods, so that an address without a workload is no known pod's.
    #[serde(default)]
    pub knows_pods: bool,
    /// The workload of each tenancy, once that is known.
    #[serde(default)]
    pub workloads: BTreeMap<u32, Workload>,
    /// The zones' regions.
    #[serde(default)]
    pub regions: Regions,
    /// The bytes of IP packets that the node's uplinks have sent and received, by their own counters.
    #[serde(default)]
    pub uplink_bytes: Option<u64>,
}

/// One row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<K = Key> {
    /// What is counted.
    #[serde(flatten)]
    pub key: K,
    /// Bytes of IP packets from clients.
    pub request_bytes: u64,
    /// Bytes of IP packets from backends.
    pub reply_bytes: u64,
    /// Connections that were opened.
    pub connections: u64,
}

impl<K> Entry<K> {
    /// Names the counters.
    pub const fn new(
        key: K,
        TrafficCounters { request_bytes, reply_bytes, connections }: TrafficCounters,
    ) -> Self {
        Self { key, request_bytes, reply_bytes, connections }
    }
}

/// What a row counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    /// The Service's namespace.
    pub namespace: String,
    /// The Service's name.
    pub service: String,
    /// Whether it is headless.
    pub headless: bool,
    /// Where the backend is.
    pub locality: Nearness,
    /// The backend's zone, if that is another and the row tells.
    pub backend_zone: Option<String>,
    /// Whether the client addressed the backend itself, if the row tells.
    pub direct: bool,
    /// The client, if the row tells.
    pub client: Option<Client>,
    /// A number for one pod's use of the client's address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenancy: Option<u32>,
}

/// What a row counts that is no Service's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OtherKey {
    /// The end on this node.
    pub client: Client,
    /// A number for one pod's use of its address.
    pub tenancy: Option<u32>,
    /// The other end.
    pub peer: Peer,
    /// Whether the peer has opened the connections.
    pub inbound: bool,
}

impl OtherKey {
    /// What the connections go to.
    pub fn title(&self) -> &str {
        if self.inbound { "(inbound)" } else { self.peer.title() }
    }

    /// What the peer is shown as, if it has opened them.
    pub fn opener(&self) -> &str {
        let unnamed =
            if self.peer.side == Side::Internet { INTERNET } else { Client::Outside.workload() };
        self.peer.name.as_deref().unwrap_or(unnamed)
    }
}

impl Key {
    /// The row in `zones` that this is a part of.
    #[must_use]
    pub fn of_zone(&self) -> Self {
        Self { client: None, tenancy: None, ..self.clone() }
    }

    /// The row in `services` that this is a part of.
    #[must_use]
    pub fn of_service(&self) -> Self {
        Self { backend_zone: None, direct: false, ..self.of_zone() }
    }

    /// The backend's zone, for a node in `own`.
    pub fn zone_from<'a>(&'a self, own: Option<&'a str>) -> Option<&'a str> {
        match self.locality {
            Nearness::SameNode | Nearness::SameZone => own,
            _ => self.backend_zone.as_deref(),
        }
    }
}

/// The class of some traffic. The datapath tells only those apart that a [`Locality`] has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each is the class of that name")]
pub enum Nearness {
    Unknown,
    SameNode,
    SameZone,
    CrossZone,
    CrossRegion,
    Internet,
}

impl Nearness {
    /// The name that users see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::SameNode => "same_node",
            Self::SameZone => "same_zone",
            Self::CrossZone => "cross_zone",
            Self::CrossRegion => "cross_region",
            Self::Internet => "internet",
        }
    }
}

/// The region of each zone that has one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Regions(pub BTreeMap<String, String>);

impl Regions {
    /// The class of the traffic between two zones. They are in one region unless each has its own.
    pub fn nearness(&self, from: Option<&str>, to: Option<&str>) -> Nearness {
        match [from, to].map(|it| it.filter(|it| *it != UNKNOWN_ZONE)) {
            [Some(INTERNET_ZONE), _] | [_, Some(INTERNET_ZONE)] => Nearness::Internet,
            [Some(from), Some(to)] if from == to => Nearness::SameZone,
            [Some(from), Some(to)] => match [from, to].map(|it| self.0.get(it)) {
                [Some(from), Some(to)] if from != to => Nearness::CrossRegion,
                _ => Nearness::CrossZone,
            },
            _ => Nearness::Unknown,
        }
    }
}

impl From<Locality> for Nearness {
    fn from(locality: Locality) -> Self {
        match locality {
            Locality::SAME_NODE => Self::SameNode,
            Locality::SAME_ZONE => Self::SameZone,
            Locality::CROSS_ZONE => Self::CrossZone,
            _ => Self::Unknown,
        }
    }
}

/// Who has opened connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Client {
    /// Sockets of the node, hostNetwork pods' among them.
    Node,
    /// All other hosts that have come to the node's frontends.
    Outside,
    /// Those that the table has no room for, or no longer has.
    Rest,
    /// A pod.
    #[serde(untagged)]
    Pod(IpAddr),
}

impl Client {
    /// What stands in the place of its namespace, as no pod is known to have it.
    pub const fn namespace(self) -> &'static str {
        match self {
            Self::Node => "(nodes)",
            Self::Outside => "(outside)",
            Self::Rest => "(other)",
            Self::Pod(_) => "(unknown)",
        }
    }

    /// What stands in the place of its workload.
    pub const fn workload(self) -> &'static str {
        match self {
            Self::Node => "(host network)",
            Self::Outside => "(other hosts)",
            Self::Rest | Self::Pod(_) => self.namespace(),
        }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node | Self::Outside => f.write_str(self.workload()),
            Self::Rest => f.write_str("(other clients)"),
            Self::Pod(ip) => ip.fmt(f),
        }
    }
}
