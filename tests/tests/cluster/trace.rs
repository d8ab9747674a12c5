//! `lbctl trace`: each way in which a connection can end has its own event.

use std::net::SocketAddr;

use lb_tests::{flood, process::Daemon};

use crate::{external::Exposed, outliers::Blackout, prelude::*};

scenarios! {
    a_trace_shows_the_backend_and_why_and_only_what_was_asked_for[FastPath, Alone],
    a_trace_tells_each_cause_of_failure_from_the_others[FastPath, Alone],
    a_trace_that_is_killed_gives_up_its_place_and_a_slow_one_says_what_it_lost[FastPath, AnyNetwork, Alone],
    a_trace_names_the_backend_of_a_failover_and_finds_a_black_hole[FastPath, AnyNetwork, Alone],
}

pub(crate) struct Trace(Daemon);

impl Trace {
    /// `provoke` must cause an event, by which it is known that the trace has attached.
    pub(crate) fn start(node: &Node, flags: &str, provoke: impl Fn()) -> Result<Self> {
        let mut daemon = Daemon::start(
            "trace",
            &mut node.lbctl_command(format!("trace -o json --for 2m {flags}").trim()),
        )?;
        eventually("the trace has attached", || {
            provoke();
            ensure!(!daemon.log().is_empty());
            Ok(())
        })?;
        daemon.until("it runs", || Ok(()))?;
        Ok(Self(daemon))
    }

    fn lines(&self) -> Vec<Value> {
        self.0.log().lines().filter_map(|it| serde_json::from_str(it).ok()).collect()
    }

    /// Waits for a line that has all these fields.
    fn expect(&self, fields: &Value) -> Result<()> {
        let has_all = |line: &Value| {
            fields.as_object().into_iter().flatten().all(|(key, value)| line[key] == *value)
        };
        eventually(&fields.to_string(), || {
            self.lines().iter().any(has_all).then_some(()).with_context(|| self.0.tail())
        })
    }
}

fn a_trace_shows_the_backend_and_why_and_only_what_was_asked_for(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let backends = [
        Endpoint::from(&a2.servers[0]).for_zone("a"),
        Endpoint::from(&b1.servers[0]).for_zone("b"),
    ];
    let (web, other) =
        (cluster.service(&json!({}), &backends)?, cluster.service(&json!({}), &backends)?);
    let (to, own) = (web.at(Family::V6), a1.client.ips.of(Family::V6));
    let earlier = Client::connect(&a1.client, Tcp, to)?;
    let trace = Trace::start(a1, &format!("-s default/{} --client {own}", web.name), || {
        drop(ask(&a1.client, Udp, to));
    })?;
    earlier.ask()?;
    ask(&a1.client, Tcp, other.at(Family::V6))?;
    ask(&a1.servers[0], Tcp, to)?;
    let client = Client::connect(&a1.client, Tcp, to)?;
    let address = client.local()?;
    client.ask()?;
    drop(client);
    let backend = a2.servers[0].ips.at(Family::V6, SERVER_PORT);
    trace.expect(&json!({ "event": "opened", "client": address, "backend": backend, "why": "same_zone: hints name this zone" }))?;
    trace.expect(&json!({ "event": "closed", "client": address, "reason": "finished" }))?;
    let is_wanted = |it: &Value| it["protocol"] == "UDP" || it["client"] == json!(address);
    ensure!(trace.lines().iter().all(is_wanted), "{}", trace.0.log());
    expect_failure(&mut a1.lbctl_command("trace -s absent"), "no Service named")
}

