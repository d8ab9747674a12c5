//! Sends real connections through each mode, and prints where they landed.

mod bill;
mod slow_zone;
mod topology;

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::{Context, Result, ensure};
use comfy_table::{CellAlignment, Table, presets::ASCII_MARKDOWN};
use lb_tests::{
    api::SLICES,
    cluster::{Cluster, KUBECONFIG, Node, ZONE_LABEL, three_zones},
    eventually,
    host::{Family, Host},
    network::Network,
    objects::{Pod, Service, selecting},
    proxy::Proxy,
    sandbox,
    traffic::{Fate, SILENCE, Transport, fate, spread},
};
use serde_json::{Value, json};

const CONNECTIONS: usize = 300;

struct Demo<'a> {
    cluster: &'a Cluster,
    servers: Vec<&'a Host>,
}

pub(crate) fn run(keep: bool) -> Result<()> {
    let cluster = Cluster::start(Network::KIND, &three_zones(Proxy::Zonelb(&[])), |step| {
        eprintln!("... {step}");
    })?;
    let [a1, a2, b1, c1] = cluster.nodes()?;
    let demo = Demo {
        cluster: &cluster,
        servers: [a1, b1, c1]
            .map(|node| &node.servers[0])
            .into_iter()
            .chain([&a2.servers[0]])
            .collect(),
    };
    println!("\nNodes a1 and a2 are in zone a, b1 is in zone b, and c1 is in zone c.");
    demo.bill()?;
    println!(
        "\n== The modes ==\nA pod on each node opens {CONNECTIONS} \
         TCP connections\nto a ClusterIP. Each table counts them by the node whose pod answered."
    );
    let same_zone = json!({ "trafficDistribution": "PreferSameZone" });
    let (all, not_a2) = (&demo.servers[..], &demo.servers[..3]);
    let mut kept = Vec::new();
    for (name, title, spec, servers) in [
        ("anywhere", "No preference", json!({}), all),
        ("same-zone", "PreferSameZone", same_zone.clone(), all),
        (
            "same-node",
            "PreferSameNode, with no endpoint on a2",
            json!({ "trafficDistribution": "PreferSameNode" }),
            not_a2,
        ),
        (
            "local",
            "internalTrafficPolicy: Local, with no endpoint on a2",
            json!({ "internalTrafficPolicy": "Local" }),
            not_a2,
        ),
    ] {
        let (service, pods) = demo.deploy(name, &spec, servers)?;
        demo.show(title, &service, servers.len())?;
        kept.push((service, pods));
    }

    let (service, pods) = demo.deploy("zone-down", &same_zone, all)?;
    pods[1].set_ready(false)?;
    demo.show("PreferSameZone, after zone b has lost its endpoint", &service, all.len() - 1)?;
    kept.push((service, pods));

    let set_zone = |zone: Value| {
        cluster.patch_node(c1, &json!({ "metadata": { "labels": { ZONE_LABEL: zone } } }))
    };
    set_zone(Value::Null)?;
    let (service, _pods) = demo.deploy("no-zone", &same_zone, all)?;
    demo.show(
        "PreferSameZone, with one endpoint on a node that has no zone label (c1)",
        &service,
        all.len(),
    )?;
    demo.explain("no-zone --node a1")?;
    set_zone("c".into())?;

    println!(
        "\n$ lbctl dump --service same-zone   # on a1\n{}",
        a1.lbctl("dump --service same-zone")?
    );
    let _shop = demo.cap()?;
    demo.drain()?;
    demo.slow_zone()?;
    demo.failover()?;
    if keep { hold_open() } else { Ok(()) }
}

