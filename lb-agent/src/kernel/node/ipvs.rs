//! What kube-proxy's IPVS mode keeps in the kernel.

use std::{
    collections::{BTreeSet, HashSet},
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_NETFILTER;
use procfs::{
    net::{TcpState, UdpState},
    process::Process,
};

use super::links;
use crate::kernel::netlink::{Attributes, Netlink, Raw, attribute, errno, text};

/// It has every Service's addresses, which makes them local.
pub(crate) const DEVICE: &str = "kube-ipvs0";

pub(crate) fn is_there() -> bool {
    nix::net::if_::if_nametoindex(DEVICE).is_ok()
}

/// Visits the columns of each row of one of IPVS's lists. A kernel without IPVS has none.
fn for_each_row(list: &str, mut visit: impl FnMut(&[&str])) -> Result<()> {
    let path = format!("/proc/net/{list}");
    let mut read = || {
        for line in BufReader::new(File::open(&path)?).lines() {
            visit(&line?.split_whitespace().collect::<Vec<_>>());
        }
        io::Result::Ok(())
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot read {path}")),
    }
}

/// Ports and IPv4 addresses are hexadecimal.
fn frontend(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.rsplit_once(':')?;
    let ip = match address.strip_prefix('[') {
        Some(v6) => v6.strip_suffix(']')?.parse().ok()?,
        None => Ipv4Addr::from_bits(u32::from_str_radix(address, 16).ok()?).into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

fn for_each_server(mut visit: impl FnMut(SocketAddr, &str)) -> Result<()> {
    for_each_row("ip_vs", |row| {
        if let ["TCP" | "UDP" | "SCTP", address, scheduler, ..] = row
            && let Some(frontend) = frontend(address)
        {
            visit(frontend, scheduler);
        }
    })
}

pub(crate) fn schedulers() -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for_each_server(|_, scheduler| _ = names.insert(scheduler.into()))?;
    Ok(names)
}

/// How many open TCP or SCTP connections it carries, and how many UDP flows.
pub(crate) fn connections() -> Result<[usize; 2]> {
    let mut counts = [0; 2];
    for_each_row("ip_vs_conn", |row| match row {
        // That is the record of a client with session affinity.
        [_, _, "0000", ..] => {}
        [_, _, _, _, _, _, _, "ESTABLISHED", ..] => counts[0] += 1,
        ["UDP", ..] => counts[1] += 1,
        _ => {}
    })?;
    Ok(counts)
}

/// How many connected sockets have one of the device's addresses, which Linux gives to any socket
/// of the node that connects to that address.
pub(crate) fn sockets() -> Result<usize> {
    let (network, me) = (links::scan()?, Process::myself()?);
    let device = network.links.values().filter(|it| it.name == DEVICE);
    let addresses: HashSet<_> = device.flat_map(|it| &it.addresses).map(|it| it.ip).collect();
    let tcp = me.tcp()?.into_iter().chain(me.tcp6().unwrap_or_default());
    let udp = me.udp()?.into_iter().chain(me.udp6().unwrap_or_default());
    let connected = tcp
        .filter(|it| it.state == TcpState::Established)
        .map(|it| it.local_address)
        .chain(udp.filter(|it| it.state == UdpState::Established).map(|it| it.local_address));
    Ok(connected.filter(|it| addresses.contains(&it.ip().to_canonical())).count())
}

/// kube-proxy lists them in IP sets.
fn node_ports() -> Result<HashSet<u16>> {
    const LIST: u16 = 6 << 8 | 7;
    const VERSION: u8 = 6;
    let (netlink, mut ports) = (Netlink::open(NETLINK_NETFILTER)?, HashSet::new());
    for set in ["NODE-PORT-TCP", "NODE-PORT-UDP", "6-NODE-PORT-TCP", "6-NODE-PORT-UDP"] {
        let request = [attribute(1, &[VERSION]), text(2, &format!("KUBE-{set}"))];
        let messages = match netlink.dump(&Raw::<4>::new(LIST, &request)) {
            Err(error) if matches!(errno(&error), Some(libc::ENOENT | libc::EINVAL)) => continue,
            messages => messages.context("cannot list kube-proxy's IP sets")?,
        };
        let members = messages.iter().flat_map(|it| it.attributes().nested(&[8]).iter());
        ports.extend(
            members.filter_map(|(_, it)| Attributes(it).array(&[4]).map(u16::from_be_bytes)),
        );
    }
    Ok(ports)
}

/// The addresses on which it serves a NodePort.
pub(crate) fn node_port_addresses() -> Result<BTreeSet<IpAddr>> {
    let (ports, mut addresses) = (node_ports()?, BTreeSet::new());
    for_each_server(|it, _| addresses.extend(ports.contains(&it.port()).then_some(it.ip())))?;
    Ok(addresses)
}

/// The algorithm that does a scheduler's job, if that is more than an even spread.
pub(crate) fn algorithm(scheduler: &str) -> Option<lb_common::Algorithm> {
    match scheduler {
        "sh" | "mh" => Some(lb_common::Algorithm::SOURCE_HASH),
        "lc" | "wlc" | "lblc" | "lblcr" | "sed" | "nq" => {
            Some(lb_common::Algorithm::LEAST_CONNECTIONS)
        }
        _ => None,
    }
}
