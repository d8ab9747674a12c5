//! How agents treat an API server that is busy, slow, old, restarting or has moved.

use std::{
    collections::BTreeSet,
    fs,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Instant,
};

use lb_core::cluster::{Change, Update};
use lb_kube::Servers;
use lb_tests::{
    cluster::{KUBECONFIG, http_get},
    process::Daemon,
};
use nix::mount::{MsFlags, mount};

use crate::{
    prelude::*,
    relay::{Relay, Treatment},
};

scenarios! {
    only_an_agent_that_has_synced_is_ready[FastPath, AnyNetwork, Alone],
    a_server_that_asks_for_a_pause_gets_it[FastPath, AnyNetwork],
    a_slow_list_is_waited_for_and_an_old_server_is_asked_for_pages[FastPath, AnyNetwork],
    only_an_agent_without_tables_accepts_an_old_list_and_only_once[FastPath, AnyNetwork],
    agents_begin_with_different_servers_and_resolve_names_again[FastPath, AnyNetwork],
    two_hundred_agents_come_back_to_a_restarted_server_little_by_little[FastPath, AnyNetwork, Alone, Slow],
}

fn is_ready(host: &Host) -> Result<bool> {
    Ok(http_get(host, ([127, 0, 0, 1], 10346).into(), "/readyz")?.status == 200)
}

fn await_ready(host: &Host, agent: &mut Daemon) -> Result<()> {
    agent.until("the agent is ready", || is_ready(host)?.then_some(()).context("it is not"))
}

/// A host on the switch, for an agent that disturbs no other scenario.
pub(crate) fn spare_node(cluster: &Cluster, name: &str, number: u8) -> Result<Host> {
    let host = Host::create(name, lb_tests::network::lan_ips(0, number))?;
    cluster.network.plug_in(&cluster.switch, &host).map(|()| host)
}

fn start_agent(cluster: &Cluster, host: &Host, flags: &[&str]) -> Result<Daemon> {
    let small = [
        "--max-flows=1000",
        "--max-outside-flows=1000",
        "--max-frontends=4000",
        "--max-backends=4000",
    ];
    let command = cluster.nodes[0].proxy.command(host, &[flags, &small].concat())?;
    Daemon::start(&host.name, &mut command.context("no proxy")?)
}

fn only_an_agent_that_has_synced_is_ready(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    ensure!(is_ready(&a1.host)?);
    let watches = a1.host.run("ss -Hto state established dport = 6443")?;
    ensure!(watches.matches("keepalive").count() >= 3, "idle watches are not probed: {watches}");
    a1.spawn_proxy(&["--api-server=192.168.0.1:6444"])?;
    a1.await_proxy()?;
    expect_logged(a1, "cannot watch services")?;
    ensure!(!is_ready(&a1.host)?, "it is ready on another agent's tables");

    a1.wipe_proxy()?;
    a1.spawn_proxy(&["--max-frontends=1"])?;
    let _web = Service::create(&cluster.api, &json!({}))?;
    a1.await_metric("zonelb_services_left_out", |it| it > 0.0)?;
    eventually("the agent is ready", || is_ready(&a1.host)?.then_some(()).context("it is not"))
}

fn a_server_that_asks_for_a_pause_gets_it(cluster: &Cluster) -> Result<()> {
    // Longer than the heartbeat's interval, which has to wait too.
    const PAUSE: Duration = Duration::from_secs(12);
    let first = OnceLock::new();
    let relay = Relay::start(cluster.switch.ips.0[0], move |request| {
        let is_busy = request.at < *first.get_or_init(|| request.at) + PAUSE;
        if is_busy { Treatment::Refuse(429, "Retry-After: 12\r\n") } else { Treatment::Forward }
    })?;
    let host = spare_node(cluster, "polite", 70)?;
    let mut agent = start_agent(cluster, &host, &[&relay.flag()])?;
    await_ready(&host, &mut agent)?;
    let seen = relay.seen();
    let refused = seen.iter().filter(|it| it.at < seen[0].at + PAUSE).count();
    ensure!(refused <= 3, "the three watches sent {refused} requests: {}", agent.tail());
    Ok(())
}

