//! netperf along each way that traffic takes, with two nodes for each contender.

use std::{collections::HashMap, net::IpAddr};

use anyhow::{Context, Result};
use lb_tests::{
    cluster::Cluster,
    eventually,
    host::{Family, Host, Ips},
    netperf::{CONTROL_PORT, DATA_PORT, TCP_CRR, TCP_RR, TCP_STREAM, Test, UDP_RR},
    objects::Service,
    process::Daemon,
    proxy::Proxy,
    traffic::{Client, Transport},
};
use serde_json::json;

use super::{LIMIT, NFTABLES, NO_PROXY, OBSERVE, OFF, XDP, ZONELB, node, pair::Pair};
use crate::report::{Measure, Report, Samples};

/// netperf takes one number for both the port that it connects to and the one that it serves.
const FIRST_NODE_PORT: u16 = 30_100;
const CONTENDERS: [(&str, &str); 6] = [
    (ZONELB, "zonelb2"),
    (OFF, "off2"),
    (OBSERVE, "observe2"),
    (NFTABLES, "nft2"),
    (NO_PROXY, "none2"),
    (LIMIT, "limit2"),
];

/// From where to where. A contender without a proxy goes to the pod's own address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Way {
    Far,
    Near,
    Far6,
    Near6,
    Endpoint,
    Bystander,
    Tunnel,
    NodePortNear,
    NodePortFar,
}

const ROWS: [(Way, &str, &[Test]); 9] = [
    (Way::Far, "ClusterIP on another node", &[TCP_RR, UDP_RR, TCP_STREAM, TCP_CRR]),
    (Way::Near, "ClusterIP on the same node", &[TCP_RR, UDP_RR, TCP_STREAM, TCP_CRR]),
    (Way::Far6, "IPv6 ClusterIP on another node", &[TCP_RR, UDP_RR, TCP_STREAM, TCP_CRR]),
    (Way::Near6, "IPv6 ClusterIP on the same node", &[TCP_RR, UDP_RR, TCP_STREAM, TCP_CRR]),
    (Way::Endpoint, "An endpoint's own address", &[TCP_RR]),
    (Way::Bystander, "A pod that is no endpoint", &[TCP_RR, TCP_CRR]),
    (Way::Tunnel, "ClusterIP through VXLAN", &[TCP_RR, TCP_STREAM, TCP_CRR]),
    (Way::NodePortNear, "NodePort, backend on that node", &[TCP_RR, TCP_STREAM]),
    (Way::NodePortFar, "NodePort, backend on another", &[TCP_RR, TCP_STREAM]),
];

#[derive(Clone)]
struct Path {
    from: Host,
    to: IpAddr,
    /// For control, and for data.
    ports: [u16; 2],
}

pub(super) struct Netperf<'a> {
    cluster: &'a Cluster,
    paths: HashMap<(&'static str, Way), Path>,
    services: Vec<Service>,
    servers: Vec<Daemon>,
    observers: Vec<Daemon>,
    pairs: Vec<Pair<'a>>,
}

impl<'a> Netperf<'a> {
    fn serve(&mut self, pod: &Host) -> Result<()> {
        self.servers.push(Daemon::start(&pod.name, pod.command("netserver").args(["-D", "-6"]))?);
        eventually("netserver listens", || {
            Client::connect(pod, Transport::Tcp, pod.ips.at(Family::V4, CONTROL_PORT))
        })
        .map(drop)
    }

    fn observe(&mut self, node: &Host) -> Result<()> {
        let mut command = Proxy::Zonelb(&["--observe"]).command(node, &[])?.context("no agent")?;
        let agent = Daemon::start(&format!("observer-{}", node.name), &mut command)?;
        eventually("it observes", || {
            agent.log().contains("the tables are complete").then_some(()).context("not yet")
        })?;
        self.observers.push(agent);
        Ok(())
    }

    /// They would be in the way of the control plane's measurements.
    pub(super) fn stop_observers(&mut self) {
        self.observers.clear();
    }

    /// Returns its ClusterIPs. With `node_ports`, data goes to the second of those.
    fn expose(&mut self, pod: &Host, node_ports: Option<[u16; 2]>) -> Result<Ips> {
        let data = node_ports.map_or(DATA_PORT, |it| it[1]);
        let ports =
            [("control", "TCP", CONTROL_PORT, 0), ("tcp", "TCP", data, 1), ("udp", "UDP", data, 1)];
        let ports = json!(ports.map(|(name, protocol, port, place)| json!({ "name": name, "protocol": protocol, "port": port, "nodePort": node_ports.map(|it| it[place]) })));
        let service = Service::create(
            &self.cluster.api,
            &json!({ "ports": ports, "type": node_ports.map_or("ClusterIP", |_| "NodePort") }),
        )?;
        service.set_slices("main", &ports, &[pod.into()])?;
        let ips = service.ips;
        self.services.push(service);
        Ok(ips)
    }

