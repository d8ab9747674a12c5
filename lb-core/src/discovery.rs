//! The ranges that each zone's Nodes and pods have, in so few that every agent can be told them all.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;

use crate::{model::Node, zone_config::NO_ZONE};

/// What the Nodes of one zone have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Found {
    /// How many there are.
    pub nodes: usize,
    /// The regions that they name.
    pub regions: BTreeSet<String>,
    /// Their addresses, and their pods'.
    pub ranges: Vec<IpNet>,
}

/// A subnet is seldom smaller, and lies in one zone. In IPv6, AWS gives each node such a prefix.
const fn widest_block(address: IpAddr) -> u8 {
    if address.is_ipv4() { 24 } else { 80 }
}

/// What the zones have. `pods` are the running pods' addresses, each with its node.
pub fn discover<'a>(
    nodes: impl Iterator<Item = (&'a str, &'a Node)>,
    pods: impl Iterator<Item = (&'a str, IpAddr)>,
) -> BTreeMap<String, Found> {
    let zone = |node: &'a Node| node.zone.as_deref().unwrap_or(NO_ZONE);
    let nodes: HashMap<_, _> = nodes.collect();
    let pods: BTreeMap<_, _> =
        pods.filter_map(|(node, it)| Some((it, *nodes.get(node)?))).collect();
    // Calico, for one, gives pods addresses without regard to their Nodes' ranges.
    let is_obeyed = |range: &IpNet, node: &'a Node| {
        pods.range(range.network()..=range.broadcast()).all(|(_, it)| zone(it) == zone(node))
    };
    let (mut found, mut exact) = (BTreeMap::<_, Found>::new(), BTreeMap::new());
    for node in nodes.values() {
        let found = found.entry(zone(node).to_owned()).or_default();
        found.nodes += 1;
        found.regions.extend(node.region.as_deref().map(Into::into));
        let own = node.all_addresses.iter().map(|it| IpNet::from(*it));
        let of_pods = node.pod_cidrs.iter().copied().filter(|it| is_obeyed(it, node));
        exact.extend(own.chain(of_pods).map(|it| (it, zone(node))));
    }

    // Each stretch of addresses that are known to be in one zone, by its first one.
    let mut known: BTreeMap<_, _> = pods.iter().map(|(it, node)| (*it, zone(node))).collect();
    known.extend(exact.iter().map(|(range, zone)| (range.network(), *zone)));
    let mut blocks = BTreeMap::new();
    for (address, node) in &pods {
        let is_covered =
            blocks.last_key_value().is_some_and(|(it, _): (&IpNet, _)| it.contains(address));
        if is_covered || crate::peers::is_within((*address).into(), &exact) {
            continue;
        }
        let is_pure = |block: &IpNet| {
            known.range(block.network()..=block.broadcast()).all(|(_, it)| *it == zone(node))
        };
        let widths = (widest_block(*address)..).map_while(|it| IpNet::new(*address, it).ok());
        blocks.extend(widths.map(|it| it.trunc()).find(is_pure).map(|it| (it, zone(node))));
    }
    for (range, zone) in exact.into_iter().chain(blocks) {
        found.entry(zone.into()).or_default().ranges.push(range);
    }
    for Found { ranges, .. } in found.values_mut() {
        *ranges = IpNet::aggregate(ranges);
    }
    found
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn node(zone: &str, address: IpAddr, pod_cidr: Option<IpNet>) -> Node {
        let (all_addresses, pod_cidrs) = (vec![address], pod_cidr.into_iter().collect());
        Node { zone: Some(zone.into()), all_addresses, pod_cidrs, ..Node::default() }
    }

    #[test]
    fn the_pods_of_zonal_subnets_come_to_one_range_for_each() {
        let nodes =
            [("a", 0), ("b", 16)].map(|(it, at)| (it, node(it, [10, 0, at, 5].into(), None)));
        let pods = (0..32).flat_map(|third| {
            (9..99).map(move |it| (if third < 16 { "a" } else { "b" }, [10, 0, third, it].into()))
        });
        let found = discover(nodes.iter().map(|(name, it)| (*name, it)), pods);
        let ranges: Vec<_> =
            found.values().flat_map(|it| &it.ranges).map(ToString::to_string).collect();
        assert_eq!(ranges, ["10.0.0.0/20", "10.0.16.0/20"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn each_address_is_in_its_own_zone_alone(
            pods in prop::collection::btree_map((0..5_u8, 10..=255_u8), 0..3_usize, 0..30),
            has_cidrs: bool,
        ) {
            const NAMES: [&str; 3] = ["a", "b", "c"];
            let nodes = [0, 1, 2_u8].map(|at| {
                let cidr = IpNet::new([10, 0, at, 0].into(), 24).ok().filter(|_| has_cidrs);
                node(NAMES[usize::from(at)], [10, 0, 4, at].into(), cidr)
            });
            let pods = pods.iter().map(|((c, d), at)| (NAMES[*at], IpAddr::from([10, 0, *c, *d])));
            let found = discover(NAMES.into_iter().zip(&nodes), pods.clone());
            let own = NAMES.into_iter().zip(nodes.iter().map(|it| it.all_addresses[0]));
            for (zone, address) in pods.chain(own) {
                let has_it = found.iter().filter(|it| it.1.ranges.iter().any(|it| it.contains(&address)));
                prop_assert_eq!(has_it.map(|it| &**it.0).collect::<Vec<_>>(), [zone]);
            }
        }
    }
}