fn a_slow_list_is_waited_for_and_an_old_server_is_asked_for_pages(cluster: &Cluster) -> Result<()> {
    let relay = Relay::start(cluster.switch.ips.0[0], |request| match &request.head {
        head if head.contains("sendinitialevents") => Treatment::Refuse(422, ""),
        head if head.contains("watch=true") => Treatment::Forward,
        // The heartbeat is as slow, and gives up meanwhile.
        _ => Treatment::Delay(Duration::from_secs(17)),
    })?;
    let host = spare_node(cluster, "patient", 71)?;
    await_ready(&host, &mut start_agent(cluster, &host, &[&relay.flag()])?)?;
    let heads = asked_for_services(&relay);
    let [streamed, paged, ..] = &heads[..] else { anyhow::bail!("{heads:?}") };
    ensure!(
        streamed.contains("sendinitialevents=true") && !streamed.contains("resourceversion=0"),
        "{streamed}"
    );
    ensure!(paged.contains("limit=500") && paged.contains("accept-encoding: gzip"), "{paged}");
    assert_eq!(heads.iter().filter(|it| !it.contains("watch=true")).count(), 1);
    let seconds =
        streamed.split("timeoutseconds=").nth(1).and_then(|it| it.get(..3)?.parse::<u32>().ok());
    ensure!(seconds.is_some_and(|it| (300..600).contains(&it)), "{streamed}");
    Ok(())
}

fn asked_for_services(relay: &Relay) -> Vec<String> {
    relay.seen().into_iter().map(|it| it.head).filter(|it| it.contains("/services?")).collect()
}

fn only_an_agent_without_tables_accepts_an_old_list_and_only_once(cluster: &Cluster) -> Result<()> {
    let host = spare_node(cluster, "fresh", 74)?;
    let is_old = |head: &str| head.contains("resourceversionmatch=notolderthan");
    for expected in [&[true, false][..], &[false]] {
        let relay = Relay::start(cluster.switch.ips.0[0], move |request| match &request.head {
            head if head.contains("sendinitialevents") => Treatment::Refuse(422, ""),
            head if is_old(head) && head.contains("/services?") => Treatment::Refuse(410, ""),
            _ => Treatment::Forward,
        })?;
        let mut agent = start_agent(cluster, &host, &[&relay.flag()])?;
        await_ready(&host, &mut agent)?;
        ensure!(!agent.log().contains("cannot watch services"), "it has waited: {}", agent.tail());
        let heads = asked_for_services(&relay);
        let lists =
            heads.iter().filter(|it| !it.contains("watch=true") && !it.contains("continue="));
        assert_eq!(lists.map(|it| is_old(it)).collect::<Vec<_>>(), expected, "{heads:?}");
    }
    Ok(())
}

