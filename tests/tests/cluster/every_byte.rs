//! The traffic that is no Service's, and how the agents learn where its other end is.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use lb_tests::{
    api::NODES,
    cluster::{KUBECONFIG, ZONE_LABEL, http_get},
    host::Ips,
    load, metrics, network,
    objects::Pod,
    process::Daemon,
};

use crate::{bill::Opened, migration::KubeProxy, prelude::*};

scenarios! {
    every_byte_that_the_fabric_carries_counts_once_in_its_class[Ours, Alone],
    an_observer_counts_every_byte_too[FastPath, AnyNetwork, Alone],
    a_download_of_the_node_that_is_older_than_its_agent_counts[FastPath, AnyNetwork, Alone],
    top_has_rows_for_what_is_no_services_and_shows_the_rest[FastPath, AnyNetwork, Alone],
    a_peers_zone_follows_the_nodes_and_the_pods_that_are_in_no_nodes_range[FastPath, AnyNetwork, Alone],
}

const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";

/// The chart's Deployment, and the zones that the scenarios here have. Dropping it forgets them.
pub(crate) struct Discovery<'a> {
    cluster: &'a Cluster,
    watcher: Option<Daemon>,
    /// A database in zone c, and a server on the internet. Both are the machine outside.
    pub database: Ips,
    pub storage: Ips,
}

impl<'a> Discovery<'a> {
    /// Zone b reaches the internet through zone a, and the machine outside is in another region.
    pub(crate) fn start(cluster: &'a Cluster) -> Result<Self> {
        let (outside, database, storage) =
            (&cluster.outside, network::lan_ips(0, 101), cluster.virtual_ips());
        for (Ips([v4, v6]), to) in [(database, None), (storage, Some(outside.ips))] {
            outside.ip(&format!(
                "addr replace {v4}/32 dev lo\naddr replace {v6}/128 dev eth0 nodad preferred_lft 0"
            ))?;
            let ranges = [format!("{v4}/32"), format!("{v6}/128")];
            for (node, to) in cluster.nodes.iter().filter_map(|it| Some((it, to?))) {
                node.host.ip(&network::routes([&ranges[0], &ranges[1]], to))?;
            }
            for ip in [v4, v6] {
                serve(outside, "outside", (ip, SERVER_PORT + 1).into()).ok();
            }
        }
        let zone = |line: &str| {
            let mut command = outside.command("kubectl-zonelb");
            command.args(["zone", "--kubeconfig", KUBECONFIG]).args(line.split(' '));
            command
        };
        let watcher = Some(Daemon::start("discovery", &mut zone("discover --watch"))?);
        let (Ips([v4, v6]), Ips([far_v4, far_v6])) = (database, outside.ips);
        for line in [
            "set a --region here".into(),
            "set b --region here --nat-gateway a".into(),
            format!("set c --region here --range orders-db={v4},orders-db={v6}"),
            format!("set far --region there --range {far_v4},{far_v6}"),
        ] {
            lb_tests::process::output(&mut zone(&line))?;
        }
        let this = Self { cluster, watcher, database, storage };
        for node in &cluster.nodes {
            let other = if node.host.name == "c1" { "a" } else { "c" };
            let peer = &cluster.nodes[if other == "a" { 0 } else { 3 }].servers[1];
            await_zone(node, peer.ips, other)?;
            await_zone(node, outside.ips, "far")?;
        }
        Ok(this)
    }
}

impl Drop for Discovery<'_> {
    fn drop(&mut self) {
        self.watcher = None;
        for name in ["zonelb-zones", "zonelb-ranges"] {
            let _ = self.cluster.api.delete(&format!("{CONFIG_MAPS}/{name}"));
        }
    }
}

