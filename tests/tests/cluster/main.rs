//! Scenarios with real sockets. Each runs on every kind of network, and unless it is about our own
//! tables also against the real kube-proxy, which shows that it expects the right thing.

mod abandoned;
mod affinity;
mod agent;
mod balance;
mod bill;
mod clients;
mod cloud;
mod configuration;
mod differential;
mod explain;
mod external;
mod fast_path;
mod firewall;
mod flags;
mod foreign;
mod health;
mod lifetime;
mod links;
mod manners;
mod metering;
mod metrics;
mod migration;
mod monitoring;
mod neighbours;
mod node;
mod observe;
mod order;
mod outage;
mod outliers;
mod pins;
mod pressure;
mod relay;
mod released;
mod room;
mod selection;
mod size;
mod topology;
mod trace;
mod traffic_stats;
mod uninstall;
mod upgrade;
mod visits;
mod zones;

use std::{
    process::ExitCode,
    sync::{Arc, OnceLock, PoisonError, RwLock},
};

use anyhow::{Result, anyhow};
use lb_tests::{
    cluster::{Cluster, Node, three_zones},
    network::{Network, Pods},
    process::Daemon,
    proxy::Proxy,
    sandbox,
};
use libtest_mimic::{Arguments, Trial};

/// What the scenario modules have in common.
mod prelude {
    use std::sync::atomic::{AtomicU8, Ordering};
    pub use std::time::Duration;

    pub use anyhow::{Context, Result, ensure};
    pub use lb_tests::{
        cluster::{Cluster, Node},
        eventually,
        host::{FAMILIES, Family, Host},
        objects::{Endpoint, Service, ports},
        traffic::{Transport::*, *},
    };
    pub use serde_json::{Value, json};

    pub(crate) use crate::{Scenario, scenarios};

    /// A number for `lan_ips` that no other scenario has. What a scenario plugs in stays there.
    pub fn spare_lan() -> u8 {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }

    /// Every pairing of a family with a transport.
    pub fn every_way() -> impl Iterator<Item = (Family, Transport)> + Clone {
        FAMILIES.into_iter().flat_map(|family| TRANSPORTS.map(|transport| (family, transport)))
    }

    /// A Service's node port for a transport.
    pub fn node_port(service: &Service, transport: Transport) -> Result<u16> {
        service.allocated(if transport == Tcp { "/ports/0/nodePort" } else { "/ports/1/nodePort" })
    }

    /// A Service of type NodePort whose TCP and UDP have the same number, with a backend on the first
    /// node and on two others. Each scenario that holds one at the same time needs its own number.
    pub fn spread_out(cluster: &Cluster, node_port: u16) -> Result<Service> {
        let [a1, _, b1, c1] = cluster.nodes()?;
        let mut ports = ports(80);
        for port in ports.as_array_mut().into_iter().flatten() {
            port["nodePort"] = node_port.into();
        }
        let backends = [a1, b1, c1].map(|node| Endpoint::from(&node.servers[0]));
        cluster.service(&json!({ "type": "NodePort", "ports": ports }), &backends)
    }

    /// Each way into the first node to a Service from [`spread_out`], in both families.
    pub fn ways_to<'a>(
        cluster: &'a Cluster,
        web: &Service,
    ) -> Result<Vec<(&'a Host, std::net::SocketAddr)>> {
        let (a1, port) = (&cluster.nodes[0], node_port(web, Tcp)?);
        let ways = |family| {
            let outside = (&cluster.outside, a1.host.ips.at(family, port));
            [(&a1.client, web.at(family)), (&a1.host, web.at(family)), outside]
        };
        Ok(FAMILIES.into_iter().flat_map(ways).collect())
    }

    /// Fails unless a command ends with status 1 and one line that has these words.
    pub fn expect_failure(command: &mut std::process::Command, words: &str) -> Result<()> {
        let output = command.output()?;
        let errors = String::from_utf8(output.stderr)?;
        let mut lines = errors.lines().filter(|line| !line.contains(" INFO "));
        ensure!(
            output.status.code() == Some(1),
            "{command:?} ended with {}: {errors}",
            output.status
        );
        let is_said = lines.next().is_some_and(|line| line.contains(words));
        ensure!(is_said && lines.next().is_none(), "{command:?} said: {errors}");
        Ok(())
    }

    /// The command for a node's proxy, with these flags too.
    pub fn proxy_command(node: &Node, flags: &[&str]) -> Result<std::process::Command> {
        node.proxy.command(&node.host, flags)?.context("the node has no proxy")
    }

    /// The finding with this name of an `lbctl check` command, and whether the whole check passed.
    pub fn finding_of(check: &mut std::process::Command, name: &str) -> Result<(Value, bool)> {
        let output = check.args(["-o", "json"]).output()?;
        let report: Value = serde_json::from_slice(&output.stdout)?;
        let all = report["checks"].as_array().context("no checks")?;
        for one in all {
            ensure!((one["status"] == "ok") == one["remedy"].is_null(), "{one}");
        }
        let found =
            all.iter().find(|it| it["name"] == name).with_context(|| format!("{report}"))?;
        Ok((found.clone(), output.status.success()))
    }

    /// [`finding_of`] a node's check, with these flags after a space.
    pub fn finding(node: &Node, flags: &str, name: &str) -> Result<(Value, bool)> {
        finding_of(&mut node.lbctl_command(&format!("check{flags}")), name)
    }

    /// Fails unless a node's check fails, with these words in the finding of this name.
    pub fn expect_check_fails(node: &Node, name: &str, words: &str) -> Result<()> {
        let (found, passed) = finding(node, "", name)?;
        let is_named = found["status"] == "failed" && found["detail"].to_string().contains(words);
        ensure!(is_named && !passed, "{found}");
        Ok(())
    }

    /// Gives a node a new datapath, with these flags too.
    pub fn start_afresh(cluster: &Cluster, node: &Node, flags: &[&str]) -> Result<()> {
        node.wipe_proxy()?;
        cluster.restart_proxy(node, flags)
    }

    /// Waits until a node's proxy has logged some text.
    pub fn expect_logged(node: &Node, text: &str) -> Result<()> {
        eventually(&format!("the proxy logs {text:?}"), || {
            node.with_proxy(|it| it.log().contains(text).then_some(()).with_context(|| it.tail()))?
        })
    }
}

