//! The flow table: opening, finding, ageing and removing flows.

pub mod events;
pub mod flows;
mod hints;
pub mod hold;
pub mod life;
pub mod meter;
pub mod moves;
pub mod open;
pub mod outcome;
pub mod passages;
pub mod ports;
pub mod room;
pub mod shares;
pub mod sockets;
pub mod source;
pub mod visits;