/// A node's samples of the workloads' metric, whether it is the proxy or observes.
pub(crate) fn workload_bytes(node: &Node) -> Vec<metrics::Sample> {
    let all = metrics::scrape(&node.host, 10249).unwrap_or_default().into_iter();
    let all = all.chain(metrics::scrape(&node.host, 10349).unwrap_or_default());
    all.filter(|it| it.name == "zonelb_workload_bytes_total").collect()
}

/// Waits until a node counts its own datagrams to these addresses for a zone.
fn await_zone(node: &Node, ips: Ips, zone: &str) -> Result<()> {
    let counted = || {
        let labels =
            [("backend_zone", zone), ("workload", "(host network)"), ("direction", "request")];
        workload_bytes(node)
            .iter()
            .filter(|it| it.is(&it.name, &labels))
            .map(|it| it.value)
            .sum::<f64>()
    };
    eventually(&format!("{} has {ips:?} in zone {zone}", node.host.name), || {
        let (before, to) = (counted(), ips.at(Family::V4, 9));
        node.host.enter(|| Ok(std::net::UdpSocket::bind(any(to, 0))?.send_to(&[0; 1000], to)?))?;
        ensure!(counted() >= before + 1000.0);
        Ok(())
    })
}

/// All nodes' bytes, by `client peer zone>zone`. What has gone to the API server is left out.
fn counted(cluster: &Cluster) -> BTreeMap<String, f64> {
    let mut all = BTreeMap::new();
    for sample in cluster.nodes.iter().flat_map(workload_bytes) {
        let [workload, peer, from, to] =
            ["workload", "peer", "client_zone", "backend_zone"].map(|it| &sample.labels[it]);
        if to != "unknown" || workload != "(host network)" {
            *all.entry(format!("{workload} {peer} {from}>{to}")).or_default() += sample.value;
        }
    }
    all
}

/// Fails unless what `send` puts on the switch is counted in these rows, to within two percent.
fn expect_rows(cluster: &Cluster, rows: &[&str], send: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = counted(cluster);
    cluster.switch.nft("table bridge fabric { counter seen { }; counter tunnelled { }; chain through { type filter hook forward priority 0; meta protocol { ip, ip6 } counter name seen; udp dport 8472 counter name tunnelled; }; }")?;
    let outcome = send();
    let carried: Value =
        serde_json::from_str(&cluster.switch.run("nft -j list counters table bridge fabric")?)?;
    cluster.switch.nft("delete table bridge fabric")?;
    outcome.with_context(|| format!("{rows:?}"))?;
    let figure = |place: usize, name: &str| {
        carried["nftables"][place]["counter"][name].as_f64().unwrap_or(f64::NAN)
    };
    let mut grown = counted(cluster);
    for (row, bytes) in before {
        *grown.entry(row).or_default() -= bytes;
    }
    let in_rows: f64 = rows.iter().filter_map(|it| grown.get(*it)).sum();
    // A tunnel's headers are not counted. Without offloads, segments are also split or merged
    // between a hook and the switch, so that only one of the two sees each one's headers.
    let resegmented = if cluster.network.offload { 0.0 } else { 72.0 / 1400.0 };
    let inner = figure(1, "bytes") - 50.0 * figure(2, "packets");
    let wanted = (0.98 - resegmented) * inner - 2000.0..=(1.02 + resegmented) * inner + 2000.0;
    let has_each = rows.iter().all(|it| grown.get(*it).is_some_and(|it| *it > 20_000.0));
    ensure!(
        has_each && wanted.contains(&in_rows) && wanted.contains(&grown.values().sum()),
        "{rows:?} should have grown by {wanted:?}: {grown:?}"
    );
    Ok(())
}

pub(crate) fn exchange(from: &Host, transport: Transport, to: std::net::SocketAddr) -> Result<()> {
    let client = Client::connect(from, transport, to)?;
    let (size, times) = if transport == Tcp { (100_000, 3) } else { (1200, 40) };
    (0..times).try_for_each(|_| client.exchange(size).map(drop))?;
    client.abort()
}

