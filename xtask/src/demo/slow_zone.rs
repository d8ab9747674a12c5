//! A zone becomes slow, `status` names it, and `adaptive` leaves it.

use std::time::Duration;

use anyhow::Result;
use lb_tests::{
    host::Family,
    moody::{self, Server},
    objects::{Endpoint, Service},
};
use serde_json::json;

use super::Demo;

const RATE: u32 = 100;

impl Demo<'_> {
    pub(super) fn slow_zone(&self) -> Result<()> {
        let [a1, a2, b1, c1] = self.cluster.nodes()?;
        let pods = [a2.add_pod()?, b1.add_pod()?, c1.add_pod()?];
        let servers: Vec<_> = pods.iter().map(Server::start).collect::<Result<_>>()?;
        let api = Service::named(
            &self.cluster.api,
            "api",
            &json!({ "ports": [{ "name": "tcp", "port": 80 }] }),
        )?;
        api.set_slices("main", &moody::ports(), &pods.each_ref().map(Endpoint::from))?;
        api.annotate(&json!({ "zonelb/prefer": "zone" }))?;
        self.cluster.settle()?;
        println!(
            "\n== A slow zone ==\nThe Service api prefers the client's zone. A pod on a1 sends it {RATE} requests a second."
        );
        let show = |title: &str, seconds: u32| {
            let all = moody::requests(&a1.client, api.at(Family::V4), RATE, seconds)?;
            let last = &all[((seconds - 2) * RATE) as usize..];
            let (near, median) =
                (100.0 * moody::share(last, &[&pods[0]]), moody::percentile(last, 50));
            println!("  {title}: {near:.0}% stay in zone a, and half take {median:.0?} or less");
            anyhow::Ok(())
        };
        show("All is well", 2)?;
        servers[0].take(Duration::from_millis(500));
        show("Zone a's endpoint has become slow", 3)?;
        moody::requests(&b1.client, api.at(Family::V4), RATE, 2)?;
        println!(
            "\n$ kubectl zonelb status\n{}",
            String::from_utf8(self.plugin_command("status").output()?.stdout)?
        );
        api.annotate(&json!({ "zonelb/algorithm": "adaptive" }))?;
        show("With zonelb/algorithm: adaptive, 8 s later", 10)?;
        println!("\n$ lbctl dump --service api   # on a1\n{}", a1.lbctl("dump --service api")?);
        servers[0].take(moody::USUAL);
        show("25 s after it has recovered", 27)
    }
}
