//! Starts the agent's parts, and ends the process if one of them fails.

use std::{
    fs::File,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use log::{info, warn};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc::UnboundedSender, watch},
};

use crate::{
    api,
    config::Config,
    datapath::{self, Hooks, Maps, Programs, Reaper},
    health::{self, Health},
    node::{Follower, conntrack::Keeper},
    reconcile::{Input, Reconciler},
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// Runs threads that are never meant to end, and reports the one that does.
#[derive(Clone)]
struct Workers(UnboundedSender<anyhow::Error>);

impl Workers {
    fn spawn(
        &self,
        name: &'static str,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let failures = self.0.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            let error = catch_unwind(AssertUnwindSafe(work)).ok().and_then(Result::err);
            // If nobody is listening, the process is ending anyway.
            let _ =
                failures.send(error.unwrap_or_else(|| anyhow!("the {name} thread has stopped")));
        })?;
        Ok(())
    }
}

/// Runs the agent until it is told to stop. The datapath goes on forwarding after that.
pub fn run(config: Config) -> Result<()> {
    let node_name = config.node_name()?;
    datapath::check_kernel()?;
    let cgroup = datapath::cgroup_root(config.cgroup_root.as_deref())?;
    let _claim = datapath::claim_pin_dir(&config.pin_dir)?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let client = api::connect(config.kubeconfig.as_deref()).await?;
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (failures, mut failed) = tokio::sync::mpsc::unbounded_channel();
        let (health, probes) = watch::channel(Health::default());
        let (report, inputs) = mpsc::channel();
        let address = config.healthz_bind_address;

        // The programs are verified on another thread while the lists arrive on this one.
        let workers = Workers(failures);
        let (helpers, name, wired) = (workers.clone(), node_name.clone(), report.clone());
        workers.spawn("tables", move || {
            start_datapath(config, &name, &cgroup, &helpers, wired, health)?.run(&inputs)
        })?;
        // A send fails only once that thread has ended, which `failed` reports.
        let watches =
            api::watch_all(client, &node_name, |update| drop(report.send(Input::Api(update))));
        let serving = async {
            futures::join!(
                watches,
                health::serve_probes(address, probes.clone()),
                health::serve_checks(probes)
            )
        };
        tokio::select! {
            error = failed.recv() => return Err(error.context("every thread has stopped")?),
            _ = serving => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("stopping; the datapath stays in place");
        Ok(())
    })
}

fn start_datapath(
    config: Config,
    node_name: &str,
    cgroup: &File,
    workers: &Workers,
    report: mpsc::Sender<Input>,
    health: watch::Sender<Health>,
) -> Result<Reconciler> {
    let mut programs = Programs::new(&config.pin_dir, config.sizes, config.trace)?;
    let maps = Arc::new(Maps::open(&config.pin_dir)?);
    let reaper = Reaper::new(&mut programs)?;
    let mut hooks = Hooks::new(programs, &config.pin_dir)?;

    let (wake, wakes) = mpsc::channel();
    let reconciler =
        Reconciler::new(config.clone(), node_name, Arc::clone(&maps), wake.clone(), health)?;
    hooks.attach_sockets(cgroup)?;
    workers.spawn("netlink", Follower::subscribe(wake)?)?;
    let follower = Follower::new(hooks, Arc::clone(&maps), config, reconciler.primary());
    workers.spawn("devices", move || {
        follower.run(&wakes, |wired| drop(report.send(Input::Wired(wired))))
    })?;
    workers.spawn("sweep", move || {
        let mut keeper = Keeper::default();
        loop {
            let now = datapath::now()?;
            keeper.begin(now);
            let swept = reaper.sweep(&maps, |flow| keeper.consider(flow));
            if let Err(error) = swept.and_then(|()| keeper.finish(now)) {
                warn!("{error:#}");
            }
            thread::sleep(SWEEP_INTERVAL);
        }
    })?;
    Ok(reconciler)
}
