//! The time of requests from a zone whose own backends are slow.

use std::time::Duration;

use anyhow::Result;
use lb_tests::{
    cluster::Cluster,
    host::Family,
    moody::{self, Server},
    objects::{Endpoint, Service},
};
use serde_json::json;

use super::{FAR, NFTABLES, ZONELB, node};
use crate::report::Report;

const RATE: u32 = 200;
const SLOW: Duration = Duration::from_millis(200);
/// In seconds, before each measurement. A new Service keeps both CPUs busy with every node's proxy.
const SETTLING: u32 = 10;

pub(super) fn compare(cluster: &Cluster, report: &mut Report, seconds: u32) -> Result<()> {
    let zones = ["a", "a", "b", "b", "c", "c"];
    let pods: Vec<_> =
        zones.iter().map(|_| node(cluster, FAR)?.add_pod()).collect::<Result<_>>()?;
    let servers: Vec<_> = pods.iter().map(Server::start).collect::<Result<_>>()?;
    for (title, contender, is_hinted) in [
        ("kube-proxy", NFTABLES, false),
        ("kube-proxy with PreferSameZone", NFTABLES, true),
        ("adaptive with PreferSameZone", ZONELB, true),
    ] {
        let endpoint = |(pod, zone)| {
            let endpoint = Endpoint::from(pod).with(&json!({ "zone": zone }));
            if is_hinted { endpoint.for_zone(zone) } else { endpoint }
        };
        let web = Service::create(&cluster.api, &json!({}))?;
        web.annotate(&json!({ "zonelb/algorithm": "adaptive" }))?;
        web.set_slices(
            "main",
            &moody::ports(),
            &pods.iter().zip(zones).map(endpoint).collect::<Vec<_>>(),
        )?;
        cluster.settle()?;
        for (state, delay) in [("healthy", moody::USUAL), ("slow", SLOW)] {
            servers[..2].iter().for_each(|it| it.take(delay));
            let all = moody::requests(
                &node(cluster, contender)?.client,
                web.at(Family::V4),
                RATE,
                SETTLING + seconds,
            )?;
            let (measured, name) =
                (&all[(SETTLING * RATE) as usize..], format!("{title}, zone {state}"));
            for percent in [50, 99] {
                report.figure(
                    &format!("{name}, p{percent}"),
                    moody::percentile(measured, percent).as_secs_f64() * 1e3,
                    "ms",
                );
            }
            report.figure(
                &format!("{name}, cross-zone"),
                100.0 * (1.0 - moody::share(measured, &[&pods[0], &pods[1]])),
                "%",
            );
        }
    }
    Ok(())
}
