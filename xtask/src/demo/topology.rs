//! What kube-proxy does not have: explanations, the cap and failover.

use std::time::{Duration, Instant};

use anyhow::Result;
use lb_tests::{
    cluster::KUBECONFIG,
    host::Family,
    objects::{Pod, Service},
    traffic::{Fate, Transport, fate},
};
use serde_json::json;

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
        let (shop, pods) =
            self.deploy("shop", &json!({ "trafficDistribution": "PreferSameZone" }), &hosts)?;
        shop.patch(&json!({ "metadata": { "annotations": { "zonelb/max-overload": "1.2" } } }))?;
        self.show(
            "PreferSameZone with zonelb/max-overload: 1.2, and 1, 3 and 3 endpoints",
            &shop,
            hosts.len(),
        )?;
        Ok((shop, pods))
    }

    pub(super) fn failover(&self) -> Result<()> {
        let [a1, a2, b1, _] = self.cluster.nodes()?;
        let dark = a2.add_pod()?;
        let (service, _pods) = self.deploy(
            "dark",
            &json!({ "trafficDistribution": "PreferSameZone" }),
            &[&dark, &b1.servers[0]],
        )?;
        self.await_endpoints(&service, 2)?;
        dark.nft(
            "table inet dark { chain in { type filter hook input priority 0; policy drop; }; }",
        )?;
        println!(
            "\nZone a's only endpoint has gone dark, and Kubernetes still calls it ready. A pod on a1 connects:"
        );
        for (how, flags) in
            [("by default", &[][..]), ("with --failover-on-retry", &["--failover-on-retry"])]
        {
            self.cluster.restart_proxy(a1, flags)?;
            let start = Instant::now();
            let outcome = match fate(
                &a1.client,
                Transport::Tcp,
                service.at(Family::V4),
                Duration::from_secs(3),
            )? {
                Fate::Answered(answer) => format!("{} answers", answer.server),
                _ => "no answer".into(),
            };
            println!("  {how}: {outcome} after {:.1} s", start.elapsed().as_secs_f64());
        }
        Ok(())
    }
}
