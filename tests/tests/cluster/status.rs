//! `status` names what is wrong, and nothing else.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use lb_tests::moody::{self, requests};

use crate::{adaptive::Zoned, bill::Opened, outliers::Blackout, prelude::*};

scenarios! {
    status_names_slow_and_failing_backends_a_failed_check_and_a_dark_zone[FastPath, AnyNetwork, Alone],
    status_names_a_lossy_zone_and_a_node_that_has_lost_the_api_server[FastPath, AnyNetwork, Alone, Slow],
}

/// Waits until the problems are just these, each as its name and state. Returns their details.
fn await_problems(agents: &Opened, wanted: &[(&str, &str)]) -> Result<String> {
    lb_tests::within(Duration::from_secs(30), &format!("the problems are {wanted:?}"), || {
        let output = agents.command("lbctl status -o json").output()?;
        let all = serde_json::from_slice::<Value>(&output.stdout)?["problems"].take();
        let found: Vec<_> =
            all.as_array().into_iter().flatten().map(|it| [&it["name"], &it["state"]]).collect();
        ensure!(
            json!(found) == json!(wanted)
                && output.status.code() == Some((!wanted.is_empty()).into()),
            "{all}"
        );
        Ok(all.to_string())
    })
}

/// Does `work` while these pods send requests.
fn with_traffic(clients: &[&Host], web: &Service, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let is_done = &AtomicBool::new(false);
    thread::scope(|scope| {
        for client in clients {
            scope.spawn(move || {
                let mut rounds = (0..60).take_while(|_| !is_done.load(Ordering::Relaxed));
                rounds.try_for_each(|_| requests(client, web.at(Family::V4), 30, 2).map(drop))
            });
        }
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        outcome
    })
}

fn status_names_slow_and_failing_backends_a_failed_check_and_a_dark_zone(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, _, b1, c1], agents) = (cluster.nodes()?, Opened::new(cluster)?);
    let zoned = Zoned::new(cluster, &json!({ "zonelb/prefer": "zone" }))?;
    let (web, name) = (&zoned.web, format!("default/{}", zoned.web.name));
    with_traffic(&[&a1.client, &b1.client], web, || {
        await_problems(&agents, &[])?;
        zoned.servers[2].take(Duration::from_millis(500));
        web.set_slices("closed", &moody::ports(), &[(&a1.servers[0]).into()])?;
        let details = await_problems(&agents, &[(&name, "failing"), (&name, "slow")])?;
        ensure!(details.contains(&format!("{} answers in ", zoned.pods[2].ips.0[0])), "{details}");
        web.set_slices("closed", &moody::ports(), &[])?;
        zoned.servers[2].take(moody::USUAL);

        a1.host.nft("table inet strict { chain forward { type filter hook forward priority 0; policy drop; }; }")?;
        let outcome = eventually("the check fails", || {
            let text = String::from_utf8(agents.command("kubectl-zonelb status").output()?.stdout)?;
            text.lines()
                .any(|it| it.starts_with("node a1") && it.contains("FAILED   firewall"))
                .then_some(())
                .context(text)
        });
        let metric = a1.await_metric(r#"zonelb_check_failed{finding="firewall"}"#, |it| it > 0.0);
        outcome.and(metric).and(a1.host.nft("delete table inet strict"))?;

        web.annotate(&json!({ "zonelb/prefer": null }))?;
        let _blackout = Blackout::new(&zoned.pods[3], "")?;
        c1.kill_proxy();
        eventually("zone c is dark", || {
            let list = agents.run("lbctl zone list")?;
            list.contains("dark (1 of 1 agents are silent, and 1 backend answers no SYN)")
                .then_some(())
                .context(list)
        })?;
        await_problems(&agents, &[("c", "dark")])?;
        ensure!(agents.run("lbctl top -A --count 1 -i 200ms")?.contains("Zone c is dark"));
        Ok(())
    })
}

fn status_names_a_lossy_zone_and_a_node_that_has_lost_the_api_server(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, a2, b1, c1], agents) = (cluster.nodes()?, Opened::new(cluster)?);
    let zoned = Zoned::new(cluster, &json!({}))?;
    let block = |node: &Node, hook: &str, rule: &str| {
        node.host.nft(&format!("table inet ailing {{ chain it {{ type filter hook {hook} priority 0; {rule} drop; }}; }}"))
    };
    with_traffic(&[&a1.client, &b1.client, &c1.client], &zoned.web, || {
        let loss = "numgen random mod 100 < 8";
        let blackouts = [Blackout::new(&zoned.pods[2], loss)?, Blackout::new(&b1.client, loss)?];
        await_problems(&agents, &[("b", "lossy")])?;
        drop(blackouts);
        await_problems(&agents, &[]).map(drop)
    })?;
    block(a2, "input", "tcp sport 6443")?;
    let outcome = await_problems(&agents, &[("a2", "stale")]);
    outcome.and(a2.host.nft("delete table inet ailing"))
}
