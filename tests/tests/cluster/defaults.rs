//! `defaults`: one command turns locality on, and what a Service says itself wins.

use lb_tests::load;

use crate::{bill::Opened, prelude::*};

scenarios! {
    one_command_keeps_traffic_in_its_zone_and_a_dry_run_says_what_that_saves[FastPath, AnyNetwork, Alone],
}

const PATH: &str = "/api/v1/namespaces/kube-system/configmaps/zonelb-defaults";

fn one_command_keeps_traffic_in_its_zone_and_a_dry_run_says_what_that_saves(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, _, b1, c1], agents) = (cluster.nodes()?, Opened::new(cluster)?);
    let (nodes, run) = ([a1, b1, c1], |line: &str| {
        cluster.outside.run(&format!("lbctl {line} --kubeconfig {}", lb_tests::cluster::KUBECONFIG))
    });
    let pods = nodes.map(|it| &it.servers[0]);
    let service = |spec| cluster.service(&spec, &pods.map(Endpoint::from));
    let (web, own, off) = (
        service(json!({}))?,
        service(json!({ "trafficDistribution": "PreferSameNode" }))?,
        service(json!({}))?,
    );
    off.annotate(&json!({ "zonelb/prefer": "none" }))?;
    let round =
        || nodes.iter().try_for_each(|it| ask(&it.client, Tcp, web.at(Family::V4)).map(drop));
    let forecast = load::repeating(round, || {
        agents.run("kubectl-zonelb defaults set prefer=zone max-overload=1.25 --dry-run --for 1s")
    })?;
    let row = forecast.lines().find(|it| it.contains(&web.name)).unwrap_or_default();
    ensure!(
        row.contains("67% -> 0%") && row.contains("kB/s") && forecast.contains("hottest pod"),
        "{forecast}"
    );
    ensure!(cluster.api.get(PATH).is_err());

    let await_reason = |service: &Service, reason: &str| {
        eventually(reason, || {
            let frontend = b1.dump(&format!("services -s {}", service.name))?[0].take();
            (frontend["reason"] == reason).then_some(()).context(frontend)
        })
    };
    let outcome = (|| {
        run("defaults set prefer=zone max-overload=1.25")?;
        await_reason(&web, "prefer_zone")?;
        expect_reach(&b1.client, Tcp, web.at(Family::V4), &[pods[1]])?;
        await_reason(&own, "no_hints").and(await_reason(&off, "no_hints"))?;
        ensure!(run(&format!("explain {}", web.name))?.contains("prefer: zone (default)"));

        cluster
            .api
            .patch(PATH, &json!({ "data": { "algorithm": "fastest", "other.prefer": "node" } }))?;
        expect_logged(b1, r#"ignoring algorithm "fastest""#)?;
        await_reason(&web, "prefer_zone")?;
        run("defaults set prefer=node -n default")?;
        await_reason(&web, "prefer_node")?;
        let listed: Value = serde_json::from_str(&run("defaults list -n default -o json")?)?;
        assert_eq!(
            listed["defaults"][3],
            json!({ "namespace": "default", "setting": "prefer", "value": "node" })
        );
        run("defaults unset prefer -n default")?;
        run("defaults unset prefer")?;
        await_reason(&web, "no_hints")?;
        ensure!(
            run("defaults set max-overload=0.5")
                .is_err_and(|it| it.to_string().contains("at least 1"))
        );
        Ok(())
    })();
    outcome.and(cluster.api.delete(PATH))
}
