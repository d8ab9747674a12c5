//! What else runs on a node goes on working. Every cluster also drops conntrack's INVALID packets.

use std::net::{SocketAddr, UdpSocket};

use lb_tests::{network::lan_ips, objects::SERVICE_PORT};

use crate::{clients::ask_unconnected, prelude::*};

scenarios! {
    a_forward_rule_sees_the_real_backend_and_blocks_it,
    a_sidecar_sees_the_cluster_ip,
    a_node_local_cache_gets_the_queries_for_its_address,
    other_tc_programs_still_run,
    a_source_port_that_equals_a_node_port_gets_its_replies,
    a_device_without_an_ethernet_header_is_served[AnyNetwork],
}

/// A NetworkPolicy as an engine would write it. Returns the command that lifts it.
pub(crate) fn block(node: &Node, from: &Host, to: &Host) -> Result<String> {
    let ([from_v4, from_v6], [to_v4, to_v6]) = (from.ips.0, to.ips.0);
    node.host.nft(&format!(
        "table inet {} {{ chain policy_rules {{ type filter hook forward priority -1;
            ip saddr {from_v4} ip daddr {to_v4} drop; ip6 saddr {from_v6} ip6 daddr {to_v6} drop; }}; }}",
        from.name
    ))?;
    Ok(format!("delete table inet {}", from.name))
}

fn a_forward_rule_sees_the_real_backend_and_blocks_it(cluster: &Cluster) -> Result<()> {
    let [_, _, b1, _] = cluster.nodes()?;
    let (pod, server) = (b1.add_pod()?, &b1.servers[0]);
    let web = cluster.service(&json!({}), &[server.into()])?;
    let lift = block(b1, &pod, server)?;
    for (family, transport) in every_way() {
        expect_dropped(&pod, transport, web.at(family))?;
        ask(&b1.client, transport, web.at(family))?;
    }
    // However long it keeps trying.
    let insistent = Client::connect_from(
        &pod,
        Udp,
        any(web.at(Family::V4), 0),
        web.at(Family::V4),
        Duration::from_millis(10),
    )?;
    for _ in 0..20 {
        assert_eq!(Fate::of(insistent.ask())?, Fate::Dropped);
    }
    b1.host.nft(&lift)?;
    every_way().try_for_each(|(family, transport)| ask(&pod, transport, web.at(family)).map(drop))
}

fn a_sidecar_sees_the_cluster_ip(cluster: &Cluster) -> Result<()> {
    let [_, _, b1, c1] = cluster.nodes()?;
    let pod = c1.add_pod()?;
    let web = cluster.service(&json!({}), &[(&b1.servers[0]).into()])?;
    let [v4, v6] = web.ips.0;
    pod.nft(&format!(
        "table inet mesh {{ chain out {{ type nat hook output priority -100;
            ip daddr {v4} tcp dport 80 redirect to :{SERVER_PORT}; ip6 daddr {v6} tcp dport 80 redirect to :{SERVER_PORT}; }}; }}"
    ))?;
    FAMILIES.iter().try_for_each(|family| expect_reach(&pod, Tcp, web.at(*family), &[&pod]))
}

fn a_node_local_cache_gets_the_queries_for_its_address(cluster: &Cluster) -> Result<()> {
    let [_, _, b1, c1] = cluster.nodes()?;
    let dns = cluster.service(&json!({}), &[(&b1.servers[0]).into()])?;
    let [v4, v6] = dns.ips.0;
    // With a wider scope, MASQUERADE would give it to other scenarios' packets from the node to itself.
    c1.host.ip(&format!("addr add {v4}/32 dev lo scope host\naddr add {v6}/128 dev lo"))?;
    // The cache's own rules, which are how it gets past kube-proxy.
    let rules = format!(
        "ip daddr {v4} notrack; ip saddr {v4} notrack; ip6 daddr {v6} notrack; ip6 saddr {v6} notrack;"
    );
    c1.host.nft(&format!(
        "table inet cache {{ chain in {{ type filter hook prerouting priority raw; {rules} }}
                             chain out {{ type filter hook output priority raw; {rules} }}; }}"
    ))?;
    for family in FAMILIES {
        eventually("the address is usable", || {
            serve(&c1.host, "cache", dns.ips.at(family, SERVICE_PORT))
        })?;
    }
    eventually("the cache answers", || {
        for ((family, transport), from) in
            every_way().flat_map(|way| [(way, &c1.client), (way, &c1.host)])
        {
            let answer = ask(from, transport, dns.at(family))?;
            ensure!(answer.server == "cache", "{answer:?}");
        }
        Ok(())
    })?;
    expect_reach(&b1.client, Udp, dns.at(Family::V4), &[&b1.servers[0]])?;
    // Another Service may get these addresses.
    c1.host.ip(&format!("addr del {v4}/32 dev lo\naddr del {v6}/128 dev lo"))?;
    c1.host.nft("delete table inet cache")
}

