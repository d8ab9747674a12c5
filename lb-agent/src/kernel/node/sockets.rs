//! The node's own sockets. A connected UDP socket is translated once, in `connect`, so when its
//! backend goes the only way to move it is to abort it and have its owner connect again.

use std::{
    collections::HashSet,
    net::{SocketAddr, UdpSocket},
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result};
use lb_common::{
    Endpoint, FrontendKey, FrontendKind, Protocol, Side, SocketKey, SocketView, Tuple,
};
use log::info;
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, SockDiagDestroy, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, SocketId, StateFlags},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::conntrack::Inherited;
use crate::kernel::{
    datapath::Maps,
    netlink::{Netlink, errno},
};

/// The number by which the socket hooks know this network namespace.
pub(crate) fn netns_cookie() -> Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let socket = UdpSocket::bind("0.0.0.0:0").context("cannot open a socket")?;
    let (mut cookie, mut len) = (0_u64, 8);
    let (fd, to) = (socket.as_fd().as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: `to` has room for `len` bytes.
    let status =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, to, &raw mut len) };
    nix::errno::Errno::result(status).context("cannot identify the network namespace")?;
    Ok(cookie)
}

/// A connected socket of the node.
pub(crate) struct Connected {
    pub protocol: Protocol,
    pub own: Endpoint,
    pub peer: Endpoint,
    family: u8,
    id: SocketId,
}

fn request(family: u8, protocol: Protocol, socket_id: SocketId) -> SockDiagMessage {
    SockDiagMessage::InetRequest(InetRequest {
        family,
        protocol: protocol.0,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::ESTABLISHED,
        socket_id,
    })
}

pub(crate) fn connected(protocol: Protocol) -> Result<Vec<Connected>> {
    let (netlink, mut all) = (Netlink::open(NETLINK_SOCK_DIAG)?, Vec::new());
    for (family, any) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        for reply in netlink
            .dump(&request(family, protocol, any))
            .context("cannot list the node's sockets")?
        {
            let SockDiagMessage::InetResponse(socket) = reply else { continue };
            let id = socket.header.socket_id;
            let peer =
                SocketAddr::new(id.destination_address.to_canonical(), id.destination_port).into();
            let own = SocketAddr::new(id.source_address.to_canonical(), id.source_port).into();
            all.push(Connected { protocol, own, peer, family, id });
        }
    }
    Ok(all)
}

impl Connected {
    pub(crate) const fn tuple(&self) -> Tuple {
        Tuple::new(&self.own, &self.peer, self.protocol, Side::EGRESS)
    }

    /// The frontend that a UDP socket connected to, if its peer is a backend of that.
    pub(crate) fn named(&self, maps: &Maps) -> Result<Option<Endpoint>> {
        // An earlier release has noted its connected sockets only among all the others.
        let key =
            SocketKey::new(u64::from_le_bytes(self.id.cookie), self.peer, SocketView::REVERSE);
        Ok(match maps.udp_connections()?.get(&key.cookie)?.filter(|it| it.backend == key.peer) {
            None => maps.udp_sockets.get(&key)?.map(|it| it.peer),
            connection => connection.map(|it| it.frontend),
        })
    }

    /// Its owner gets an error, and a TCP peer a reset.
    pub(crate) fn abort(&self) -> Result<()> {
        match Netlink::open(NETLINK_SOCK_DIAG)?.request(SockDiagDestroy::new(request(
            self.family,
            self.protocol,
            self.id.clone(),
        ))) {
            Err(error) if !matches!(errno(&error), Some(libc::ENOENT | libc::ESTALE)) => {
                Err(error.context("cannot abort a socket (is CONFIG_INET_DIAG_DESTROY set?)"))
            }
            _ => Ok(()),
        }
    }
}

/// Aborts the connected UDP sockets whose backend has gone, and those that are connected straight
/// to one of the frontends just `written`, which now has backends for them, unless
/// kube-proxy is serving them.
pub(crate) fn abort_stale(
    maps: &Maps,
    written: &HashSet<FrontendKey>,
    inherited: &Inherited,
) -> Result<()> {
    for socket in connected(Protocol::UDP)? {
        if !inherited.has(socket.own, socket.peer)
            && is_stale(maps, socket.named(maps)?, socket.peer, written)?
        {
            info!(
                "aborting a UDP socket of the node that is connected to {}, so that it moves",
                SocketAddr::from(socket.peer)
            );
            socket.abort()?;
        }
    }
    Ok(())
}

/// `named` is the frontend that the socket connected to, if `peer` is a backend of that.
fn is_stale(
    maps: &Maps,
    named: Option<Endpoint>,
    peer: Endpoint,
    written: &HashSet<FrontendKey>,
) -> Result<bool> {
    let key = |at: Endpoint| FrontendKey::new(at.addr, at.port, Protocol::UDP);
    let Some(named) = named else {
        let frontend = maps.frontends.get(&key(peer))?.filter(|_| written.contains(&key(peer)));
        let Some(frontend) = frontend else { return Ok(false) };
        // A node-local cache may be serving that address, and rightly have the socket.
        let is_held = frontend.kind == FrontendKind::CLUSTER_IP && maps.is_own(peer.addr)?;
        return Ok(!is_held && frontend.set(frontend.route(lb_common::Client::Node, false)).len > 0);
    };
    Ok(!maps.serves_udp(named, peer)?)
}
