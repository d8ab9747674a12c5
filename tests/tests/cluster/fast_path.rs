//! The fast path is taken, and takes nothing away.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpListener,
    thread::{self, sleep},
};

use aya::programs::{LinkOrder, TcAttachType, tc::TcAttachOptions};
use lb_agent::datapath::{Programs, Sizes};
use lb_tests::network::{Pods, lan_ips};

use crate::{neighbours::block, prelude::*};

scenarios! {
    established_flows_leave_the_stack[FastPath, Alone],
    the_backends_node_has_the_fast_path_too_unless_the_scope_is_the_released_one[FastPath, Alone],
    a_device_without_an_ethernet_header_has_the_fast_path[FastPath, AnyNetwork, Alone],
    a_flow_that_outlives_its_service_is_not_taken_for_other_traffic[FastPath, AnyNetwork, Alone],
    a_firewall_on_the_backends_node_stops_a_busy_flow,
    conntrack_keeps_a_silent_connection_on_the_backends_node[AnyNetwork, Alone],
    node_port_traffic_is_forwarded_in_xdp[Xdp, Alone],
    the_fast_path_can_be_switched_off[FastPath, AnyNetwork, Alone],
    a_new_firewall_rule_stops_a_busy_flow,
    a_busy_flow_follows_its_route_and_its_neighbour,
    a_shaper_or_another_owners_tcx_program_is_not_skipped[FastPath, Alone],
    a_server_speaks_first_after_conntracks_short_timers[Alone],
    conntrack_keeps_a_connection_through_a_change_of_timeout[FastPath, AnyNetwork, Alone],
    conntrack_keeps_a_connection_that_falls_silent[AnyNetwork],
    conntrack_lets_go_of_closed_connections[Alone, Slow],
    conntrack_lets_go_of_reset_connections_on_the_backends_node[FastPath, AnyNetwork],
}

const ROUNDS: u64 = 500;

/// How far a counter moves during [`ROUNDS`] exchanges.
fn counted(node: &Node, counter: &str, client: &Client) -> Result<u64> {
    let before = node.counter(counter)?;
    (0..ROUNDS).try_for_each(|_| client.ask().map(drop))?;
    Ok(node.counter(counter)? - before)
}

fn established_flows_leave_the_stack(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    for server in [&a1.servers[0], &b1.servers[0], &a1.client] {
        let web = cluster.service(&json!({}), &[server.into()])?;
        for (family, transport) in every_way() {
            let taken = counted(
                a1,
                "shortcut_packets",
                &Client::connect(&a1.client, transport, web.at(family))?,
            )?;
            ensure!(
                taken > 2 * ROUNDS * 9 / 10,
                "{family:?} {transport:?} to {}: {taken}",
                server.name
            );
        }
    }
    Ok(())
}

fn the_backends_node_has_the_fast_path_too_unless_the_scope_is_the_released_one(
    cluster: &Cluster,
) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let (server, bystander) = (a1.add_pod()?, a1.add_pod()?);
    let web = cluster.service(&json!({}), &[(&server).into()])?;
    let share = |node: &Node, transport, to| {
        let client = Client::connect(&b1.client, transport, to)?;
        anyhow::Ok(100 * counted(node, "shortcut_packets", &client)? / (2 * ROUNDS))
    };
    // By clsact, a pod is hooked from inside for its first seconds, and has no fast path there.
    eventually("the server's link has its hooks", || {
        ensure!(share(a1, Tcp, web.at(Family::V4))? > 0, "no packet takes the fast path");
        Ok(())
    })?;
    for (family, transport) in every_way() {
        let direct = server.ips.at(family, SERVER_PORT);
        for (node, to) in [(a1, web.at(family)), (a1, direct), (b1, direct)] {
            let taken = share(node, transport, to)?;
            ensure!(taken > 90, "{taken}% of {transport:?} to {to} on {}", node.host.name);
        }
        assert_eq!(share(a1, transport, bystander.ips.at(family, SERVER_PORT))?, 0);
    }
    cluster.restart_proxy(a1, &["--fast-path=on"])?;
    for (family, transport) in every_way() {
        assert_eq!(share(a1, transport, web.at(family))?, 0);
        let own = Client::connect(&a1.client, transport, web.at(family))?;
        ensure!(counted(a1, "shortcut_packets", &own)? > ROUNDS);
    }
    Ok(())
}