fn ping(from: &Host, to: Ips, family: Family) -> Result<()> {
    use socket2::{Domain, Protocol, Socket, Type};
    from.sysctl(&["ipv4/ping_group_range=0 0"])?;
    let (domain, protocol, echo) =
        family.pick((Domain::IPV4, Protocol::ICMPV4, 8), (Domain::IPV6, Protocol::ICMPV6, 128));
    let socket: std::net::UdpSocket =
        from.enter(|| Ok(Socket::new(domain, Type::DGRAM, Some(protocol))?))?.into();
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    for _ in 0..30 {
        socket.send_to(&[&[echo][..], &[0; 1000]].concat(), to.at(family, 0))?;
        socket.recv(&mut [0; 1500])?;
    }
    Ok(())
}

fn expect_every_byte(cluster: &Cluster, web: &Service) -> Result<()> {
    let ([a1, a2, b1, c1], outside) = (cluster.nodes()?, &cluster.outside);
    let _pods = [
        Pod::create(&cluster.api, "app", &a1.client)?,
        Pod::create(&cluster.api, "app", &b1.client)?,
    ];
    let zones = Discovery::start(cluster)?;
    let (peer, near) = (b1.add_pod()?, a2.add_pod()?);
    crate::foreign::await_hooks(b1, &peer)?;
    crate::foreign::await_hooks(a2, &near)?;
    let service = format!("(other hosts) default/{} a>b", web.name);
    for (family, transport) in every_way() {
        let [at, beside] =
            [SERVER_PORT, SERVER_PORT + 1].map(|port| move |ips: Ips| ips.at(family, port));
        let far = format!("{}/{}", outside.ips.of(family), family.pick(32, 128));
        let (inbound, outbound) =
            (format!("{far} (inbound) far>a"), format!("app-a1-client {far} a>far"));
        let node_port = a1.host.ips.at(family, node_port(web, transport)?);
        for (from, to, rows) in [
            (&a1.client, at(peer.ips), &["app-a1-client (no Service) a>b"][..]),
            (&a1.client, at(near.ips), &["app-a1-client (no Service) a>a"]),
            (&a1.client, at(c1.host.ips), &["app-a1-client (no Service) a>c"]),
            (&a1.host, at(peer.ips), &["(host network) (no Service) a>b"]),
            (&c1.host, at(a1.host.ips), &["(host network) (no Service) c>a"]),
            (&a1.client, beside(zones.database), &["app-a1-client orders-db a>c"]),
            (&a1.client, beside(zones.storage), &["app-a1-client (internet) a>internet"]),
            (&b1.client, beside(zones.storage), &["app-b1-client (internet) b>a"]),
            (&a1.client, at(outside.ips), &[&outbound]),
            (outside, at(a1.host.ips), &[&inbound]),
            (outside, node_port, &[&inbound, &service]),
            (&a1.client, at(a1.servers[1].ips), &[]),
            (&a1.client, at(a1.host.ips), &[]),
            (&a1.host, at(a1.servers[1].ips), &[]),
        ] {
            expect_rows(cluster, rows, || exchange(from, transport, to))
                .with_context(|| format!("{transport:?} from {} to {to}", from.name))?;
        }
    }
    // These slices name no zone, as that of `kubernetes` does not.
    for (endpoint, port, zone) in
        [(c1.host.ips, SERVER_PORT, "c"), (zones.storage, SERVER_PORT + 1, "internet")]
    {
        let web = Service::create(&cluster.api, &json!({}))?;
        web.set_slices("main", &ports(port), &[Endpoint::at(endpoint)])?;
        cluster.settle()?;
        let row = format!("app-a1-client default/{} a>{zone}", web.name);
        let send = || exchange(&a1.client, Tcp, web.at(Family::V4));
        // The table that says what traffic counts for is written after the Service's.
        let unplaced = row.replace(&format!(">{zone}"), ">unknown");
        eventually("it has a row, from the first packet on", || {
            let before = counted(cluster).remove(&unplaced);
            send()?;
            let mut after = counted(cluster);
            ensure!(after.contains_key(&row) && after.remove(&unplaced) == before, "{after:?}");
            Ok(())
        })?;
        expect_rows(cluster, &[&row], send)?;
    }
    for family in FAMILIES {
        expect_rows(cluster, &["app-a1-client (no Service) a>b"], || {
            ping(&a1.client, peer.ips, family)
        })?;
    }
    Ok(())
}

