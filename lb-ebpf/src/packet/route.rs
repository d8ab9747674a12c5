//! Asks the node's routes and routing rules. Firewall marks play no part.

use aya_ebpf::{
    bindings::{BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, BPF_FIB_LOOKUP_OUTPUT},
    helpers::bpf_fib_lookup,
};
use lb_common::{Addr, Endpoint, Port, Protocol};

use super::skb::Skb;

const INET: u8 = 2;
const INET6: u8 = 10;

/// The kernel's `bpf_fib_lookup`, without its unions. The answer overwrites the question.
#[repr(C)]
pub struct Query {
    family: u8,
    protocol: Protocol,
    ports: [Port; 2],
    len: u16,
    ifindex: u32,
    class: u32,
    src: Addr,
    dst: Addr,
    link: [u32; 4],
}

const _: () = assert!(size_of::<Query>() == size_of::<aya_ebpf::bindings::bpf_fib_lookup>());

/// What is known of the devices that a packet crosses.
#[derive(Clone, Copy)]
pub enum Via {
    ArrivedOn(u32),
    LeavesOn(u32),
}

impl Query {
    /// The route of a packet, if it has one that leads out of a device.
    #[inline(always)]
    pub fn ask(
        skb: Skb,
        src: &Endpoint,
        dst: &Endpoint,
        protocol: Protocol,
        via: Via,
    ) -> Option<Self> {
        let v4 = dst.addr.is_v4();
        let (ifindex, flags) = match via {
            Via::ArrivedOn(index) => (index, 0),
            Via::LeavesOn(index) => (index, BPF_FIB_LOOKUP_OUTPUT),
        };
        let mut query = Self {
            family: if v4 { INET } else { INET6 },
            protocol,
            ports: [src.port, dst.port],
            // Without a length, the packet at hand would have to fit.
            len: 1,
            ifindex,
            class: 0,
            src: src.addr,
            dst: dst.addr,
            link: [0; 4],
        };
        if v4 {
            (query.src.0[0], query.dst.0[0]) = (src.addr.0[3], dst.addr.0[3]);
        }
        let size = size_of::<Self>() as u32;
        // SAFETY: the context is valid, and `query` has the helper's layout and size.
        let status = unsafe {
            bpf_fib_lookup(skb.raw(), (&raw mut query).cast(), size.cast_signed(), flags)
        };
        [BPF_FIB_LKUP_RET_SUCCESS, BPF_FIB_LKUP_RET_NO_NEIGH]
            .map(i64::from)
            .contains(&status)
            .then_some(query)
    }

    #[inline(always)]
    pub const fn device(&self) -> u32 {
        self.ifindex
    }

    /// The gateway of an IPv4 route, or the destination if there is none. None for an IPv6 gateway.
    #[inline(always)]
    pub fn next_hop_v4(&self) -> Option<Addr> {
        (self.family == INET).then_some(Addr::v4(self.dst.0[0]))
    }
}
