//! The control plane under many Services: start-up, the time for one change, and memory.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use lb_tests::{
    api::{Api, SERVICES, SLICES},
    cluster::{Cluster, Node},
    host::Family,
    objects::{Service, slice},
    process::{Daemon, feed},
    proxy::pin_dir,
    traffic::{Client, SERVER_PORT, Transport, any},
};
use procfs::process::Process;
use serde_json::{Value, json};

use super::{FAR, IPTABLES, NFTABLES, ZONELB, etcd, node};
use crate::report::{Measure, Report, Samples, quartiles};

const ENDPOINTS: usize = 10;
/// The rest go straight into etcd, as JSON. That is slower to list, and would skew a comparison.
const THROUGH_THE_API: usize = 5000;
const GIVE_UP: Duration = Duration::from_mins(10);

fn http(port: u16) -> Value {
    json!([{ "name": "http", "protocol": "TCP", "port": port }])
}

/// A slice whose endpoints exist only on paper.
fn paper_slice(name: &str, service: &str, hosts: std::ops::Range<usize>) -> Result<Value> {
    let endpoint = |host| {
        let ip = Ipv4Addr::from_bits(Ipv4Addr::new(10, 128, 0, 0).to_bits() + u32::try_from(host)?);
        Ok(
            json!({ "addresses": [ip], "conditions": { "ready": true }, "nodeName": FAR, "zone": "a" }),
        )
    };
    let mut slice = slice(name, service, Family::V4, &http(SERVER_PORT), &[]);
    slice["endpoints"] = hosts.map(endpoint).collect::<Result<_>>()?;
    Ok(slice)
}

fn create_on_paper(api: &Api, name: &str) -> Result<()> {
    api.create(SERVICES, &json!({ "metadata": { "name": name }, "spec": { "ports": http(80) } }))
        .map(drop)
}

pub(super) struct Load<'a> {
    cluster: &'a Cluster,
    /// The one with a real backend. Its name sorts last, so zonelb programs it last.
    probe: Service,
    backend: usize,
    count: usize,
}

impl<'a> Load<'a> {
    /// Measures a change while there are few Services, and then stops every proxy.
    pub(super) fn begin(cluster: &'a Cluster, report: &mut Report) -> Result<Self> {
        let probe = Service::named(&cluster.api, "zzz-probe", &json!({ "ports": http(80) }))?;
        probe.set_slices(
            "main",
            &http(SERVER_PORT),
            &[(&node(cluster, FAR)?.servers[0]).into()],
        )?;
        let mut load = Self { cluster, probe, backend: 0, count: 0 };
        load.grow_to(2)?;
        cluster.settle()?;
        cluster.nodes.iter().filter(|node| node.host.name != ZONELB).for_each(Node::kill_proxy);
        load.report_changes(report, "10 Services")?;
        node(cluster, ZONELB)?.kill_proxy();
        Ok(load)
    }

    pub(super) fn grow_to(&mut self, count: usize) -> Result<()> {
        eprintln!("... writing {count} Services with {ENDPOINTS} endpoints each");
        let api = &self.cluster.api;
        let slice = |index: usize| {
            let name = format!("load-{index}");
            paper_slice(&name, &name, index * ENDPOINTS..(index + 1) * ENDPOINTS)
                .map(|it| (name, it))
        };
        let written = count.min(THROUGH_THE_API).max(self.count);
        for index in self.count..written {
            let (name, slice) = slice(index)?;
            create_on_paper(api, &name)?;
            api.create(SLICES, &slice)?;
        }
        let copy = |index| slice(index).map(|(name, mut slice)| (name, slice["endpoints"].take()));
        etcd::copy(api, "load-0", (written..count).map(copy))?;
        etcd::await_cached(api, &format!("load-{}", count - 1))?;
        self.count = count;
        Ok(())
    }

    /// Milliseconds from `start` until the probe Service leads to its current backend.
    fn await_backend(&self, node: &Node, start: Instant) -> Result<f64> {
        let to: SocketAddr = self.probe.at(Family::V4);
        let wanted = &super::node(self.cluster, FAR)?.servers[self.backend].name;
        while start.elapsed() < GIVE_UP {
            let client = Client::connect_from(
                &node.client,
                Transport::Tcp,
                any(to, 0),
                to,
                Duration::from_millis(5),
            );
            if client.and_then(|client| client.ask()).is_ok_and(|answer| answer.server == *wanted) {
                return Ok(start.elapsed().as_secs_f64() * 1e3);
            }
            // Often enough to be within two percent, and no more: the proxy needs the CPUs.
            thread::sleep(Duration::from_micros(200).max(start.elapsed() / 50));
        }
        bail!("the Service never worked; {}", node.with_proxy(Daemon::tail)?)
    }

