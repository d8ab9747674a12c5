//! What each hook does with a packet or a socket.

pub mod exit;
pub mod fragment;
pub mod icmp;
pub mod passage;
pub mod reject;
pub mod shortcut;
pub mod socket;
pub mod stack;
pub mod stray;
pub mod transit;
mod turn;
mod visit;
pub mod xdp;
