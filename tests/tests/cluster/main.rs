//! Scenarios with real sockets. Unless one is about our own tables, it also runs against the real
//! kube-proxy, which shows that it expects the right thing.

mod abandoned;
mod adaptive;
mod affinity;
mod agent;
mod algorithms;
mod balance;
mod bill;
mod bridges;
mod churn;
mod clients;
mod cloud;
mod cni_plugins;
mod configuration;
mod coredns;
mod defaults;
mod differential;
mod even;
mod every_byte;
mod explain;
mod external;
mod fallback;
mod fast_path;
mod firewall;
mod firewall_managers;
mod flags;
mod floods;
mod foreign;
mod ftp;
mod health;
mod history;
mod host_rules;
mod keepalived;
mod leases;
mod lifetime;
mod links;
mod logins;
mod manners;
mod metering;
mod metrics;
mod migration;
mod monitoring;
mod neighbours;
mod newer_host;
mod node;
mod node_udp;
mod observe;
mod order;
mod outage;
mod outliers;
mod owners;
mod pins;
mod prelude;
mod pressure;
mod protocols;
mod relay;
mod released;
mod rigs;
mod ruleset;
mod same_results;
mod selection;
mod short_connections;
mod size;
mod status;
mod stepping_aside;
mod stock_rules;
mod timeouts;
mod topology;
mod trace;
mod traffic_stats;
mod uninstall;
mod upgrade;
mod zones;

use std::{
    process::ExitCode,
    sync::{Mutex, PoisonError},
    thread,
    time::Instant,
};

use anyhow::Result;
use lb_tests::{cluster::Cluster, sandbox};
use libtest_mimic::Arguments;

use crate::rigs::Job;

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
    /// Its pods must be on a bridge.
    Bridge,
    /// The kind of network cannot matter to it.
    AnyNetwork,
    /// It would disturb others. It may leave the first node's proxy in any state.
    Alone,
    /// It takes long, floods the CPUs, or needs the released agents. Only `--all` runs it.
    Slow,
}

struct Scenario {
    name: &'static str,
    needs: &'static [Need],
    run: fn(&Cluster) -> Result<()>,
}

/// Lists a module's scenarios, each with its [`Need`]s.
macro_rules! scenarios {
    ($($name:ident $([$($need:ident),*])?,)*) => {
        pub(crate) const ALL: &[Scenario] = &[$(Scenario {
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
    adaptive::ALL,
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
    host_rules::ALL,
    protocols::ALL,
    ftp::ALL,
    firewall_managers::ALL,
    cni_plugins::ALL,
    keepalived::ALL,
    coredns::ALL,
    fallback::ALL,
    ruleset::ALL,
    node_udp::ALL,
    timeouts::ALL,
    churn::ALL,
    foreign::ALL,
    links::ALL,
    bridges::ALL,
    node::ALL,
    fast_path::ALL,
    same_results::ALL,
    stepping_aside::ALL,
    stock_rules::ALL,
    leases::ALL,
    short_connections::ALL,
    order::ALL,
    health::ALL,
    flags::ALL,
    pressure::ALL,
    floods::ALL,
    agent::ALL,
    configuration::ALL,
    metrics::ALL,
    metering::ALL,
    monitoring::ALL,
    traffic_stats::ALL,
    observe::ALL,
    trace::ALL,
    bill::ALL,
    every_byte::ALL,
    owners::ALL,
    history::ALL,
    topology::ALL,
    zones::ALL,
    outliers::ALL,
    balance::ALL,
    algorithms::ALL,
    defaults::ALL,
    even::ALL,
    status::ALL,
    explain::ALL,
    logins::ALL,
    newer_host::ALL,
    upgrade::ALL,
    pins::ALL,
    released::ALL,
    outage::ALL,
    migration::ALL,
    uninstall::ALL,
    differential::ALL,
];

/// All network namespaces share the limit on the kernel's neighbour tables.
const MOST_CLUSTERS: usize = 4;

/// Runs the jobs, so many at a time, and returns the names of those that have failed.
fn run_side_by_side(jobs: Vec<Job>, at_once: usize) -> Vec<String> {
    let (waiting, failed) = (Mutex::new(jobs.into_iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        while let Some(job) = next() {
            let (name, start) = (job.name(), Instant::now());
            let outcome = sandbox::run(&name);
            println!("{name} has taken {:.0?}", start.elapsed());
            if !outcome.inspect_err(|it| eprintln!("{name}: {it:#}")).is_ok_and(|it| it.success()) {
                failed.lock().unwrap_or_else(PoisonError::into_inner).push(name);
            }
        }
    };
    thread::scope(|scope| (0..at_once).for_each(|_| drop(scope.spawn(work))));
    failed.into_inner().unwrap_or_else(PoisonError::into_inner)
}

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    // Scenarios mostly wait.
    arguments.test_threads.get_or_insert(4);
    let mut jobs = Job::all(arguments.include_ignored || arguments.filter.is_some());
    let own = sandbox::job()?;
    if own.is_some() || arguments.list {
        jobs.retain(|job| own.as_ref().is_none_or(|it| *it == job.name()));
        return Ok(
            libtest_mimic::run(&arguments, jobs.iter().flat_map(Job::trials).collect()).exit_code()
        );
    }
    jobs.retain(|job| job.trials().iter().any(|trial| !arguments.is_filtered_out(trial)));
    let (mut slow, usual): (Vec<_>, _) = jobs.into_iter().partition(Job::is_slow);
    if !arguments.include_ignored && !arguments.ignored && !std::mem::take(&mut slow).is_empty() {
        println!("The slow scenarios are left to `cargo xtask test --all`.");
    }
    let at_once = thread::available_parallelism()?.get().min(MOST_CLUSTERS);
    let failed = [run_side_by_side(usual, at_once), run_side_by_side(slow, 1)].concat();
    anyhow::ensure!(failed.is_empty(), "scenarios failed on {}", failed.join(", "));
    Ok(ExitCode::SUCCESS)
}