fn a_device_without_an_ethernet_header_has_the_fast_path(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let lan = spare_lan();
    let (remote, own) = (Host::create("tunnelled", lan_ips(lan, 2))?, lan_ips(lan, 1));
    lb_tests::network::tunnel((&a1.host, own), (&remote, remote.ips))?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&a1.servers[0]).into()])?;
    for (family, transport) in every_way() {
        let to = own.at(family, node_port(&web, transport)?);
        let client = eventually("the device is served", || busy_flow(&remote, transport, to))?;
        let taken = counted(a1, "shortcut_packets", &client)?;
        ensure!(taken > 2 * ROUNDS * 9 / 10, "{family:?} {transport:?}: {taken}");
        client.exchange(if transport == Tcp { 1_000_000 } else { 1000 })?;
    }
    Ok(())
}

fn a_flow_that_outlives_its_service_is_not_taken_for_other_traffic(
    cluster: &Cluster,
) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let server = b1.add_pod()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&server).into()])?;
    let mut open = Vec::new();
    for family in FAMILIES {
        open.push(busy_flow(&a1.client, Tcp, web.at(family))?);
        open.push(busy_flow(&cluster.outside, Tcp, a1.host.ips.at(family, node_port(&web, Tcp)?))?);
    }
    drop(web);
    // A new agent makes the sieve afresh.
    cluster.restart_proxy(a1, &[])?;
    open.iter().try_for_each(|it| it.exchange(10_000).map(drop))
}

fn a_firewall_on_the_backends_node_stops_a_busy_flow(cluster: &Cluster) -> Result<()> {
    let [_, a2, _, c1] = cluster.nodes()?;
    let (pod, server) = (a2.add_pod()?, &c1.servers[0]);
    let web = cluster.service(&json!({}), &[server.into()])?;
    let direct = server.ips.at(Family::V6, SERVER_PORT);
    for (transport, to) in [(Tcp, web.at(Family::V4)), (Udp, direct)] {
        let client = busy_flow(&pod, transport, to)?;
        (0..100).try_for_each(|_| client.ask().map(drop))?;
        let lift = block(c1, &pod, server)?;
        expect_stops(&client)?;
        for _ in 0..5 {
            assert_eq!(Fate::of(client.ask())?, Fate::Dropped);
        }
        c1.host.nft(&lift)?;
    }
    Ok(())
}

fn conntrack_keeps_a_silent_connection_on_the_backends_node(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let unacknowledged = |seconds| {
        a1.host.sysctl(&[&format!("netfilter/nf_conntrack_tcp_timeout_unacknowledged={seconds}")])
    };
    unacknowledged(20)?;
    let (_web, mut client, mut server) = connection(cluster, &b1.client, &a1.servers[0])?;
    converse(&mut client, &mut server)?;
    await_extension(a1, &server).and(unacknowledged(300))
}

fn node_port_traffic_is_forwarded_in_xdp(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    for (family, transport) in every_way() {
        let client = Client::connect(
            &cluster.outside,
            transport,
            a1.host.ips.at(family, node_port(&web, transport)?),
        )?;
        eventually("XDP forwards both ways", || {
            let taken = counted(a1, "xdp_packets", &client)?;
            ensure!(taken > 2 * ROUNDS * 9 / 10, "{family:?} {transport:?}: {taken}");
            Ok(())
        })?;
    }
    // The generic layer needs nothing of the peer.
    cluster.restart_proxy(a1, &["--xdp=generic"])?;
    let client =
        Client::connect(&cluster.outside, Tcp, a1.host.ips.at(Family::V4, node_port(&web, Tcp)?))?;
    ensure!(counted(a1, "xdp_packets", &client)? > ROUNDS);
    client.exchange(1_000_000)?;
    cluster.restart_proxy(a1, &["--xdp=auto"])?;
    expect_logged(a1, "\"eth0\" stays on TC")?;
    assert_eq!(counted(a1, "xdp_packets", &client)?, 0);
    Ok(())
}

