//! Reading, rewriting and counting one packet, and the device that it is on.

pub mod bytes;
pub mod checksum;
pub mod device;
pub mod ends;
pub mod frame;
pub mod parse;
pub mod rewrite;
pub mod route;
pub mod sieve;
pub mod skb;
pub mod trace;
