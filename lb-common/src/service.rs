//! The Service tables: frontends, backend sets and what hangs off them.

use bytemuck::{Pod, Zeroable};

use crate::{Addr, Algorithm, Endpoint, Port, Protocol, ServiceId, Tag, Weighting, code, flags};

/// Identifies one port of one Service in one family. It is a hash of their names, so it is the
/// same after a restart. Zero stands for no Service.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct PortId(pub u64);

impl PortId {
    /// The id of traffic that is not a Service's.
    pub const NONE: Self = Self(0);
}

/// Where clients send. A NodePort has the unspecified address of its family.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct FrontendKey {
    /// The address.
    pub addr: Addr,
    /// The port.
    pub port: Port,
    /// The transport protocol.
    pub protocol: Protocol,
    pad: u8,
}

impl FrontendKey {
    /// The key of the frontend at this address and port.
    #[inline]
    pub const fn new(addr: Addr, port: Port, protocol: Protocol) -> Self {
        Self { addr, port, protocol, pad: 0 }
    }

    /// Its address and port.
    #[inline]
    pub const fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.addr, self.port)
    }
}

code! {
    /// Which field of the Service a frontend comes from. In a clash the lower code wins.
    FrontendKind {
        /// `spec.clusterIPs`.
        CLUSTER_IP = 0 "ClusterIP",
        /// `spec.ports[].nodePort`.
        NODE_PORT = 1 "NodePort",
        /// `status.loadBalancer.ingress`.
        LOAD_BALANCER = 2 "LoadBalancer",
        /// `spec.externalIPs`.
        EXTERNAL_IP = 3 "ExternalIP",
    }
}

flags! {
    /// The switches in a [`Frontend`].
    FrontendFlags: u8 {
        /// The traffic policy that governs this frontend is Local.
        const LOCAL = 1;
        /// Some endpoint, somewhere, is ready or draining. It decides between refusing and dropping.
        const HAS_ENDPOINTS = 1 << 1;
        /// Only the sources in the port's ranges may connect.
        const GUARDED = 1 << 2;
    }
}

/// A backend set: entries `0..len` under `id` in the backend map. It is never edited in place.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct SetRef {
    /// The set's id, or zero when it is empty.
    pub id: u32,
    /// How many backends it has.
    pub len: u32,
}

/// What to do with a new connection to a [`FrontendKey`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Frontend {
    /// The Service port that it belongs to.
    pub port: PortId,
    /// The Service that its traffic is counted for.
    pub service: ServiceId,
    /// The backends under the Cluster policy, narrowed by hints.
    pub cluster: SetRef,
    /// The backends under the Local policy.
    pub local: SetRef,
    /// All ready backends, for failover. Empty if that is off, or `cluster` has them all.
    pub wider: SetRef,
    /// The session affinity timeout, or zero for none.
    pub affinity_seconds: u32,
    /// Which field of the Service it comes from.
    pub kind: FrontendKind,
    /// The switches.
    pub flags: FrontendFlags,
    /// How a backend is picked from a set.
    pub algorithm: Algorithm,
    /// Zero.
    pub spare: [u8; 17],
}

/// Who a new connection is from, in kube-proxy's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    /// The node itself, or a source that the pod detector matches.
    Inside,
    /// Any other source. Without a pod detector, that includes pods.
    Outside,
}

impl Frontend {
    /// [`Membership::LOCAL`] or [`Membership::CLUSTER`]: the set that a client's backend is from.
    #[inline]
    pub fn policy(&self, client: Client) -> Membership {
        // Pods and the node short-circuit, as if they had gone out to the balancer and back.
        let applies = self.kind == FrontendKind::CLUSTER_IP || client == Client::Outside;
        let is_local = applies && self.flags.contains(FrontendFlags::LOCAL);
        if is_local { Membership::LOCAL } else { Membership::CLUSTER }
    }

    /// Whether a client's UDP may stay with this member. A drain spares only what a Local policy chose.
    #[inline]
    pub fn keeps(&self, member: &Backend, client: Client) -> bool {
        !member.membership.contains(Membership::DRAINED) || self.policy(client) == Membership::LOCAL
    }

    /// The backends for a client.
    #[inline]
    pub fn set(&self, client: Client) -> SetRef {
        if self.policy(client) == Membership::LOCAL { self.local } else { self.cluster }
    }
}

/// One place in a backend set.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct BackendKey {
    /// The set's id.
    pub set: u32,
    /// The place in it.
    pub index: u32,
}

code! {
    /// Where a backend really is, seen from this node. Hints play no part in it.
    Locality {
        /// The backend or this node has no zone.
        UNKNOWN = 0 "unknown",
        /// On this node.
        SAME_NODE = 1 "same_node",
        /// On another node of this zone.
        SAME_ZONE = 2 "same_zone",
        /// In another zone.
        CROSS_ZONE = 3 "cross_zone",
    }
}

impl Locality {
    /// Each of them, in the order of their codes.
    pub const ALL: [Self; 4] = [Self::UNKNOWN, Self::SAME_NODE, Self::SAME_ZONE, Self::CROSS_ZONE];
}

flags! {
    /// What a backend is to its Service port.
    Membership: u8 {
        /// It is in the Cluster set.
        const CLUSTER = 1;
        /// It is in the Local set.
        const LOCAL = 1 << 1;
        /// It is terminating.
        const TERMINATING = 1 << 2;
        /// It is in a drained zone, and the port has other endpoints.
        const DRAINED = 1 << 3;
        /// It is in this node's region, and the Service prefers that.
        const IN_REGION = 1 << 4;
        /// It is on another node, and so is never its own client here.
        const REMOTE = 1 << 5;
    }
}

