//! A bounded number of first packets, each of another flow.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use socket2::{Domain, Protocol, SockAddr, Socket, Type};

use crate::{
    host::{Family, Host},
    packet::{Body, ETHERNET, Packet, flags},
    traffic::Transport,
};

/// Each source sends from so many ports.
const PORTS: usize = 60_000;
/// The last byte of the first source address. No test host has that or a later one.
const FIRST_SOURCE: u8 = 200;

/// IPv4 packets, ready to send.
pub struct Flood {
    socket: Socket,
    to: SockAddr,
    packets: Vec<Vec<u8>>,
}

impl Flood {
    /// They come from addresses beside the host's own, which nobody has, so no answer is heard.
    pub fn new(from: &Host, transport: Transport, to: SocketAddr, count: usize) -> Result<Self> {
        let socket =
            from.enter(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(255)))?))?;
        let [a, b, c, _] = from.ips.of(Family::V4).to_string().parse::<Ipv4Addr>()?.octets();
        let body =
            if transport == Transport::Tcp { Body::Tcp(flags::SYN, 1, 0) } else { Body::Udp };
        let packet = |number: usize| {
            let source = [a, b, c, FIRST_SOURCE + u8::try_from(number / PORTS)?];
            let source = SocketAddr::from((source, 2000 + u16::try_from(number % PORTS)?));
            Ok(Packet::new(source, to, body).bytes()?.split_off(ETHERNET))
        };
        let packets = (0..count).map(packet).collect::<Result<_>>()?;
        Ok(Self { socket, to: SocketAddr::new(to.ip(), 0).into(), packets })
    }

    /// Sends them all.
    pub fn send(&self) -> Result<()> {
        self.packets
            .iter()
            .try_for_each(|packet| self.socket.send_to(packet, &self.to).map(drop))?;
        Ok(())
    }
}

/// Keeps the calling thread on one of the CPUs that it may use, counting round them. A veth hands a
/// packet on within its sender's call, so the hooks run there too.
pub fn stay_on_cpu(number: usize) -> Result<()> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let cpus: Vec<_> =
        (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect();
    let mut one = CpuSet::new();
    one.set(cpus[number % cpus.len()])?;
    Ok(sched_setaffinity(Pid::from_raw(0), &one)?)
}
