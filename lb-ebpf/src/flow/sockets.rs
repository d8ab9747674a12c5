//! What the socket hooks have noted of the node's own connections, which have no flows.

use lb_common::{Connection, Endpoint, Protocol, SocketKey, SocketView, Tuple};

use crate::{
    packet::skb::Skb,
    sys::maps::{self, Table, UDP_CONNECTIONS, UDP_SOCKETS},
};

/// The frontend that a socket connected to, if it was given this backend.
#[inline(always)]
pub fn named(
    connection: Option<&'static mut Connection>,
    backend: &Endpoint,
) -> Option<&'static Endpoint> {
    connection.filter(|it| it.backend == *backend).map(|it| &it.frontend)
}

/// Whether a socket hook has chosen the destination of a packet that the node sends.
#[inline(always)]
pub fn has_translated(skb: Skb, tuple: &Tuple) -> bool {
    let key = SocketKey::new(skb.socket_cookie(), tuple.destination(), SocketView::REVERSE);
    if tuple.protocol == Protocol::UDP {
        UDP_SOCKETS.entry(&key).is_some()
            || named(UDP_CONNECTIONS.entry(&key.cookie), &key.peer).is_some()
    } else {
        named(skb.socket().and_then(|it| maps::tcp_connection(it, false)), &key.peer).is_some()
    }
}
