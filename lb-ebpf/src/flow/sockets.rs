//! What the socket hooks have noted of the node's own connections, which have no flows.

use aya_ebpf::bindings::bpf_sock;
use lb_common::{Addr, Connection, Endpoint, Port, Protocol, SocketKey, SocketView, Tuple};

use crate::{
    packet::skb::Skb,
    sys::{
        global::global,
        maps::{self, Table, UDP_CONNECTIONS, UDP_SOCKETS},
    },
};

/// The frontend that a socket connected to, if it was given this backend.
#[inline(always)]
pub fn named(
    connection: Option<&'static mut Connection>,
    backend: &Endpoint,
) -> Option<&'static Endpoint> {
    connection.filter(|it| it.backend == *backend).map(|it| &it.frontend)
}

/// The frontend for which a socket hook has chosen the destination of a packet that the node sends.
#[inline(always)]
pub fn translated_for(skb: Skb, tuple: &Tuple) -> Option<&'static Endpoint> {
    let key = SocketKey::new(skb.socket_cookie(), tuple.destination(), SocketView::REVERSE);
    if tuple.protocol == Protocol::UDP {
        let unconnected = UDP_SOCKETS.entry(&key).map(|it| &it.peer);
        unconnected.or_else(|| named(UDP_CONNECTIONS.entry(&key.cookie), &key.peer))
    } else {
        named(skb.socket().and_then(|it| maps::tcp_connection(it, false)), &key.peer)
    }
}

#[inline(always)]
pub fn has_translated(skb: Skb, tuple: &Tuple) -> bool {
    translated_for(skb, tuple).is_some()
}

/// The key of the frontend that an unconnected UDP socket has last left to another proxy.
#[inline(always)]
pub fn last_named(cookie: u64) -> SocketKey {
    SocketKey::new(cookie, Endpoint::default(), SocketView::NAMED)
}

global! {
    /// Finds what the sender of one of the node's packets has addressed, before netfilter had its
    /// say. Fails for a tunnel's packet, which may carry the socket of the one inside it.
    pub fn addressed[find_addressed](skb: Skb, tuple: &Tuple, found: &mut Endpoint) -> bool {
        let Some(socket) = skb.socket().map(Socket).filter(|it| it.protocol() == tuple.protocol.0.into()) else {
            return false;
        };
        *found = socket.peer(tuple.dst.is_v4());
        if found.port.0 != 0 {
            return true;
        }
        let named = UDP_SOCKETS.entry(&last_named(skb.socket_cookie()));
        *found = named.as_ref().map_or(tuple.destination(), |it| it.peer);
        named.is_some() || socket.port() == tuple.src_port
    }
}

struct Socket(*mut bpf_sock);

macro_rules! field {
    ($socket:ident.$($field:tt)+) => {
        // SAFETY: the verifier has checked that it is a whole socket.
        unsafe { (&raw const (*$socket.0).$($field)+).read_volatile() }
    };
}

impl Socket {
    #[inline(always)]
    fn protocol(&self) -> u32 {
        field!(self.protocol)
    }

    #[inline(always)]
    fn port(&self) -> Port {
        Port::new(field!(self.src_port) as u16)
    }

    #[inline(always)]
    fn peer(&self, is_v4: bool) -> Endpoint {
        // Both are read, or the compiler would choose between two pointers into the socket.
        let v4 = Addr::v4(field!(self.dst_ip4));
        let v6 = Addr([
            field!(self.dst_ip6[0]),
            field!(self.dst_ip6[1]),
            field!(self.dst_ip6[2]),
            field!(self.dst_ip6[3]),
        ]);
        Endpoint::new(if is_v4 { v4 } else { v6 }, Port(field!(self.dst_port)))
    }
}
