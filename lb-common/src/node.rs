//! What the datapath knows about its node: settings, devices, addresses and the node's sockets.

use bytemuck::{Pod, Zeroable};

use crate::{Addr, Endpoint, Port, Timeouts, code, flags, rotation::shuffled};

flags! {
    /// The switches in [`Settings`].
    SettingsFlags: u32 {
        /// Apply SNAT to all ClusterIP traffic.
        const MASQUERADE_ALL = 1;
        /// There is a way to tell IPv4 pod traffic from outside traffic.
        const DETECTS_V4 = 1 << 1;
        /// The same for IPv6.
        const DETECTS_V6 = 1 << 2;
        /// UDP flows may take the shortcut.
        const SHORTCUT_UDP = 1 << 3;
        /// TCP flows may take the shortcut.
        const SHORTCUT_TCP = 1 << 4;
        /// The Service tables have been filled from complete lists at least once.
        const COMPLETE = 1 << 5;
        /// The Node was fit for load balancers' traffic when it was last seen.
        const ELIGIBLE = 1 << 6;
        /// It had a zone label.
        const HAS_ZONE = 1 << 7;
        /// A SYN that is sent again with no answer gets another backend.
        const FAILOVER = 1 << 8;
        /// No other proxy can have a connection here, so one that has no flow can be reset at once.
        const SOLE_PROXY = 1 << 9;
        /// The frontends have been removed so that the flows can run out, and not their Services.
        const DRAINING = 1 << 10;
        /// Another proxy gets every new connection. The programs count, and let their own flows run out.
        const OBSERVING = 1 << 11;
        /// The shortcut is also for untranslated traffic to endpoints, and for devices without link headers.
        const SHORTCUT_ALL = 1 << 12;
        /// The [`Sieve`](crate::Sieve) is up to date.
        const SIEVED = 1 << 13;
    }
}

/// The one entry of the settings map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Settings {
    /// The node's network namespace. The socket hooks leave every other one alone.
    pub netns_cookie: u64,
    /// Changes whenever a UDP frontend or backend does, which makes UDP flows check theirs.
    pub generation: u32,
    /// The switches.
    pub flags: SettingsFlags,
    /// The node's primary IPv4 address, or zeros.
    pub node_v4: Addr,
    /// The node's primary IPv6 address, or zeros.
    pub node_v6: Addr,
    /// The first port that source translation may use.
    pub snat_first: u16,
    /// How many it may use.
    pub snat_count: u16,
    /// When the tables were last known to match the API, in seconds on the datapath's clock.
    pub fresh_at: u32,
    /// The firewall mark of requests whose source will be translated.
    pub masquerade_mark: u32,
    /// How long silent flows are kept.
    pub timeouts: Timeouts,
    /// Zero.
    pub spare: [u32; 5],
}

impl Settings {
    /// The node's primary address in the family of `other`.
    #[inline]
    pub const fn node_addr(&self, other: &Addr) -> &Addr {
        if other.is_v4() { &self.node_v4 } else { &self.node_v6 }
    }

    /// The node's primary addresses, as far as they are known.
    pub fn primary_addresses(&self) -> impl Iterator<Item = core::net::IpAddr> + use<> {
        [self.node_v4, self.node_v6].into_iter().filter(|it| !it.is_unspecified()).map(Into::into)
    }

    /// Whether dark backends are avoided.
    #[inline]
    pub const fn fails_over(&self) -> bool {
        self.flags.contains(SettingsFlags::FAILOVER)
    }

    /// Whether another proxy gets every new connection.
    #[inline]
    pub const fn is_observing(&self) -> bool {
        self.flags.contains(SettingsFlags::OBSERVING)
    }

    /// The source port at a place in the order that `seed` shuffles the range into.
    #[inline]
    pub fn snat_port(&self, seed: u32, attempt: u32) -> Port {
        let count = u32::from(self.snat_count.max(1));
        #[expect(clippy::cast_possible_truncation, reason = "it is less than a u16")]
        let offset = shuffled(attempt % count, count, seed) as u16;
        Port::new(self.snat_first.wrapping_add(offset))
    }

    /// Whether source translation may use `port`.
    #[inline]
    pub const fn is_snat_port(&self, port: Port) -> bool {
        port.number().wrapping_sub(self.snat_first) < self.snat_count
    }
}

