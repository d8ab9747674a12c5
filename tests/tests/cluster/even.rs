//! `rebalance --even`, and the measured load that shows the need for it.

use std::{io::Write, net::TcpStream};

use lb_core::even;
use lb_tests::{load, moody, process::Daemon};

use crate::{algorithms::hold, bill::Opened, prelude::*};

scenarios! {
    a_pool_is_evened_out_and_its_clients_land_on_the_backends_that_are_short[Ours, AnyNetwork],
    nodes_that_hold_one_connection_each_are_evened_out_by_one_plan[Ours, AnyNetwork],
    a_connection_that_awaits_a_reply_is_not_idle[Ours, AnyNetwork],
    explain_measures_the_load_of_each_pod[FastPath, AnyNetwork, Alone],
}

fn a_pool_is_evened_out_and_its_clients_land_on_the_backends_that_are_short(
    cluster: &Cluster,
) -> Result<()> {
    let [a1, a2, b1, c1] = cluster.nodes()?;
    let pods = [a2, b1, c1].map(|it| &it.servers[1]);
    let web = cluster.service(&json!({}), &[pods[0].into()])?;
    let (to, command) =
        (web.at(Family::V4), |flags| format!("rebalance {} --even --rate 200/s{flags}", web.name));
    let other = cluster.service(&json!({}), &[pods[0].into()])?;
    let mut pool = hold(&a1.client, to, 30)?;
    cluster.update(&web, &pods.map(Endpoint::from))?;
    ensure!(a1.lbctl(&command(" --dry-run"))?.contains("Would reset 20 TCP connections"));

    // Fifteen stay busy, so five of those have to fall idle first.
    let busy = || pool[..15].iter().try_for_each(|it| it.0.ask().map(drop));
    let await_line = |run: &Daemon, count| {
        eventually("it has reset those", || {
            (run.log().lines().count() == count).then_some(()).with_context(|| run.tail())
        })
    };
    let run = load::repeating(busy, || {
        let run = Daemon::start("rebalance", &mut a1.lbctl_command(&command("")))?;
        // Another Service's run, while this one waits, takes none of its vacancies.
        a1.lbctl(&format!("rebalance {} --even", other.name))?;
        await_line(&run, 15).map(|()| run)
    })?;
    await_line(&run, 21)?;
    pool.retain(|it| it.0.ask().is_ok());
    assert_eq!(pool.len(), 10);
    // Short connections use no vacancy up.
    for _ in 0..30 {
        hold(&a1.client, to, 1)?.into_iter().try_for_each(|it| it.0.abort())?;
    }
    pool.extend(hold(&a1.client, to, 20)?);
    assert_eq!(pods.map(|pod| pool.iter().filter(|it| it.1 == pod.name).count()), [10; 3]);
    ensure!(a1.lbctl(&command(" --idle 0s"))?.contains("Reset 0 TCP connections"));

    web.patch(&json!({ "spec": { "sessionAffinity": "ClientIP" } }))?;
    cluster.settle()?;
    expect_failure(&mut a1.lbctl_command(&command("")), "would return to the same backends")
}

/// It takes the plugin's steps, as only the kubelet test has pods to exec into, and that has one node.
fn nodes_that_hold_one_connection_each_are_evened_out_by_one_plan(cluster: &Cluster) -> Result<()> {
    let nodes = cluster.nodes()?.each_ref();
    let pods = nodes.map(|it| &it.servers[1]);
    let web = cluster.service(&json!({}), &[pods[0].into()])?;
    let open = |node: &Node| Ok(hold(&node.client, web.at(Family::V4), 1)?.remove(0));
    let pool = nodes.map(open).into_iter().collect::<Result<Vec<_>>>()?;
    cluster.update(&web, &pods.map(Endpoint::from))?;
    let even = |node: &Node, task: &str| {
        node.lbctl(&format!("rebalance {} --even --idle 0s {task}", web.name))
    };
    let census = nodes.map(|node| Ok(serde_json::from_str(&even(node, "--census")?)?));
    let plan = even::plan(&census.into_iter().collect::<Result<Vec<_>>>()?);

    let (mut servers, mut resets) = (Vec::new(), 0);
    for ((node, moves), mut held) in nodes.into_iter().zip(plan).zip(pool) {
        even(node, &format!("--moves={}", serde_json::to_string(&moves)?))?;
        if held.0.ask().is_err() {
            (held, resets) = (open(node)?, resets + 1);
        }
        servers.push(held.1);
    }
    servers.sort();
    assert_eq!((resets, servers), (3, pods.map(|it| it.name.clone()).to_vec()));
    Ok(())
}

fn a_connection_that_awaits_a_reply_is_not_idle(cluster: &Cluster) -> Result<()> {
    let [a1, a2, ..] = cluster.nodes()?;
    let (pod, web) = (a2.add_pod()?, Service::create(&cluster.api, &json!({}))?);
    let server = moody::Server::start(&pod)?;
    web.set_slices("main", &moody::ports(), &[(&pod).into()])?;
    cluster.settle()?;
    let (to, clients) = (web.at(Family::V4), [&a1.client, &a1.host]);
    let _answered = [hold(clients[0], to, 1)?, hold(clients[1], to, 1)?];
    let _unused = a1.host.enter(|| Ok(TcpStream::connect(to)?))?;
    server.take(moody::NEVER);
    let mut waiting = Vec::new();
    for from in clients {
        let mut stream = from.enter(|| Ok(TcpStream::connect(to)?))?;
        stream.write_all(b"anybody there?")?;
        waiting.push(stream);
    }
    // All five have been silent for longer than --idle once a later one has.
    server.take(moody::USUAL);
    let _last = hold(&a1.client, to, 1)?;
    eventually("two are busy, and four are idle", || {
        let census = a1.lbctl(&format!("rebalance {} --even --census", web.name))?;
        let held = serde_json::from_str::<even::Pool>(&census)?.held;
        ensure!(held.values().eq(&[[2, 4]]), "{census}");
        Ok(())
    })
}

fn explain_measures_the_load_of_each_pod(cluster: &Cluster) -> Result<()> {
    let ([a1, a2, b1, _], agents) = (cluster.nodes()?, Opened::new(cluster)?);
    let web = cluster.service(&json!({}), &[(&a2.servers[0]).into()])?;
    let pool = [hold(&a1.client, web.at(Family::V4), 2)?, hold(&b1.host, web.at(Family::V4), 1)?];
    cluster.update(&web, &[&a2.servers[0], &b1.servers[0], &b1.servers[1]].map(Endpoint::from))?;
    let round = || pool.iter().flatten().try_for_each(|it| it.0.ask().map(drop));
    let report = load::repeating(round, || {
        agents.run(&format!("lbctl explain {} --demand measured -o json", web.name))
    })?;
    let endpoints =
        serde_json::from_str::<Value>(&report)?["services"][0]["ports"][0]["endpoints"].take();
    let loads = |field| [0, 1, 2].map(|it| endpoints[it][field].as_f64());
    assert_eq!(
        [loads("load"), loads("predicted_load")],
        [[3.0, 0.0, 0.0].map(Some), [Some(1.0); 3]]
    );
    Ok(())
}
