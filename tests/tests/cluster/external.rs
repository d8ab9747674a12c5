//! NodePorts, load balancers and external IPs, and the policies that govern them.

use std::{io::Read, net::SocketAddr};

use lb_tests::{
    host::Ips,
    network::{address, lan_ips, pod_ips},
    packet::{chunks, sctp},
};
use socket2::{Domain, Protocol, Socket, Type};

use crate::prelude::*;

scenarios! {
    every_frontend_answers_every_client,
    the_cluster_policy_follows_hints_and_translates_the_source,
    the_local_policy_keeps_the_source_or_drops,
    pods_and_the_node_short_circuit_the_local_policy,
    source_ranges_guard_the_balancers_address_alone,
    a_balancer_in_proxy_mode_is_left_alone[AnyNetwork],
    an_external_ip_that_is_the_nodes_keeps_its_other_ports,
    a_nic_that_comes_later_has_node_ports,
    sctp_reaches_its_backend,
    the_older_of_two_services_wins_a_clash[Ours, AnyNetwork],
    node_ports_answer_on_localhost[Ours, AnyNetwork],
}

/// A LoadBalancer Service with every kind of frontend.
pub(crate) struct Exposed {
    pub service: Service,
    pub balancer: Ips,
    pub external: Ips,
}

impl Exposed {
    pub(crate) fn create(cluster: &Cluster, spec: &Value, endpoints: &[Endpoint]) -> Result<Self> {
        let (balancer, external) = (cluster.virtual_ips(), cluster.virtual_ips());
        let mut whole = json!({ "type": "LoadBalancer", "externalIPs": external.0 });
        json_patch::merge(&mut whole, spec);
        let service = Service::create(&cluster.api, &whole)?;
        service.set_ingress(balancer, "VIP")?;
        cluster.update(&service, endpoints)?;
        Ok(Self { service, balancer, external })
    }

    /// The frontends that the external policy governs, on `node`.
    pub(crate) fn frontends(
        &self,
        node: &Node,
        family: Family,
        transport: Transport,
    ) -> Result<[SocketAddr; 3]> {
        let on_node = node.host.ips.at(family, node_port(&self.service, transport)?);
        Ok([on_node, self.balancer.at(family, 80), self.external.at(family, 80)])
    }
}

fn every_frontend_answers_every_client(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let servers = [&a1.servers[0], &b1.servers[0]];
    let web = Exposed::create(cluster, &json!({}), &servers.map(Endpoint::from))?;
    for (family, transport) in every_way() {
        let frontends = web.frontends(a1, family, transport)?;
        for from in [&cluster.outside, &a1.client, &a1.host, &a1.servers[0]] {
            for to in frontends.into_iter().chain([web.service.at(family)]) {
                expect_reach(from, transport, to, &servers)?;
            }
        }
        for from in [&a2.client, &a2.host] {
            expect_reach(from, transport, frontends[0], &servers)?;
        }
    }
    Ok(())
}

fn the_cluster_policy_follows_hints_and_translates_the_source(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let endpoints = [
        Endpoint::from(&a2.servers[0]).for_zone("a"),
        Endpoint::from(&b1.servers[0]).for_zone("b"),
    ];
    let web = Exposed::create(cluster, &json!({}), &endpoints)?;
    for (family, transport) in every_way() {
        for to in web.frontends(a1, family, transport)? {
            for from in [&cluster.outside, &a1.client] {
                let client = Client::connect(from, transport, to)?;
                for _ in 0..10 {
                    let answer = client.exchange(1200)?;
                    assert_eq!(answer.server, a2.servers[0].name);
                    assert_ne!(answer.client.ip(), from.ips.of(family));
                }
            }
        }
        let to_local = web.frontends(a2, family, transport)?[0];
        assert_eq!(
            ask(&cluster.outside, transport, to_local)?.client.ip(),
            pod_ips(2, 1).of(family)
        );
    }
    Ok(())
}

fn the_local_policy_keeps_the_source_or_drops(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let local = json!({ "externalTrafficPolicy": "Local" });
    let web =
        Exposed::create(cluster, &local, &[(&a1.servers[0]).into(), (&b1.servers[0]).into()])?;
    for (family, transport) in every_way() {
        for to in web.frontends(a1, family, transport)? {
            expect_reach(&cluster.outside, transport, to, &[&a1.servers[0]])?;
            assert_eq!(
                ask(&cluster.outside, transport, to)?.client.ip(),
                cluster.outside.ips.of(family)
            );
        }
        let [without_backend, ..] = web.frontends(a2, family, transport)?;
        expect_dropped(&cluster.outside, transport, without_backend)?;
        // Another node is outside too, and so is its pod once the CNI has masqueraded it.
        expect_dropped(
            if transport == Tcp { &b1.host } else { &b1.client },
            transport,
            without_backend,
        )?;
    }
    Ok(())
}

