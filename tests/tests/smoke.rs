//! The agent on another kernel and architecture. It runs in the machine that `cargo xtask vm`
//! starts, which plays a node with two pods, and has the sandbox's API server for its gateway.

use std::{fs, net::Ipv6Addr, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use lb_tests::{
    api::{Api, NODES},
    cluster::http_get,
    control_plane::{TOKEN, kubeconfig},
    host::{FAMILIES, Host},
    load::Held,
    network::{self, CLUSTER_CIDR, Network, SERVICE_CIDR, lan_ips, node_ips, pod_ips},
    objects::{Endpoint, Service},
    process::Daemon,
    traffic::{self, Client, SERVER_PORT, TRANSPORTS, Transport},
    within,
};
use serde_json::{Value, json};

const GATEWAY: [u8; 4] = [10, 0, 2, 2];

/// Keeps the `held` connections busy meanwhile: an idle UDP flow would expire.
fn start_agent(node: &Host, more: &[&str], held: &Held) -> Result<Daemon> {
    let mut command = Command::new("lb-agent");
    command.args(["--kubeconfig=/run/kubeconfig", "--hostname-override", &node.name]);
    command.args(["--cluster-cidr", &CLUSTER_CIDR.join(",")]).args(more);
    let agent = Daemon::start("agent", &mut command)?;
    // Under emulation the verifier takes seconds for each program, and a poll is costly too.
    let outcome = within(Duration::from_mins(3), "the agent is healthy", || {
        std::thread::sleep(Duration::from_millis(500));
        if let Err(error) = held.check() {
            return Ok(Err(error));
        }
        ensure!(http_get(node, ([127, 0, 0, 1], 10256).into(), "/healthz")?.status == 200);
        Ok(Ok(()))
    });
    outcome.flatten().with_context(|| agent.tail())?;
    Ok(agent)
}

fn serving(name: &str, ips: lb_tests::host::Ips) -> Result<Host> {
    let host = Host::create(name, ips)?;
    traffic::serve(&host, name, (Ipv6Addr::UNSPECIFIED, SERVER_PORT).into())?;
    Ok(host)
}

#[test]
fn services_work_and_outlive_a_restart_with_a_resize() -> Result<()> {
    let name = std::env::var("ZONELB_VM").context("this test runs under `cargo xtask vm`")?;
    let (node, network) = (Host::current(&name, node_ips(1))?, Network::KIND);
    node.sysctl(&["ipv4/ip_forward=1", "ipv6/conf/all/forwarding=1"])?;
    let (client, server) = (serving("client", pod_ips(1, 2))?, serving("server", pod_ips(1, 3))?);
    network.connect(&node, 1, &client)?;
    network.connect(&node, 1, &server)?;
    let outside = serving("outside", lan_ips(0, 100))?;
    network.cable((&node, "lan"), (&outside, "eth0"), 1500)?;
    outside.ip(&network::address("eth0", outside.ips))?;
    node.ip(&(network::address("lan", node.ips) + &network::routes(SERVICE_CIDR, outside.ips)))?;

    let api = Api::at(GATEWAY.into());
    let addresses = node.ips.0.map(|ip| json!({ "type": "InternalIP", "address": ip }));
    api.create(
        NODES,
        &json!({ "metadata": { "name": name }, "status": { "addresses": addresses } }),
    )?;
    let service = |suffix, spec: Value, endpoints: &[Endpoint]| {
        let service = Service::named(&api, &format!("{name}-{suffix}"), &spec)?;
        service.set_endpoints(endpoints).map(|()| service)
    };
    let web = service("web", json!({ "type": "NodePort" }), &[(&server).into()])?;
    let empty = service("empty", json!({}), &[])?;
    fs::write("/run/kubeconfig", kubeconfig("10.0.2.2:6443", &format!("token: {TOKEN}")))?;
    let agent =
        start_agent(&node, &["--max-flows=1000", "--max-outside-flows=1000"], &Held::open(&[])?)?;

    let mut ways = Vec::new();
    for family in FAMILIES {
        ways.extend([&client, &server, &node].map(|from| (from, web.at(family))));
        for (transport, port) in
            TRANSPORTS.into_iter().zip(["/ports/0/nodePort", "/ports/1/nodePort"])
        {
            let answer =
                traffic::ask(&outside, transport, node.ips.at(family, web.allocated(port)?))?;
            assert_eq!(answer.server, server.name);
            Client::connect(&client, transport, web.at(family))?.exchange(20_000)?;
            traffic::expect_refused(&client, transport, empty.at(family))?;
            traffic::expect_refused(&node, transport, empty.at(family))?;
        }
        assert_eq!(
            traffic::ask(&client, Transport::Tcp, web.at(family))?.client.ip(),
            client.ips.of(family)
        );
    }
    let held = Held::open(&ways)?;
    drop(agent);
    held.check()?;
    let agent = start_agent(&node, &["--max-flows=2000", "--max-outside-flows=1000"], &held)?;
    held.check()?;

    let counters: Value = serde_json::from_str(&node.run("lbctl dump counters -o json")?)?;
    ensure!(counters["counters"]["shortcut_packets"].as_u64() > Some(0), "{counters}");
    println!("{}{}", agent.log(), node.run("lbctl check")?);
    drop(agent);
    println!("{}", node.run("lbctl uninstall")?);
    ensure!(!node.run("tc qdisc show")?.contains("clsact"));
    traffic::expect_dropped(&client, Transport::Tcp, ways[0].1)
}
