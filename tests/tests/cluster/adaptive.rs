//! `zonelb/algorithm: adaptive`, with backends that are slow, hang, refuse or lose packets.

use lb_tests::moody::{self, Server, USUAL, requests, share};

use crate::{outliers::Blackout, prelude::*};

scenarios! {
    a_slow_zone_loses_the_clients_of_pods_and_of_the_node_and_gets_them_back[FastPath, AnyNetwork],
    a_backend_that_refuses_gets_little_and_one_that_answers_at_once_no_more_than_its_share[Ours, AnyNetwork],
    a_zone_that_hangs_loses_packets_or_is_dark_is_left_too[FastPath, AnyNetwork, Slow],
    a_zone_that_hangs_until_its_clients_give_up_is_left_across_a_restart[FastPath, AnyNetwork, Alone, Slow],
    nothing_moves_when_all_are_slow[FastPath, AnyNetwork, Slow],
}

const RATE: u32 = 40;

/// Two backends in zone a, and one in each of the others, for a Service that prefers the zone.
pub(crate) struct Zoned {
    pub pods: [Host; 4],
    pub servers: Vec<Server>,
    pub web: Service,
}

impl Zoned {
    pub(crate) fn new(cluster: &Cluster, annotations: &Value) -> Result<Self> {
        let [a1, a2, b1, c1] = cluster.nodes()?;
        let pods = [a1.add_pod()?, a2.add_pod()?, b1.add_pod()?, c1.add_pod()?];
        let (servers, web) = (
            pods.iter().map(Server::start).collect::<Result<_>>()?,
            Service::create(&cluster.api, &json!({}))?,
        );
        web.annotate(annotations)?;
        web.set_slices("main", &moody::ports(), &pods.each_ref().map(Endpoint::from))?;
        cluster.settle().map(|()| Self { pods, servers, web })
    }

    fn adaptive(cluster: &Cluster) -> Result<Self> {
        Self::new(cluster, &json!({ "zonelb/algorithm": "adaptive", "zonelb/prefer": "zone" }))
    }

    fn slow_down(&self, delay: Duration) {
        self.servers[..2].iter().for_each(|it| it.take(delay));
    }

    /// The share that the other zones answer in the `last` seconds of so many.
    fn far_share(&self, from: &Host, seconds: u32, last: u32) -> Result<f64> {
        let all = requests(from, self.web.at(Family::V4), RATE, seconds)?;
        Ok(share(&all[((seconds - last) * RATE) as usize..], &[&self.pods[2], &self.pods[3]]))
    }

    fn expect_left(&self, from: &Host, why: &str) -> Result<()> {
        let far = self.far_share(from, 14, 4)?;
        ensure!(far > 0.85, "{} sends only {far} elsewhere, though zone a {why}", from.name);
        Ok(())
    }

    fn frontend(&self, node: &Node) -> Result<Value> {
        Ok(node.dump(&format!("services -s {}", self.web.name))?[0].take())
    }

    /// The dump is exact where a count of connections would need thousands.
    fn await_home(&self, node: &Node, from: &Host) -> Result<()> {
        lb_tests::within(Duration::from_secs(30), "zone a has its clients", || {
            let (far, frontend) = (self.far_share(from, 2, 2)?, self.frontend(node)?);
            let near: f64 =
                (0..2).filter_map(|it| frontend["backends"][it]["share"].as_f64()).sum();
            ensure!(near >= 0.95 && far < 0.15, "{far}: {frontend}");
            Ok(())
        })
    }
}