    pub(super) fn start(cluster: &'a Cluster) -> Result<Self> {
        let mut this = Self {
            cluster,
            paths: HashMap::new(),
            services: Vec::new(),
            servers: Vec::new(),
            observers: Vec::new(),
            pairs: Vec::new(),
        };
        let (usual, mut node_ports) =
            ([CONTROL_PORT, DATA_PORT], (FIRST_NODE_PORT..).step_by(2).map(|it| [it, it + 1]));
        for (name, other) in CONTENDERS {
            let ([near, far], mut pair) = (
                [node(cluster, name)?, node(cluster, other)?],
                Pair::new([node(cluster, name)?, node(cluster, other)?])?,
            );
            let (has_proxy, address) =
                ([ZONELB, OFF, OBSERVE, NFTABLES].contains(&name), |pod: &Host| {
                    pod.ips.of(Family::V4)
                });
            for (ways, from, pod) in [
                (&[Way::Far, Way::Far6][..], &near.client, &far.servers[0]),
                (&[Way::Near, Way::Near6], &near.client, &near.servers[0]),
                (&[Way::Tunnel], &pair.tunnelled[0], &pair.tunnelled[1]),
            ] {
                this.serve(pod)?;
                let ips = if has_proxy { this.expose(pod, None)? } else { pod.ips };
                for (way, to) in ways.iter().zip(ips.0) {
                    this.paths.insert((name, *way), Path { from: from.clone(), to, ports: usual });
                }
            }
            this.serve(&far.servers[1])?;
            for (way, pod) in [Way::Endpoint, Way::Bystander].into_iter().zip(&far.servers) {
                this.paths.insert(
                    (name, way),
                    Path { from: near.client.clone(), to: address(pod), ports: usual },
                );
            }
            for ((way, node), ports) in [(Way::NodePortNear, near), (Way::NodePortFar, far)]
                .into_iter()
                .filter(|_| has_proxy)
                .zip(&mut node_ports)
            {
                this.expose(&node.servers[0], Some(ports))?;
                this.paths.insert(
                    (name, way),
                    Path { from: cluster.outside.clone(), to: address(&near.host), ports },
                );
            }
            if name == OBSERVE {
                [near, far].into_iter().try_for_each(|it| this.observe(&it.host))?;
            }
            if name == LIMIT {
                pair.attach_limit()?;
            }
            this.pairs.push(pair);
        }
        let spare = node(cluster, XDP)?;
        this.serve(&spare.servers[0])?;
        let to = this.expose(&spare.servers[0], None)?.of(Family::V4);
        this.paths.insert((XDP, Way::Near), Path { from: spare.client.clone(), to, ports: usual });
        cluster.settle().map(|()| this)
    }

    /// Measures the rows that have `filter` in their name.
    pub(super) fn compare(&self, report: &mut Report, rounds: usize, filter: &str) -> Result<()> {
        for (way, title, tests) in ROWS {
            let contenders: Vec<_> = CONTENDERS
                .iter()
                .map(|it| it.0)
                .filter(|it| self.paths.contains_key(&(*it, way)))
                .collect();
            for test in tests {
                let name = format!("{title}, {}", test.name);
                if name.contains(filter) {
                    let samples = Samples::interleaved(&contenders, rounds, |it| {
                        self.paths[&(it, way)].run(*test)
                    })?;
                    report.compare(&Measure::rate(&name, test.unit), &samples, [ZONELB, NFTABLES]);
                }
            }
        }
        Ok(())
    }

    /// The second zonelb node's agent was stopped before the load came, so its tables are small.
    pub(super) fn compare_set_up(
        &self,
        report: &mut Report,
        rounds: usize,
        services: usize,
    ) -> Result<()> {
        let samples = Samples::interleaved(&["many", "10"], rounds, |size| {
            self.paths[&(if size == "10" { XDP } else { ZONELB }, Way::Near)].run(TCP_CRR)
        })?;
        let name = format!("TCP_CRR at {services} Services and at 10");
        report.compare(&Measure::rate(&name, TCP_CRR.unit), &samples, ["many", "10"]);
        Ok(())
    }
}

impl Path {
    fn run(&self, test: Test) -> Result<f64> {
        test.run(self.to, self.ports, |line| self.from.run(&format!("timeout 60 {line}")))
    }
}
