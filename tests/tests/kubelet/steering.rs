//! Zones, `rebalance` and the balancer, with only the rights that the chart gives.

use anyhow::{Result, ensure};
use lb_tests::{
    api::Api,
    cluster::KUBECONFIG,
    eventually,
    host::{Family, Host},
    load,
    objects::{Endpoint, Service},
    process::feed,
    traffic::{self, Client, Transport::Tcp},
};
use serde_json::json;

use super::{add_flags, await_rollout, in_agent, kubectl, render};

pub(crate) fn the_agent_follows_the_zones() -> Result<()> {
    kubectl(
        r#"-n kube-system create configmap zonelb-zones --from-literal=a= --from-literal=b={"drainedUntil":"restored"}"#,
    )?;
    eventually("the agent knows of the drain", || {
        let report = in_agent("lbctl check")?;
        ensure!(report.contains("these zones are drained: b"), "{report}");
        Ok(())
    })?;
    kubectl("-n kube-system delete configmap zonelb-zones").map(drop)
}

pub(crate) fn rebalance_runs_on_every_node(
    api: &Api,
    switch: &Host,
    client: &Host,
    server: &Host,
) -> Result<()> {
    let pool = Service::create(api, &json!({}))?;
    let hinted = |zones: [&str; 2]| {
        let endpoint = |host: &Host, zone| Endpoint::at(host.ips).for_zone(zone);
        pool.set_endpoints(&[endpoint(server, zones[0]), endpoint(client, zones[1])])
    };
    hinted(["a", "b"])?;
    let old = eventually("the Service works", || {
        let old = Client::connect(client, Tcp, pool.at(Family::V4))?;
        old.ask().map(|_| old)
    })?;
    hinted(["b", "a"])?;
    eventually("new connections go elsewhere", || {
        ensure!(traffic::ask(client, Tcp, pool.at(Family::V4))?.server == "client");
        Ok(())
    })?;
    let answer = |text| {
        let mut command = switch.command("kubectl-zonelb");
        feed(command.args(["rebalance", &pool.name, "--kubeconfig", KUBECONFIG]), text)
    };
    ensure!(answer("").is_err_and(|it| it.to_string().contains("nothing is changed")));
    old.ask()?;
    let report = answer("y\n")?;
    ensure!(report.starts_with("node: Reset 1 TCP connection,") && old.ask().is_err(), "{report}");

    let open = || Client::connect(client, Tcp, pool.at(Family::V4));
    let held = [open()?, open()?];
    hinted(["a", "a"])?;
    eventually("new connections go to both", || {
        ensure!(traffic::spread(client, Tcp, pool.at(Family::V4), 20)?.len() == 2);
        Ok(())
    })?;
    let line =
        format!("kubectl-zonelb rebalance {} --even --yes --kubeconfig {KUBECONFIG}", pool.name);
    let report = switch.run(&line)?;
    ensure!(held.iter().filter(|it| it.ask().is_ok()).count() == 1, "{report}");
    ensure!(open()?.ask()?.server == "server");
    let status = switch.run(&format!("kubectl-zonelb status --kubeconfig {KUBECONFIG}"))?;
    ensure!(status.starts_with("Nothing is wrong"), "{status}");
    Ok(())
}

pub(crate) fn the_balancer_writes_its_weights_and_nothing_else(
    client: &Host,
    web: &Service,
) -> Result<()> {
    let file = render(
        "--show-only templates/balance.yaml --set balance.enabled=true,balance.interval=1s,balance.tolerations[0].operator=Exists",
    )?;
    add_flags(&["--metrics-override=0.0.0.0:10249"])?;
    await_rollout("zonelb")?;
    web.patch(&json!({ "metadata": { "annotations": { "zonelb/max-overload": "1.2" } } }))?;
    kubectl(&format!("apply --validate=strict -f {file}"))?;
    load::repeating(
        || traffic::ask(client, Tcp, web.at(Family::V4)).map(drop),
        || {
            eventually("the weights are written", || {
                let log = kubectl("-n kube-system logs deployment/zonelb-balance");
                let data =
                    kubectl("-n kube-system get configmap zonelb-demand -o jsonpath={.data}");
                ensure!(data.is_ok_and(|it| it == r#"{"default.web":"a=100"}"#), "{log:?}");
                Ok(())
            })
        },
    )?;
    let account = "-n kube-system --as=system:serviceaccount:kube-system:zonelb-balance";
    for attempt in ["create configmap zonelb-zones", "annotate configmap zonelb a=b"] {
        let outcome = kubectl(&format!("{account} {attempt}"));
        ensure!(outcome.is_err_and(|it| it.to_string().contains("forbidden")), "it may {attempt}");
    }
    kubectl(&format!("delete --cascade=foreground -f {file}")).map(drop)
}
