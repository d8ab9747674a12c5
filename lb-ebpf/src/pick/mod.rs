//! Which frontend a packet is for, and which backend it gets.

pub mod bystander;
pub mod dark;
pub mod failover;
pub mod service;
