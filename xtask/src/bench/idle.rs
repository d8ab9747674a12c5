//! What many links cost: the agent's CPU time while nothing happens to them, and the time to delete them.

use std::{
    fmt::Write,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_tests::{
    cluster::{Cluster, Node},
    host::Host,
    network::pod_ips,
    process::Daemon,
};
use procfs::process::Process;

use super::{ZONELB, node};
use crate::report::Report;

const LINKS: u32 = 500;
/// Longer than the agent keeps a close eye on new links.
const SETTLING: Duration = Duration::from_secs(10);

/// The share of a core that the agent takes while `step` is done ten times a second.
fn load(node: &Node, length: Duration, step: impl Fn(u32) -> Result<()>) -> Result<f64> {
    let agent = Process::new(node.with_proxy(Daemon::id)?.try_into()?)?;
    let used = || {
        agent.tasks()?.try_fold(Duration::ZERO, |sum, it| {
            anyhow::Ok(sum + Duration::from_nanos(it?.schedstat()?.sum_exec_runtime))
        })
    };
    let (before, start) = (used()?, Instant::now());
    for number in (0..).take_while(|_| start.elapsed() < length) {
        step(number)?;
        thread::sleep(Duration::from_millis(100));
    }
    Ok(100.0 * used()?.saturating_sub(before).div_duration_f64(start.elapsed()))
}

pub(super) fn measure(cluster: &Cluster, report: &mut Report, length: Duration) -> Result<()> {
    let (node, pods) = (node(cluster, ZONELB)?, Host::create("crowd", pod_ips(250, 1))?);
    for (way, flags) in [("TCX", &[][..]), ("clsact", &["--tc=clsact"])] {
        node.wipe_proxy()?;
        cluster.restart_proxy(node, flags)?;
        let (attached, mut lines) = (r#"zonelb_devices_attached{hook="tc"}"#, String::new());
        let before = *node.metrics()?.get(attached).context("no such metric")?;
        for number in 0..LINKS {
            writeln!(
                lines,
                "link add crowd{number} group 7 up type veth peer name eth{number} netns {}",
                pods.name
            )?;
        }
        node.host.ip(&lines)?;
        node.await_metric(attached, |it| it >= before + f64::from(LINKS))?;
        thread::sleep(SETTLING);
        if flags.is_empty() {
            report.figure(
                &format!("Idle agent with {LINKS} veths"),
                load(node, length, |_| Ok(()))?,
                "% of a core",
            );
            let gateway = cluster.outside.ips.0[0];
            let change = |number| {
                node.host.ip(&format!(
                    "route {} 198.51.100.0/24 via {gateway}",
                    if number % 2 == 0 { "replace" } else { "del" }
                ))
            };
            report.figure(
                "The same with ten route changes a second",
                load(node, length, change)?,
                "% of a core",
            );
        }
        let start = Instant::now();
        node.host.ip("link del group 7")?;
        report.figure(
            &format!("Deleting those veths at once, with {way}"),
            start.elapsed().as_secs_f64(),
            "s",
        );
    }
    node.wipe_proxy()?;
    cluster.restart_proxy(node, &[])
}
