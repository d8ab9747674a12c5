//! What the agent keeps of each API object.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use lb_common::Protocol;

use crate::settings::Settings;

/// An address family. Each is proxied on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// The family of an address.
    pub const fn of(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    /// Both families.
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    /// Its name in Kubernetes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }

    /// `0.0.0.0` or `::`.
    pub fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => [0_u8; 4].into(),
            Self::V6 => [0_u8; 16].into(),
        }
    }

    /// The addresses of this family among `ips`.
    pub fn among(self, ips: &[IpAddr]) -> impl Iterator<Item = IpAddr> + '_ {
        ips.iter().copied().filter(move |ip| Self::of(*ip) == self)
    }
}

/// The namespace and name of an object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    /// The namespace, which is empty for a Node.
    pub namespace: Box<str>,
    /// The name.
    pub name: Box<str>,
}

impl ObjectName {
    /// Pairs a namespace with a name.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", self.namespace.escape_debug())?;
        }
        write!(f, "{}", self.name.escape_debug())
    }
}

/// A traffic policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub enum Policy {
    /// Any endpoint may be used.
    #[default]
    Cluster,
    /// Only this node's endpoints may.
    Local,
}

/// Where a Service asks for its traffic to stay. The controller turns that into hints, and routing
/// goes by those alone. The codes are pinned in the port table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Preference {
    /// Nowhere in particular
    #[default]
    #[value(name = "None")]
    None = 0,
    /// In the client's zone
    #[value(name = "PreferSameZone", alias = "PreferClose")]
    SameZone = 1,
    /// On the client's node, else in its zone
    #[value(name = "PreferSameNode")]
    SameNode = 2,
    /// Where the topology-mode annotation has the controller send it
    #[value(name = "Auto")]
    Auto = 3,
}

impl Preference {
    /// What the controller makes of the topology annotation in force and `spec.trafficDistribution`.
    pub fn of(annotation: Option<&str>, distribution: &str) -> Self {
        match (annotation, distribution) {
            (Some("Auto" | "auto"), _) => Self::Auto,
            (_, "PreferSameZone" | "PreferClose") => Self::SameZone,
            (_, "PreferSameNode") => Self::SameNode,
            _ => Self::None,
        }
    }

    /// The preference with this code.
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::None, Self::SameZone, Self::SameNode, Self::Auto].get(usize::from(code)).copied()
    }

    /// The name that scripts see.
    pub const fn name(self) -> &'static str {
        match self {
            Self::None => "None",
            Self::SameZone => "PreferSameZone",
            Self::SameNode => "PreferSameNode",
            Self::Auto => "Auto",
        }
    }
}

/// A Service that is ours to proxy, or a headless one, whose traffic is only counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// Its creation time in RFC 3339, which sorts as text. The older Service wins a clash.
    pub created: Box<str>,
    /// One for each family that it exists in, unless it is headless.
    pub cluster_ips: Vec<IpAddr>,
    /// `spec.externalIPs`.
    pub external_ips: Vec<IpAddr>,
    /// The load balancer's addresses, less those in `Proxy` mode.
    pub ingress_ips: Vec<IpAddr>,
    /// Who may use `ingress_ips`.
    pub source_ranges: Vec<IpNet>,
    /// Its ports.
    pub ports: Vec<ServicePort>,
    /// The policy of the cluster IPs.
    pub internal_policy: Policy,
    /// The policy of every other frontend.
    pub external_policy: Policy,
    /// The `ClientIP` affinity timeout, or zero for no affinity.
    pub affinity_seconds: u32,
    /// Where load balancers ask about local endpoints.
    pub health_check_port: Option<u16>,
    /// What it asks for. If that is anything, no default for `zonelb/prefer` applies to it.
    pub preference: Preference,
    /// What its `zonelb/` annotations say, if it has any.
    pub settings: Option<Box<Settings>>,
    /// Whether the controller writes its slices.
    pub has_selector: bool,
}