fn node_port_service(cluster: &Cluster) -> Result<Service> {
    cluster.service(&json!({ "type": "NodePort" }), &[(&cluster.nodes[2].servers[0]).into()])
}

fn every_byte_that_the_fabric_carries_counts_once_in_its_class(cluster: &Cluster) -> Result<()> {
    expect_every_byte(cluster, &node_port_service(cluster)?)
}

fn an_observer_counts_every_byte_too(cluster: &Cluster) -> Result<()> {
    let (a1, web) = (&cluster.nodes[0], node_port_service(cluster)?);
    a1.wipe_proxy()?;
    let _kube_proxy = KubeProxy::with(a1, &web, &[])?;
    crate::observe::observe(a1)?;
    expect_every_byte(cluster, &web)
}

fn a_download_of_the_node_that_is_older_than_its_agent_counts(cluster: &Cluster) -> Result<()> {
    let ([a1, _, b1, _], _zones) = (cluster.nodes()?, Discovery::start(cluster)?);
    let listener = b1.host.enter(|| Ok(TcpListener::bind(b1.host.ips.at(Family::V4, 0))?))?;
    // Conntrack follows it, as it would under kube-proxy.
    a1.host.nft("table inet tracked { chain out { type filter hook output priority 0; ct state new counter; }; }")?;
    a1.wipe_proxy()?;
    let mut client = a1.host.enter(|| Ok(TcpStream::connect(listener.local_addr()?)?))?;
    let mut server = listener.accept()?.0;
    cluster.restart_proxy(a1, &[])?;
    a1.host.nft("delete table inet tracked")?;
    await_zone(a1, b1.host.ips, "b")?;
    expect_rows(cluster, &["(host network) (no Service) a>b"], || {
        let mut chunk = [0; 10_000];
        Ok((0..30).try_for_each(|_| {
            server.write_all(&chunk).and_then(|()| client.read_exact(&mut chunk))
        })?)
    })
}

fn top_has_rows_for_what_is_no_services_and_shows_the_rest(cluster: &Cluster) -> Result<()> {
    let ([a1, _, b1, c1], agents) = (cluster.nodes()?, Opened::new(cluster)?);
    let (zones, _pod) = (Discovery::start(cluster)?, Pod::create(&cluster.api, "app", &b1.client)?);
    let connect = |ips: Ips, port| Client::connect(&b1.client, Tcp, ips.at(Family::V4, port));
    let clients = [
        connect(c1.host.ips, SERVER_PORT)?,
        connect(zones.database, SERVER_PORT + 1)?,
        connect(zones.storage, SERVER_PORT + 1)?,
    ];
    let to_storage = Client::connect(&a1.host, Tcp, zones.storage.at(Family::V4, SERVER_PORT + 1))?;
    let round =
        || clients.iter().chain([&to_storage]).try_for_each(|it| it.exchange(100_000).map(drop));
    let sample = || {
        anyhow::Ok(serde_json::from_str::<Value>(
            &agents
                .run("kubectl-zonelb top -A -i 2s --price cross_zone=0.02,internet=0.1 -o json")?,
        )?)
    };
    let figure =
        |it: &Value, pointer| it.pointer(pointer).and_then(Value::as_f64).unwrap_or(f64::NAN);

    let (plain, table) =
        load::repeating(round, || Ok((sample()?, agents.run("kubectl-zonelb top -A -i 1s")?)))?;
    let [crossing, public] =
        ["/total/bytes_per_second/cross_zone", "/total/bytes_per_second/internet"]
            .map(|it| figure(&plain, it));
    ensure!((2.8..3.2).contains(&(crossing / public)), "{plain}");
    // Half of what both exchange with the internet is sent there.
    let cost = (0.02 * crossing + 0.1 * public) * 730.0 * 3600.0 / 1e9;
    ensure!((figure(&plain, "/total/monthly_cost") / cost - 1.0).abs() < 0.05, "{plain}");
    ensure!(
        figure(&plain, "/unattributed_bytes_per_second") < 0.02 * (crossing + public),
        "{plain}"
    );
    // Any other row can widen a column.
    let text = table.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in [
        "(no Service) b -> c",
        "orders-db b -> c",
        "its NAT gateway is in another zone",
        "a -> internet",
    ] {
        ensure!(text.contains(words), "{table}");
    }

    // No program reads an experimental protocol.
    let socket = a1.host.enter(|| {
        Ok(socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::RAW, Some(253.into()))?)
    })?;
    let to = b1.host.ips.at(Family::V4, 0).into();
    let rest = load::repeating(
        || Ok((0..10).try_for_each(|_| socket.send_to(&[0; 1400], &to).map(drop))?),
        sample,
    )?;
    ensure!(figure(&rest, "/unattributed_bytes_per_second") > 100_000.0, "{rest}");
    Ok(())
}