impl Demo<'_> {
    fn deploy(&self, name: &str, spec: &Value, servers: &[&Host]) -> Result<(Service, Vec<Pod>)> {
        let api = &self.cluster.api;
        let pods =
            servers.iter().map(|server| Pod::create(api, name, server)).collect::<Result<_>>()?;
        Ok((Service::named(api, name, &selecting(name, spec))?, pods))
    }

    /// Waits until the controller has written this many ready endpoints, and every node has them.
    fn await_endpoints(&self, service: &Service, ready: usize) -> Result<()> {
        let selector =
            format!("{SLICES}?labelSelector=kubernetes.io/service-name={}", service.name);
        eventually("the controller has written the slices", || {
            let slices = self.cluster.api.get(&selector)?;
            let slices = slices["items"].as_array().context("no list")?;
            let endpoints =
                slices.iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
            ensure!(
                endpoints.filter(|it| it["conditions"]["ready"] == true).count() == 2 * ready,
                "not yet"
            );
            Ok(())
        })?;
        self.cluster.settle()
    }

    fn show(&self, title: &str, service: &Service, ready: usize) -> Result<()> {
        self.await_endpoints(service, ready)?;
        let mut table = Table::new();
        let to = self.cluster.nodes.iter().map(|node| format!("to {}", node.host.name));
        table.load_style(ASCII_MARKDOWN);
        table.set_header(
            ["from".to_owned()]
                .into_iter()
                .chain(to)
                .chain(["in its zone".into(), "lbctl says".into()]),
        );
        for node in &self.cluster.nodes {
            table.add_row(self.row(node, service)?);
        }
        for column in table.column_iter_mut().skip(1).take(self.cluster.nodes.len() + 1) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        println!("\n{title}\n{table}");
        Ok(())
    }

    fn row(&self, from: &Node, service: &Service) -> Result<Vec<String>> {
        let to = service.at(Family::V4);
        let is_dropped = fate(&from.client, Transport::Tcp, to, 3 * SILENCE)? == Fate::Dropped;
        let landed =
            spread(&from.client, Transport::Tcp, to, if is_dropped { 0 } else { CONNECTIONS })?;
        let count = |node: &Node| {
            let on_node = landed.iter().filter(|(pod, _)| pod.starts_with(&node.host.name));
            on_node.map(|(_, count)| count).sum::<usize>()
        };
        let zone = |node: &Node| node.host.place.clone().map(|(_, zone)| zone);
        let in_zone: usize =
            self.cluster.nodes.iter().filter(|node| zone(node) == zone(from)).map(count).sum();

        let mut row = vec![from.host.name.clone()];
        row.extend(self.cluster.nodes.iter().map(|node| count(node).to_string()));
        row.push(if is_dropped {
            "dropped".into()
        } else {
            format!("{}%", 100 * in_zone / CONNECTIONS)
        });
        let frontend = from.dump(&format!("services --service {}", service.name))?[0].take();
        let text = |key| frontend[key].as_str().unwrap_or_default();
        row.push(format!("{}: {}", text("scope"), text("why")));
        Ok(row)
    }
}

/// The script lives in the sandbox's own `/run`, so it goes when the sandbox does.
fn hold_open() -> Result<()> {
    let pid = sandbox::outer_pid()?;
    fs::write(
        "/run/on",
        format!(
            "#!/bin/sh\nexport KUBECONFIG={KUBECONFIG} PATH='{}' HOME=/run\necho $$ > '{}/cgroup.procs'\n\
             host=$1; shift\nexec nsenter --target {pid} --mount --pid nsenter --net=/run/netns/$host \"$@\"\n",
            sandbox::search_path()?.display(),
            sandbox::cgroup()?.display(),
        ),
    )?;
    fs::set_permissions("/run/on", fs::Permissions::from_mode(0o755))?;
    println!(
        "The cluster stays open until Ctrl-C. In another terminal, as root, run commands on its hosts:\n
    on=/proc/{pid}/root/run/on
    $on a1 kubectl get services,endpointslices
    $on a1 kubectl patch service anywhere -p '{{\"spec\":{{\"trafficDistribution\":\"PreferSameZone\"}}}}'
    $on a1 lbctl --pin-dir /run/bpf/a1 dump
    $on a1-client bash\n
The hosts are the nodes a1, a2, b1 and c1, their pods (a1-client, a1-web0 and so on), and `outside`."
    );
    loop {
        std::thread::park();
    }
}
