//! Prints the programs' trace, which is written in numbers, in words.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya_log::EbpfLogger;
use lb_common::{Counter, Protocol, Side};
use log::{Log, Metadata, Record, info};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

struct Words;

impl Log for Words {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let line = record.args().to_string();
        info!(target: "lb_agent::trace", "{}", in_words(&line).unwrap_or(line));
    }

    fn flush(&self) {}
}

fn in_words(line: &str) -> Option<String> {
    let fields: Vec<_> = line.split(' ').collect();
    let [event, side, protocol, src, src_port, dst, dst_port] = fields[..] else { return None };
    let socket = |ip: &str, port: &str| {
        Some(SocketAddr::new(ip.parse::<IpAddr>().ok()?.to_canonical(), port.parse().ok()?))
    };
    Some(format!(
        "{} {} {} > {}: {}",
        Side(side.parse().ok()?).name(),
        Protocol(protocol.parse().ok()?).name(),
        socket(src, src_port)?,
        socket(dst, dst_port)?,
        Counter::ALL.get(event.parse::<usize>().ok()?)?.name(),
    ))
}

pub(super) fn start(ebpf: &mut Ebpf) -> Result<()> {
    let mut logger = EbpfLogger::init_with_logger(ebpf, Words).context("cannot start the trace")?;
    std::thread::Builder::new().name("trace".into()).spawn(move || {
        loop {
            // An interrupted wait only means an early look.
            let _ = poll(&mut [PollFd::new(logger.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            logger.flush();
        }
    })?;
    Ok(())
}
