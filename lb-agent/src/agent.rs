//! Starts the agent's parts, and ends the process if one of them fails.

use std::{
    fs::{self, File},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result, anyhow, bail};
use futures::future::join_all;
use lb_common::{SettingsFlags, StatusKind};
use lb_core::{
    cluster::{Change, Update},
    zone_config,
};
use lb_kube::{Reading, Servers};
use lb_plugin::output::list;
use log::{info, warn};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc::UnboundedSender, watch},
};

use crate::{
    config::{Config, Loaded, Switch},
    ctl::check,
    kernel::{
        datapath::{self, Hooks, Maps, Programs, pin_guard::PinGuard, preflight, resize},
        inherited, nftables,
        node::{bridges, conntrack, devices::devices, links},
        upgrade,
    },
    serve::{
        probes,
        scrape::{Checks, serve_metrics},
    },
    tasks::{
        attribution,
        books::Books,
        devices::{self, DeviceReconciler},
        fast_path,
        health::Health,
        metrics::Metrics,
        mode::{self, Mode},
        stale,
        tables::{Followers, Input, Reconciler, Reporter},
        tidy, usage,
    },
};

/// More settings than kube-proxy has.
const MOST_NAMED: usize = 100;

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

/// By default glibc keeps what one thread has freed from the others, and more of it once a large
/// block has been freed. Start-up frees tens of megabytes.
fn give_freed_memory_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it changes only where the allocator takes later blocks from.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 * 1024);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Runs the agent until it is told to stop. The datapath goes on forwarding after that.
pub fn run(Loaded { config, unused, file_text }: Loaded) -> Result<()> {
    give_freed_memory_back();
    let node_name = config.node_name()?;
    preflight::check_capabilities()?;
    preflight::check_kernel()?;
    let cgroup = preflight::cgroup_root(config.cgroup_root.as_deref())?;
    let foreign_hooks = datapath::cgroup::foreign_hooks(&cgroup).unwrap_or_default();
    let cgroup =
        File::open(&cgroup).with_context(|| format!("cannot open {}", cgroup.display()))?;
    let pins = PinGuard::claim(&config.pin_dir)?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let proxy_port = config.healthz_bind_address.0.map(|it| it.port());
    let mode =
        if config.observe { Mode::of_observer(&config.pin_dir, proxy_port) } else { Mode::Proxy };

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let api = lb_kube::client_config(config.kubeconfig.as_deref())?;
        let servers = Servers::new(api, &config.api_server)?;
        if Maps::exist(&config.pin_dir).is_ok_and(|it| !it) {
            servers.accept_old_first_lists();
        }
        if !unused.is_empty() {
            warn!("these settings do not apply, and are ignored: {}", list(&unused, MOST_NAMED));
        }
        if !foreign_hooks.is_empty() {
            warn!("{}", datapath::cgroup::warning(&foreign_hooks));
        }
        if let Some(score) = config.oom_score_adj
            && let Err(error) = fs::write("/proc/self/oom_score_adj", score.to_string())
        {
            warn!("cannot set oom_score_adj to {score}: {error}");
        }
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (failures, mut failed) = tokio::sync::mpsc::unbounded_channel();
        let (health, state) = watch::channel(Health { mode, ..Health::default() });
        let ((report, inputs), (tell, news)) = (mpsc::channel(), mpsc::channel());
        let metrics = Arc::new(Metrics::new(&node_name)?);

        // The programs are verified on another thread while the lists arrive on this one.
        let start = Start {
            config: config.clone(),
            cgroup,
            mode,
            workers: Workers(failures),
            metrics: Arc::clone(&metrics),
        };
        if let Some(address) = config.metrics_address() {
            let (metrics, servers) = (Arc::clone(&metrics), Arc::clone(&servers));
            let pin_dir = config.pin_dir.clone();
            let checks = Checks::new(Box::new(move |maps| check::failures(&pin_dir, maps)));
            start.workers.spawn("metrics", move || serve_metrics(address, metrics, servers, checks))?;
        }
        if mode == Mode::AwaitingHandover {
            let report = report.clone();
            thread::Builder::new().name("handover".into()).spawn(move || {
                mode::await_handover(proxy_port);
                drop(report.send(Input::Handover));
            })?;
        }
        let senders = Senders { tables: report.clone(), usage: tell.clone() };
        let (name, from_devices) = (node_name.clone(), report.clone());
        let (near, near_servers) = watch::channel(Vec::new());
        let reporter = Reporter::new(health, near, Arc::clone(&metrics));
        start.workers.clone().spawn("tables", move || {
            start.datapath(&name, pins, from_devices, reporter, (tell, news)).map_err(|it| start.explain(it))?.run(&inputs)
        })?;
        let (heard, read) = (|it| senders.hear(it), |name, it| senders.read(name, it));
        let pods = config.counting.watch_pods.then_some(|it| drop(senders.usage.send(usage::Input::Pods(it))));
        let as_proxy = |at| probes::serve_as_proxy(at, state.clone(), Arc::clone(&metrics));
        let own_probes = |at| probes::serve_probes(at, state.clone(), Arc::clone(&metrics));
        let serving = async {
            futures::join!(
                lb_kube::watch_all(&servers, &node_name, heard, read, pods),
                servers.stay_near(near_servers),
                servers.heartbeat(|| drop(report.send(Input::Heartbeat))),
                join_all(config.healthz_bind_address.0.map(as_proxy)),
                join_all(config.readyz_bind_address.0.map(own_probes)),
                probes::serve_checks(state.clone())
            )
        };
        let file_changes = config.await_change(file_text.as_deref().unwrap_or_default(), &metrics.maps);
        tokio::select! {
            error = failed.recv() => return Err(error.context("every thread has stopped")?),
            () = file_changes => {
                bail!("the configuration file has changed: start again to use it (the datapath stays in place)")
            }
            _ = serving => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("stopping; the datapath stays in place");
        Ok(())
    });
    // A name lookup may be hanging.
    runtime.shutdown_background();
    outcome
}

