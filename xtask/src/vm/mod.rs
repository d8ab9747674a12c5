//! The packet tests and a smoke test on Debian's arm64 kernels, under QEMU.

mod guest;

use std::{fs, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use lb_tests::{api::Api, control_plane::ControlPlane, network::Network, process::Daemon, within};

pub use self::guest::prepare;

const KERNELS: [&str; 2] = ["6.1", "6.12"];
const PATIENCE: Duration = Duration::from_mins(10);

fn boot(kernel: &str) -> Result<Daemon> {
    let (dir, name) = (guest::dir(kernel)?, format!("linux-{}", kernel.replace('.', "-")));
    let mut qemu = Command::new("qemu-system-aarch64");
    // QEMU's own network leads to the sandbox, and so to the API server and nowhere else.
    let machine = "-machine virt -cpu cortex-a72 -smp 1 -m 1536 -nographic -no-reboot \
                   -netdev user,id=net -device virtio-net-pci,netdev=net,romfile=";
    qemu.args(machine.split_whitespace()).arg("-kernel").arg(dir.join("vmlinuz"));
    qemu.arg("-initrd").arg(dir.join("initrd"));
    Daemon::start(&name, qemu.arg("-append").arg(format!("quiet panic=-1 ZONELB_VM={name}")))
}

/// What the sandbox's first process does.
pub fn run() -> Result<()> {
    Network::switch()?;
    let mut control_plane = ControlPlane::start()?;
    control_plane.wait(&Api::default())?;
    let machines: Vec<_> = KERNELS.into_iter().map(boot).collect::<Result<_>>()?;
    let mut failed = Vec::new();
    for (kernel, machine) in KERNELS.into_iter().zip(machines) {
        let is_over = || {
            let state = fs::read_to_string(format!("/proc/{}/stat", machine.id()))?;
            state.contains(") Z").then_some(()).context("it is still running")
        };
        let ended = within(PATIENCE, "the machine is off", is_over);
        println!("\n=== Linux {kernel} on arm64\n{}", machine.log());
        if ended.is_err() || !machine.log().contains(guest::PASSED) {
            failed.push(kernel);
        }
    }
    ensure!(failed.is_empty(), "the tests failed on Linux {}", failed.join(" and "));
    Ok(())
}
