//! What each program costs: nanoseconds per packet, verifier instructions, and the maps' memory.
//! Prints a line of measure, value and unit for each, for `cargo xtask bench`.

#[path = "../tests/packets/datapath.rs"]
#[expect(dead_code, reason = "the packet tests use the rest")]
mod datapath;

use std::{net::SocketAddr, path::Path};

use anyhow::Result;
use aya::programs::{TestRun, TestRunOptions};
use datapath::{Cast, Datapath, cast};
use lb_agent::datapath::Sizes;
use lb_common::{DeviceFlags, FrontendKey, Protocol, SettingsFlags};
use lb_tests::{
    host::Family,
    packet::{
        Body, Packet,
        flags::{ACK, SYN},
    },
    proxy::map_bytes,
    sandbox::BPFFS,
};

const FLOWS: u16 = 20_000;

/// The best of several runs, less nothing: an empty program would not read zero.
fn nanoseconds(datapath: &mut Datapath, program: &str, packet: &Packet) -> Result<u128> {
    let bytes = packet.bytes()?;
    let mut best = u128::MAX;
    for _ in 0..9 {
        let options =
            TestRunOptions { data_in: Some(&bytes), repeat: 100_000, ..TestRunOptions::default() };
        let result = if program == "xdp_ingress" {
            datapath.programs.xdp()?.test_run(options)
        } else {
            datapath.programs.tc(program)?.test_run(options)
        }?;
        best = best.min(result.duration.as_nanos());
    }
    Ok(best)
}

fn main() -> Result<()> {
    let mut datapath = Datapath::with(Sizes::DEFAULT, false)?;
    let Cast { pod, frontend, backend, .. } = cast(Family::V4);
    let memory = || map_bytes(Path::new(BPFFS));
    let empty = memory()?;
    println!("Kernel memory of the empty maps\t{}\tMiB", empty >> 20);
    for port in 0..FLOWS {
        let from = SocketAddr::new(pod.ip(), 1024 + port);
        datapath.through(
            &Packet::new(from, frontend, Body::Udp),
            [from, backend],
            [from, backend],
        )?;
    }
    println!(
        "Memory that the maps report for one flow\t{}\tbytes",
        (memory()? - empty) / u64::from(FLOWS)
    );

    let data = Packet::new(pod, backend, Body::Tcp(ACK, 1, 1));
    let report = |datapath: &mut Datapath, what: &str, packet: &Packet, programs: &[&str]| {
        programs.iter().try_for_each(|program| {
            println!("{program}, {what}\t{}\tns", nanoseconds(datapath, program, packet)?);
            anyhow::Ok(())
        })
    };
    let all = ["tc_ingress", "tc_egress", "xdp_ingress"];
    // No agent has put anything in the sieve, so every packet is foreign to it.
    datapath.change_settings(|it| it.flags.insert(SettingsFlags::SIEVED))?;
    report(&mut datapath, "TCP that is not a Service's", &data, &all)?;
    report(
        &mut datapath,
        "UDP that is not a Service's",
        &Packet::new(pod, backend, Body::Udp),
        &all[..2],
    )?;
    datapath.change_settings(|it| it.flags.remove(SettingsFlags::SIEVED))?;

    // A repeated run gets the packet that the last one left, so this frontend is its own backend.
    let key = |at: SocketAddr| {
        FrontendKey::new(at.ip().into(), lb_common::Port::new(at.port()), Protocol::TCP)
    };
    datapath
        .maps
        .frontends
        .put(&key(backend), &datapath.maps.frontends.get(&key(frontend))?.unwrap_or_default())?;
    datapath.through(
        &Packet::new(pod, backend, Body::Tcp(SYN, 0, 0)),
        [pod, backend],
        [pod, backend],
    )?;
    let answer = Packet::new(backend, pod, Body::Tcp(SYN | ACK, 0, 1));
    datapath.through(&answer, [backend, pod], [backend, pod])?;
    report(&mut datapath, "stack path", &data, &all[..1])?;
    report(&mut datapath, "stack path", &data.between(backend, pod), &all[1..2])?;
    datapath.set_device(DeviceFlags::SHORTCUT | DeviceFlags::XDP)?;
    datapath.through(&data, [pod, backend], [pod, backend])?;
    datapath.age(|flow| flow.request.lease_until = u64::MAX)?;
    datapath.expect("xdp_ingress", &data, datapath::XDP_TX, &data)?;
    report(&mut datapath, "fast path", &data, &["tc_ingress", "xdp_ingress"])?;

    for name in all.into_iter().chain(["sock_connect6", "sock_sendmsg6", "sock_recvmsg6"]) {
        let count = datapath.programs.get(name)?.info()?.verified_instruction_count();
        println!("{name}, verified\t{}\tinstructions", count.unwrap_or_default());
    }
    Ok(())
}
