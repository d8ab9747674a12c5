//! The way in: observe under kube-proxy, read the advice, switch, and measure the saving.

use std::process::Command;

use anyhow::{Context, Result};
use lb_tests::{
    api::SERVICES,
    cluster::{Cluster, KUBECONFIG},
    eventually,
    host::Family,
    load,
    objects::Pod,
    process::{Daemon, output},
    proxy::Proxy,
    traffic::{Client, SERVER_PORT, Transport::Tcp},
};
use serde_json::json;

use super::Demo;

const OPEN: &str = "--metrics-bind-address=0.0.0.0:10449";

impl Demo<'_> {
    /// There is no kubelet to forward ports here, so the plugin is given the agents' addresses.
    pub(super) fn plugin_command(&self, arguments: &str) -> Command {
        let agents = self.cluster.nodes.iter().filter(|_| !arguments.starts_with("zone"));
        let mut command = self.cluster.outside.command("kubectl-zonelb");
        command.args(arguments.split_whitespace()).args(["--kubeconfig", KUBECONFIG]);
        command.args(agents.map(|it| format!("--agent={}", it.host.ips.at(Family::V4, 10_449))));
        command
    }

    pub(super) fn plugin(&self, arguments: &str) -> Result<()> {
        let text = output(&mut self.plugin_command(arguments))?;
        println!("\n$ kubectl zonelb {arguments}\n{}", text.trim_end());
        Ok(())
    }

    fn start_agents(&self, flags: &[&str]) -> Result<()> {
        self.cluster.nodes.iter().try_for_each(|node| node.spawn_proxy(flags))?;
        for node in &self.cluster.nodes {
            eventually("the agent has started", || {
                node.with_proxy(Daemon::log)?
                    .contains("the tables are complete")
                    .then_some(())
                    .context("not yet")
            })?;
        }
        Ok(())
    }

    /// Starts what the chart's Deployment runs. The API server is on the switch, and the machine outside is a database.
    fn place_peers(&self) -> Result<Daemon> {
        let Cluster { outside, switch, api, .. } = self.cluster;
        let mut command = outside.command("kubectl-zonelb");
        let discovery = Daemon::start(
            "discovery",
            command.args(["zone", "discover", "--watch", "--kubeconfig", KUBECONFIG]),
        )?;
        eventually("the ranges are found", || {
            api.get("/api/v1/namespaces/kube-system/configmaps/zonelb-ranges")
        })?;
        let (server, database) = (switch.ips.of(Family::V4), outside.ips.of(Family::V4));
        outside.run(&format!(
            "kubectl-zonelb zone set a --range api-server={server} --kubeconfig {KUBECONFIG}"
        ))?;
        self.plugin(&format!("zone set c --range orders-db={database}"))?;
        Ok(discovery)
    }

    pub(super) fn bill(&self) -> Result<()> {
        let (cluster, [a1, a2, b1, c1]) = (self.cluster, self.cluster.nodes()?);
        println!(
            "\n== The bill ==\nkube-proxy serves the cluster, and zonelb is installed with --observe."
        );
        let mut kube_proxies = Vec::new();
        for node in &cluster.nodes {
            node.wipe_proxy()?;
            let mut command =
                Proxy::KubeProxy("nftables").command(&node.host, &[])?.context("no kube-proxy")?;
            kube_proxies
                .push(Daemon::start(&format!("kube-proxy-{}", node.host.name), &mut command)?);
        }
        self.start_agents(&["--observe", OPEN])?;
        let (api, _pods) = self.deploy("api", &json!({}), &self.servers)?;
        let broker = &c1.servers[1];
        let named = [
            ("kafka", broker),
            ("web", &a1.client),
            ("web", &a2.client),
            ("web", &b1.client),
            ("web", &c1.client),
        ];
        let _named = named.map(|(app, host)| Pod::create(&cluster.api, app, host));
        let kafka = json!({ "metadata": { "name": "kafka" }, "spec": { "clusterIP": "None", "selector": { "app": "kafka" } } });
        cluster.api.create(SERVICES, &kafka)?;
        self.await_endpoints(&api, self.servers.len())?;
        let producer = Client::connect(&a1.client, Tcp, broker.ips.at(Family::V4, SERVER_PORT))?;
        let _zones = self.place_peers()?;
        let _spark = Pod::create(&cluster.api, "spark", &b1.servers[1])?;
        let others = [(&b1.servers[1], a2.servers[1].ips), (&a2.client, cluster.outside.ips)]
            .map(|(from, to)| Client::connect(from, Tcp, to.at(Family::V4, SERVER_PORT)));
        let others = others.into_iter().collect::<Result<Vec<_>>>()?;
        let round = || {
            others.iter().try_for_each(|it| it.exchange(3000).map(drop))?;
            for node in &cluster.nodes {
                let client = Client::connect(&node.client, Tcp, api.at(Family::V4))?;
                client.exchange(10_000).and_then(|_| client.abort())?;
            }
            producer.exchange(8000).map(drop)
        };
        load::repeating(round, || {
            let top = "top -A --price-per-gb 0.02 --interval 3s";
            self.plugin(top)?;
            println!(
                "\nThe flag is dropped, kube-proxy is stopped, and the advice is taken. The clients go on meanwhile."
            );
            self.start_agents(&[OPEN])?;
            drop(kube_proxies);
            api.patch(&json!({ "spec": { "trafficDistribution": "PreferSameZone" } }))?;
            for node in &cluster.nodes {
                eventually("the hints are in force", || {
                    (node.dump("services -s api")?[0]["scope"] == "same_zone")
                        .then_some(())
                        .context("not yet")
                })?;
            }
            self.plugin(top)
        })?;
        println!(
            "\nA job exchanges 31 MB with Kafka and is deleted, and an idle pod gets its address. There is no Prometheus here."
        );
        let job = Pod::create(&cluster.api, "job", &a1.servers[1])?;
        Client::connect(&a1.servers[1], Tcp, broker.ips.at(Family::V4, SERVER_PORT))
            .and_then(|it| (0..31).try_for_each(|_| it.exchange(500_000).map(drop)))?;
        drop(job);
        let _idle = Pod::create(&cluster.api, "idle", &a1.servers[1])?;
        self.plugin("bill --by workload")?;
        for node in &cluster.nodes {
            node.host.nft("delete table ip kube-proxy\ndelete table ip6 kube-proxy")?;
        }
        cluster.api.delete(&format!("{SERVICES}/kafka"))
    }
}