flags! {
    /// What kind of device a [`Device`] is.
    DeviceFlags: u32 {
        /// It leads to a pod on this node, whose flows come out of the pods' budget.
        const POD = 1;
        /// What arrives on it counts as pod traffic, in the modes that go by interface.
        const DETECTED = 1 << 1;
        /// Frames for the node arrive with another device's MAC address: a bridge's, say.
        const SHARED = 1 << 2;
        /// It is a port of a bridge.
        const BRIDGE_PORT = 1 << 3;
        /// A redirect to or from it skips nothing that belongs to someone else.
        const SHORTCUT = 1 << 4;
        /// It is a pod's veth, so a packet can be handed straight to its peer.
        const PEER = 1 << 5;
        /// XDP can transmit on it.
        const XDP = 1 << 6;
        /// It has several addresses in a family, and the table of sources chooses among them.
        const SEVERAL_SOURCES = 1 << 7;
        /// It has no IPv6 address, and the table of sources chooses among the node's.
        const BORROWS_V6 = 1 << 8;
        /// A routing rule goes by firewall marks, which the node may set for its own addresses.
        const MARKED_ROUTES = 1 << 9;
        /// Its packets have no link header.
        const BARE = 1 << 10;
        /// It takes the other end of its tunnel from the route.
        const NEEDS_ROUTE = 1 << 11;
    }
}

/// A network device that the TC programs are attached to, by interface index. Devices inside pods
/// have indexes that clash, so they go by the [`Device::inside_key`] of their `mac_tail`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Device {
    /// The IPv4 source for translated packets that leave here, or zeros if the node has none.
    pub snat_v4: Addr,
    /// The same for IPv6.
    pub snat_v6: Addr,
    /// What kind of device it is.
    pub flags: DeviceFlags,
    /// The id of the network namespace at its other end, or -1.
    pub peer_netns: i32,
    /// The index by which routes know it: its bridge's, if it has one.
    pub routed_as: u32,
    /// The last four bytes of its MAC address, which ipvlan pods share.
    pub mac_tail: u32,
}

impl Device {
    /// In the table of sources, the list for devices that have no address of their own.
    pub const BORROWED_SOURCES: u32 = 0;

    /// The entry for a frame inside a pod whose MAC address has none.
    pub const ANY_INSIDE: u32 = Self::inside_key(0);

    /// A key that no interface index can be.
    #[inline]
    pub const fn inside_key(bits: u32) -> u32 {
        bits | 1 << 31
    }

    /// Whether a key is [`Self::inside_key`]'s.
    pub const fn is_inside_key(key: u32) -> bool {
        key >> 31 != 0
    }
}

flags! {
    /// What one of the node's own addresses is open for.
    AddressFlags: u32 {
        /// NodePorts, for the node's own sockets.
        const NODE_PORTS = 1;
        /// NodePorts, for packets that arrive on a device. Never set for a loopback address.
        const NODE_PORTS_FROM_WIRE = 1 << 1;
    }
}

impl AddressFlags {
    /// In the table of the node's ranges, the list of those that are local as a whole.
    pub const LOCAL_RANGES: u32 = 0;
    /// There too, the list of clients. One whose entry has no flags may not reach NodePorts.
    pub const NODE_PORT_CLIENTS: u32 = 1;
}

/// Kept for a socket of the node that has connected to a frontend, until it is closed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Connection {
    /// What the application named.
    pub frontend: Endpoint,
    /// What the kernel talks to.
    pub backend: Endpoint,
}

code! {
    /// Which way a [`SocketKey`] looks.
    SocketView {
        /// From the frontend that the application named to its backend.
        FORWARD = 0 "forward",
        /// From the backend that the kernel talks to, back to the frontend.
        REVERSE = 1 "reverse",
        /// From no peer to the frontend that the application named last, for another proxy to translate.
        NAMED = 2 "named",
    }
}

/// One peer of one of the node's UDP sockets.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct SocketKey {
    /// The socket's cookie.
    pub cookie: u64,
    /// A frontend or a backend, as `view` says.
    pub peer: Endpoint,
    /// Which of the two `peer` is.
    pub view: SocketView,
    pad: [u8; 3],
}

impl SocketKey {
    /// The key of `peer` on the socket with this cookie.
    #[inline]
    pub const fn new(cookie: u64, peer: Endpoint, view: SocketView) -> Self {
        Self { cookie, peer, view, pad: [0; 3] }
    }
}

/// What a [`SocketKey`]'s peer stands for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct SocketPeer {
    /// When an unconnected socket that has stayed silent picks a backend again.
    pub expires_at: u64,
    /// The backend of a frontend, or the frontend of a backend.
    pub peer: Endpoint,
    /// Zero.
    pub spare: u32,
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn successive_attempts_try_every_snat_port_once() {
        for count in [1, 2, 7, 64, 28_976, 64_000] {
            let settings = Settings { snat_first: 1024, snat_count: count, ..Settings::default() };
            let tried: BTreeSet<_> =
                (0..count.into()).map(|attempt| settings.snat_port(u32::MAX, attempt)).collect();
            assert_eq!(tried.len(), usize::from(count));
            assert!(tried.iter().all(|port| settings.is_snat_port(*port)));
            assert!(!settings.is_snat_port(Port::new(1023)));
            assert!(!settings.is_snat_port(Port::new(1024 + count)));
        }
    }
}
