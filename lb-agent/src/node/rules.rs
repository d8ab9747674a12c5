//! Finds kube-proxy's rules in the kernel, without the tools that wrote them.

use std::{fs, os::fd::AsRawFd};

use anyhow::Result;
use netlink_sys::protocols::NETLINK_NETFILTER;
use socket2::{Domain, Socket, Type};

use crate::netlink::{Netlink, Raw};

const GET_CHAINS: u16 = 10 << 8 | 4;
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const SERVICES_CHAIN: &[u8] = b"KUBE-SERVICES\0";

/// The places that hold some.
pub fn of_kube_proxy() -> Result<Vec<&'static str>> {
    let request = Raw { kind: GET_CHAINS, header: [0; 4], attributes: Vec::new() };
    // A kernel without nftables has none there.
    let chains = Netlink::open(NETLINK_NETFILTER).and_then(|it| it.dump(&request));
    let chains = chains.unwrap_or_default();
    let has = |what, name: &[u8]| chains.iter().any(|chain| chain.value(&[what]) == Some(name));
    let places = [
        ("nftables", has(CHAIN_TABLE, b"kube-proxy\0")),
        ("iptables", has(CHAIN_NAME, SERVICES_CHAIN)),
        (
            "iptables-legacy",
            is_in_legacy("ip", Domain::IPV4)? || is_in_legacy("ip6", Domain::IPV6)?,
        ),
        ("IPVS", nix::net::if_::if_nametoindex("kube-ipvs0").is_ok()),
    ];
    Ok(places.into_iter().filter_map(|(place, found)| found.then_some(place)).collect())
}

/// Whether the old `nat` table of a family has kube-proxy's chain.
fn is_in_legacy(family: &str, domain: Domain) -> Result<bool> {
    const GET_INFO: i32 = 64;
    const GET_ENTRIES: i32 = 65;
    // Asking for a table would create it.
    let tables = fs::read_to_string(format!("/proc/net/{family}_tables_names"));
    if !tables.is_ok_and(|names| names.lines().any(|name| name == "nat")) {
        return Ok(false);
    }
    let socket = Socket::new(domain, Type::DGRAM, None)?;
    let level = if domain == Domain::IPV4 { libc::SOL_IP } else { libc::SOL_IPV6 };
    let ask = |option, buffer: &mut [u8]| {
        buffer[..3].copy_from_slice(b"nat");
        let (mut len, to) = (buffer.len().try_into()?, buffer.as_mut_ptr().cast());
        // SAFETY: `to` has room for `len` bytes.
        let status =
            unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, to, &raw mut len) };
        anyhow::Ok(nix::errno::Errno::result(status)?)
    };
    // `ipt_getinfo` ends with the size of the rules. `ipt_get_entries` has it after the name.
    let mut info = [0; 84];
    ask(GET_INFO, &mut info)?;
    let size: [u8; 4] = info[80..].try_into()?;
    let mut rules = vec![0; 40 + u32::from_ne_bytes(size) as usize];
    rules[32..36].copy_from_slice(&size);
    ask(GET_ENTRIES, &mut rules)?;
    Ok(rules.windows(SERVICES_CHAIN.len()).any(|bytes| bytes == SERVICES_CHAIN))
}
