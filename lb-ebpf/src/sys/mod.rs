//! The kernel's side: helpers, maps, atomic instructions and global functions.

pub mod atomic;
pub mod global;
pub mod kernel;
pub mod layout;
pub mod maps;
pub mod resize;