fn the_fast_path_can_be_switched_off(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&a1.servers[0]).into()])?;
    cluster.restart_proxy(a1, &["--fast-path=off"])?;
    for (family, transport) in every_way() {
        assert_eq!(
            counted(
                a1,
                "shortcut_packets",
                &Client::connect(&a1.client, transport, web.at(family))?
            )?,
            0
        );
    }
    Ok(())
}

/// Keeps a flow busy until it gets no answer. Only a lease that never lapsed would outlast the limit.
fn expect_stops(client: &Client) -> Result<()> {
    client.socket.set_read_timeout(Some(SILENCE))?;
    lb_tests::within(Duration::from_secs(5), "the flow stops", || {
        ensure!(Fate::of(client.ask())? == Fate::Dropped, "it goes on");
        Ok(())
    })
}

fn busy_flow(from: &Host, transport: Transport, to: std::net::SocketAddr) -> Result<Client> {
    let client = Client::connect(from, transport, to)?;
    (0..10).try_for_each(|_| client.ask().map(drop))?;
    Ok(client)
}

fn a_new_firewall_rule_stops_a_busy_flow(cluster: &Cluster) -> Result<()> {
    let [_, a2, b1, _] = cluster.nodes()?;
    let pod = a2.add_pod()?;
    for (server, family, transport) in
        [(&a2.servers[0], Family::V6, Tcp), (&b1.servers[0], Family::V4, Udp)]
    {
        let web = cluster.service(&json!({}), &[server.into()])?;
        let client = busy_flow(&pod, transport, web.at(family))?;
        let lift = block(a2, &pod, server)?;
        expect_stops(&client)?;
        a2.host.nft(&lift)?;
    }
    Ok(())
}

fn a_busy_flow_follows_its_route_and_its_neighbour(cluster: &Cluster) -> Result<()> {
    let [_, _, b1, c1] = cluster.nodes()?;
    let server = c1.add_pod()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&server).into()])?;
    let client = busy_flow(&b1.client, Udp, web.at(Family::V4))?;
    let address = server.ips.of(Family::V4);
    b1.host.ip(&format!("route add blackhole {address}"))?;
    expect_stops(&client)?;
    b1.host.ip(&format!("route del blackhole {address}"))?;
    eventually("the route is back", || client.ask())?;

    let client = busy_flow(&b1.client, Udp, c1.host.ips.at(Family::V4, node_port(&web, Udp)?))?;
    server.ip("link set eth0 address 02:00:00:00:99:99")?;
    let device = if cluster.network.pods == Pods::Routed { &server.name } else { "cni0" };
    c1.host.ip(&format!("neigh replace {address} lladdr 02:00:00:00:99:99 dev {device}"))?;
    client.socket.set_read_timeout(Some(SILENCE))?;
    eventually("the new neighbour is used", || client.ask())?;

    // The pod's link is replaced by another with the same address.
    c1.host.ip(&format!("link del {}", server.name))?;
    cluster.network.connect(&c1.host, 4, &server)?;
    c1.host.ip(&format!("neigh flush to {address} nud all"))?;
    eventually("the new link is used", || client.ask()).map(drop)
}