fn pods_and_the_node_short_circuit_the_local_policy(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let local = json!({ "externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local" });
    let web = Exposed::create(cluster, &local, &[(&b1.servers[0]).into()])?;
    for (family, transport) in every_way() {
        for to in web.frontends(a1, family, transport)? {
            assert_eq!(ask(&a1.client, transport, to)?.client.ip(), a1.client.ips.of(family));
            assert_eq!(ask(&a1.host, transport, to)?.server, b1.servers[0].name);
        }
    }
    Ok(())
}

fn source_ranges_guard_the_balancers_address_alone(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let only = |host: &Host| [format!(" {}/32", host.ips.0[0]), format!("{}/128", host.ips.0[1])];
    let spec = json!({ "loadBalancerSourceRanges": only(&cluster.outside) });
    let web = Exposed::create(cluster, &spec, &[(&b1.servers[0]).into()])?;
    for (family, transport) in [(Family::V4, Tcp), (Family::V6, Udp)] {
        let [node_port, balancer, external] = web.frontends(a1, family, transport)?;
        ask(&cluster.outside, transport, balancer)?;
        for from in [&a1.client, &a1.host] {
            expect_dropped(from, transport, balancer)?;
            ask(from, transport, node_port)?;
            ask(from, transport, external)?;
        }
    }
    // A family with no range is open to all.
    web.service.patch(&json!({ "spec": { "loadBalancerSourceRanges": [only(&a1.host)[0]] } }))?;
    cluster.settle()?;
    eventually("the old range goes", || {
        expect_dropped(&cluster.outside, Tcp, web.balancer.at(Family::V4, 80))
    })?;
    ask(&a1.host, Tcp, web.balancer.at(Family::V4, 80))?;
    ask(&a1.client, Tcp, web.balancer.at(Family::V6, 80)).map(drop)
}

fn a_balancer_in_proxy_mode_is_left_alone(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let spec = json!({ "type": "LoadBalancer", "ports": ports(SERVER_PORT) });
    let web = Service::create(&cluster.api, &spec)?;
    web.set_ingress(cluster.outside.ips, "Proxy")?;
    cluster.update(&web, &[(&a1.servers[0]).into()])?;
    every_way().try_for_each(|(family, transport)| {
        expect_reach(
            &a1.client,
            transport,
            cluster.outside.ips.at(family, SERVER_PORT),
            &[&cluster.outside],
        )
    })
}

fn an_external_ip_that_is_the_nodes_keeps_its_other_ports(cluster: &Cluster) -> Result<()> {
    let [_, a2, b1, _] = cluster.nodes()?;
    let _web =
        cluster.service(&json!({ "externalIPs": a2.host.ips.0 }), &[(&b1.servers[0]).into()])?;
    for (family, transport) in every_way() {
        expect_reach(&cluster.outside, transport, a2.host.ips.at(family, 80), &[&b1.servers[0]])?;
        expect_reach(
            &cluster.outside,
            transport,
            a2.host.ips.at(family, SERVER_PORT),
            &[&a2.host],
        )?;
    }
    Ok(())
}

/// Cables a new host to a new NIC of `node`, and returns it with the NIC's addresses.
pub(crate) fn add_nic(
    cluster: &Cluster,
    node: &Node,
    network: u8,
    mtu: u16,
) -> Result<(Host, Ips)> {
    let (host, own) =
        (Host::create(&format!("lan{network}"), lan_ips(network, 2))?, lan_ips(network, 1));
    cluster.network.cable((&node.host, &host.name), (&host, "eth0"), mtu)?;
    node.host.ip(&address(&host.name, own))?;
    host.ip(&address("eth0", host.ips))?;
    Ok((host, own))
}

/// kube-proxy looks at the node's addresses only when it next has something to do.
pub(crate) fn expect_node_ports_on(
    cluster: &Cluster,
    from: &Host,
    nic: Ips,
    service: &Service,
) -> Result<()> {
    eventually("the NIC has node ports", || {
        cluster.settle()?;
        every_way().try_for_each(|(family, transport)| {
            ask(from, transport, nic.at(family, node_port(service, transport)?)).map(drop)
        })
    })
}

fn a_nic_that_comes_later_has_node_ports(cluster: &Cluster) -> Result<()> {
    let [_, _, b1, c1] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    let (neighbour, nic) = add_nic(cluster, c1, spare_lan(), 1500)?;
    expect_node_ports_on(cluster, &neighbour, nic, &web)?;

    // Once the address is another host's, so are its ports.
    c1.host.ip(&format!("link del {}", neighbour.name))?;
    let to = nic.at(Family::V4, node_port(&web, Tcp)?);
    eventually("the address has no node ports", || {
        cluster.settle()?;
        expect_dropped(&c1.client, Tcp, to)
    })
}