/// What a scenario asks of its cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    /// It is about zonelb alone.
    Ours,
    /// It is about the fast path, which must be on.
    FastPath,
    /// It is about XDP, which must be on.
    Xdp,
    /// It is about classic filters, as kernels without TCX have them.
    Clsact,
    /// The kind of network cannot matter to it.
    AnyNetwork,
    /// It would disturb others. It may leave the first node's proxy in any state.
    Alone,
}

struct Scenario {
    name: &'static str,
    needs: &'static [Need],
    run: fn(&Cluster) -> Result<()>,
}

/// Lists a module's scenarios, each with its [`Need`]s.
macro_rules! scenarios {
    ($($name:ident $([$($need:ident),*])?,)*) => {
        pub const ALL: &[Scenario] = &[$(Scenario {
            name: concat!(module_path!(), "::", stringify!($name)),
            needs: &[$($(crate::Need::$need),*)?],
            run: $name,
        }),*];
    };
}
pub(crate) use scenarios;

const SCENARIOS: &[&[Scenario]] = &[
    // These mostly wait, so they begin first.
    manners::ALL,
    selection::ALL,
    clients::ALL,
    lifetime::ALL,
    abandoned::ALL,
    external::ALL,
    affinity::ALL,
    size::ALL,
    neighbours::ALL,
    cloud::ALL,
    firewall::ALL,
    foreign::ALL,
    links::ALL,
    node::ALL,
    fast_path::ALL,
    visits::ALL,
    order::ALL,
    health::ALL,
    flags::ALL,
    pressure::ALL,
    room::ALL,
    agent::ALL,
    configuration::ALL,
    metrics::ALL,
    metering::ALL,
    monitoring::ALL,
    traffic_stats::ALL,
    observe::ALL,
    trace::ALL,
    bill::ALL,
    topology::ALL,
    zones::ALL,
    outliers::ALL,
    balance::ALL,
    explain::ALL,
    upgrade::ALL,
    pins::ALL,
    released::ALL,
    outage::ALL,
    migration::ALL,
    uninstall::ALL,
    differential::ALL,
];

const FAST: Proxy = Proxy::Zonelb(&[]);
const SLOW: Proxy = Proxy::Zonelb(&["--fast-path=off"]);
const CLSACT: Proxy = Proxy::Zonelb(&["--tc=clsact"]);
const XDP: Proxy = Proxy::Zonelb(&["--xdp=native"]);
const KUBE_PROXY: Proxy = Proxy::KubeProxy("nftables");

struct Rig {
    name: &'static str,
    proxy: Proxy,
    network: Network,
}

const fn rig(name: &'static str, proxy: Proxy, pods: Pods, offload: bool) -> Rig {
    Rig { name, proxy, network: Network { pods, offload } }
}

