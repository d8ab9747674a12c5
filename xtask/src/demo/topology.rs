//! What kube-proxy does not have: explanations, the cap, zone drains and failover.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lb_tests::{
    cluster::KUBECONFIG,
    eventually,
    host::Family,
    objects::{Pod, Service},
    traffic::{Fate, Transport, fate},
};
use serde_json::{Value, json};

use super::Demo;

impl Demo<'_> {
    pub(super) fn explain(&self, arguments: &str) -> Result<()> {
        let text = self
            .cluster
            .outside
            .run(&format!("lbctl explain --kubeconfig {KUBECONFIG} {arguments}"))?;
        // The Services have both families, which are routed alike.
        let is_second_family = |part: &&str| part.contains("fd00:");
        let parts: Vec<_> = text.split("\n\n").filter(|part| !is_second_family(part)).collect();
        println!("\n$ lbctl explain {arguments}\n{}", parts.join("\n\n"));
        Ok(())
    }

    pub(super) fn cap(&self) -> Result<(Service, Vec<Pod>)> {
        let [a1, _, b1, c1] = self.cluster.nodes()?;
        let more = [b1.add_pod()?, c1.add_pod()?];
        let hosts: Vec<_> = [&a1.servers[0]]
            .into_iter()
            .chain(&b1.servers)
            .chain(&c1.servers)
            .chain(&more)
            .collect();
        let (shop, pods) = self.deploy("shop", &same_zone(), &hosts)?;
        shop.patch(&json!({ "metadata": { "annotations": { "zonelb/max-overload": "1.2" } } }))?;
        self.show(
            "PreferSameZone with zonelb/max-overload: 1.2, and 1, 3 and 3 endpoints",
            &shop,
            hosts.len(),
        )?;
        Ok((shop, pods))
    }

    pub(super) fn drain(&self) -> Result<()> {
        let (service, _pods) = self.deploy("cart", &same_zone(), &self.servers)?;
        self.await_endpoints(&service, self.servers.len())?;
        println!("\n== Maintenance ==\nZone b is taken out of service, and brought back.");
        for (command, reason) in
            [("zone drain b --for 2h", "zone_drain"), ("zone restore b", "zone_hints")]
        {
            self.plugin(command)?;
            eventually("b1 has heard of it", || {
                let frontend = self.cluster.nodes[2].dump("services --service cart")?[0].take();
                (frontend["reason"] == reason).then_some(()).context("not yet")
            })?;
            self.show("PreferSameZone, after that", &service, self.servers.len())?;
        }
        Ok(())
    }

    pub(super) fn failover(&self) -> Result<()> {
        let [a1, a2, b1, _] = self.cluster.nodes()?;
        let unresponsive = a2.add_pod()?;
        let (service, _pods) =
            self.deploy("outlier", &same_zone(), &[&unresponsive, &b1.servers[0]])?;
        self.await_endpoints(&service, 2)?;
        unresponsive.nft(
            "table inet blackhole { chain in { type filter hook input priority 0; policy drop; }; }",
        )?;
        println!(
            "\n== An unresponsive zone ==\nZone a's only endpoint answers nothing, and Kubernetes still calls it ready. A pod on a1 connects:"
        );
        let connect = |how: &str| {
            let (start, to) = (Instant::now(), service.at(Family::V4));
            let outcome = match fate(&a1.client, Transport::Tcp, to, Duration::from_secs(3))? {
                Fate::Answered(answer) => format!("{} answers", answer.server),
                _ => "no answer".into(),
            };
            println!("  {how}: {outcome} after {:.1} s", start.elapsed().as_secs_f64());
            anyhow::Ok(())
        };
        connect("by default")?;
        self.cluster.restart_proxy(a1, &["--failover-on-retry"])?;
        for attempt in 1..=4 {
            connect(&format!("with --failover-on-retry, connection {attempt}"))?;
        }
        println!(
            "\n$ lbctl dump --service outlier   # on a1\n{}",
            a1.lbctl("dump --service outlier")?
        );
        Ok(())
    }
}

fn same_zone() -> Value {
    json!({ "trafficDistribution": "PreferSameZone" })
}
