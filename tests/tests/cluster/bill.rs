//! `top`, `report` and `explain --demand` over several agents.

use std::{
    fs,
    io::{Read, Write},
    net::TcpListener,
    process::Command,
    thread,
};

use lb_tests::{
    api::SERVICES,
    cluster::{KUBECONFIG, http_get},
    load,
    objects::{Pod, selecting},
    process::output,
};

use crate::prelude::*;

scenarios! {
    the_clusters_top_names_clients_and_zones_and_its_advice_saves_what_it_says[FastPath, AnyNetwork, Alone],
    the_advice_is_a_patch_that_kubectl_applies[FastPath, AnyNetwork, Alone],
    a_report_keeps_what_an_agent_has_counted_before_it_went[FastPath, AnyNetwork, Alone],
    a_thousand_agents_are_read_at_once_and_the_silent_ones_are_named[FastPath, AnyNetwork, Alone, Slow],
}

/// Lets other hosts read each node's metrics port, until it is dropped.
pub(crate) struct Opened<'a>(&'a Cluster);

impl<'a> Opened<'a> {
    pub(crate) fn new(cluster: &'a Cluster) -> Result<Self> {
        Self::with(cluster, &[])
    }

    /// The agents get these flags too.
    pub(crate) fn with(cluster: &'a Cluster, flags: &[&str]) -> Result<Self> {
        let flags = [&["--metrics-override=0.0.0.0:10249"], flags].concat();
        cluster.nodes.iter().try_for_each(|node| node.spawn_proxy(&flags))?;
        cluster.nodes.iter().try_for_each(|node| expect_logged(node, "the tables are complete"))?;
        Ok(Self(cluster))
    }

    /// A command line, with flags for the cluster and each agent.
    pub(crate) fn command(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = self.0.outside.command(program);
        command.args(arguments.split(' ')).args(["--kubeconfig", KUBECONFIG]);
        command.args(
            self.0.nodes.iter().map(|it| format!("--agent={}", it.host.ips.at(Family::V4, 10249))),
        );
        command
    }

    pub(crate) fn run(&self, line: &str) -> Result<String> {
        output(&mut self.command(line))
    }
}

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        for node in &self.0.nodes[1..] {
            let _ = self.0.restart_proxy(node, &[]);
        }
    }
}