/// zonelb meets each pod network with the fast path on and off, and with offload on and off.
/// One rig attaches as a kernel without TCX would.
const RIGS: &[Rig] = &[
    rig("fast-routed", FAST, Pods::Routed, true),
    rig("fast-bridged", CLSACT, Pods::Bridged, false),
    rig("fast-vxlan", FAST, Pods::Vxlan, true),
    rig("slow-routed", SLOW, Pods::Routed, false),
    rig("slow-bridged", SLOW, Pods::Bridged, true),
    rig("slow-vxlan", SLOW, Pods::Vxlan, false),
    rig("xdp-routed", XDP, Pods::Routed, false),
    rig("kube-proxy-routed", KUBE_PROXY, Pods::Routed, true),
    rig("kube-proxy-bridged", KUBE_PROXY, Pods::Bridged, false),
    rig("kube-proxy-vxlan", KUBE_PROXY, Pods::Vxlan, true),
];

/// For the sake of CI's time, these run only with a filter or with `--include-ignored`.
const FURTHER_RIGS: [&str; 4] =
    ["slow-routed", "slow-vxlan", "kube-proxy-bridged", "kube-proxy-vxlan"];

impl Rig {
    fn meets(&self, need: Need) -> bool {
        match need {
            Need::Ours => self.proxy.is_zonelb(),
            Need::FastPath => [FAST, CLSACT, XDP].contains(&self.proxy),
            Need::Xdp => self.proxy == XDP,
            Need::Clsact => self.proxy == CLSACT,
            Need::AnyNetwork => self.network.pods == Pods::Routed && self.proxy != XDP,
            Need::Alone => true,
        }
    }

    fn start(&self) -> Result<Cluster> {
        let cluster = Cluster::start(self.network, &three_zones(self.proxy), |_| {})?;
        if self.proxy == XDP {
            cluster.nodes.iter().try_for_each(|node| cluster.accept_xdp_from(node))?;
        }
        Ok(cluster)
    }

    /// The cluster is started by the first trial that runs, so listing or filtering costs nothing.
    fn trials(&'static self) -> Vec<Trial> {
        let shared = Arc::new((OnceLock::new(), RwLock::new(())));
        let mut scenarios: Vec<_> = SCENARIOS.iter().copied().flatten().collect();
        scenarios.retain(|scenario| scenario.needs.iter().all(|need| self.meets(*need)));
        scenarios.sort_by_key(|scenario| scenario.needs.contains(&Need::Alone));
        let trial = |scenario: &'static Scenario| {
            let shared = Arc::clone(&shared);
            Trial::test(scenario.name.replacen("cluster", self.name, 1), move || {
                let (cluster, turn) = &*shared;
                let cluster = cluster
                    .get_or_init(|| self.start())
                    .as_ref()
                    .map_err(|it| format!("{it:#}"))?;
                Ok(play(scenario, cluster, turn).map_err(|error| format!("{error:#}"))?)
            })
        };
        scenarios.into_iter().map(trial).collect()
    }
}

fn play(scenario: &Scenario, cluster: &Cluster, turn: &RwLock<()>) -> Result<()> {
    let first = &cluster.nodes[0];
    let logs = || {
        let tails = cluster.nodes.iter().filter_map(|node| node.with_proxy(Daemon::tail).ok());
        tails.collect::<Vec<_>>().join("\n")
    };
    let run = || (scenario.run)(cluster).map_err(|error| anyhow!("{error:#}\n{}", logs()));
    if !scenario.needs.contains(&Need::Alone) {
        let _together = turn.read().unwrap_or_else(PoisonError::into_inner);
        return run();
    }
    let _alone = turn.write().unwrap_or_else(PoisonError::into_inner);
    let before = first.with_proxy(Daemon::id).ok();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
    if first.with_proxy(Daemon::id).ok() != before {
        restore(cluster, first)?;
    }
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn restore(cluster: &Cluster, node: &Node) -> Result<()> {
    if node.proxy.is_zonelb() {
        node.wipe_proxy()?;
    }
    cluster.restart_proxy(node, &[])
}

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    // Scenarios mostly wait.
    arguments.test_threads.get_or_insert(4);
    if let Some(job) = sandbox::job()? {
        let trials = RIGS.iter().filter(|rig| rig.name == job).flat_map(Rig::trials).collect();
        return Ok(libtest_mimic::run(&arguments, trials).exit_code());
    }
    if arguments.list {
        return Ok(
            libtest_mimic::run(&arguments, RIGS.iter().flat_map(Rig::trials).collect()).exit_code()
        );
    }
    let mut failed = Vec::new();
    for rig in RIGS {
        if FURTHER_RIGS.contains(&rig.name)
            && !arguments.include_ignored
            && arguments.filter.is_none()
        {
            println!("{} is left to `cargo xtask test --all`", rig.name);
            continue;
        }
        let is_wanted = rig.trials().iter().any(|trial| !arguments.is_filtered_out(trial));
        if is_wanted && !sandbox::run(rig.name)?.success() {
            failed.push(rig.name);
        }
    }
    anyhow::ensure!(failed.is_empty(), "scenarios failed on {}", failed.join(", "));
    Ok(ExitCode::SUCCESS)
}
