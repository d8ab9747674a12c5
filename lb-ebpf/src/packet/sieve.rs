//! The one cheap test by which traffic that is no Service's leaves the hooks. For the rest, it says
//! which lookups can be spared.

use aya_ebpf::{macros::map, maps::Array};
use lb_common::{Addr, Port, Protocol, Sieve};

use super::{parse::Family, skb::Skb};
use crate::sys::maps::Table;

#[map(name = "sieve")]
static SIEVE: Array<u64> = Array::with_max_entries(Sieve::WORDS, 0);

/// What a packet's two ends could be: two bits for its destination, and two for its source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ends(u8);

const ENDPOINT: u8 = 1;
const FRONTEND: u8 = 2;

#[inline(always)]
fn word(key: u32) -> u64 {
    SIEVE.entry(&key).map_or(u64::MAX, |it| *it)
}

#[inline(always)]
fn end(addr: &Addr, port: Port) -> u8 {
    let (own, any) = (Sieve::of(addr, port), Sieve::of_port(port));
    (word(own.word) >> own.shift | word(any.word) >> any.shift) as u8 & (ENDPOINT | FRONTEND)
}

impl Ends {
    pub const FOREIGN: Self = Self(0);
    pub const ANY: Self = Self(0xf);

    /// Of anything but whole, plain TCP or UDP, nothing is ruled out.
    #[inline(always)]
    pub fn of(skb: Skb, family: Family, l3: usize) -> Self {
        match family {
            Family::V4 => match skb.peek::<[u32; 6]>(l3) {
                Some(it) if it[0].to_ne_bytes()[0] == 0x45 && it[1] & 0x3fff_u32.to_be() == 0 => {
                    Self::judge(it[2].to_ne_bytes()[1], &Addr::v4(it[3]), &Addr::v4(it[4]), it[5])
                }
                _ => Self::ANY,
            },
            Family::V6 => match skb.peek::<[u32; 11]>(l3) {
                Some(it) => Self::judge(
                    it[1].to_ne_bytes()[2],
                    &Addr([it[2], it[3], it[4], it[5]]),
                    &Addr([it[6], it[7], it[8], it[9]]),
                    it[10],
                ),
                None => Self::ANY,
            },
        }
    }

    #[inline(always)]
    fn judge(protocol: u8, src: &Addr, dst: &Addr, ports: u32) -> Self {
        let [src_port, dst_port] = bytemuck::cast(ports);
        match Protocol(protocol) {
            Protocol::TCP | Protocol::UDP => Self(end(dst, dst_port) | end(src, src_port) << 2),
            _ => Self::ANY,
        }
    }

    #[inline(always)]
    pub const fn may_be_to_frontend(self) -> bool {
        self.0 & FRONTEND != 0
    }

    #[inline(always)]
    pub const fn may_be_from_frontend(self) -> bool {
        self.0 >> 2 & FRONTEND != 0
    }

    /// Whether the destination could be a frontend or an endpoint.
    #[inline(always)]
    pub const fn may_be_to_service(self) -> bool {
        self.0 & (ENDPOINT | FRONTEND) != 0
    }

    #[inline(always)]
    pub const fn may_be_from_service(self) -> bool {
        self.0 >> 2 != 0
    }
}