/// Hands what the watches report to the threads that want it. A send fails only once its thread has
/// ended, which ends the agent.
struct Senders {
    tables: mpsc::Sender<Input>,
    usage: mpsc::Sender<usage::Input>,
}

impl Senders {
    fn hear(&self, update: Update) {
        if let Update::Node(Change::Set(_, Some(node))) = &update {
            drop(self.usage.send(usage::Input::Node(node.clone())));
        }
        drop(self.tables.send(Input::Api(update)));
    }

    fn read(&self, name: &'static str, reading: Reading) {
        if name != zone_config::RANGES {
            drop(self.tables.send(Input::Config(name, reading.clone())));
        }
        drop(self.usage.send(usage::Input::Config(name, reading)));
    }
}

type Channel<T> = (mpsc::Sender<T>, mpsc::Receiver<T>);

struct Start {
    config: Config,
    cgroup: File,
    mode: Mode,
    workers: Workers,
    metrics: Arc<Metrics>,
}

impl Start {
    fn datapath(
        &self,
        node_name: &str,
        pins: PinGuard,
        report: mpsc::Sender<Input>,
        reporter: Reporter,
        news: Channel<usage::Input>,
    ) -> Result<Reconciler> {
        let (config, pin_dir) = (&self.config, &self.config.pin_dir);
        let (mut options, mut for_devices) = (config.for_tables(), config.for_devices(self.mode));
        let is_upgrade = upgrade::is_due(pin_dir);
        if is_upgrade && self.mode != Mode::Observer {
            self.prepare_node()?;
        }
        let (programs, maps) = self.load()?;
        if config.chooses_node_ports {
            inherited::forget(&maps)?;
        } else if let Some(served) = inherited::apply(&maps, &mut options.table.node_ports)? {
            info!(
                "NodePorts are {served}, as under kube-proxy; pass --nodeport-addresses to keep that past a reboot"
            );
            for_devices.node_ports = options.table.node_ports.clone();
        }
        let lacks_conntrack = programs
            .lacks_conntrack()
            .filter(|_| !options.fast_path.is_empty() && self.mode != Mode::Observer);
        let for_fast_path = fast_path::Options {
            is_auto: config.fast_path == Switch::Auto,
            sysctls: config.sysctls(),
            lacks_conntrack: lacks_conntrack.map(String::from),
        };
        if lacks_conntrack.is_some() {
            options.fast_path = SettingsFlags::empty();
        }
        self.metrics.maps.get_or_init(|| Arc::clone(&maps));

        let ((wake, wakes), (attribution, changes), (stale, reviews)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        let recount = self.judge(&maps, report.clone())?;
        let followers =
            Followers { devices: wake.clone(), attribution: attribution.clone(), stale, recount };
        let tables = Reconciler::new(options, node_name, Arc::clone(&maps), followers, reporter)?;
        if is_upgrade {
            upgrade::finish(
                pin_dir,
                &maps,
                tables.ruleset(),
                &config.sysctls(),
                &config.netns.dir,
            )?;
        }
        self.workers.spawn("netlink", devices::subscribe(wake, Arc::clone(&maps))?)?;
        let (shared, suspended) = (Arc::clone(&maps), self.metrics.fast_path_suspended.clone());
        self.workers
            .spawn("fast path", move || fast_path::run(&shared, for_fast_path, &suspended))?;
        let mut hooks = Hooks::new(programs, pin_dir, config.way())?;
        hooks.attach_sockets(&self.cgroup)?;
        let mut devices = DeviceReconciler::new(hooks, Arc::clone(&maps), for_devices)?;
        if resize::is_unfinished(pin_dir)? {
            devices.look(true)?;
            resize::finish(pin_dir)?;
        }

        self.workers.spawn("devices", move || {
            devices::follow(devices, pins, &wakes, |device_state| {
                drop(report.send(Input::Devices(device_state)));
            })
        })?;
        self.count(&maps, node_name.to_owned(), (attribution, changes), news)?;
        let shared = Arc::clone(&maps);
        self.workers.spawn("stale", move || {
            stale::run(&shared, &reviews);
            Ok(())
        })?;
        let metrics = Arc::clone(&self.metrics);
        self.workers.spawn("tidy", move || tidy::run(&maps, &metrics))?;
        Ok(tables)
    }

    /// Starts the thread that judges the backends.
    fn judge(&self, maps: &Arc<Maps>, report: mpsc::Sender<Input>) -> Result<mpsc::Sender<bool>> {
        let ((recount, recounts), maps, metrics) =
            (mpsc::channel(), Arc::clone(maps), Arc::clone(&self.metrics));
        drop(report.send(Input::Health(metrics.backends.resume(&maps)?)));
        self.workers.spawn("backends", move || {
            metrics.backends.run(&maps, &recounts, |it| drop(report.send(Input::Health(it))));
            Ok(())
        })?;
        Ok(recount)
    }

    /// Starts the threads that say what traffic counts for.
    fn count(
        &self,
        maps: &Arc<Maps>,
        node: String,
        (attribution, changes): Channel<attribution::Input>,
        (tell, news): Channel<usage::Input>,
    ) -> Result<()> {
        let books = Arc::new(Books::open(Arc::clone(maps), &self.config.counting)?);
        let shared = Arc::clone(self.metrics.books.get_or_init(|| Arc::clone(&books)));
        self.workers
            .spawn("attribution", move || attribution::run(&shared, tell, &node, &changes))?;
        let cluster_cidr = self.config.cluster_cidr.0.clone();
        self.workers.spawn("usage", move || {
            let tell = |it| drop(attribution.send(attribution::Input::Peers(it)));
            usage::run(&books, cluster_cidr, &news, tell);
            Ok(())
        })
    }

    /// An upgrade begins only on a node that has all that the table needs.
    fn prepare_node(&self) -> Result<()> {
        nftables::rehearse(&self.config.for_tables().table)?;
        let (network, pods) = (links::scan()?, self.config.for_devices(self.mode).pods);
        let primary: Vec<_> =
            upgrade::settings(&self.config.pin_dir)?.primary_addresses().collect();
        let all = bridges::of_pods(&network.links, &devices(&network, &pods, &primary), &pods);
        all.iter().try_for_each(|it| it.prepare(&self.config.sysctls()))
    }

    /// Nothing that the running programs read is written until the kernel has accepted ours.
    fn load(&self) -> Result<(Programs, Arc<Maps>)> {
        let Config { pin_dir, sizes, trace, .. } = &self.config;
        conntrack::load();
        let (mut programs, mut unresized) = (upgrade::begin(pin_dir, *sizes, *trace)?, Vec::new());
        if resize::begin(pin_dir, *sizes, &mut unresized)? {
            programs = Programs::new(pin_dir, *sizes, *trace)?;
        }
        let maps = Maps::open(pin_dir)?;
        maps.report_status(StatusKind::SIZE, &unresized);
        Ok((programs, maps.into()))
    }

    /// Whoever reads of a failed upgrade needs to know whether Services still work.
    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let pins = datapath::pins::Pins::under(&self.config.pin_dir);
        if pins.list().is_ok_and(|pins| pins.is_empty()) {
            return error;
        }
        anyhow!("{error:#}; the old datapath is left running, with the tables that it has")
    }
}