impl Service {
    /// Whether clients get its pods' addresses from DNS.
    pub const fn is_headless(&self) -> bool {
        self.cluster_ips.is_empty()
    }
}

/// One port of a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    /// With the protocol, this links it to the ports of slices.
    pub name: Box<str>,
    /// TCP, UDP or SCTP.
    pub protocol: Protocol,
    /// Its number on the Service's addresses.
    pub port: u16,
    /// Its number on the nodes' addresses.
    pub node_port: Option<u16>,
}

/// An EndpointSlice that belongs to a Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slice {
    /// The Service's name, in the slice's own namespace.
    pub service: Box<str>,
    /// The ports that every endpoint listens on.
    pub ports: Vec<SlicePort>,
    /// The endpoints, all of one family.
    pub endpoints: Vec<SliceEndpoint>,
    /// Its family, and when the change that led to this version of it happened. Only metrics use it.
    pub triggered: Option<(Family, jiff::Timestamp)>,
    /// Whether it is labelled as a headless Service's, which a proxy must leave alone.
    pub is_headless: bool,
    /// Whether it is labelled as the controller's. The controller mends or deletes any such slice
    /// of a Service with a selector, so there the label cannot be forged for long.
    pub is_managed: bool,
}

/// One port of a slice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlicePort {
    /// The Service port's name.
    pub name: Box<str>,
    /// The Service port's protocol.
    pub protocol: Protocol,
    /// The number that the endpoints listen on.
    pub port: u16,
}

/// One endpoint of a slice, with null conditions resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "three are the API's conditions")]
pub struct SliceEndpoint {
    /// Its first address.
    pub ip: IpAddr,
    /// It wants new connections.
    pub ready: bool,
    /// It can take them.
    pub serving: bool,
    /// It is shutting down.
    pub terminating: bool,
    /// The node that it is on.
    pub node: Option<Arc<str>>,
    /// The zone that it is in. kube-proxy's routing goes by hints, and not by this.
    pub zone: Option<Arc<str>>,
    /// Whether that zone is inferred from its address, as its slice names none.
    pub is_zone_inferred: bool,
    /// The nodes that should use it.
    pub for_nodes: Box<[Arc<str>]>,
    /// The zones that should use it.
    pub for_zones: Box<[Arc<str>]>,
}

impl SliceEndpoint {
    /// One of which its slice gives only the address, and which is therefore ready.
    pub fn at(ip: IpAddr) -> Self {
        Self {
            ip,
            ready: true,
            serving: true,
            terminating: false,
            node: None,
            zone: None,
            is_zone_inferred: false,
            for_nodes: Box::default(),
            for_zones: Box::default(),
        }
    }
}

/// A Node. The default stands for one that the API does not have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Its `topology.kubernetes.io/zone` label.
    pub zone: Option<Box<str>>,
    /// Its `topology.kubernetes.io/region` label.
    pub region: Option<Box<str>>,
    /// Its primary address in each family that it has one in.
    pub addresses: Vec<IpAddr>,
    /// Those, and its other addresses.
    pub all_addresses: Vec<IpAddr>,
    /// Its pods' ranges.
    pub pod_cidrs: Vec<IpNet>,
    /// Whether load balancers should send it traffic: it is not about to be deleted.
    pub eligible: bool,
    /// Whether it has a Ready condition that is not true.
    pub is_down: bool,
    /// Its cloud.
    pub provider: Option<crate::prices::Provider>,
}

/// The node that a selection is made for.
#[derive(Clone, Copy, Debug)]
pub struct Viewpoint<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its zone.
    pub zone: Option<&'a str>,
}

/// Whether an endpoint is on the node `here`.
pub fn is_local(endpoint: &SliceEndpoint, here: Viewpoint<'_>) -> bool {
    endpoint.node.as_deref() == Some(here.name)
}

/// An endpoint on one of its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate<'a> {
    /// Where connections go.
    pub address: SocketAddr,
    /// What its slice says about it.
    pub endpoint: &'a SliceEndpoint,
}