fn the_clusters_top_names_clients_and_zones_and_its_advice_saves_what_it_says(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, a2, b1, c1], api) = (cluster.nodes()?, &cluster.api);
    let (agents, broker) = (Opened::new(cluster)?, c1.add_pod()?);
    let servers = [
        &a1.servers[0],
        &a2.servers[0],
        &b1.servers[0],
        &b1.servers[1],
        &c1.servers[0],
        &c1.servers[1],
    ];
    let named = servers
        .map(|it| ("billed", it))
        .into_iter()
        .chain([("broker", &broker), ("batch", &a1.client)]);
    let _pods: Vec<_> =
        named.map(|(app, host)| Pod::create(api, app, host)).collect::<Result<_>>()?;
    let web = Service::named(api, "billed", &selecting("billed", &json!({})))?;
    api.create(SERVICES, &json!({ "metadata": { "name": "broker" }, "spec": { "clusterIP": "None", "selector": { "app": "broker" } } }))?;
    eventually("the slices are written", || {
        (a1.dump("services -s billed")?[0]["backends"][5].is_object())
            .then_some(())
            .context("not yet")
    })?;
    cluster.settle()?;
    let to_broker = Client::connect(&a1.client, Tcp, broker.ips.at(Family::V4, SERVER_PORT))?;
    let round = || {
        for from in [a1, a1, a1, a1, b1, c1] {
            let client = Client::connect(&from.client, Tcp, web.at(Family::V4))?;
            client.exchange(5000).and_then(|_| client.abort())?;
        }
        to_broker.exchange(50_000).map(drop)
    };
    let sample = || {
        anyhow::Ok(serde_json::from_str::<Value>(
            &agents.run("kubectl-zonelb top -A -i 3s --price-per-gb 0.02 -o json")?,
        )?)
    };
    let crossing = |sample: &Value| {
        let row =
            sample["services"].as_array()?.iter().find(|it| it["service"] == "default/billed")?;
        row["bytes_per_second"]["cross_zone"].as_f64()
    };
    load::repeating(round, || {
        let before = sample()?;
        let first = &before["clients"][0];
        let seen = json!([
            first["client"],
            first["service"],
            first["client_zone"],
            first["backend_zone"],
            first["advice"]["remedy"]
        ]);
        ensure!(
            seen == json!([
                "default/batch-a1-client",
                "default/broker",
                "a",
                "c",
                "clients_choose"
            ]) && before["partial"] == false,
            "{before}"
        );
        let change = &before["changes"][0];
        let figure = |name: &str| change[name].as_f64().unwrap_or(f64::NAN);
        ensure!(
            change["remedy"] == "prefer_same_zone"
                && change["replicas"] == json!({ "a": 4, "b": 1, "c": 1 }),
            "{change}"
        );
        ensure!((figure("hottest_load") - 2.0).abs() < 0.1, "{change}");
        ensure!(
            (figure("saved_bytes_per_second") / crossing(&before).context("no row")? - 1.0).abs()
                < 0.03,
            "{before}"
        );

        let table = agents.run("lbctl top -n 1 -i 1s --price-per-gb 0.02")?;
        for words in
            ["default/broker (headless)  a -> c", "no proxy can help", "PreferSameZone saves"]
        {
            ensure!(table.contains(words), "{table}");
        }
        let explained =
            agents.run("kubectl-zonelb billed --what-if PreferSameZone --demand measured")?;
        ensure!(explained.contains("run 4 in a, 1 in b, 1 in c"), "{explained}");
        agents.run("kubectl-zonelb report --for 1s -o /run/report.html")?;
        let page = fs::read_to_string("/run/report.html")?;
        ensure!(
            page.contains("patch service billed")
                && page.contains("<svg")
                && !page.contains("http:"),
            "{page}"
        );

        web.patch(&json!({ "spec": { "trafficDistribution": "PreferSameZone" } }))?;
        eventually("the saving is measured", || {
            let after = sample()?;
            ensure!(crossing(&after) == Some(0.0), "{after}");
            Ok(())
        })
    })?;
    api.delete(&format!("{SERVICES}/broker"))
}

fn the_advice_is_a_patch_that_kubectl_applies(cluster: &Cluster) -> Result<()> {
    let ([a1, _, b1, _], api, agents) = (cluster.nodes()?, &cluster.api, Opened::new(cluster)?);
    let _pods = [a1, b1].map(|it| Pod::create(api, "advised", &it.servers[0]));
    let web = Service::named(api, "advised", &selecting("advised", &json!({})))?;
    let await_backends = |count: usize| {
        eventually("the backends are there", || {
            let backends = a1.dump("services -s advised")?[0]["backends"].take();
            (backends.as_array().map(Vec::len) == Some(count)).then_some(()).context(backends)
        })
    };
    await_backends(2)?;
    cluster.settle()?;
    let round = || {
        [a1, b1].iter().try_for_each(|from| {
            let client = Client::connect(&from.client, Tcp, web.at(Family::V4))?;
            client.exchange(5000).and_then(|_| client.abort())
        })
    };
    let _client = Pod::create(api, "batch", &a1.client)?;
    let (patches, own) = load::repeating(round, || {
        let own = agents.run("kubectl-zonelb top -i 1s --client default/batch-a1-client")?;
        Ok((agents.run("kubectl-zonelb advise --for 2s -o yaml")?, own))
    })?;
    ensure!(own.contains("a -> b") && !own.contains("b -> a"), "{own}");
    let mut unknown = agents.command("kubectl-zonelb top -i 100ms --client batch");
    expect_failure(&mut unknown, "no pod that can be listed")?;
    ensure!(patches.contains("# default/advised: PreferSameZone saves"), "{patches}");
    fs::write("/run/patches.yaml", patches)?;
    cluster.outside.run(&format!(
        "kubectl --kubeconfig {KUBECONFIG} patch service advised --patch-file /run/patches.yaml"
    ))?;
    await_backends(1)
}

