//! `lbctl check`: whether zonelb can run on this node, and whether it does. It changes nothing.

mod netfilter;
mod network;
mod room;
mod takeover;

use std::{
    fs::{File, TryLockError},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use kube::{Api, api::ListParams};
use lb_common::{Settings, SettingsFlags, StatusKind};
use lb_core::{health::report::Failure, model::Node, text::printable};
use lb_kube::Object;
use lb_plugin::output::{Format, json};
use serde::Serialize;

use crate::kernel::{
    datapath::{self, Maps, Programs, preflight},
    nftables,
    node::{Sysctls, conntrack, firewall, node_name, sockets},
};

/// What to check with.
#[derive(Clone, Debug, Args)]
pub struct Check {
    /// The agent's --cgroup-root
    #[arg(long, value_name = "DIR")]
    pub cgroup_root: Option<PathBuf>,
    /// It has no effect
    #[arg(long, value_name = "DIR", hide = true)]
    pub netns_dir: Option<PathBuf>,
    /// Ask the API server for the Node's zone label [default: what the agent last saw]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The name of this Node [default: the host name]
    #[arg(long, value_name = "NODE", env = "NODE_NAME")]
    pub hostname_override: Option<String>,
    /// The format
    #[arg(short, long, default_value = "table")]
    pub output: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Services work, or would once zonelb is started.
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

struct Outcome(Status, String, Option<String>);

#[expect(clippy::unnecessary_wraps, reason = "every check ends in one of these")]
impl Outcome {
    fn ok(detail: impl Into<String>) -> Result<Self> {
        Ok(Self(Status::Ok, detail.into(), None))
    }

    fn warning(detail: impl Into<String>, remedy: &str) -> Result<Self> {
        Ok(Self(Status::Warning, detail.into(), Some(remedy.into())))
    }

    fn failed(detail: impl Into<String>, remedy: &str) -> Result<Self> {
        Ok(Self(Status::Failed, detail.into(), Some(remedy.into())))
    }
}

fn list(items: impl IntoIterator<Item: ToString>, between: &str) -> String {
    items.into_iter().map(|it| it.to_string()).collect::<Vec<_>>().join(between)
}

fn finding(name: &'static str, outcome: Result<Outcome>) -> Finding {
    let Outcome(status, detail, remedy) = outcome.unwrap_or_else(|error| {
        // Our errors end with their remedy, in brackets.
        let text = format!("{error:#}");
        let parts = text.strip_suffix(')').and_then(|text| text.rsplit_once(" ("));
        let (detail, remedy) = parts
            .filter(|(_, remedy)| !remedy.starts_with("os error"))
            .unwrap_or((&text, "run this as root, on the node or in the agent's pod"));
        Outcome(Status::Failed, detail.into(), Some(remedy.into()))
    });
    Finding { name, status, detail, remedy }
}

/// What only root may ask for is no failure of the node.
fn as_root(look: impl FnOnce() -> Result<Outcome>) -> Result<Outcome> {
    match preflight::check_capabilities() {
        Ok(()) => look(),
        Err(_) => Outcome::warning("not looked at", "run this as root"),
    }
}

fn on_node(settings: &Settings, look: impl FnOnce() -> Result<Outcome>) -> Result<Outcome> {
    if settings.netns_cookie == sockets::netns_cookie()? {
        return look();
    }
    Outcome::warning(
        "not looked at, as this is not the agent's network namespace",
        "run this on the node or in the agent's pod",
    )
}

/// The findings that can turn bad while an agent runs.
fn of_datapath(pin_dir: &Path, settings: Option<&Settings>, maps: Option<&Maps>) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some((settings, maps)) = settings.zip(maps) {
        findings.push(finding("agent", agent(pin_dir)));
        findings.push(finding("hooks", on_node(settings, || network::hooks(pin_dir, settings))));
        findings.push(finding("mode", mode(maps, settings)));
        findings.extend(config_file(maps).transpose().map(|it| finding("config", it)));
        findings.extend(steering(maps).transpose().map(|it| finding("steering", it)));
        findings.push(finding("shortcut", on_node(settings, || fast_path(maps, settings))));
        findings.push(finding("services", room::services(maps)));
        findings.push(finding("flows", on_node(settings, room::flows)));
        findings.extend(room::sizes(maps).transpose().map(|it| finding("sizes", it)));
        findings.extend(room::counting(maps).transpose().map(|it| finding("counting", it)));
        findings.push(finding("nftables", on_node(settings, || netfilter::table(maps, settings))));
    }
    let is_proxy = settings.is_some_and(|it| !it.is_observing());
    findings.extend(network::bridges(maps, is_proxy).transpose().map(|it| finding("bridges", it)));
    findings.push(finding("firewall", as_root(|| netfilter::firewall(maps))));
    findings
}

/// What fails on a node whose agent has started, and so has what it needs to run.
pub(crate) fn failures(pin_dir: &Path, maps: &Maps) -> Result<Vec<Failure>> {
    let settings = maps.read_settings()?;
    let mut findings = vec![finding("tables", tables(pin_dir, Some(&settings)))];
    findings.extend(of_datapath(pin_dir, Some(&settings), Some(maps)));
    findings.extend(
        takeover::node_ports(Some(maps), !settings.is_observing())
            .transpose()
            .map(|it| finding("nodeports", it)),
    );
    findings.retain(|it| it.status == Status::Failed);
    Ok(findings.into_iter().map(|it| Failure { name: it.name.into(), detail: it.detail }).collect())
}

/// Prints the findings, and returns whether none is a failure.
pub fn run(pin_dir: &Path, request: &Check, out: &mut impl Write) -> Result<bool> {
    let settings = installed(pin_dir);
    let known = settings.as_ref().ok().copied().flatten();
    let cgroup = preflight::cgroup_root(request.cgroup_root.as_deref());
    let sockets = cgroup.as_ref().ok().map(|dir| as_root(|| network::socket_hooks(dir)));
    let mut findings = vec![
        finding("privileges", preflight::check_capabilities().and_then(|()| Outcome::ok("enough"))),
        finding("kernel", kernel()),
        finding(
            "bpffs",
            preflight::check_bpffs(pin_dir).and_then(|()| Outcome::ok(pin_dir.to_string_lossy())),
        ),
        finding("cgroup", cgroup.and_then(|dir| Outcome::ok(dir.to_string_lossy()))),
        finding("tables", settings.and_then(|it| tables(pin_dir, it.as_ref()))),
    ];
    let maps = known.map(|_| Maps::open(pin_dir)).transpose()?;
    let is_observing = known.is_some_and(|it| it.is_observing());
    findings.extend(of_datapath(pin_dir, known.as_ref(), maps.as_ref()));
    findings.extend(sockets.map(|it| finding("sockets", it)));
    findings.push(finding("zone", zone(request, known.as_ref())));
    findings
        .push(finding("kube-proxy", as_root(|| takeover::leftovers(maps.as_ref(), is_observing))));
    if preflight::check_capabilities().is_ok() {
        let changes = [
            ("nodeports", takeover::node_ports(maps.as_ref(), known.is_some() && !is_observing)),
            ("scheduler", takeover::scheduler(maps.as_ref())),
            ("masquerade", takeover::masquerade()),
            ("forward", takeover::forward(maps.as_ref())),
        ];
        let changes = changes.into_iter().filter_map(|(name, it)| Some((name, it.transpose()?)));
        findings.extend(changes.map(|(name, it)| finding(name, it)));
    }
    if request.output == Format::Json {
        writeln!(out, "{}", json("checks", &findings)?)?;
    } else {
        for Finding { name, status, detail, remedy } in &findings {
            let status = ["ok", "WARNING", "FAILED"][*status as usize];
            writeln!(out, "{status:<9}{name:<12}{}", printable(detail))?;
            if let Some(remedy) = remedy {
                writeln!(out, "{:21}remedy: {}", "", printable(remedy))?;
            }
        }
    }
    Ok(findings.iter().all(|finding| finding.status != Status::Failed))
}

/// The pinned settings, if an agent has run here.
fn installed(pin_dir: &Path) -> Result<Option<Settings>> {
    if !Maps::exist(pin_dir)? {
        return Ok(None);
    }
    Maps::open(pin_dir)?.read_settings().map(Some)
}

fn kernel() -> Result<Outcome> {
    let version = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    if preflight::check_capabilities().is_err() {
        return Outcome::warning(
            format!("Linux {version}; the programs were not tried"),
            "run this as root",
        );
    }
    preflight::check_kernel()?;
    conntrack::load();
    Programs::on_trial()?;
    nftables::rehearse(&nftables::Options::default())?;
    let by = if datapath::site::has_tcx() { "TCX" } else { "clsact" };
    Outcome::ok(format!("Linux {version} takes the table and the programs, and has {by} for those"))
}

fn tables(pin_dir: &Path, settings: Option<&Settings>) -> Result<Outcome> {
    let Some(settings) = settings else {
        return Outcome::warning(
            "zonelb is not installed here",
            "start lb-agent, or pass its --pin-dir",
        );
    };
    if settings.flags.contains(SettingsFlags::DRAINING) {
        return Outcome::failed(
            "`lbctl uninstall --drain` has emptied them, so zonelb takes no new connections",
            "let the uninstall finish, or start lb-agent to fill them again",
        );
    }
    if !settings.flags.contains(SettingsFlags::COMPLETE) {
        return Outcome::failed(
            "they have not been filled from the API",
            "look in the agent's log for why it cannot reach the API server",
        );
    }
    let age = datapath::now_seconds()?.saturating_sub(settings.fresh_at);
    if age > 60 {
        return Outcome::warning(
            format!("they were last known to match the API {age} s ago"),
            "see that the agent runs, and look in its log for why it cannot reach the API server",
        );
    }
    Outcome::ok(format!("{} frontends, up to date", Maps::open(pin_dir)?.frontends.count()?))
}

fn agent(pin_dir: &Path) -> Result<Outcome> {
    match File::open(pin_dir)?.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Outcome::ok("running"),
        Err(TryLockError::Error(error)) => Err(error.into()),
        Ok(()) => Outcome::failed(
            "not running: forwarding goes on, but changes are not followed, and a flush of the ruleset is not mended",
            "start lb-agent, or remove the datapath with `lbctl uninstall`",
        ),
    }
}