fn a_peers_zone_follows_the_nodes_and_the_pods_that_are_in_no_nodes_range(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, ..], api, mut zones) = (cluster.nodes()?, &cluster.api, Discovery::start(cluster)?);
    let at = |text: &str| anyhow::Ok(Ips([text.parse()?, "fd00:99::1".parse()?]));
    let address = json!({ "type": "InternalIP", "address": "10.99.0.5" });
    let node = json!({ "metadata": { "name": "d1", "labels": { ZONE_LABEL: "d" } }, "status": { "addresses": [address] } });
    api.create(NODES, &node)?;
    let outcome = (|| {
        await_zone(a1, at("10.99.0.5")?, "d")?;
        let mut host = a1.client.clone();
        (host.ips, host.place) = (at("10.99.7.1")?, Some(("d1".into(), None)));
        let _pod = Pod::create(api, "far", &host)?;
        await_zone(a1, at("10.99.7.200")?, "d")?;
        let listed = cluster
            .outside
            .run(&format!("kubectl-zonelb zone discover --dry-run --kubeconfig {KUBECONFIG}"))?;
        ensure!(listed.contains("10.99.0.5/32, 10.99.7.0/24"), "{listed}");
        Ok(())
    })();
    api.delete(&format!("{NODES}/d1"))?;
    outcome?;
    eventually("the zone has gone with its node", || {
        let ranges = api.get(&format!("{CONFIG_MAPS}/zonelb-ranges"))?;
        ranges["data"]["d"].is_null().then_some(()).context(ranges)
    })?;
    await_zone(a1, at("10.99.7.200")?, "unknown")?;

    zones.watcher = None;
    api.create(NODES, &node)?;
    let outcome =
        cluster.outside.run(&format!("kubectl-zonelb zone discover --kubeconfig {KUBECONFIG}"));
    api.delete(&format!("{NODES}/d1"))?;
    outcome.and_then(|_| await_zone(a1, at("10.99.0.5")?, "d"))?;

    // The last agent's table stays while the next cannot read the ConfigMaps.
    cluster.stop_api_server();
    let outcome =
        a1.spawn_proxy(&[]).and_then(|()| await_zone(a1, cluster.nodes[3].servers[1].ips, "c"));
    cluster.start_api_server()?;
    ensure!(http_get(&a1.host, ([127, 0, 0, 1], 10249).into(), "/usage")?.status == 200);
    outcome.and_then(|()| cluster.settle())
}