fn a_slow_zone_loses_the_clients_of_pods_and_of_the_node_and_gets_them_back(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, a2, ..], zoned) = (cluster.nodes()?, Zoned::adaptive(cluster)?);
    let both = |work: &(dyn Fn(&Node, &Host) -> Result<()> + Sync)| {
        std::thread::scope(|scope| {
            let other = scope.spawn(|| work(a2, &a2.host));
            work(a1, &a1.client).and(other.join().ok().context("it has panicked")?)
        })
    };
    both(&|node, from| zoned.await_home(node, from))?;
    zoned.slow_down(Duration::from_millis(200));
    both(&|_, from| zoned.expect_left(from, "is slow"))?;
    let frontend = zoned.frontend(a1)?;
    ensure!(
        frontend["reason"] == "outliers"
            && frontend["backends"][0]["weighting"] == json!(["avoided"]),
        "{frontend}"
    );
    let metric = format!(
        r#"zonelb_service_outlier_backends{{ailment="slow",backend_zone="a",namespace="default",service="{}"}}"#,
        zoned.web.name
    );
    assert_eq!(a1.metrics()?.get(&metric), Some(&2.0));
    zoned.slow_down(USUAL);
    both(&|node, from| zoned.await_home(node, from))
}

fn a_backend_that_refuses_gets_little_and_one_that_answers_at_once_no_more_than_its_share(
    cluster: &Cluster,
) -> Result<()> {
    let ([.., c1], zoned) =
        (cluster.nodes()?, Zoned::new(cluster, &json!({ "zonelb/algorithm": "adaptive" }))?);
    zoned.web.set_slices("closed", &moody::ports(), &[(&c1.servers[0]).into()])?;
    cluster.settle()?;
    for (server, millis) in zoned.servers.iter().zip([0, 40, 40, 40]) {
        server.take(Duration::from_millis(millis));
    }
    let all = requests(&c1.client, zoned.web.at(Family::V4), RATE, 10)?;
    let (answered, frontend) = (share(&all[200..], &zoned.pods.each_ref()), zoned.frontend(c1)?);
    ensure!(
        answered > 0.95 && frontend["backends"][0]["share"].as_f64() < Some(1.3 / 4.0),
        "{answered}: {frontend}"
    );
    Ok(())
}

fn a_zone_that_hangs_loses_packets_or_is_dark_is_left_too(cluster: &Cluster) -> Result<()> {
    let ([a1, ..], zoned) = (cluster.nodes()?, Zoned::adaptive(cluster)?);
    let await_home = || zoned.await_home(a1, &a1.client);
    await_home()?;
    for (delay, why) in [(10 * USUAL, "takes ten times as long"), (Duration::from_mins(1), "hangs")]
    {
        zoned.slow_down(delay);
        zoned.expect_left(&a1.client, why)?;
        zoned.slow_down(USUAL);
        await_home()?;
    }
    for (matching, why) in [("numgen random mod 100 < 8", "loses packets"), ("", "is dark")] {
        let blackouts =
            [Blackout::new(&zoned.pods[0], matching)?, Blackout::new(&zoned.pods[1], matching)?];
        zoned.expect_left(&a1.client, why)?;
        drop(blackouts);
        await_home()?;
    }
    Ok(())
}

fn a_zone_that_hangs_until_its_clients_give_up_is_left_across_a_restart(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, ..], zoned) = (cluster.nodes()?, Zoned::adaptive(cluster)?);
    zoned.await_home(a1, &a1.client)?;
    zoned.slow_down(moody::NEVER);
    zoned.expect_left(&a1.client, "hangs")?;
    cluster.restart_proxy(a1, &[])?;
    let far = zoned.far_share(&a1.client, 6, 6)?;
    ensure!(far > 0.85, "only {far} goes elsewhere after a restart");
    zoned.slow_down(USUAL);
    zoned.await_home(a1, &a1.client)
}

fn nothing_moves_when_all_are_slow(cluster: &Cluster) -> Result<()> {
    let ([_, a2, ..], zoned) = (cluster.nodes()?, Zoned::adaptive(cluster)?);
    zoned.far_share(&a2.client, 5, 5)?;
    for millis in [50, 1500] {
        zoned.servers.iter().for_each(|it| it.take(Duration::from_millis(millis)));
        let far = zoned.far_share(&a2.client, 20, 20)?;
        ensure!(far < 0.07, "{far} at {millis} ms");
    }
    Ok(())
}
