//! Which frontend a packet is for, and which backend it gets.

pub mod algorithm;
pub mod failover;
pub mod outliers;
pub mod service;
