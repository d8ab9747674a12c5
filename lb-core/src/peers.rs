//! Where the addresses are that a node exchanges traffic with, and what they are called.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use crc::{CRC_32_ISCSI, Crc};
use ipnet::IpNet;
use lb_common::PeerId;
use serde::{Deserialize, Serialize};

use crate::zone_config::{NO_ZONE, ZoneConfig};

/// What stands in the place of the internet's zone.
pub const INTERNET_ZONE: &str = "internet";
/// What stands in the place of a zone that is not known.
pub const UNKNOWN_ZONE: &str = "unknown";
/// The name of all public addresses.
pub const INTERNET: &str = "(internet)";
/// The name of all other addresses that have none of their own.
pub const NO_SERVICE: &str = "(no Service)";

/// Each becomes a label of a metric.
pub(crate) const MOST_PEERS: usize = 400;
const EVERYWHERE: [&str; 2] = ["0.0.0.0/0", "::/0"];
const PRIVATE: [&str; 7] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "240.0.0.0/4",
    "fc00::/7",
];
/// Unspecified, link-local, multicast and broadcast addresses, whose traffic no router passes on.
const ON_LINK: [&str; 7] = [
    "0.0.0.0/8",
    "169.254.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::/128",
    "fe80::/10",
    "ff00::/8",
];

/// Who has an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// A node or a pod, or whoever could be one. Its own agent counts the connections that it opens.
    Cluster,
    /// Another machine on a private network.
    Outside,
    /// Anybody else.
    Internet,
}

/// The addresses that have one zone and one name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Peer {
    /// Who has them.
    pub side: Side,
    /// Their zone. For the internet, that of the NAT gateway which leads there.
    pub zone: Option<String>,
    /// The name of their range, or the range itself if it was given without one.
    pub name: Option<String>,
}

impl Peer {
    const fn unplaced(side: Side) -> Self {
        Self { side, zone: None, name: None }
    }

    /// Its id. With `by_pod`, every connection also counts for the pod that it reaches.
    pub fn id(&self, by_pod: bool) -> PeerId {
        static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
        let [zone, name] = [&self.zone, &self.name].map(|it| it.as_deref().unwrap_or_default());
        let hash = CRC.checksum(format!("{} {zone} {name}", self.side as u8).as_bytes());
        let flags = match self.side {
            _ if by_pod => PeerId::INBOUND | PeerId::BY_POD,
            Side::Cluster => 0,
            Side::Outside | Side::Internet => PeerId::INBOUND,
        };
        PeerId((hash >> 2).max(1) | flags)
    }

    /// What it is shown as, where it is the one that is reached.
    pub fn title(&self) -> &str {
        let unnamed = if self.side == Side::Internet { INTERNET } else { NO_SERVICE };
        self.name.as_deref().unwrap_or(unnamed)
    }

    /// The zone that traffic with a node in `own` goes to or comes from. Only connections that the
    /// node opens pass a NAT gateway.
    pub fn zone_from(&self, own: Option<&str>, is_inbound: bool) -> Option<&str> {
        let zone = self.zone.as_deref();
        let has_detour = zone.is_some() && zone != own && !is_inbound;
        if self.side == Side::Internet && !has_detour { Some(INTERNET_ZONE) } else { zone }
    }
}

/// All that tells a node where addresses are.
#[derive(Clone, Copy, Debug)]
pub struct Knowledge<'a> {
    /// What operators have said, and what `zone discover` once found.
    pub zones: &'a ZoneConfig,
    /// What the Nodes and their pods have now.
    pub discovered: &'a ZoneConfig,
    /// The range of all pods.
    pub cluster_cidr: &'a [IpNet],
    /// The node's zone.
    pub zone: Option<&'a str>,
    /// The node's addresses.
    pub addresses: &'a [IpAddr],
}

/// A peer for each range. The narrowest range that has an address decides, and one without a peer is not counted.
pub type PeerTable = BTreeMap<IpNet, Option<Peer>>;

fn ranges(texts: &[&str]) -> impl Iterator<Item = IpNet> {
    texts.iter().filter_map(|it| it.parse().ok())
}

/// The peer of an address.
pub(crate) fn peer_of(table: &PeerTable, address: IpAddr) -> Option<&Peer> {
    std::iter::successors(Some(address.into()), IpNet::supernet)
        .find_map(|it| table.get(&it))?
        .as_ref()
}

/// Whether a range is one of `all`, or lies within one.
pub(crate) fn is_within<V>(range: IpNet, all: &BTreeMap<IpNet, V>) -> bool {
    std::iter::successors(Some(range), IpNet::supernet).any(|it| all.contains_key(&it))
}