fn agents_begin_with_different_servers_and_resolve_names_again(cluster: &Cluster) -> Result<()> {
    let host = spare_node(cluster, "roaming", 72)?;
    let mut firsts = BTreeSet::new();
    eventually("each of two servers has been the first", || {
        let mut agent = start_agent(cluster, &host, &["--api-server=192.168.0.1:1,192.168.0.1:2"])?;
        firsts.insert(agent.until("it has chosen", || {
            let log = fs::read_to_string("/run/roaming.log")?;
            Ok(log
                .split_once("using the API server at ")
                .context("not yet")?
                .1
                .lines()
                .next()
                .map(String::from))
        })?);
        (firsts.len() == 2).then_some(()).context("not yet")
    })?;

    // The name first stands for an address that refuses, and then for a silent one and the server's.
    fs::write("/run/hosts", format!("{} api.test\n", cluster.outside.ips.0[0]))?;
    host.nft("table ip silent { chain out { type filter hook output priority 0; ip daddr 10.0.0.1 drop; }; }")?;
    lb_tests::sandbox::with_own_mounts(|| {
        mount(Some("/run/hosts"), "/etc/hosts", None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        let mut agent = start_agent(cluster, &host, &["--api-server=api.test:6443"])?;
        eventually("it has failed", || {
            agent.log().contains("cannot watch").then_some(()).context("not yet")
        })?;
        fs::write(
            "/run/hosts",
            format!("10.0.0.1 api.test\n{} api.test\n", cluster.switch.ips.0[0]),
        )?;
        await_ready(&host, &mut agent)
    })
}

/// All that an agent asks of the API server, and nothing else of it.
async fn watch_as_an_agent(report: impl Fn(Update)) -> Result<()> {
    let servers = Servers::new(lb_kube::client_config(Some(KUBECONFIG.as_ref()))?, &[])?;
    futures::join!(
        lb_kube::watch_all(&servers, "a1", report, |_, _| {}, Some(drop)),
        servers.heartbeat(|| {})
    );
    Ok(())
}

fn two_hundred_agents_come_back_to_a_restarted_server_little_by_little(
    cluster: &Cluster,
) -> Result<()> {
    const AGENTS: usize = 200;
    let host = spare_node(cluster, "crowd", 73)?;
    host.nft("table ip count { chain out { type filter hook output priority 0; tcp dport 6443 tcp flags syn counter; }; }")?;
    let connections = || crate::cloud::counted(&host, "ip count");
    // How many agents have heard of each of the two Services.
    let heard = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let (on, counts) = (host.clone(), Arc::clone(&heard));
    let crowd = thread::spawn(move || {
        let agent = |_| {
            let (counts, seen) = (Arc::clone(&counts), [OnceLock::new(), OnceLock::new()]);
            watch_as_an_agent(move |update| {
                if let Update::Service(Change::Set(name, _)) = update
                    && let Some(which) =
                        ["before", "after"].iter().position(|it| **it == *name.name)
                {
                    seen[which].get_or_init(|| counts[which].fetch_add(1, Ordering::Relaxed));
                }
            })
        };
        on.enter(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                let agents = futures::future::try_join_all((0..AGENTS).map(agent));
                tokio::select! { ended = agents => ended.map(drop), _ = stopped => Ok(()) }
            })
        })
    });
    let await_all = |which: usize| {
        lb_tests::within(Duration::from_secs(90), "every agent has heard", || {
            let count = heard[which].load(Ordering::Relaxed);
            (count == AGENTS).then_some(()).with_context(|| format!("{count} have"))
        })
    };
    let _before = Service::named(&cluster.api, "before", &json!({}))?;
    await_all(0)?;
    let (start, opened) = (Instant::now(), connections()?);
    cluster.stop_api_server();
    let waited = eventually("each watch has tried three times or so", || {
        (connections()? - opened >= 9 * 200).then_some(()).context("not yet")
    });
    cluster.start_api_server()?;
    waited?;
    let outage = start.elapsed();
    let _after = Service::named(&cluster.api, "after", &json!({}))?;
    await_all(1)?;
    let (total, tries) = (start.elapsed(), connections()? - opened);
    println!(
        "{AGENTS} agents were back {:.1?} after an outage of {outage:.1?}, with {tries} connections",
        total.saturating_sub(outage)
    );
    drop(stop);
    crowd.join().ok().context("the agents panicked")??;
    // Delays that double from 0.8 s allow each watch this many tries, and the heartbeat adds its own.
    let allowed = 3.0 * (2.0 + (1.0 + total.as_secs_f64() / 0.8).log2())
        + 4.0 * (total.as_secs_f64() / 7.5).ceil();
    ensure!(f64::from(u32::try_from(tries)?) < allowed * 200.0, "{tries} connections in {total:?}");
    cluster.settle()
}