    /// Milliseconds from starting a proxy on a clean node to the first answer.
    fn start(&self, node: &Node) -> Result<f64> {
        node.wipe_proxy()?;
        node.host.nft("table ip kube-proxy\ndelete table ip kube-proxy\ntable ip6 kube-proxy\ndelete table ip6 kube-proxy")?;
        if node.host.name == IPTABLES {
            feed(&mut node.host.command("iptables-restore"), "*nat\nCOMMIT\n*filter\nCOMMIT\n")?;
        }
        // The kernel lets go of the old hooks a moment after their pins.
        lb_tests::eventually("the old tables are gone", || {
            lb_tests::traffic::expect_dropped(
                &node.client,
                Transport::Tcp,
                self.probe.at(Family::V4),
            )
        })?;
        let start = Instant::now();
        node.spawn_proxy(&[])?;
        self.await_backend(node, start)
    }

    /// Gives the probe Service its other backend.
    fn switch_backend(&mut self) -> Result<()> {
        self.backend ^= 1;
        let path = format!("{SLICES}/{}", self.probe.slice_name("main", Family::V4));
        let address = node(self.cluster, FAR)?.servers[self.backend].ips.of(Family::V4);
        self.cluster
            .api
            .patch(&path, &json!({ "endpoints": [{ "addresses": [address] }] }))
            .map(drop)
    }

    /// Milliseconds from sending a change to the API until its first answer.
    fn delay(&mut self, node: &Node) -> Result<f64> {
        let start = Instant::now();
        self.switch_backend()?;
        self.await_backend(node, start)
    }

    /// The median [`Self::delay`].
    fn change(&mut self, node: &Node, times: usize) -> Result<f64> {
        let delays: Vec<_> = (0..times).map(|_| self.delay(node)).collect::<Result<_>>()?;
        Ok(quartiles(&delays)[1])
    }

    /// The longest [`Self::delay`] of changes one after another, for as long as `goes_on`.
    fn longest_delay(&mut self, node: &Node, goes_on: impl Fn() -> bool) -> Result<f64> {
        let mut longest = self.delay(node)?;
        while goes_on() {
            thread::sleep(Duration::from_millis(20));
            longest = longest.max(self.delay(node)?);
        }
        Ok(longest)
    }

    /// Measures changes while other objects are being created, and across a restart after that.
    pub(super) fn beside(
        &mut self,
        report: &mut Report,
        what: &str,
        create: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        const AFTERWARDS: Duration = Duration::from_secs(3);
        let node = node(self.cluster, ZONELB)?;
        self.start(node)?;
        let running = thread::scope(|scope| {
            // The agent may still be at work on them after the last has been written.
            let creating = scope.spawn(|| create().map(|()| thread::sleep(AFTERWARDS)));
            let longest = self.longest_delay(node, || !creating.is_finished());
            creating.join().ok().context("a thread panicked")?.and(longest)
        })?;
        report.figure(&format!("{what}: slowest change while they are created"), running, "ms");
        let (memory, start) = (peak_memory(node)?, Instant::now());
        node.kill_proxy();
        self.switch_backend()?;
        node.spawn_proxy(&[])?;
        report.figure(
            &format!("{what}: a change across a restart"),
            self.await_backend(node, start)?,
            "ms",
        );
        let start = Instant::now();
        let after = self.longest_delay(node, || start.elapsed() < AFTERWARDS)?;
        report.figure(&format!("{what}: slowest change after the restart"), after, "ms");
        report.figure(
            &format!("{what}: peak resident memory"),
            memory.max(peak_memory(node)?),
            "MiB",
        );
        node.kill_proxy();
        Ok(())
    }

    pub(super) fn compare(&mut self, report: &mut Report, rounds: usize) -> Result<()> {
        let (mut changes, mut memory) = (Samples::default(), Samples::default());
        // One at a time: they would take the CPUs from each other.
        let starts = Samples::interleaved(&[ZONELB, NFTABLES, IPTABLES], rounds, |name| {
            let node = node(self.cluster, name)?;
            let start = self.start(node)?;
            changes.add(name, self.change(node, 5)?);
            memory.add(name, peak_memory(node)?);
            node.kill_proxy();
            Ok(start)
        })?;
        for (what, unit, samples) in [
            ("process start to first packet", "ms", starts),
            ("API write to first packet", "ms", changes),
            ("peak resident memory", "MiB", memory),
        ] {
            let better = if samples.median(NFTABLES) < samples.median(IPTABLES) {
                NFTABLES
            } else {
                IPTABLES
            };
            let name = format!("{} Services: {what}", self.count);
            report.compare(
                &Measure { name: &name, unit, less_is_better: true },
                &samples,
                [ZONELB, better],
            );
        }
        Ok(())
    }

