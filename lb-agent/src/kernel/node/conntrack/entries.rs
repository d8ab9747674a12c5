//! Conntrack's entries, over netlink.

use std::net::IpAddr;

use anyhow::{Context, Result};
use lb_common::{Endpoint, Port, Protocol};
use netlink_packet_core::NLA_F_NESTED;
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::kernel::netlink::{Netlink, Raw, attribute, errno};

const UPDATE: u16 = 1 << 8;
const GET: u16 = 1 << 8 | 1;

const ORIGINAL: u16 = 1 | NLA_F_NESTED;
const REPLY: u16 = 2 | NLA_F_NESTED;
const STATUS: u16 = 3;
const TIMEOUT: u16 = 7;
const FILTER: u16 = 0x19 | NLA_F_NESTED;
const STATUS_MASK: u16 = 26;
const ADDRESSES: u16 = 1 | NLA_F_NESTED;
const TRANSPORT: u16 = 2 | NLA_F_NESTED;

const IS_ASSURED: u32 = 1 << 2;
const HAS_DNAT: u32 = 1 << 5;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;

const INET: u8 = 2;
const INET6: u8 = 10;

/// One direction of an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Direction {
    pub from: Endpoint,
    pub to: Endpoint,
}

/// A flow whose destination netfilter translates.
pub struct Translated {
    pub original: Direction,
    pub backend: Endpoint,
    /// It has lasted for more than one exchange.
    pub is_stream: bool,
}

pub struct Conntrack(Netlink);

impl Conntrack {
    pub fn open() -> Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self)
    }

    /// Returns false if there is no such entry.
    fn ask(&self, kind: u16, protocol: Protocol, original: Direction, more: &[u8]) -> Result<bool> {
        let Direction { from, to } = original;
        let (family, addresses) = match (from.addr.into(), to.addr.into()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                (INET, [attribute(1, &from.octets()), attribute(2, &to.octets())])
            }
            _ => (
                INET6,
                [(3, from), (4, to)]
                    .map(|(kind, it)| attribute(kind, bytemuck::bytes_of(&it.addr))),
            ),
        };
        let port = |kind, port| attribute(kind, bytemuck::bytes_of(port));
        let transport = [attribute(1, &[protocol.0]), port(2, &from.port), port(3, &to.port)];
        let tuple =
            [attribute(ADDRESSES, &addresses.concat()), attribute(TRANSPORT, &transport.concat())];
        let attributes = [&attribute(ORIGINAL, &tuple.concat())[..], more].concat();
        match self.0.request(Raw::<4> { kind, header: [family, 0, 0, 0], attributes }) {
            Err(error) if errno(&error) == Some(libc::ENOENT) => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub fn has(&self, protocol: Protocol, original: Direction) -> Result<bool> {
        self.ask(GET, protocol, original, &[])
    }

    /// Gives an entry this long to live, if there is one.
    pub fn extend(&self, protocol: Protocol, original: Direction, seconds: u32) -> Result<()> {
        self.ask(UPDATE, protocol, original, &attribute(TIMEOUT, &seconds.to_be_bytes())).map(drop)
    }

    /// The kernel does the choosing, as the whole table may run to a million entries.
    pub fn translated(&self, protocol: Protocol) -> Result<Vec<Translated>> {
        let attributes = [
            attribute(STATUS, &HAS_DNAT.to_be_bytes()),
            attribute(STATUS_MASK, &HAS_DNAT.to_be_bytes()),
            attribute(ORIGINAL, &attribute(TRANSPORT, &attribute(1, &[protocol.0]))),
            attribute(FILTER, &attribute(1, &FILTER_BY_PROTOCOL.to_ne_bytes())),
        ]
        .concat();
        let mut all = Vec::new();
        for family in [INET, INET6] {
            let request =
                Raw { kind: GET, header: [family, 0, 0, 0], attributes: attributes.clone() };
            let entries = self.0.dump(&request).context("cannot list conntrack's entries")?;
            all.extend(entries.iter().filter_map(translated));
        }
        Ok(all)
    }
}

fn translated(entry: &Raw) -> Option<Translated> {
    let entry = entry.attributes();
    // In each pair of attributes, the source comes first and then the destination.
    let endpoint = |tuple, end: u16| {
        let ip = [1, 3].into_iter().find_map(|pair| entry.ip(&[tuple, ADDRESSES, pair + end]))?;
        let port = u16::from_be_bytes(entry.array(&[tuple, TRANSPORT, 2 + end])?);
        Some(Endpoint::new(ip.into(), Port::new(port)))
    };
    Some(Translated {
        original: Direction { from: endpoint(ORIGINAL, 0)?, to: endpoint(ORIGINAL, 1)? },
        backend: endpoint(REPLY, 0)?,
        is_stream: entry.big_endian(&[STATUS])? & IS_ASSURED != 0,
    })
}