fn mode(maps: &Maps, settings: &Settings) -> Result<Outcome> {
    match maps.statuses(StatusKind::MODE)?.first() {
        Some(status) => Outcome::failed(status.text(), "start kube-proxy, or leave out --observe"),
        None if settings.is_observing() => Outcome::ok(
            "zonelb only observes: it counts, and another proxy gets the new connections",
        ),
        None => Outcome::ok("zonelb is the node's Service proxy"),
    }
}

fn config_file(maps: &Maps) -> Result<Option<Outcome>> {
    let remedy =
        "correct the file: the agent goes on with its old settings, but could not start again";
    let faults = maps.statuses(StatusKind::CONFIG_FILE)?;
    faults.first().map(|it| Outcome::failed(it.text(), remedy)).transpose()
}

fn steering(maps: &Maps) -> Result<Option<Outcome>> {
    let [ignored, drained] = [StatusKind::IGNORED, StatusKind::DRAINED].map(|kind| {
        anyhow::Ok(list(maps.statuses(kind)?.iter().map(lb_common::StatusLine::text), "; "))
    });
    match (ignored?, drained?) {
        (ignored, _) if !ignored.is_empty() => {
            Outcome::warning(ignored, "correct the ConfigMap").map(Some)
        }
        (_, drained) if !drained.is_empty() => {
            Outcome::ok(format!("these zones are drained: {drained}")).map(Some)
        }
        _ => Ok(None),
    }
}

