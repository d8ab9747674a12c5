//! Every kind of client and backend: the node's own sockets, hostNetwork pods, a pod and itself.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use crate::prelude::*;

scenarios! {
    the_nodes_sockets_see_only_the_frontend,
    an_unconnected_socket_of_the_node_keeps_its_backend,
    host_network_backends_answer_pods_and_nodes,
    a_pod_reaches_itself,
    a_new_pods_first_packet_is_translated,
}

fn mapped(address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(ip) => (ip.to_ipv6_mapped(), address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

fn the_nodes_sockets_see_only_the_frontend(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let servers = [&a1.servers[0], &b1.servers[0]];
    let web = cluster.service(&json!({}), &servers.map(Endpoint::from))?;
    for to in [web.at(Family::V4), web.at(Family::V6), mapped(web.at(Family::V4))] {
        for transport in TRANSPORTS {
            expect_reach(&a1.host, transport, to, &servers)?;
            assert_eq!(
                Client::connect(&a1.host, transport, to)?.socket.peer_addr()?.as_socket(),
                Some(to)
            );
        }
    }
    Ok(())
}

/// Asks through an unconnected socket, and checks that the answer seems to come from `to`.
pub(crate) fn ask_unconnected(socket: &UdpSocket, to: SocketAddr) -> Result<Answer> {
    let mut buffer = [0; 128];
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    socket.send_to(b"?", to)?;
    let (len, from) =
        socket.recv_from(&mut buffer).with_context(|| format!("no answer from {to}"))?;
    ensure!(from == to, "asked {to}, and {from} answered");
    Ok(Answer::parse(&buffer[..len])?)
}

fn an_unconnected_socket_of_the_node_keeps_its_backend(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, c1] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&a1.servers[0]).into(), (&b1.servers[0]).into()])?;
    let other = cluster.service(&json!({}), &[(&c1.servers[0]).into()])?;
    for view in [
        |it: &Service| it.at(Family::V4),
        |it: &Service| it.at(Family::V6),
        |it: &Service| mapped(it.at(Family::V4)),
    ] {
        let socket = a1.host.enter(|| Ok(UdpSocket::bind(any(view(&web), 0))?))?;
        let first = ask_unconnected(&socket, view(&web))?;
        for _ in 0..30 {
            assert_eq!(ask_unconnected(&socket, view(&web))?, first);
            assert_eq!(ask_unconnected(&socket, view(&other))?.server, c1.servers[0].name);
        }
    }
    Ok(())
}

fn host_network_backends_answer_pods_and_nodes(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let servers = [&a1.host, &b1.host];
    let web = cluster.service(&json!({ "type": "NodePort" }), &servers.map(Endpoint::from))?;
    for (family, transport) in every_way() {
        expect_reach(&a1.client, transport, web.at(family), &servers)?;
        expect_reach(&a1.host, transport, web.at(family), &servers)?;
        expect_reach(
            &cluster.outside,
            transport,
            a1.host.ips.at(family, node_port(&web, transport)?),
            &servers,
        )?;
    }
    Ok(())
}

fn a_pod_reaches_itself(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let pod = &a1.servers[1];
    let web = cluster.service(&json!({}), &[pod.into()])?;
    for (family, transport) in every_way() {
        let client = Client::connect(pod, transport, web.at(family))?;
        for _ in 0..5 {
            let answer = client.exchange(1000)?;
            assert_eq!(answer.server, pod.name);
            assert_ne!(answer.client.ip(), pod.ips.of(family));
        }
    }
    Ok(())
}

fn a_new_pods_first_packet_is_translated(cluster: &Cluster) -> Result<()> {
    let [_, a2, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&b1.servers[0]).into()])?;
    for family in FAMILIES {
        // UDP is not sent again, so an answer proves that the first packet was enough.
        assert_eq!(ask(&a2.add_pod()?, Udp, web.at(family))?.server, b1.servers[0].name);
    }
    Ok(())
}
