//! ICMP errors, path MTU discovery and fragments.

use lb_tests::network::{Pods, address, lan_ips, routes};

use crate::{
    external::{add_nic, expect_node_ports_on},
    prelude::*,
};

scenarios! {
    a_closed_backend_port_is_refused,
    big_transfers_arrive_whole,
    path_mtu_discovery_crosses_a_narrow_hop,
}

fn a_closed_backend_port_is_refused(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = Service::create(&cluster.api, &json!({ "type": "NodePort" }))?;
    for server in [&a1.servers[0], &b1.servers[0], &b1.host] {
        web.set_slices("main", &ports(9), &[server.into()])?;
        cluster.settle()?;
        for (family, transport) in every_way() {
            expect_refused(&a1.client, transport, web.at(family))?;
            expect_refused(&a1.host, transport, web.at(family))?;
            expect_refused(
                &cluster.outside,
                transport,
                a1.host.ips.at(family, node_port(&web, transport)?),
            )?;
        }
    }
    Ok(())
}

/// The first datagrams that are too big for the path are lost, and teach their sender its MTU.
fn exchange_after_discovery(client: &Client, len: usize) -> Result<()> {
    client.socket.set_read_timeout(Some(SILENCE))?;
    lb_tests::within(Duration::from_secs(10), &format!("{len} bytes get through"), || {
        client.exchange(len).map(drop)
    })
}

/// Over VXLAN this also sends 1500 bytes into a tunnel of 1450.
fn big_transfers_arrive_whole(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    for server in [&a1.servers[0], &b1.servers[0], &a1.client] {
        let web = cluster.service(&json!({ "type": "NodePort" }), &[server.into()])?;
        for (family, transport) in every_way() {
            let on_node = a1.host.ips.at(family, node_port(&web, transport)?);
            for (from, to) in [
                (&a1.client, web.at(family)),
                (&a1.host, web.at(family)),
                (&cluster.outside, on_node),
            ] {
                let client = Client::connect(from, transport, to)?;
                let case =
                    || format!("{transport:?} from {} to {to} on {}", from.name, server.name);
                if transport == Tcp {
                    client.exchange(1_000_000).with_context(case)?;
                } else {
                    [200, 1450, 2000, 60_000]
                        .iter()
                        .try_for_each(|len| exchange_after_discovery(&client, *len))
                        .with_context(case)?;
                }
            }
        }
    }
    Ok(())
}

/// client (1500) - router (1300) - router - node (1500). Neither end's own link shows the limit.
fn path_mtu_discovery_crosses_a_narrow_hop(cluster: &Cluster) -> Result<()> {
    let [_, a2, b1, _] = cluster.nodes()?;
    let (near, nic) = add_nic(cluster, a2, spare_lan(), 1500)?;
    let narrow = spare_lan();
    let far = Host::create("far-router", lan_ips(narrow, 2))?;
    let last = spare_lan();
    let client = Host::create("far-client", lan_ips(last, 2))?;
    cluster.network.cable((&near, "narrow"), (&far, "narrow"), 1300)?;
    cluster.network.cable((&far, "eth1"), (&client, "eth0"), 1500)?;
    let beyond = [format!("192.168.{last}.0/24"), format!("fd00:f:{last:x}::/64")];
    let beyond = beyond.each_ref().map(String::as_str);
    near.ip(&[
        address("narrow", lan_ips(narrow, 1)),
        routes(beyond, far.ips),
        routes(["default"; 2], nic),
    ]
    .concat())?;
    far.ip(&[
        address("narrow", far.ips),
        address("eth1", lan_ips(last, 1)),
        routes(["default"; 2], lan_ips(narrow, 1)),
    ]
    .concat())?;
    client.ip(&(address("eth0", client.ips) + &routes(["default"; 2], lan_ips(last, 1))))?;
    a2.host.ip(&routes(beyond, near.ips))?;
    for router in [&near, &far] {
        router.sysctl(&["ipv4/ip_forward=1", "ipv6/conf/all/forwarding=1"])?;
    }

    // New pods, as what they learn about the path would spare other scenarios the discovery.
    for server in [a2.add_pod()?, b1.add_pod()?] {
        let web = cluster.service(&json!({ "type": "NodePort" }), &[(&server).into()])?;
        expect_node_ports_on(cluster, &client, nic, &web)?;
        for family in FAMILIES {
            // While the client has not learnt the MTU, it offers the server segments of full size.
            client.run(family.pick("ip -4 route flush cache", "ip -6 route flush cache"))?;
            Client::connect(&client, Tcp, nic.at(family, node_port(&web, Tcp)?))?
                .exchange(500_000)?;
            let learnt = server.run(&format!("ip -{} route show cache", family.pick(4, 6)))?;
            ensure!(learnt.contains("mtu 1300"), "{} has learnt {learnt:?}", server.name);
            // Such IPv6 fragments do not get through the tunnel under kube-proxy either.
            if cluster.network.pods == Pods::Vxlan
                && family == Family::V6
                && server.place == b1.host.place
            {
                continue;
            }
            exchange_after_discovery(
                &Client::connect(&client, Udp, nic.at(family, node_port(&web, Udp)?))?,
                8000,
            )
            .with_context(|| format!("{family:?} to {}", server.name))?;
        }
    }
    Ok(())
}
