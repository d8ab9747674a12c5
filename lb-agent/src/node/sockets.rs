//! The node's own sockets. A connected UDP socket is translated once, in `connect`, so when its
//! backend goes the only way to move it is to abort it and have its owner connect again.

use std::{
    collections::HashSet,
    net::{SocketAddr, UdpSocket},
    os::fd::AsFd,
};

use anyhow::{Context, Result};
use lb_common::{Endpoint, FrontendKey, FrontendKind, Protocol, SocketKey, SocketView};
use log::info;
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_UDP, SockDiagDestroy, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, SocketId, StateFlags},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::conntrack::Inherited;
use crate::{
    datapath::Maps,
    netlink::{Netlink, errno},
};

/// The number by which the socket hooks know this network namespace.
pub fn netns_cookie() -> Result<u64> {
    use std::os::fd::AsRawFd;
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

/// Aborts the connected UDP sockets whose backend has gone, and those that are connected straight
/// to one of the frontends just `written`, which now has backends for them, unless
/// kube-proxy is serving them.
pub fn abort_stale(
    maps: &Maps,
    written: &HashSet<FrontendKey>,
    inherited: &Inherited,
) -> Result<()> {
    let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    for (family, any) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let request = |socket_id| {
            SockDiagMessage::InetRequest(InetRequest {
                family,
                protocol: IPPROTO_UDP,
                extensions: ExtensionFlags::empty(),
                states: StateFlags::ESTABLISHED,
                socket_id,
            })
        };
        for reply in netlink.dump(&request(any)).context("cannot list UDP sockets")? {
            let SockDiagMessage::InetResponse(socket) = reply else { continue };
            let id = socket.header.socket_id;
            let peer = SocketAddr::new(id.destination_address.to_canonical(), id.destination_port);
            let own = SocketAddr::new(id.source_address.to_canonical(), id.source_port);
            if inherited.has(own.into(), peer.into())
                || !is_stale(maps, u64::from_le_bytes(id.cookie), peer.into(), written)?
            {
                continue;
            }
            info!(
                "aborting a UDP socket of the node that is connected to {peer}, so that it moves"
            );
            if let Err(error) = netlink.request(SockDiagDestroy::new(request(id)))
                && !matches!(errno(&error), Some(libc::ENOENT | libc::ESTALE))
            {
                return Err(error.context("cannot abort it (is CONFIG_INET_DIAG_DESTROY set?)"));
            }
        }
    }
    Ok(())
}

fn is_stale(
    maps: &Maps,
    cookie: u64,
    peer: Endpoint,
    written: &HashSet<FrontendKey>,
) -> Result<bool> {
    let key = |at: Endpoint| FrontendKey::new(at.addr, at.port, Protocol::UDP);
    let Some(named) = maps.udp_sockets.get(&SocketKey::new(cookie, peer, SocketView::REVERSE))?
    else {
        let frontend = maps.frontends.get(&key(peer))?.filter(|_| written.contains(&key(peer)));
        let Some(frontend) = frontend else { return Ok(false) };
        // A node-local cache may be serving that address, and rightly have the socket.
        let is_held =
            frontend.kind == FrontendKind::CLUSTER_IP && maps.addresses.get(&peer.addr)?.is_some();
        return Ok(!is_held && frontend.set(frontend.route(lb_common::Client::Node, false)).len > 0);
    };
    Ok(!maps.serves_udp(named.peer, peer)?)
}