/// Gives a pod's link a classic BPF filter in each direction that drops IPv4 packets of one size.
pub(crate) fn add_size_filter(node: &Node, pod: &Host, payload: usize) -> Result<()> {
    node.host.run(&format!("tc qdisc replace dev {} clsact", pod.name))?;
    // Load the frame's length, and return "shot" if it matches, else "unspecified".
    let code = format!("4,128 0 0 0,21 0 1 {},6 0 0 2,6 0 0 0", 14 + 20 + 8 + payload);
    for side in ["ingress", "egress"] {
        let filter = ["filter", "add", "dev", &pod.name, side, "bpf", "da", "bytecode", &code];
        lb_tests::process::output(node.host.command("tc").args(filter))?;
    }
    Ok(())
}

fn other_tc_programs_still_run(cluster: &Cluster) -> Result<()> {
    let [_, _, _, c1] = cluster.nodes()?;
    let (client, server) = (c1.add_pod()?, c1.add_pod()?);
    let web = cluster.service(&json!({}), &[(&server).into()])?;
    let flow = Client::connect(&client, Udp, web.at(Family::V4))?;
    flow.socket.set_read_timeout(Some(SILENCE))?;
    for (pod, size) in [(&server, 500), (&client, 600)] {
        eventually("the flow works", || flow.exchange(1000))?;
        add_size_filter(c1, pod, size)?;
        eventually("the filter sees the flow", || {
            flow.exchange(1000)?;
            ensure!(Fate::of(flow.exchange(size))? == Fate::Dropped, "the filter was skipped");
            Ok(())
        })?;
    }
    Ok(())
}

fn a_source_port_that_equals_a_node_port_gets_its_replies(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    for (family, transport) in every_way() {
        let to = cluster.outside.ips.at(family, SERVER_PORT);
        // From a pod, the CNI's masquerading keeps the port if it can.
        for (node, from) in [(a1, &a1.client), (b1, &b1.host)] {
            let source = any(to, node_port(&web, transport)?);
            let answer =
                Client::connect_from(from, transport, source, to, ANSWER_TIMEOUT)?.ask()?;
            assert_eq!(
                (answer.server.as_str(), answer.client.ip()),
                ("outside", node.host.ips.of(family))
            );
        }
    }
    Ok(())
}

/// Two tun devices joined by threads stand for WireGuard, which the kernel may lack.
fn a_device_without_an_ethernet_header_is_served(cluster: &Cluster) -> Result<()> {
    let [_, a2, b1, _] = cluster.nodes()?;
    let lan = spare_lan();
    let (remote, own) = (Host::create("remote", lan_ips(lan, 2))?, lan_ips(lan, 1));
    lb_tests::network::tunnel((&a2.host, own), (&remote, remote.ips))?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    crate::external::expect_node_ports_on(cluster, &remote, own, &web)?;
    cluster.update(&web, &[(&a2.servers[0]).into()])?;
    for family in FAMILIES {
        Client::connect(&remote, Tcp, own.at(family, node_port(&web, Tcp)?))?.exchange(100_000)?;
        let to: SocketAddr = own.at(family, node_port(&web, Udp)?);
        ask_unconnected(&remote.enter(|| Ok(UdpSocket::bind(any(to, 0))?))?, to)?;
    }
    cluster.update(&web, &[])?;
    every_way().try_for_each(|(family, transport)| {
        expect_refused(&remote, transport, own.at(family, node_port(&web, transport)?))
    })
}