fn a_shaper_or_another_owners_tcx_program_is_not_skipped(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let (shaped, watched) = (a1.add_pod()?, a1.add_pod()?);
    let mut flows = Vec::new();
    for server in [&shaped, &watched] {
        let web = cluster.service(&json!({}), &[server.into()])?;
        flows.push((busy_flow(&a1.client, Udp, web.at(Family::V4))?, web));
    }
    a1.host.run(&format!(
        "tc qdisc add dev {} root tbf rate 1gbit burst 1mb latency 10ms",
        shaped.name
    ))?;
    // Any program will do that lets packets pass.
    let mut programs = Programs::new("/run/bpf".as_ref(), Sizes::DEFAULT, false)?;
    let last = TcAttachOptions::TcxOrder(LinkOrder::last());
    let other = programs.tc("reap")?;
    a1.host
        .enter(|| Ok(other.attach_with_options(&watched.name, TcAttachType::Egress, last)?))?;
    flows.iter().try_for_each(|(client, _)| {
        eventually("every packet takes the stack path", || {
            ensure!(counted(a1, "stack_packets", client)? >= 2 * ROUNDS);
            Ok(())
        })
    })
}

/// Opens a connection through a Service, and returns both of its ends.
pub(crate) fn connection(
    cluster: &Cluster,
    from: &Host,
    server: &Host,
) -> Result<(Service, socket2::Socket, std::net::TcpStream)> {
    let listener = server.enter(|| Ok(TcpListener::bind("0.0.0.0:0")?))?;
    let web = Service::create(&cluster.api, &json!({}))?;
    web.set_slices("main", &ports(listener.local_addr()?.port()), &[server.into()])?;
    cluster.settle()?;
    let client = Client::connect(from, Tcp, web.at(Family::V4))?.socket;
    let (accepted, _) = listener.accept()?;
    accepted.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    Ok((web, client, accepted))
}

/// The timeouts of a node's conntrack entries for connections to `port`.
pub(crate) fn conntrack_timeouts(node: &Node, port: u16) -> Result<Vec<u32>> {
    let entries = node.host.run(&format!("conntrack -L -p tcp --reply-port-src {port}"))?;
    entries
        .lines()
        .map(|line| Ok(line.split_whitespace().nth(2).context("no timeout")?.parse()?))
        .collect()
}

fn a_server_speaks_first_after_conntracks_short_timers(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let pod = a1.add_pod()?;
    let set_timers = |seconds: u32| {
        let timers = ["syn_sent", "syn_recv"]
            .map(|it| format!("netfilter/nf_conntrack_tcp_timeout_{it}={seconds}"));
        a1.host.sysctl(&timers.each_ref().map(String::as_str))
    };
    // Like a pod with no ingress rules, it gets only what belongs to its own connections.
    a1.host.nft(&format!(
        "table inet isolated {{ chain rules {{ type filter hook forward priority -1; ip daddr {} ct state new drop; }}; }}",
        pod.ips.0[0]
    ))?;
    set_timers(1)?;
    let opened = connection(cluster, &pod, &a1.servers[0]);
    set_timers(60)?;
    let (_web, mut client, mut server) = opened?;
    // The running out of the timers is the very thing under test.
    sleep(Duration::from_millis(1500));
    converse(&mut client, &mut server)
}

fn converse(client: &mut socket2::Socket, server: &mut std::net::TcpStream) -> Result<()> {
    for _ in 0..50 {
        server.write_all(b"?")?;
        client.read_exact(&mut [0])?;
        client.write_all(b"!")?;
        server.read_exact(&mut [0])?;
    }
    Ok(())
}

fn conntrack_keeps_a_connection_that_falls_silent(cluster: &Cluster) -> Result<()> {
    let [_, _, b1, _] = cluster.nodes()?;
    b1.host.sysctl(&["netfilter/nf_conntrack_tcp_timeout_unacknowledged=20"])?;
    let (_web, mut client, mut server) = connection(cluster, &b1.client, &b1.servers[0])?;
    converse(&mut client, &mut server)?;
    await_extension(b1, &server)
}

