//! What a node's CPU pays to forward small packets from a NodePort to a remote backend.
//!
//! The switch's end of the node's link plays the wire: one XDP program there makes the frames, so
//! that they arrive as a NIC's would, without a socket buffer, and another counts and drops what
//! comes back translated. Each end of the link has a NAPI thread, and the node's thread's CPU time
//! is the node's alone.

use std::{collections::BTreeSet, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    maps::Array,
    programs::{TestRun, TestRunAttrs, TestRunOptions, Xdp, XdpMode},
};
use lb_tests::{
    cluster::{Cluster, Node},
    eventually,
    host::{Family, Host},
    objects::{Service, ports},
    packet::{Body, Packet},
    sandbox,
};
use serde_json::json;

use super::{
    FAR, IPTABLES, NFTABLES, XDP, ZONELB, node,
    report::{Measure, Report, Samples},
};

/// The port that `lb-wire`'s sink looks for.
const DISCARD: u16 = 9;
/// Runs of the generator in one sample. In most it is waiting for the node, and sends nothing.
const TICKS: u32 = 12_000_000;

/// The machine's `/proc`. The sandbox's own shows no kernel threads.
struct KernelThreads(PathBuf);

impl KernelThreads {
    fn pollers(&self) -> Result<BTreeSet<PathBuf>> {
        let all = self.0.read_dir()?.flatten().map(|it| it.path());
        Ok(all
            .filter(|it| {
                fs::read_to_string(it.join("comm")).is_ok_and(|name| name.starts_with("napi/"))
            })
            .collect())
    }

    /// Gives a device's receive queue a thread, and returns that.
    fn start_poller(&self, host: &Host, device: &str) -> Result<PathBuf> {
        let before = self.pollers()?;
        write_sysfs(host, &format!("{device}/threaded"), "1")?;
        self.pollers()?.difference(&before).next().cloned().context("the device has no NAPI thread")
    }
}

fn write_sysfs(host: &Host, name: &str, value: &str) -> Result<()> {
    sandbox::with_own_mounts(|| {
        host.enter(|| sandbox::mount_fresh("sysfs", "/run/sys".as_ref()))?;
        Ok(fs::write(format!("/run/sys/class/net/{name}"), value)?)
    })
}

struct Wire {
    programs: Ebpf,
    frame: Vec<u8>,
    port_index: u32,
    poller: PathBuf,
}

impl Wire {
    fn attach(
        cluster: &Cluster,
        node: &Node,
        node_port: u16,
        threads: &KernelThreads,
    ) -> Result<Self> {
        let (switch, port) = (&cluster.switch, node.host.name.as_str());
        let mut programs =
            Ebpf::load_file(sandbox::target_dir()?.join("ebpf/bpfel-unknown-none/ebpf/lb-wire"))?;
        program(&mut programs, "generate")?.load()?;
        let sink = program(&mut programs, "sink")?;
        sink.load()?;
        sink.attach(port, XdpMode::Driver)?;
        // A veth polls only with GRO on, and is handed packets that way only by a peer without TSO.
        node.host.run("ethtool -K eth0 gro on tso off")?;
        threads.start_poller(switch, port)?;
        let poller = threads.start_poller(&node.host, "eth0")?;

        let link = node.host.run("ip -brief link show eth0")?;
        let mac = link.split_whitespace().nth(2).context("no MAC address")?.split(':');
        let mac: Vec<_> = mac.map(|byte| u8::from_str_radix(byte, 16)).collect::<Result<_, _>>()?;
        let (from, to) =
            (cluster.outside.ips.at(Family::V4, 1), node.host.ips.at(Family::V4, node_port));
        let mut packet = Packet { payload: vec![0; 18], ..Packet::new(from, to, Body::Udp) };
        packet.macs[0] = mac[..].try_into()?;
        Ok(Self {
            programs,
            frame: packet.bytes()?,
            port_index: nix::net::if_::if_nametoindex(port)?,
            poller,
        })
    }

    /// How many packets have come back, and the node's CPU time in nanoseconds.
    fn totals(&self) -> Result<(u64, u64)> {
        let counts =
            Array::<_, u64>::try_from(self.programs.map("received").context("no counter")?)?;
        let schedstat = fs::read_to_string(self.poller.join("schedstat"))?;
        Ok((counts.get(&0, 0)?, schedstat.split(' ').next().unwrap_or_default().parse()?))
    }

    /// Millions of packets per CPU second.
    fn sample(&mut self) -> Result<f64> {
        let before = self.totals()?;
        // An `xdp_md`: the data's start, end and metadata, the device, and two more fields.
        let context =
            [0, u32::try_from(self.frame.len())?, 0, self.port_index, 0, 0].map(u32::to_ne_bytes);
        program(&mut self.programs, "generate")?.test_run(TestRunOptions {
            data_in: Some(&self.frame),
            ctx_in: Some(context.as_flattened()),
            repeat: TICKS,
            attrs: TestRunAttrs::new().xdp_live_frames(256),
            ..TestRunOptions::default()
        })?;
        let after = self.totals()?;
        let (packets, microseconds) =
            (u32::try_from(after.0 - before.0)?, u32::try_from((after.1 - before.1) / 1000)?);
        ensure!(packets > 10_000, "only {packets} packets were forwarded");
        Ok(f64::from(packets) / f64::from(microseconds))
    }
}

fn program<'a>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut Xdp> {
    Ok(programs.program_mut(name).context("no such program")?.try_into()?)
}

pub fn compare(cluster: &Cluster, report: &mut Report, rounds: usize) -> Result<()> {
    let contenders = [ZONELB, XDP, NFTABLES, IPTABLES];
    let service = Service::create(&cluster.api, &json!({ "type": "NodePort" }))?;
    service.set_slices("main", &ports(DISCARD), &[(&node(cluster, FAR)?.servers[0]).into()])?;
    cluster.settle()?;
    let (_open, proc) = sandbox::outer_proc()?;
    let (threads, node_port) = (KernelThreads(proc), service.allocated("/ports/1/nodePort")?);
    let mut wires = std::collections::HashMap::new();
    for name in contenders {
        let mut wire = Wire::attach(cluster, node(cluster, name)?, node_port, &threads)?;
        eventually("the flows are open", || wire.sample())?;
        wires.insert(name, wire);
    }
    ensure!(node(cluster, XDP)?.counter("xdp_packets")? > 0, "XDP forwards nothing");
    let samples = Samples::interleaved(&contenders, rounds, |name| {
        wires.get_mut(name).context("no wire")?.sample()
    })?;
    for (subject, how, target) in [(ZONELB, "TC", 1.5), (XDP, "XDP", 3.0)] {
        let name = format!("NodePort, 64-byte packets, {how}");
        let measure = Measure { name: &name, unit: "million per CPU s", less_is_better: false };
        report.compare(&measure, &samples, [subject, NFTABLES], Some(target));
    }
    for name in contenders {
        let host = &node(cluster, name)?.host;
        write_sysfs(host, "eth0/threaded", "0")?;
        host.run("ethtool -K eth0 gro off tso on")?;
    }
    Ok(())
}
