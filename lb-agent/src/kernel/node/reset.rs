//! Sends a TCP reset as if another host had. It crosses conntrack and the egress hook like any packet
//! of its connection.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use etherparse::PacketBuilder;
use socket2::{Domain, Protocol, Socket, Type};

const TTL: u8 = 64;

pub(crate) fn send(from: SocketAddr, to: SocketAddr, sequence: u32) -> Result<()> {
    let socket =
        Socket::new(Domain::for_address(to), Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)));
    let socket = socket.context("cannot open a raw socket, which takes the capability NET_RAW")?;
    let header = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => socket
            .set_ip_transparent_v4(true)
            .map(|()| PacketBuilder::ipv4(from.octets(), to.octets(), TTL))?,
        (IpAddr::V6(from), IpAddr::V6(to)) => socket
            .set_freebind_v6(true)
            .map(|()| PacketBuilder::ipv6(from.octets(), to.octets(), TTL))?,
        _ => bail!("{from} and {to} are of different families"),
    };
    let mut packet = Vec::new();
    header.tcp(from.port(), to.port(), sequence, 0).rst().write(&mut packet, &[])?;
    // Routing rules may go by the source.
    socket.bind(&SocketAddr::new(from.ip(), 0).into())?;
    socket
        .send_to(&packet, &SocketAddr::new(to.ip(), 0).into())
        .map(drop)
        .with_context(|| format!("cannot send a reset to {to}"))
}
