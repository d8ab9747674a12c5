//! The addresses that MASQUERADE would give a packet, worked out for the programs to look up. Pure.
//!
//! For IPv4 it takes the outgoing device's first address whose subnet holds the next hop, else the
//! device's first, and pays no heed to a route's `src`. For IPv6 it takes the address most like the
//! destination (RFC 6724): the device's own if it has any, else one of the node's.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
};

use ipnet::IpNet;
use lb_common::{Addr, Device, DeviceFlags, RangeKey};
use lb_core::model::Family;

use super::{
    addresses::in_list,
    links::{Address, Link, Links},
};

/// Of more IPv6 addresses, the rest are never chosen. A node that ran IPVS has thousands.
const MOST_V6: usize = 32;
/// The length of the prefix of unique local addresses, which prefer each other.
const LOCAL_PREFIX: u8 = 7;

fn own(link: &Link, family: Family) -> impl Iterator<Item = Address> {
    link.addresses.iter().copied().filter(move |it| it.is_source && Family::of(it.ip) == family)
}

pub(crate) struct Sources<'a> {
    links: &'a Links,
    primary: &'a [IpAddr],
    /// The IPv6 addresses that a device without any chooses among.
    borrowed_v6: Vec<Address>,
}

impl<'a> Sources<'a> {
    pub(crate) fn new(links: &'a Links, primary: &'a [IpAddr]) -> Self {
        let mut seen = BTreeSet::new();
        let all = links.values().flat_map(|link| own(link, Family::V6));
        let mut borrowed_v6: Vec<_> = all.filter(|it| seen.insert(it.ip)).collect();
        // Among equals the kernel takes its oldest device's, which is as a rule the Node's.
        borrowed_v6.sort_by_key(|it| !primary.contains(&it.ip));
        borrowed_v6.truncate(MOST_V6);
        Self { links, primary, borrowed_v6 }
    }

    /// The fields of a device that routes know as `link`.
    pub(crate) fn device(&self, index: u32, link: &Link) -> Device {
        let first = |family| own(link, family).next().map(|it| it.ip);
        let last_resort = |family: Family| {
            let any = || self.links.values().find_map(|it| own(it, family).next()).map(|it| it.ip);
            family.among(self.primary).next().or_else(any)
        };
        let v4 = first(Family::V4).or(link.borrowed_v4).or_else(|| last_resort(Family::V4));
        let v6 = first(Family::V6).or_else(|| last_resort(Family::V6));
        let mut flags = DeviceFlags::empty();
        let has_choice = Family::ALL.into_iter().any(|family| own(link, family).nth(1).is_some());
        flags.set(DeviceFlags::SEVERAL_SOURCES, has_choice);
        flags.set(
            DeviceFlags::BORROWS_V6,
            first(Family::V6).is_none() && !self.borrowed_v6.is_empty(),
        );
        let [snat_v4, snat_v6] = [v4, v6].map(|ip| ip.map_or_else(Addr::default, Addr::from));
        Device { snat_v4, snat_v6, flags, routed_as: index, ..Device::default() }
    }

    /// The table for these devices.
    pub(crate) fn table(&self, devices: impl Iterator<Item = Device>) -> BTreeMap<RangeKey, Addr> {
        let mut lists = BTreeSet::new();
        for device in devices {
            lists.extend(
                device.flags.contains(DeviceFlags::SEVERAL_SOURCES).then_some(device.routed_as),
            );
            lists.extend(
                device.flags.contains(DeviceFlags::BORROWS_V6).then_some(Device::BORROWED_SOURCES),
            );
        }
        let entries = lists.into_iter().flat_map(|list| {
            let choices = match self.links.get(&list) {
                Some(link) => {
                    let v6: Vec<_> = own(link, Family::V6).take(MOST_V6).collect();
                    [by_subnet(own(link, Family::V4)), by_likeness(&v6)].concat()
                }
                None => by_likeness(&self.borrowed_v6),
            };
            choices.into_iter().map(move |(range, ip)| (in_list(list, range), ip.into()))
        });
        entries.collect()
    }
}

