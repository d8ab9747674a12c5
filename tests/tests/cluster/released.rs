//! From each released commit to today's agent, and back.

use lb_tests::{
    load::{self, Held},
    proxy::{map_bytes, pin_dir},
    release,
};

use crate::prelude::*;

scenarios! {
    an_upgrade_and_a_rollback_cut_and_move_nothing[FastPath, Alone, Slow],
    the_released_datapath_is_checked_and_drained_by_todays_lbctl[FastPath, AnyNetwork, Alone, Slow],
}

fn start_released(cluster: &Cluster, node: &Node, commit: &str) -> Result<()> {
    node.spawn_released(commit)?;
    node.await_proxy()?;
    expect_logged(node, "the tables are complete")?;
    cluster.settle()
}

fn an_upgrade_and_a_rollback_cut_and_move_nothing(cluster: &Cluster) -> Result<()> {
    release::COMMITS.into_iter().try_for_each(|it| upgrade_and_roll_back(cluster, it).context(it))
}

fn upgrade_and_roll_back(cluster: &Cluster, commit: &str) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let (web, sticky) = (spread_out(cluster, 30_020)?, spread_out(cluster, 30_021)?);
    sticky.patch(&json!({ "spec": { "sessionAffinity": "ClientIP" } }))?;
    a1.wipe_proxy()?;
    start_released(cluster, a1, commit)?;
    let (ways, sticky_ways) = (ways_to(cluster, &web)?, ways_to(cluster, &sticky)?);
    let chosen = || {
        let each = sticky_ways.iter().flat_map(|way| TRANSPORTS.map(|transport| (way, transport)));
        each.map(|((from, to), transport)| Ok(ask(from, transport, *to)?.server))
            .collect::<Result<Vec<_>>>()
    };
    let first = chosen()?;
    let upgrade = || {
        cluster.restart_proxy(a1, &[])?;
        eventually("the released tables' memory is given back", || {
            let bytes = map_bytes(pin_dir(&a1.host).as_ref())?;
            // The load's own flows take some.
            ensure!(bytes < 80 << 20, "{bytes} bytes");
            Ok(())
        })
    };
    let steps: [&dyn Fn() -> Result<()>; 3] =
        [&upgrade, &|| start_released(cluster, a1, commit), &upgrade];
    load::during(&ways, || {
        // Unlike the load's, these are idle while the agent changes.
        let mut idle = Vec::new();
        for step in steps {
            idle.push(Held::open(&ways.repeat(3))?);
            step()?;
            idle.iter().try_for_each(Held::check)?;
            assert_eq!(chosen()?, first);
        }
        Ok(())
    })?;
    assert_eq!(a1.counter("dropped_error")?, 0);
    a1.lbctl("check").map(drop)
}

fn the_released_datapath_is_checked_and_drained_by_todays_lbctl(cluster: &Cluster) -> Result<()> {
    release::COMMITS.into_iter().try_for_each(|it| check_and_drain(cluster, it).context(it))
}

fn check_and_drain(cluster: &Cluster, commit: &str) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = spread_out(cluster, 30_020)?;
    cluster.restart_proxy(a1, &[])?;
    let released_lbctl = release::dir(commit)?.join("lbctl");
    let dump = a1.host.run(&format!(
        "{} --pin-dir {} dump",
        released_lbctl.display(),
        pin_dir(&a1.host)
    ))?;
    ensure!(dump.contains(&web.name), "{dump}");

    a1.wipe_proxy()?;
    start_released(cluster, a1, commit)?;
    let held = Held::open(&[(&a1.client, web.at(Family::V4))])?;
    let _other = cluster.service(&json!({}), &[])?;
    a1.lbctl("check")?;
    a1.kill_proxy();
    let _drain = crate::uninstall::start_drain(a1, "")?;
    held.check()
}