fn fast_path(maps: &Maps, settings: &Settings) -> Result<Outcome> {
    let (has, reasons) =
        (|flag| settings.flags.contains(flag), maps.statuses(StatusKind::FAST_PATH)?);
    let reasons = list(reasons.iter().map(lb_common::StatusLine::text), "; ");
    let is_permitted = maps.permit.get(&0)?.unwrap_or_default().established > datapath::now()?;
    if !is_permitted && !reasons.is_empty() {
        return Outcome::warning(
            format!("it steps aside: {reasons}"),
            "Services work, at about kube-proxy's speed; remove the cause, or pass --fast-path=all to skip rules all the same",
        );
    } else if !has(SettingsFlags::FAST_UDP) {
        return Outcome::ok("off");
    } else if !has(SettingsFlags::FAST_TCP) {
        return Outcome::warning(
            "TCP stays on the stack path, as conntrack's settings could not be written",
            "mount the host's /proc/sys/net for the agent, and pass --proc-sys-net",
        );
    } else if !conntrack::is_liberal(&Sysctls::default())? {
        return Outcome::failed(
            "nf_conntrack_tcp_be_liberal is 0, so conntrack takes connections that have had the fast path for invalid",
            "start lb-agent, or set it to 1",
        );
    } else if !is_permitted {
        return Outcome::warning(
            "it steps aside: no agent keeps up with the node's rules",
            "start lb-agent",
        );
    }
    match &firewall::zoning_chains()?[..] {
        [] if reasons.is_empty() => Outcome::ok("on"),
        [] => Outcome::ok(format!("on, but {reasons}")),
        chains => Outcome::warning(
            format!(
                "connections that {} puts into a conntrack zone stay on the stack path",
                list(chains, " or ")
            ),
            "leave them in the default zone, if they need the speed",
        ),
    }
}

fn zone(request: &Check, settings: Option<&Settings>) -> Result<Outcome> {
    let has_zone = match (&request.kubeconfig, settings) {
        (Some(kubeconfig), _) => {
            let name = node_name(request.hostname_override.as_deref())?;
            match fetch_node(kubeconfig, &name) {
                Ok(Some(node)) => node.zone.is_some(),
                Ok(None) => {
                    return Outcome::failed(
                        format!("there is no Node named {name}"),
                        "pass --hostname-override",
                    );
                }
                Err(error) => {
                    return Outcome::failed(
                        format!("{error:#}"),
                        "check the kubeconfig and the API server",
                    );
                }
            }
        }
        (None, Some(settings)) if settings.flags.contains(SettingsFlags::COMPLETE) => {
            settings.flags.contains(SettingsFlags::HAS_ZONE)
        }
        (None, _) => return Outcome::warning("no agent has seen the Node", "pass --kubeconfig"),
    };
    if has_zone {
        return Outcome::ok("the Node has a zone label");
    }
    Outcome::warning(
        "the Node has no zone label, so zone hints have no effect here",
        "kubectl label node NODE topology.kubernetes.io/zone=ZONE",
    )
}

fn fetch_node(kubeconfig: &Path, name: &str) -> Result<Option<Node>> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let client = lb_kube::Session::open(Some(kubeconfig), None)?.client()?;
        let own = ListParams::default().fields(&format!("metadata.name={name}"));
        let nodes = Api::<Object<Node>>::all(client).list(&own).await;
        let nodes =
            nodes.map_err(|it| anyhow!(lb_kube::describe(it))).context("cannot read the Node")?;
        Ok(nodes.items.into_iter().find_map(|node| node.model))
    })
}
