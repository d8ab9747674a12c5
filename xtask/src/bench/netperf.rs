//! netperf from a pod, with client and server on one CPU, so that the rate is the cost of the path.

use std::{collections::HashMap, net::IpAddr};

use anyhow::{Context, Result};
use lb_tests::{
    cluster::Cluster,
    eventually,
    host::{Family, Host},
    objects::Service,
    process::Daemon,
    traffic::{Client, Transport},
};
use serde_json::json;

use super::{
    FAR, IPTABLES, NFTABLES, NO_PROXY, XDP, ZONELB, node,
    report::{Measure, Report, Samples},
};

const CONTROL_PORT: u16 = 12_865;
const DATA_PORT: u16 = 12_866;
const CONTENDERS: [&str; 4] = [ZONELB, NFTABLES, IPTABLES, NO_PROXY];

#[derive(Clone, Copy)]
struct Test {
    name: &'static str,
    /// Transactions or bytes: about a fifth of a second's worth, as short runs pair up better.
    amount: u32,
    unit: &'static str,
}

const TCP_RR: Test = Test { name: "TCP_RR", amount: 10_000, unit: "per s" };
const UDP_RR: Test = Test { name: "UDP_RR", amount: 10_000, unit: "per s" };
const TCP_STREAM: Test = Test { name: "TCP_STREAM", amount: 200_000_000, unit: "Mbit/s" };
const TCP_CRR: Test = Test { name: "TCP_CRR", amount: 1500, unit: "per s" };

pub struct Netperf<'a> {
    cluster: &'a Cluster,
    /// For each node, a Service whose backend is there.
    services: HashMap<&'a str, Service>,
    _servers: Vec<Daemon>,
}

impl<'a> Netperf<'a> {
    pub fn start(cluster: &'a Cluster) -> Result<Self> {
        let ports = json!([
            { "name": "control", "protocol": "TCP", "port": CONTROL_PORT },
            { "name": "tcp", "protocol": "TCP", "port": DATA_PORT },
            { "name": "udp", "protocol": "UDP", "port": DATA_PORT },
        ]);
        let (mut services, mut servers) = (HashMap::new(), Vec::new());
        for node in &cluster.nodes {
            let pod = &node.servers[0];
            servers.push(Daemon::start(&pod.name, pod.command("netserver").args(["-D", "-4"]))?);
            let control = pod.ips.at(Family::V4, CONTROL_PORT);
            eventually("netserver listens", || {
                Client::connect(&node.client, Transport::Tcp, control)
            })?;
            let service = Service::create(&cluster.api, &json!({ "ports": ports }))?;
            service.set_slices("main", &ports, &[pod.into()])?;
            services.insert(node.host.name.as_str(), service);
        }
        cluster.settle()?;
        Ok(Self { cluster, services, _servers: servers })
    }

    /// One run from a pod on `from` to the backend on `to`: by its Service, or else directly.
    fn run(&self, test: Test, from: &str, to: &str, by_service: bool) -> Result<f64> {
        let ips =
            if by_service { self.services[to].ips } else { node(self.cluster, to)?.servers[0].ips };
        netperf(&node(self.cluster, from)?.client, test, ips.of(Family::V4))
    }

    pub fn compare(&self, report: &mut Report, rounds: usize) -> Result<()> {
        for (is_remote, targets) in
            [(false, [1.15, 1.15, 1.15, 0.95]), (true, [1.05, 1.05, 0.95, 0.95])]
        {
            for (test, target) in [TCP_RR, UDP_RR, TCP_STREAM, TCP_CRR].into_iter().zip(targets) {
                let samples = Samples::interleaved(&CONTENDERS, rounds, |name| {
                    self.run(test, name, if is_remote { FAR } else { name }, name != NO_PROXY)
                })?;
                let name = format!(
                    "{}, {}",
                    test.name,
                    if is_remote { "another node" } else { "same node" }
                );
                report.compare(&test.measure(&name), &samples, [ZONELB, NFTABLES], Some(target));
            }
        }
        for test in [TCP_RR, UDP_RR, TCP_STREAM] {
            let samples = Samples::interleaved(&CONTENDERS, rounds, |name| {
                self.run(test, name, name, false)
            })?;
            let name = format!("{}, not through a Service", test.name);
            report.compare(&test.measure(&name), &samples, [ZONELB, NO_PROXY], Some(0.97));
        }
        Ok(())
    }

    /// The second zonelb node's agent was stopped before the load came, so its tables are small.
    pub fn compare_set_up(
        &self,
        report: &mut Report,
        rounds: usize,
        services: usize,
    ) -> Result<()> {
        let samples = Samples::interleaved(&["many", "10"], rounds, |size| {
            let name = if size == "10" { XDP } else { ZONELB };
            self.run(TCP_CRR, name, name, true)
        })?;
        let name = format!("TCP_CRR at {services} Services and at 10");
        report.compare(&TCP_CRR.measure(&name), &samples, ["many", "10"], Some(0.95));
        Ok(())
    }
}

impl Test {
    const fn measure(self, name: &str) -> Measure<'_> {
        Measure { name, unit: self.unit, less_is_better: false }
    }
}

/// CUBIC is named because a machine that defaults to BBR would mostly measure its pacing timers.
fn netperf(client: &Host, test: Test, to: IpAddr) -> Result<f64> {
    let Test { name, amount, .. } = test;
    let cpu = std::thread::available_parallelism()?.get() - 1;
    let printed = client.run(&format!(
        "timeout 60 netperf -H {to} -t {name} -l -{amount} -T {cpu},{cpu} -P 0 -- -P ,{DATA_PORT} -R 1 -K cubic,cubic -o THROUGHPUT"
    ))?;
    printed.trim().parse().with_context(|| format!("netperf printed {printed:?}"))
}