pub(crate) fn await_extension(node: &Node, server: &std::net::TcpStream) -> Result<()> {
    eventually("conntrack will keep the connection", || {
        let timeouts = conntrack_timeouts(node, server.local_addr()?.port())?;
        ensure!(matches!(timeouts[..], [seconds] if seconds >= 3600), "{timeouts:?}");
        Ok(())
    })
}

fn conntrack_keeps_a_connection_through_a_change_of_timeout(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let unacknowledged = |seconds| {
        a1.host.sysctl(&[&format!("netfilter/nf_conntrack_tcp_timeout_unacknowledged={seconds}")])
    };
    cluster.restart_proxy(a1, &["--conntrack-tcp-timeout-established=120h"])?;
    unacknowledged(20)?;
    let (_web, mut client, mut server) = connection(cluster, &a1.client, &a1.servers[0])?;
    converse(&mut client, &mut server)?;
    cluster.restart_proxy(a1, &["--conntrack-tcp-timeout-established=2h"])?;
    await_extension(a1, &server).and(unacknowledged(300))
}

/// Once the entry of a last, open connection is extended, the agent has dealt with the others.
fn conntrack_lets_go_of_reset_connections_on_the_backends_node(cluster: &Cluster) -> Result<()> {
    let [_, a2, _, c1] = cluster.nodes()?;
    c1.host.sysctl(&["netfilter/nf_conntrack_tcp_timeout_unacknowledged=28"])?;
    let open = || {
        let (web, mut client, mut server) = connection(cluster, &a2.client, &c1.servers[0])?;
        (0..3).try_for_each(|_| converse(&mut client, &mut server))?;
        anyhow::Ok((web, client, server))
    };
    let (mut ports, mut services) = (Vec::new(), Vec::new());
    // After a pause, a reset on the backend's node passes the connection's record by.
    for pause in [0, 4] {
        let (web, client, server) = open()?;
        sleep(Duration::from_secs(pause));
        client.set_linger(Some(Duration::ZERO))?;
        drop(client);
        ports.push(server.local_addr()?.port());
        services.push((web, server));
    }
    let (_web, _client, server) = open()?;
    await_extension(c1, &server)?;
    for port in ports {
        let timeouts = conntrack_timeouts(c1, port)?;
        ensure!(timeouts.iter().all(|seconds| *seconds <= 28), "{timeouts:?}");
    }
    Ok(())
}

fn conntrack_lets_go_of_closed_connections(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    // Enough to take the sequence numbers more than halfway round, where that is quick.
    let most =
        if cluster.network == lb_tests::network::Network::KIND { 2500 << 20 } else { 20 << 20 };
    for (bytes, reset) in [(most, true), (1000, true), (20 << 20, false), (1000, false)] {
        let (_web, mut client, mut server) = connection(cluster, &a1.client, &a1.servers[0])?;
        let port = server.local_addr()?.port();
        thread::scope(|scope| {
            let sending = scope.spawn(|| {
                std::io::copy(
                    &mut std::io::repeat(0).take(bytes),
                    &mut std::io::BufWriter::with_capacity(1 << 20, &mut client),
                )
            });
            let mut buffer = vec![0; 1 << 20];
            let mut left = usize::try_from(bytes)?;
            while left > 0 {
                left -= server.read(&mut buffer)?;
            }
            ensure!(sending.join().is_ok_and(|sent| sent.is_ok()));
            Ok(())
        })?;
        client.set_linger(reset.then_some(Duration::ZERO))?;
        drop(client);
        assert_eq!(
            server.read(&mut [0]).map_err(|it| it.kind()),
            if reset { Err(ErrorKind::ConnectionReset) } else { Ok(0) }
        );
        drop(server);
        eventually("conntrack has seen the end", || {
            let timeouts = conntrack_timeouts(a1, port)?;
            ensure!(
                timeouts.iter().all(|seconds| *seconds <= 300),
                "{timeouts:?} after {bytes} bytes, reset: {reset}"
            );
            Ok(())
        })?;
    }
    Ok(())
}