/// The kernel may have no SCTP sockets, so the handshake is played with raw ones.
fn sctp_reaches_its_backend(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let server = b1.add_pod()?;
    let port = |port: u16| json!([{ "name": "sctp", "protocol": "SCTP", "port": port }]);
    let web = Service::create(&cluster.api, &json!({ "type": "NodePort", "ports": port(80) }))?;
    web.set_slices("main", &port(9000), &[(&server).into()])?;
    cluster.settle()?;
    for family in FAMILIES {
        let node_port = a1.host.ips.at(family, web.allocated("/ports/0/nodePort")?);
        for (from, to) in [(&a1.client, web.at(family)), (&cluster.outside, node_port)] {
            let (client, server) =
                (RawSctp::open(from, family, 5000)?, RawSctp::open(&server, family, 9000)?);
            let init = [&7_u32.to_be_bytes()[..], &[0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1]].concat();
            for (tag, request, reply) in
                [(0, chunks::INIT, chunks::INIT_ACK), (7, chunks::COOKIE_ECHO, chunks::COOKIE_ACK)]
            {
                client.send(to, tag, request, &init)?;
                let source = server.expect(tag, request, &init)?;
                assert_eq!(source.ip() == from.ips.of(family), to != node_port);
                server.send(source, 7, reply, &init)?;
                assert_eq!(client.expect(7, reply, &init)?, to);
            }
        }
    }
    Ok(())
}

pub(crate) struct RawSctp {
    socket: Socket,
    port: u16,
}

impl RawSctp {
    pub(crate) fn open(host: &Host, family: Family, port: u16) -> Result<Self> {
        // A kernel that does have SCTP would abort an association that it knows nothing of.
        host.nft("table inet quiet { chain out { type filter hook output priority 0; meta l4proto sctp @th,96,8 6 drop; }; }")?;
        let domain = family.pick(Domain::IPV4, Domain::IPV6);
        let socket = host.enter(|| Ok(Socket::new(domain, Type::RAW, Some(Protocol::SCTP))?))?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        Ok(Self { socket, port })
    }

    pub(crate) fn send(&self, to: SocketAddr, tag: u32, chunk: u8, value: &[u8]) -> Result<()> {
        self.socket.send_to(
            &sctp(self.port, to.port(), tag, chunk, value)?,
            &SocketAddr::new(to.ip(), 0).into(),
        )?;
        Ok(())
    }

    /// Receives a packet, checks every byte of it, and returns its sender.
    pub(crate) fn expect(&self, tag: u32, chunk: u8, value: &[u8]) -> Result<SocketAddr> {
        let sender = self
            .socket
            .peek_sender()
            .context("no SCTP packet came")?
            .as_socket()
            .context("not IP")?;
        let mut buffer = [0; 256];
        let len = (&self.socket).read(&mut buffer)?;
        let packet = &buffer[if sender.is_ipv4() { 20 } else { 0 }..len];
        let port = u16::from_be_bytes([packet[0], packet[1]]);
        assert_eq!(packet, sctp(port, self.port, tag, chunk, value)?);
        Ok(SocketAddr::new(sender.ip(), port))
    }
}

fn the_older_of_two_services_wins_a_clash(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let shared = cluster.virtual_ips();
    let older = cluster.service(&json!({ "externalIPs": shared.0 }), &[(&a1.servers[0]).into()])?;
    let wanted = [shared.0, older.ips.0].concat();
    let newer = cluster.service(&json!({ "externalIPs": wanted }), &[(&b1.servers[0]).into()])?;
    for node in &cluster.nodes {
        expect_reach(&node.client, Tcp, shared.at(Family::V4, 80), &[&a1.servers[0]])?;
        expect_reach(&node.client, Tcp, older.at(Family::V6), &[&a1.servers[0]])?;
        expect_logged(
            node,
            &format!("Services default/{} and default/{} both claim", older.name, newer.name),
        )?;
    }
    drop(older);
    cluster.settle()?;
    expect_reach(&a1.client, Tcp, shared.at(Family::V4, 80), &[&b1.servers[0]])
}

/// As in kube-proxy's iptables mode, but without opening 127.0.0.1 to the network.
fn node_ports_answer_on_localhost(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    for transport in TRANSPORTS {
        let to = ([127, 0, 0, 1], node_port(&web, transport)?).into();
        expect_reach(&a1.host, transport, to, &[&b1.servers[0]])?;
        expect_refused(&a1.client, transport, to)?;
    }
    Ok(())
}