/// A trie finds the longest prefix, so a subnet within an earlier one is left out.
fn by_subnet(addresses: impl Iterator<Item = Address>) -> Vec<(IpNet, IpAddr)> {
    let (mut earlier, mut choices) = (BTreeSet::new(), Vec::new());
    for Address { ip, subnet, .. } in addresses {
        let mut wider = std::iter::successors(Some(subnet.trunc()), IpNet::supernet);
        if !wider.any(|it| earlier.contains(&it)) {
            earlier.insert(subnet.trunc());
            choices.push((subnet, ip));
        }
    }
    choices
}

fn bits(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

fn in_common(a: IpAddr, b: IpAddr) -> u8 {
    (bits(a).to_bits() ^ bits(b).to_bits()).leading_zeros().try_into().unwrap_or(u8::MAX)
}

/// The first of the best sources for all of a range.
fn most_like(addresses: &[Address], to: IpNet) -> Option<IpAddr> {
    let is_local = to.prefix_len() >= LOCAL_PREFIX && bits(to.addr()).is_unique_local();
    let score = |it: &&Address| {
        let len = in_common(it.ip, to.addr()).min(to.prefix_len()).min(it.subnet.prefix_len());
        (bits(it.ip).is_unique_local() == is_local, len)
    };
    addresses.iter().rev().max_by_key(score).map(|it| it.ip)
}

/// The choice can change only where two addresses part, or where one's prefix ends.
fn by_likeness(addresses: &[Address]) -> Vec<(IpNet, IpAddr)> {
    let ranges = addresses.iter().flat_map(|one| {
        let turns =
            addresses.iter().flat_map(|it| [in_common(one.ip, it.ip), it.subnet.prefix_len()]);
        let lengths = turns.map(|len| len.saturating_add(1)).chain(0..=LOCAL_PREFIX);
        lengths.filter_map(|len| IpNet::new(one.ip, len).ok()).map(|range| range.trunc())
    });
    let ranges: BTreeSet<_> = ranges.collect();
    ranges.into_iter().filter_map(|range| Some((range, most_like(addresses, range)?))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn address(subnet: IpNet) -> Address {
        Address { ip: subnet.addr(), subnet, is_source: true }
    }

    fn look_up(choices: &[(IpNet, IpAddr)], to: IpAddr) -> Option<IpAddr> {
        let matching = choices.iter().filter(|(range, _)| range.contains(&to));
        matching.max_by_key(|(range, _)| range.prefix_len()).map(|(_, ip)| *ip)
    }

    #[test]
    fn the_first_subnet_that_holds_the_next_hop_wins_and_not_the_longest() {
        let all = ["10.1.0.1/16", "10.1.2.1/24", "10.9.2.1/24", "10.9.0.1/16"];
        let choices = by_subnet(all.iter().map(|it| address(it.parse().unwrap())));
        for (hop, source) in
            [("10.1.2.9", "10.1.0.1"), ("10.9.2.9", "10.9.2.1"), ("10.9.3.9", "10.9.0.1")]
        {
            assert_eq!(look_up(&choices, hop.parse().unwrap()), source.parse().ok(), "{hop}");
        }
    }

    /// Addresses that often share long prefixes.
    fn near() -> impl Strategy<Value = IpAddr> {
        let first = prop::sample::select(vec![0x2001, 0x2600, 0xfd00, 0xfd01]);
        (first, 0..4_u16, 0..4_u16)
            .prop_map(|(a, b, c)| Ipv6Addr::new(a, 0, 0, b, 0, 0, 0, c).into())
    }

    proptest! {
        #[test]
        fn the_trie_chooses_as_a_look_at_every_address_would(
            own in prop::collection::vec((near(), prop::sample::select(vec![48, 63, 64, 128])), 1..6),
            to in near(),
        ) {
            let own: Vec<_> = own.into_iter().map(|(ip, len)| address(IpNet::new(ip, len).unwrap())).collect();
            prop_assert_eq!(look_up(&by_likeness(&own), to), most_like(&own, to.into()));
        }
    }
}
