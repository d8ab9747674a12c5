//! The one cheap test by which traffic that is no Service's leaves the hooks. For the rest, it says
//! which lookups can be spared.

use aya_ebpf::{macros::map, maps::Array};
use lb_common::{Addr, Port, Protocol, Sieve};

use super::{
    ends::{ENDPOINT, Ends, FRONTEND},
    parse::Family,
    skb::Skb,
};
use crate::sys::maps::Table;

#[map(name = "sieve")]
static SIEVE: Array<u64> = Array::with_max_entries(Sieve::WORDS, 0);

#[inline(always)]
fn word(key: u32) -> u64 {
    SIEVE.entry(&key).map_or(u64::MAX, |it| *it)
}

#[inline(always)]
fn end(addr: &Addr, port: Port) -> u8 {
    let (own, any) = (Sieve::of(addr, port), Sieve::of_port(port));
    (word(own.word) >> own.shift | word(any.word) >> any.shift) as u8 & (ENDPOINT | FRONTEND)
}

/// Of anything but whole, plain TCP or UDP, nothing is ruled out.
#[inline(always)]
pub fn sift(skb: Skb, family: Family, l3: usize) -> Ends {
    match family {
        Family::V4 => match skb.peek::<[u32; 6]>(l3) {
            Some(it) if it[0].to_ne_bytes()[0] == 0x45 && it[1] & 0x3fff_u32.to_be() == 0 => {
                judge(it[2].to_ne_bytes()[1], &Addr::v4(it[3]), &Addr::v4(it[4]), it[5])
            }
            _ => Ends::ANY,
        },
        Family::V6 => match skb.peek::<[u32; 11]>(l3) {
            Some(it) => judge(
                it[1].to_ne_bytes()[2],
                &Addr([it[2], it[3], it[4], it[5]]),
                &Addr([it[6], it[7], it[8], it[9]]),
                it[10],
            ),
            None => Ends::ANY,
        },
    }
}

#[inline(always)]
fn judge(protocol: u8, src: &Addr, dst: &Addr, ports: u32) -> Ends {
    let [src_port, dst_port] = bytemuck::cast(ports);
    match Protocol(protocol) {
        Protocol::TCP | Protocol::UDP => Ends::new(end(dst, dst_port), end(src, src_port)),
        _ => Ends::ANY,
    }
}
