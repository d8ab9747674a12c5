//! Floods and churn, for which the programs make room by themselves.

use std::{
    collections::BTreeSet,
    net::UdpSocket,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use lb_tests::{
    flood::{Flood, stay_on_cpu},
    load::Held,
    network::pod_ips,
    objects,
};

use crate::prelude::*;

scenarios! {
    unanswered_flows_make_way_in_tables_of_the_default_size[FastPath, AnyNetwork, Alone, Slow],
    a_flood_on_another_cpu_costs_no_connection[FastPath, AnyNetwork, Alone, Slow],
    short_exchanges_never_fill_a_table_without_its_agent[Ours, AnyNetwork, Alone, Slow],
    more_queries_than_source_ports_are_all_answered[FastPath, AnyNetwork, Alone, Slow],
    a_source_port_rests_until_the_others_have_had_their_turn[Ours, AnyNetwork],
}

/// A NodePort Service whose backend is on another node, and never answers.
fn silent(cluster: &Cluster) -> Result<Service> {
    let endpoint = Endpoint::at(pod_ips(3, 250));
    cluster.service(&json!({ "type": "NodePort" }), &[endpoint])
}

/// Has the first node drop what it would forward to that backend, while `work` is done.
fn with_firewall<T>(node: &Node, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let backend = pod_ips(3, 250).of(Family::V4);
    node.host.nft(&format!(
        "table ip flood {{ chain rules {{ type filter hook forward priority -1; ip daddr {backend} drop; }}; }}"
    ))?;
    let outcome = work();
    node.host.nft("delete table ip flood")?;
    outcome
}

/// Waits until a UDP flow is old enough to count as a stream.
fn establish(node: &Node, held: &Held) -> Result<()> {
    eventually("the held flows are established", || {
        held.check()?;
        let flows = node.dump("flows")?;
        let is_young = |it: &&Value| it["protocol"] == "UDP" && it["state"] == "opening";
        ensure!(flows.as_array().context("no flows")?.iter().filter(is_young).count() == 0);
        Ok(())
    })
}

fn expect_first_try(from: &Host, to: std::net::SocketAddr, count: usize) -> Result<()> {
    for _ in 0..count {
        let client = Client::connect(from, Tcp, to)?;
        client.ask()?;
        ensure!(client.retransmissions()? == 0, "{} had to send again", from.name);
        ask(from, Udp, to)?;
    }
    Ok(())
}

fn unanswered_flows_make_way_in_tables_of_the_default_size(cluster: &Cluster) -> Result<()> {
    const COUNT: usize = 280_000;
    let [a1, ..] = cluster.nodes()?;
    start_afresh(cluster, a1, &[])?;
    let (web, target) = (spread_out(cluster, 30_020)?, silent(cluster)?);
    let (outside, pod) = (a1.host.ips.at(Family::V4, 30_020), web.at(Family::V4));
    let held = Held::open(&[(&cluster.outside, outside), (&a1.client, pod)])?;
    establish(a1, &held)?;
    a1.kill_proxy();

    let port = |transport| anyhow::Ok(a1.host.ips.at(Family::V4, node_port(&target, transport)?));
    // These get as far as taking source ports, of which there are a tenth as many.
    Flood::new(&cluster.outside, Udp, port(Udp)?, 60_000)?.send()?;
    with_firewall(a1, || {
        Flood::new(&cluster.outside, Tcp, port(Tcp)?, COUNT)?.send()?;
        expect_first_try(&cluster.outside, outside, 20)?;
        Flood::new(&a1.servers[1], Udp, target.at(Family::V4), COUNT)?.send()?;
        expect_first_try(&a1.client, pod, 20)
    })?;
    ensure!(
        a1.counter("flows_opened")? > 2 * COUNT as u64 && a1.counter("flows_evicted")? > 30_000
    );
    assert_eq!(finding(a1, "", "drops")?.0["status"], "ok");
    held.check()
}

fn a_flood_on_another_cpu_costs_no_connection(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    start_afresh(cluster, a1, &["--max-outside-flows=32768", "--max-flows=32768"])?;
    let (web, target) = (spread_out(cluster, 30_020)?, silent(cluster)?);
    let node_port = a1.host.ips.at(Family::V4, node_port(&target, Tcp)?);
    for (flooder, flooded, client, to) in [
        (&cluster.outside, node_port, &cluster.outside, a1.host.ips.at(Family::V4, 30_020)),
        (&a1.servers[1], target.at(Family::V4), &a1.client, web.at(Family::V4)),
    ] {
        let (flood, done) = (Flood::new(flooder, Tcp, flooded, 100_000)?, AtomicBool::new(false));
        let connect = || {
            stay_on_cpu(1)?;
            let open =
                (0..1000).map(|_| Client::connect(client, Tcp, to)).collect::<Result<Vec<_>>>()?;
            for client in &open {
                client.ask()?;
                ensure!(client.retransmissions()? == 0, "a segment had to be sent again");
            }
            Ok(())
        };
        let send = || {
            stay_on_cpu(0)?;
            (0..50).take_while(|_| !done.load(Ordering::Relaxed)).try_for_each(|_| flood.send())
        };
        with_firewall(a1, || {
            flood.send()?;
            thread::scope(|scope| {
                let (flooding, outcome) = (scope.spawn(send), scope.spawn(connect).join());
                done.store(true, Ordering::Relaxed);
                flooding.join().ok().and(outcome.ok()).context("a thread has panicked")?
            })
        })?;
    }
    a1.lbctl("check").map(drop)
}

fn short_exchanges_never_fill_a_table_without_its_agent(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    start_afresh(cluster, a1, &["--max-flows=256"])?;
    let web = spread_out(cluster, 30_020)?;
    a1.kill_proxy();
    expect_first_try(&a1.client, web.at(Family::V4), 1000)?;
    // All but two places go to connections that stay open.
    let pods = [(&a1.client, 200), (&a1.servers[0], 40), (&a1.servers[1], 14)];
    let open = pods.into_iter().flat_map(|(pod, count)| std::iter::repeat_n(pod, count));
    let open: Vec<_> =
        open.map(|pod| Client::connect(pod, Tcp, web.at(Family::V6))).collect::<Result<_>>()?;
    assert_eq!(a1.counter("dropped_flow_table_full")?, 0);
    open.iter().try_for_each(|client| client.ask().map(drop))
}

fn more_queries_than_source_ports_are_all_answered(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    start_afresh(cluster, a1, &[])?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    let to = a1.host.ips.at(Family::V4, node_port(&web, Udp)?);
    cluster.outside.enter(|| {
        for port in 10_000..55_000 {
            let socket = UdpSocket::bind(any(to, port))?;
            socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
            socket.send_to(b"?", to)?;
            socket.recv(&mut [0; 100]).with_context(|| format!("from port {port}"))?;
        }
        Ok(())
    })?;
    // Conntrack has an entry for each.
    [a1, b1].iter().try_for_each(|node| node.host.run("conntrack -F").map(drop))
}

/// A backend that has closed first refuses a port for a minute, however soon its flow has gone.
fn a_source_port_rests_until_the_others_have_had_their_turn(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    serve(&b1.servers[0], "resting", any(b1.host.ips.at(Family::V4, 0), 8123))?;
    let web = Service::create(&cluster.api, &json!({ "type": "NodePort" }))?;
    web.set_slices("main", &objects::ports(8123), &[(&b1.servers[0]).into()])?;
    cluster.settle()?;
    let (to, mut ports) = (a1.host.ips.at(Family::V4, node_port(&web, Tcp)?), Vec::new());
    for _ in 0..1500 {
        let client =
            Client::connect_from(&cluster.outside, Tcp, any(to, 8123), to, ANSWER_TIMEOUT)?;
        ports.push(client.ask()?.client.port());
        client.abort()?;
    }
    // A connection replaces the flow of the last. But where another CPU sends the acknowledgement
    // after the reset, the old connection looks alive, and the new one takes its flow over.
    ports.dedup();
    assert!(ports.len() > 1000, "only {} flows", ports.len());
    assert_eq!(ports.iter().collect::<BTreeSet<_>>().len(), ports.len());
    Ok(())
}
