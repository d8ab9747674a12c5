//! Packets through the real programs, by `TestRun`. Each is compared, byte for byte, with one that
//! a packet library builds from scratch, so every checksum is recomputed independently.

mod datapath;
mod failover;
mod fast_path;
mod fuzz;
mod icmp;
mod room;
mod translation;

/// What the test modules have in common.
mod prelude {
    pub(crate) use std::net::SocketAddr;

    pub(crate) use anyhow::Result;
    pub(crate) use lb_common::Counter;
    pub(crate) use lb_tests::{
        host::{FAMILIES, Family},
        packet::{Body, ETHERNET, Packet, chunks, flags::*},
    };

    pub(crate) use crate::datapath::*;
}

use crate::datapath::Datapath;

#[test]
fn every_program_passes_the_verifier() -> anyhow::Result<()> {
    for trace in [false, true] {
        let mut datapath = Datapath::with(datapath::SMALL, trace)?;
        let mut inside = datapath.programs.again(true)?;
        ["tc_ingress", "tc_egress"].into_iter().try_for_each(|name| inside.get(name).map(drop))?;
        let names = datapath.programs.names();
        assert_eq!(names.len(), 15);
        for name in names {
            let instructions = datapath.programs.get(&name)?.info()?.verified_instruction_count();
            // Older verifiers take five times the steps of newer ones. More than this would slow
            // the agent's start, and means that a global function has been inlined.
            assert!(
                instructions.is_some_and(|count| trace || count < 150_000),
                "{name}: {instructions:?}"
            );
        }
    }
    Ok(())
}