impl<'a> Knowledge<'a> {
    /// The zone of each range of the Nodes and their pods. What was found once gives way to what is so now.
    fn members(&self) -> BTreeMap<IpNet, Option<&'a str>> {
        let of = |config: &'a ZoneConfig| {
            config.zones().iter().flat_map(|(name, zone)| {
                zone.node_ranges.iter().map(|it| (*it, Some(&**name).filter(|it| *it != NO_ZONE)))
            })
        };
        let current: BTreeMap<_, _> = of(self.discovered).collect();
        if current.is_empty() { of(self.zones).collect() } else { current }
    }

    /// The zone of each address.
    pub fn table(&self) -> PeerTable {
        let (members, mut table) = (self.members(), PeerTable::new());
        // A connection must not count on both of its nodes.
        let private = if members.is_empty() { Side::Cluster } else { Side::Outside };
        let gateway = self.zone.and_then(|it| self.zones.zones().get(it)?.nat_gateway.as_deref());
        for all in ranges(&EVERYWHERE) {
            let is_public = |it| all.contains(it) && !ranges(&PRIVATE).any(|own| own.contains(it));
            let peer = if members.is_empty() && self.addresses.iter().any(is_public) {
                Peer::unplaced(Side::Cluster)
            } else {
                Peer { zone: gateway.map(Into::into), ..Peer::unplaced(Side::Internet) }
            };
            table.insert(all, Some(peer));
        }
        table.extend(ranges(&PRIVATE).map(|it| (it, Some(Peer::unplaced(private)))));
        table.extend(ranges(&ON_LINK).map(|it| (it, None)));

        let pods = self.cluster_cidr.iter().map(|it| (*it, None));
        let members: BTreeMap<_, _> = pods.chain(members).collect();
        let mut known = BTreeSet::new();
        let mut add = |range, peer: Peer| {
            let has_room = known.len() < MOST_PEERS || known.contains(&peer);
            let peer = if has_room { peer } else { Peer::unplaced(peer.side) };
            known.insert(peer.clone());
            table.insert(range, Some(peer));
        };
        for (range, zone) in &members {
            let zone = zone.or_else(|| self.zones.zone_of_range(*range).map(|it| &**it));
            add(*range, Peer { zone: zone.map(Into::into), ..Peer::unplaced(Side::Cluster) });
        }
        for (zone, it) in self.zones.zones().iter().rev() {
            for (range, name) in &it.given_ranges {
                let (side, name) = match name {
                    Some(name) => (Side::Outside, Some(name.to_string())),
                    None if private == Side::Cluster || is_within(*range, &members) => {
                        (Side::Cluster, None)
                    }
                    None => (Side::Outside, Some(range.to_string())),
                };
                add(*range, Peer { side, zone: Some(zone.to_string()), name });
            }
        }
        table
    }

    /// The region of each zone that has one.
    pub fn regions(&self) -> BTreeMap<String, String> {
        let zones = self.discovered.zones().iter().chain(self.zones.zones());
        let regions =
            zones.filter_map(|(name, it)| Some((name.to_string(), it.region.as_deref()?.into())));
        regions.take(MOST_PEERS).collect()
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::zone_config::{EMPTY, Zone};

    fn config(zones: impl IntoIterator<Item = (&'static str, Zone)>) -> ZoneConfig {
        let zones = zones.into_iter().map(|(name, zone)| (name.into(), zone));
        ZoneConfig::new(zones.collect(), Timestamp::UNIX_EPOCH)
    }

    fn nodes(texts: &[&str]) -> Zone {
        Zone { node_ranges: ranges(texts).collect(), ..Zone::default() }
    }

    fn shown(knowledge: &Knowledge<'_>, address: &str) -> String {
        let (table, address) = (knowledge.table(), address.parse::<IpAddr>().unwrap());
        let Some(peer) = peer_of(&table, address) else {
            return "not counted".into();
        };
        let zone = peer.zone_from(knowledge.zone, false).unwrap_or(UNKNOWN_ZONE);
        format!("{:?} {} {zone}", peer.side, peer.title())
    }

    const NOTHING: Knowledge<'_> = Knowledge {
        zones: &EMPTY,
        discovered: &EMPTY,
        cluster_cidr: &[],
        zone: Some("b"),
        addresses: &[],
    };

    #[test]
    fn until_the_nodes_are_known_any_address_like_this_nodes_may_be_one() {
        assert_eq!(shown(&NOTHING, "10.1.2.3"), "Cluster (no Service) unknown");
        assert_eq!(shown(&NOTHING, "2001:db8::1"), "Internet (internet) internet");
        let public = Knowledge { addresses: &["2001:db8::2".parse().unwrap()], ..NOTHING };
        assert_eq!(shown(&public, "2001:db8::1"), "Cluster (no Service) unknown");
        assert_eq!(shown(&public, "203.0.113.1"), "Internet (internet) internet");
        assert_eq!(shown(&public, "169.254.169.254"), "not counted");
    }

    #[test]
    fn an_address_goes_by_its_narrowest_range_and_by_the_latest_discovery() {
        let given = [("10.0.0.0/16", None), ("10.0.1.9/32", Some("db")), ("10.0.2.0/25", None)];
        let given_ranges =
            given.map(|(it, name)| (it.parse().unwrap(), name.map(Into::into))).into();
        let zones = &config([
            ("a", Zone { given_ranges, ..nodes(&["10.0.2.128/25", "10.7.0.1/32"]) }),
            ("b", Zone { nat_gateway: Some("a".into()), ..Zone::default() }),
        ]);
        let discovered = &config([
            ("c", nodes(&["10.0.1.0/24", "10.0.2.0/24"])),
            (NO_ZONE, nodes(&["10.8.0.1/32", "10.0.9.1/32"])),
        ]);
        let knowledge = Knowledge { zones, discovered, ..NOTHING };
        for (address, expected) in [
            ("10.0.1.8", "Cluster (no Service) c"),
            ("10.0.1.9", "Outside db a"),
            ("10.0.2.1", "Cluster (no Service) a"),
            ("10.0.2.200", "Cluster (no Service) c"),
            ("10.0.3.1", "Outside 10.0.0.0/16 a"),
            ("10.0.9.1", "Cluster (no Service) a"),
            ("10.7.0.1", "Outside (no Service) unknown"),
            ("10.8.0.1", "Cluster (no Service) unknown"),
            ("203.0.113.1", "Internet (internet) a"),
        ] {
            assert_eq!(shown(&knowledge, address), expected, "{address}");
        }
    }
}