fn a_report_keeps_what_an_agent_has_counted_before_it_went(cluster: &Cluster) -> Result<()> {
    let ([a1, _, b1, _], agents) = (cluster.nodes()?, Opened::new(cluster)?);
    let web = cluster.service(&json!({}), &[(&b1.servers[0]).into()])?;
    let client = Client::connect(&a1.client, Tcp, web.at(Family::V4))?;
    // The agent's port closes to the fourth reading, and to all later ones.
    a1.host.nft(
        "table inet gone { chain input { type filter hook input priority 0; \
         tcp dport 10249 tcp flags syn limit rate over 1/hour burst 3 packets reject with tcp reset; }; }",
    )?;
    let page = load::repeating(
        || client.exchange(5000).map(drop),
        || agents.run("kubectl-zonelb report --for 4s -o -"),
    );
    a1.host.nft("delete table inet gone")?;
    let page = page?;
    ensure!(
        page.contains(&web.name) && page.contains("its rates are those of the first"),
        "{page}"
    );
    Ok(())
}

fn a_thousand_agents_are_read_at_once_and_the_silent_ones_are_named(
    cluster: &Cluster,
) -> Result<()> {
    let ([a1, _, b1, _], host) = (cluster.nodes()?, &cluster.outside);
    let web = cluster.service(&json!({}), &[(&b1.servers[0]).into()])?;
    ask(&a1.client, Tcp, web.at(Family::V4))?;
    let mut traffic_stats: Value = serde_json::from_str(
        &http_get(&a1.host, ([127, 0, 0, 1], 10249).into(), "/traffic")?.body,
    )?;
    traffic_stats["zone"] = "<script>\u{1b}[2J".into();
    let listener = host.enter(|| {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?;
        socket.bind(&any(([0, 0, 0, 0], 0).into(), 0).into())?;
        socket.listen(1024)?;
        Ok(TcpListener::from(socket))
    })?;
    let port = listener.local_addr()?.port();
    // It answers only in batches of a hundred, so a reader that is not concurrent gets nothing.
    thread::spawn(move || {
        let (mut waiting, mut silent, mut asked) =
            (Vec::new(), Vec::new(), std::collections::HashMap::new());
        for mut stream in listener.incoming().flatten() {
            let Ok(own) = stream.local_addr() else { continue };
            if own.ip().to_string().starts_with("127.9.") {
                silent.push(stream);
                continue;
            }
            let _ = stream.read(&mut [0; 1024]);
            let times = asked.entry(own).and_modify(|it| *it += 1).or_insert(0_u32);
            let mut traffic_stats = traffic_stats.clone();
            traffic_stats["seconds"] = (*times).into();
            for entry in traffic_stats["services"].as_array_mut().into_iter().flatten() {
                (entry["request_bytes"], entry["reply_bytes"]) = ((*times * 1000).into(), 0.into());
            }
            waiting.push((stream, traffic_stats.to_string()));
            for (mut stream, body) in
                if waiting.len() == 100 { std::mem::take(&mut waiting) } else { Vec::new() }
            {
                let _ = write!(
                    stream,
                    "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
                    body.len()
                );
            }
        }
    });
    let run = |program: &str, line: &str| {
        let agents = (0..1000)
            .map(|it| format!("127.1.{}.{}", it / 250, it % 250 + 1))
            .chain(["127.9.0.1".into(), "127.1.0.1".into()]);
        output(
            host.command(program)
                .args(line.split(' '))
                .args(agents.map(|it| format!("--agent={it}:{port}"))),
        )
    };
    let sample: Value = serde_json::from_str(&run("lbctl", "top -n 1 -i 100ms -o json")?)?;
    let row = sample["services"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["service"] == format!("default/{}", web.name));
    assert_eq!(row.context("no row")?["bytes_per_second"]["cross_zone"], 1e6);
    assert_eq!((&sample["agents"], &sample["partial"]), (&json!(1000), &json!(true)));
    assert_eq!(
        sample["unanswered"],
        json!([{ "agent": format!("127.9.0.1:{port}"), "why": "no answer in 3 s" }])
    );
    let (table, page) = (
        run("kubectl-zonelb", "top -i 100ms --by zones")?,
        run("kubectl-zonelb", "report --for 100ms -o -")?,
    );
    ensure!(
        table.contains("total (partial)")
            && table.contains("127.9.0.1")
            && !table.contains('\u{1b}'),
        "{table}"
    );
    ensure!(
        page.contains("&lt;script&gt;") && !page.contains("<script") && page.contains("partial"),
        "{page}"
    );
    expect_failure(
        host.command("lbctl").args(["top", "--agent=127.0.0.1:1"]),
        "no agent has answered",
    )
}