/// What could fail and take a backend with it, as a hash: its zone if that is another, else its
/// node if that is another, else the backend alone.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Domain(pub u16);

/// An endpoint that can be given traffic.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Backend {
    /// Its address and port.
    pub endpoint: Endpoint,
    /// Where it is.
    pub locality: Locality,
    /// In a set, the bits for the sets and for a drain are left out. The member table has all of it.
    pub membership: Membership,
    /// What it may fail with.
    pub domain: Domain,
    /// Every place of a set is drawn equally often. This many draws in 2^32 go to `alias` instead,
    /// which is enough to give each backend any share.
    pub diverted: u32,
    /// Another place in the same set.
    pub alias: u32,
    /// Its name in the nftables table. No other backend of its port has it.
    pub tag: Tag,
    /// Its share, where the set's greatest is [`u16::MAX`]. It is zero if all shares are equal.
    pub weight: u16,
    /// Why that is so.
    pub weighting: Weighting,
}

/// Asks whether an endpoint still serves a Service port. Only ports with UDP or session affinity
/// have members: nothing else asks.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct MemberKey {
    /// The Service port.
    pub port: PortId,
    /// The endpoint.
    pub endpoint: Endpoint,
    pad: u32,
}

impl MemberKey {
    /// The key of `endpoint` in `port`.
    #[inline]
    pub const fn new(port: PortId, endpoint: Endpoint) -> Self {
        Self { port, endpoint, pad: 0 }
    }
}

/// One client of a Service port with session affinity.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct AffinityKey {
    /// The Service port.
    pub port: PortId,
    /// The client's address, before any translation.
    pub client: Addr,
}

/// Where that client last connected.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Affinity {
    /// When it did.
    pub used_at: u64,
    /// The backend it was given.
    pub backend: Endpoint,
    /// Zero.
    pub spare: u32,
}

/// A range of sources in the prefix trie: a Service port's allowed ones, or under
/// [`PortId::NONE`] the pods'.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Pod, Zeroable)]
pub struct RangeKey {
    bits: u32,
    owner: [u32; 2],
    addr: Addr,
}

impl RangeKey {
    const OWNER_BITS: u32 = 64;

    /// The range of `owner` that shares the first `bits` of the 128 in `addr`.
    #[inline]
    pub fn new(owner: PortId, addr: Addr, bits: u32) -> Self {
        Self { bits: Self::OWNER_BITS + bits, owner: bytemuck::cast(owner), addr }
    }

    /// A range in one of the node's own lists. Each family has a list to itself, so that no short
    /// IPv6 prefix takes in the IPv4 addresses.
    #[inline]
    pub fn in_list(list: u32, addr: Addr, bits: u32) -> Self {
        Self::new(PortId(u64::from(list) << 1 | u64::from(addr.is_v4())), addr, bits)
    }

    /// Whose range it is.
    pub fn owner(&self) -> PortId {
        bytemuck::cast(self.owner)
    }

    /// Its address.
    #[inline]
    pub const fn addr(&self) -> &Addr {
        &self.addr
    }

    /// Its address, and its prefix length out of 128.
    pub const fn prefix(&self) -> (Addr, u32) {
        (self.addr, self.bits.saturating_sub(Self::OWNER_BITS))
    }
}

/// A Kubernetes name, padded with zeros. The API allows 63 bytes.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Name([u8; 64]);

impl Name {
    /// As much of `text` as fits.
    pub fn new(text: &str) -> Self {
        Self(padded(text))
    }

    /// The text, up to the first byte that is not part of it.
    pub fn as_str(&self) -> &str {
        unpadded(&self.0)
    }
}

pub(crate) fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    let text = &text.as_bytes()[..text.floor_char_boundary(N)];
    bytes[..text.len()].copy_from_slice(text);
    bytes
}

pub(crate) fn unpadded(bytes: &[u8]) -> &str {
    let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    text.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

/// What `lbctl` needs to explain a [`PortId`]. The datapath never reads it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PortInfo {
    /// The Service's namespace.
    pub namespace: Name,
    /// The Service's name.
    pub service: Name,
    /// The port's name, which may be empty.
    pub port: Name,
    /// The agent's code for why the Cluster set is what it is.
    pub scope: u8,
    /// The agent's code for what the Service asks for.
    pub preference: u8,
    /// The agent's codes for what steering has done, and then zeros.
    pub spare: [u8; 6],
}

/// What a health check node port says, kept for an agent that starts while the API is down. The
/// datapath never reads it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct HealthCheck {
    /// The Service's namespace.
    pub namespace: Name,
    /// The Service's name.
    pub service: Name,
    /// Its ready endpoints on this node in IPv4 and in IPv6, or -1 for a family that it lacks.
    pub local_endpoints: [i32; 2],
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_outside_clients_are_held_to_the_external_local_policy() {
        let (internal, external) = (FrontendKind::CLUSTER_IP, FrontendKind::NODE_PORT);
        for (kind, client, expected) in [
            (internal, Client::Inside, Membership::LOCAL),
            (internal, Client::Outside, Membership::LOCAL),
            (external, Client::Inside, Membership::CLUSTER),
            (external, Client::Outside, Membership::LOCAL),
        ] {
            let mut frontend = Frontend { kind, ..Frontend::default() };
            assert_eq!(frontend.policy(client), Membership::CLUSTER);
            frontend.flags = FrontendFlags::LOCAL;
            assert_eq!(frontend.policy(client), expected, "{} {client:?}", kind.name());
        }
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        assert_eq!(Name::new("web").as_str(), "web");
        assert_eq!(Name::new(&format!("x{}", "é".repeat(40))).as_str().len(), 63);
    }
}