    pub(super) fn zonelb_alone(&mut self, report: &mut Report) -> Result<()> {
        let (node, size) = (node(self.cluster, ZONELB)?, format!("{} Services", self.count));
        report.figure(&format!("{size}: process start to first packet"), self.start(node)?, "ms");
        await_idle(node)?;
        report.figure(&format!("{size}: agent's CPU time until it is idle"), cpu_time(node)?, "ms");
        report.figure(&format!("{size}: peak resident memory"), peak_memory(node)?, "MiB");
        report.figure(&format!("{size}: kernel memory of the maps"), map_memory(node)?, "MiB");
        self.report_changes(report, &size)?;
        let delay = self.change_beside_a_rollout(node)?;
        report.figure(
            &format!("{size}: API write to first packet, while 5,000 endpoints roll"),
            delay,
            "ms",
        );
        node.kill_proxy();
        Ok(())
    }

    fn report_changes(&mut self, report: &mut Report, size: &str) -> Result<()> {
        const TIMES: u8 = 101;
        let node = node(self.cluster, ZONELB)?;
        let before = cpu_time(node)?;
        report.figure(
            &format!("{size}: API write to first packet"),
            self.change(node, TIMES.into())?,
            "ms",
        );
        report.figure(
            &format!("{size}: agent's CPU time for one change"),
            (cpu_time(node)? - before) / f64::from(TIMES),
            "ms",
        );
        Ok(())
    }

    /// The big Service has slices of 100, as the controller writes them, replaced one after another.
    fn change_beside_a_rollout(&mut self, node: &Node) -> Result<f64> {
        let (api, done) = (self.cluster.api.clone(), AtomicBool::new(false));
        let part = |step: usize| {
            paper_slice(&format!("big-{}", step % 50), "big", step * 100..(step + 1) * 100)
        };
        create_on_paper(&api, "big")?;
        (0..50).try_for_each(|step| api.create(SLICES, &part(step)?).map(drop))?;
        let delay = thread::scope(|scope| {
            let rollout = scope.spawn(|| {
                let mut steps = (50..5000).take_while(|_| !done.load(Ordering::Relaxed));
                steps.try_for_each(|step| {
                    api.patch(&format!("{SLICES}/big-{}", step % 50), &part(step)?).map(drop)
                })
            });
            let delay = self.change(node, 101);
            done.store(true, Ordering::Relaxed);
            rollout.join().ok().context("the rollout panicked")?.and(delay)
        })?;
        api.delete(&format!("{SERVICES}/big"))?;
        (0..50).try_for_each(|part| api.delete(&format!("{SLICES}/big-{part}")))?;
        Ok(delay)
    }
}

fn process(node: &Node) -> Result<Process> {
    Ok(Process::new(node.with_proxy(Daemon::id)?.try_into()?)?)
}

fn mebibytes(kibibytes: u64) -> Result<f64> {
    Ok(f64::from(u32::try_from(kibibytes)?) / 1024.0)
}

/// Of the proxy itself, without the `nft` and `iptables-restore` processes that kube-proxy runs.
fn peak_memory(node: &Node) -> Result<f64> {
    mebibytes(process(node)?.status()?.vmhwm.context("the proxy has no memory figures")?)
}

fn cpu_time(node: &Node) -> Result<f64> {
    let threads = process(node)?.tasks()?.map(|thread| Ok(thread?.schedstat()?.sum_exec_runtime));
    Ok(Duration::from_nanos(threads.sum::<Result<_>>()?).as_secs_f64() * 1e3)
}

/// The tables for counting are written after the agent has become ready.
fn await_idle(node: &Node) -> Result<()> {
    node.await_proxy()?;
    lb_tests::eventually("the agent is idle", || {
        let before = cpu_time(node)?;
        thread::sleep(Duration::from_millis(500));
        anyhow::ensure!(cpu_time(node)? - before < 25.0, "it is busy");
        Ok(())
    })
}

fn map_memory(node: &Node) -> Result<f64> {
    mebibytes(lb_tests::proxy::map_bytes(pin_dir(&node.host).as_ref())? / 1024)
}
