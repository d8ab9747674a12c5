//! Full tables.

use std::net::SocketAddr;

use lb_tests::{
    network::pod_ips,
    packet::{Body, ETHERNET, Packet, flags},
};
use socket2::{Domain, Protocol, Socket, Type};

use crate::prelude::*;

scenarios! {
    a_syn_flood_from_outside_starves_nobody[Shortcut, AnyNetwork, Alone],
    full_tables_refuse_new_flows_and_keep_the_old[Ours, AnyNetwork, Alone],
    a_service_that_does_not_fit_waits_for_room[Ours, AnyNetwork, Alone],
}

fn start_afresh(cluster: &Cluster, node: &Node, flags: &[&str]) -> Result<()> {
    node.wipe_proxy()?;
    cluster.restart_proxy(node, flags)
}

fn a_syn_flood_from_outside_starves_nobody(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    start_afresh(cluster, a1, &["--max-outside-flows=500", "--max-flows=500"])?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    let to = a1.host.ips.at(Family::V4, node_port(&web, Tcp)?);
    let established = Client::connect(&cluster.outside, Tcp, to)?;

    // The flood's ports stay silent, as forged sources would.
    cluster.outside.nft("table ip flood { chain in { type filter hook prerouting priority raw; tcp dport 2000-6999 drop; }; }")?;
    // The backend's own retransmissions would only stretch the wait for room.
    b1.servers[0].sysctl(&["ipv4/tcp_synack_retries=0"])?;
    let raw = cluster
        .outside
        .enter(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(255)))?))?;
    for port in 2000..7000 {
        let syn =
            Packet::new(cluster.outside.ips.at(Family::V4, port), to, Body::Tcp(flags::SYN, 1, 0));
        raw.send_to(&syn.bytes()?[ETHERNET..], &SocketAddr::new(to.ip(), 0).into())?;
    }
    ensure!(a1.counter("dropped_outside_flow_table_full")? >= 4000);
    expect_dropped(&cluster.outside, Tcp, to)?;
    established.exchange(100_000)?;
    expect_reach(&a1.client, Tcp, web.at(Family::V4), &[&b1.servers[0]])?;

    eventually("room returns", || {
        Client::connect_from(&cluster.outside, Tcp, any(to, 0), to, SILENCE)?.ask()
    })?;
    b1.servers[0].sysctl(&["ipv4/tcp_synack_retries=5"])?;
    established.ask().map(drop)
}

fn full_tables_refuse_new_flows_and_keep_the_old(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    start_afresh(cluster, a1, &["--snat-ports=20000-20007", "--max-flows=50"])?;
    let to = a1.host.ips.at(Family::V6, node_port(&web, Tcp)?);
    let mut open: Vec<_> =
        (0..8).map(|_| Client::connect(&cluster.outside, Tcp, to)).collect::<Result<_>>()?;
    expect_dropped(&cluster.outside, Tcp, to)?;
    ensure!(a1.counter("dropped_no_source_port")? > 0);
    ask(&a1.client, Tcp, web.at(Family::V6))?;
    // A closed connection's port is free at once.
    open.remove(0).abort()?;
    open.push(Client::connect(&cluster.outside, Tcp, to)?);

    let to = web.at(Family::V4);
    open.extend((0..60).map_while(|_| {
        Client::connect_from(&a1.client, Tcp, any(to, 0), to, Duration::from_millis(900)).ok()
    }));
    ensure!((40..=58).contains(&open.len()), "{} connections", open.len());
    ensure!(a1.counter("dropped_flow_table_full")? > 0);
    open.iter().try_for_each(|client| client.ask().map(drop))
}

fn a_service_that_does_not_fit_waits_for_room(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    start_afresh(cluster, a1, &["--max-backends=100"])?;
    let absent =
        |count: u8| (0..count).map(|host| Endpoint::at(pod_ips(200, host + 1))).collect::<Vec<_>>();
    // Two ports in two families: each endpoint takes four places.
    let hog = cluster.service(&json!({}), &absent(24))?;
    let web = Service::create(&cluster.api, &json!({}))?;
    web.set_endpoints(&[(&a1.servers[0]).into(), (&a1.servers[1]).into()])?;
    expect_logged(a1, &format!("Service default/{} does not fit", web.name))?;
    let huge = Service::create(&cluster.api, &json!({}))?;
    huge.set_endpoints(&absent(200))?;
    expect_logged(a1, &format!("Service default/{} does not fit", huge.name))?;

    drop(hog);
    expect_logged(a1, &format!("Service default/{} fits now", web.name))?;
    cluster.settle()?;
    expect_reach(&a1.client, Tcp, web.at(Family::V6), &[&a1.servers[0], &a1.servers[1]])
}