fn a_trace_tells_each_cause_of_failure_from_the_others(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let (here, beyond) = (b1.add_pod()?, b1.add_pod()?);
    let service = |spec: Value, backend: &Host| cluster.service(&spec, &[backend.into()]);
    let (fine, empty) = (service(json!({}), &b1.servers[0])?, cluster.service(&json!({}), &[])?);
    let local = service(json!({ "internalTrafficPolicy": "Local" }), &here)?;
    let (blocked_here, blocked_beyond) = (service(json!({}), &here)?, service(json!({}), &beyond)?);
    let guarded = Exposed::create(
        cluster,
        &json!({ "loadBalancerSourceRanges": ["192.0.2.0/32"] }),
        &[(&here).into()],
    )?;
    let open = Client::connect(&a1.client, Udp, blocked_here.at(Family::V4))?;
    let busy = Client::connect(&a1.client, Tcp, blocked_here.at(Family::V4))?;
    open.ask()?;
    let block = |node: &Node, pod: &Host| {
        let rule = format!("ip daddr {} drop", pod.ips.of(Family::V4));
        let chain =
            |hook| format!("chain {hook} {{ type filter hook {hook} priority 0; {rule}; }};");
        node.host.nft(&format!("table inet traced {{ {} {} }}", chain("forward"), chain("output")))
    };
    let outcome = (|| {
        let trace = Trace::start(a1, "", || drop(ask(&a1.client, Udp, fine.at(Family::V4))))?;
        block(a1, &here).and(block(b1, &beyond))?;
        let cases: [(SocketAddr, _, _); 6] = [
            (fine.at(Family::V4), "closed", json!("finished")),
            (empty.at(Family::V4), "refused", json!("no_endpoints")),
            (local.at(Family::V4), "dropped", json!("no_local_endpoints")),
            (guarded.balancer.at(Family::V4, 80), "dropped", json!("source_range")),
            (blocked_here.at(Family::V4), "lost_in_stack", Value::Null),
            (blocked_beyond.at(Family::V4), "unanswered", Value::Null),
        ];
        for from in [&a1.client, &a1.host] {
            let seen = trace.lines().len();
            for (to, ..) in &cases {
                fate(from, Tcp, *to, SILENCE)?;
            }
            for (to, event, reason) in &cases {
                eventually(&format!("{event} from {}", from.name), || {
                    let mut lines = trace.lines().split_off(seen);
                    lines.retain(|it| {
                        it["frontend"] == json!(to)
                            && it["protocol"] == "TCP"
                            && it["event"] != "opened"
                    });
                    ensure!(
                        !lines.is_empty()
                            && lines
                                .iter()
                                .all(|it| it["event"] == *event && it["reason"] == *reason),
                        "{}",
                        trace.0.log()
                    );
                    Ok(())
                })?;
            }
        }
        busy.socket.send(b"more")?;
        trace.expect(&json!({ "event": "lost_in_stack", "client": busy.local()? }))
    })();
    [a1, b1].iter().try_for_each(|it| it.host.nft("delete table inet traced")).and(outcome)
}

fn a_trace_that_is_killed_gives_up_its_place_and_a_slow_one_says_what_it_lost(
    cluster: &Cluster,
) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&a1.servers[0]).into()])?;
    let provoke = || drop(ask(&a1.client, Udp, web.at(Family::V4)));
    for _ in 0..5 {
        eventually("a place is free", || a1.lbctl("trace --for 100ms"))?;
        Trace::start(a1, "", provoke)?;
    }
    eventually("a place is free", || a1.lbctl("trace --for 100ms"))?;
    let trace = Trace::start(a1, "", provoke)?;
    let signal = |name| a1.host.run(&format!("kill -{name} {}", trace.0.id()));
    signal("STOP")?;
    flood::Flood::new(&cluster.outside, Udp, web.at(Family::V4), 3000)?.send()?;
    signal("CONT")?;
    eventually("it says so", || {
        trace.0.log().contains("events were lost").then_some(()).with_context(|| trace.0.tail())
    })
}

fn a_trace_names_the_backend_of_a_failover_and_finds_a_black_hole(cluster: &Cluster) -> Result<()> {
    let [a1, a2, b1, _] = cluster.nodes()?;
    let (dark, narrow) = (a2.add_pod()?, b1.add_pod()?);
    let web = cluster.service(
        &json!({}),
        &[Endpoint::from(&dark).for_zone("a"), Endpoint::from(&narrow).for_zone("b")],
    )?;
    cluster.restart_proxy(a1, &["--failover-on-retry"])?;
    let trace = Trace::start(a1, "", || drop(ask(&a1.client, Udp, web.at(Family::V4))))?;
    let _blackouts = [Blackout::new(&dark, "")?, Blackout::new(&narrow, "meta length > 1000")?];
    let client = Client::connect(&a1.client, Tcp, web.at(Family::V4))?;
    let [previous, backend] = [&dark, &narrow].map(|it| it.ips.at(Family::V4, SERVER_PORT));
    trace.expect(
        &json!({ "event": "failed_over", "previous_backend": previous, "backend": backend }),
    )?;
    client.ask()?;
    client.socket.send(&[b'1'; 1200])?;
    trace.expect(&json!({ "event": "stalled", "client": client.local()?, "backend": backend }))
}
