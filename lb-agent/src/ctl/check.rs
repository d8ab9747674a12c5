//! `lbctl check`: whether zonelb can run on this node, and whether it does. It changes nothing.

use std::{
    fs::{File, TryLockError},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use clap::{Args, Parser};
use kube::{Api, api::ListParams};
use lb_common::{Settings, SettingsFlags};
use serde::Serialize;

use super::output::{Format, json};
use crate::{
    api::{self, Object},
    config::{self, Config},
    datapath::{
        self, Maps, Programs, SOCKET_HOOKS,
        pins::{Pin, Pins},
        preflight,
    },
    model::Node,
    node::{devices, links, rules, sockets},
    reconcile::primary,
    text::printable,
};

/// What to check with.
#[derive(Clone, Debug, Args)]
pub struct Check {
    /// The agent's --cgroup-root
    #[arg(long, value_name = "DIR")]
    pub cgroup_root: Option<PathBuf>,
    /// Ask the API for the zone label [default: what the agent last saw]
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

/// Prints the findings, and returns whether none is a failure.
pub fn run(pin_dir: &Path, request: &Check, out: &mut impl Write) -> Result<bool> {
    let settings = installed(pin_dir);
    let known = settings.as_ref().ok().copied().flatten();
    let cgroup = preflight::cgroup_root(request.cgroup_root.as_deref());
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
    if let Some(settings) = &known {
        findings.push(finding("agent", agent(pin_dir)));
        findings.push(finding("hooks", hooks(pin_dir, settings)));
        findings.push(finding("shortcut", shortcut(settings)));
    }
    findings.push(finding("zone", zone(request, known.as_ref())));
    findings.push(finding("kube-proxy", kube_proxy()));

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
    if !pin_dir.try_exists()? || !Maps::folder(pin_dir)?.exists() {
        return Ok(None);
    }
    Maps::open(pin_dir)?.read_settings().map(Some)
}

fn kernel() -> Result<Outcome> {
    let version = preflight::check_kernel()?;
    if preflight::check_capabilities().is_err() {
        return Outcome::warning(
            format!("Linux {version}; the programs were not tried"),
            "run this as root",
        );
    }
    Programs::on_trial()?.verify()?;
    let by = if datapath::has_tcx() { "TCX" } else { "clsact" };
    Outcome::ok(format!("Linux {version} takes the programs, and has {by} for them"))
}

fn tables(pin_dir: &Path, settings: Option<&Settings>) -> Result<Outcome> {
    let Some(settings) = settings else {
        return Outcome::warning(
            "zonelb is not installed here",
            "start lb-agent, or pass its --pin-dir",
        );
    };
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
        Ok(()) => Outcome::warning(
            "not running: forwarding goes on, but changes and new pods are not followed",
            "start lb-agent, or remove the datapath with `lbctl uninstall`",
        ),
    }
}

fn hooks(pin_dir: &Path, settings: &Settings) -> Result<Outcome> {
    if settings.netns_cookie != sockets::netns_cookie()? {
        return Outcome::warning(
            "this is not the agent's network namespace, so its devices cannot be seen",
            "run this on the node or in the agent's pod",
        );
    }
    let (pins, links) = (Pins::under(pin_dir), links::scan()?);
    let wanted =
        devices::devices(&links, &Config::try_parse_from(["lb-agent"])?, &primary(settings));
    let mut missing = Vec::new();
    for index in wanted.keys() {
        if !pins.has_tc(*index)? {
            missing.push(links[index].name.clone());
        }
    }
    let mut live = 0;
    for pin in pins.list()?.into_iter().filter(|pin| matches!(pin, Pin::Socket(..))) {
        live += usize::from(pins.is_live(pin)?);
    }
    if live < SOCKET_HOOKS.len() {
        missing.push("the node's sockets".into());
    }
    if missing.is_empty() {
        return Outcome::ok(format!("on {} devices and the node's sockets", wanted.len()));
    }
    Outcome::failed(
        format!("missing on {}", missing.join(", ")),
        "start or restart lb-agent; its log says why a device refuses them",
    )
}

fn shortcut(settings: &Settings) -> Result<Outcome> {
    let has = |flag| settings.flags.contains(flag);
    match (has(SettingsFlags::SHORTCUT_TCP), has(SettingsFlags::SHORTCUT_UDP)) {
        (true, _) => Outcome::ok("on"),
        (false, false) => Outcome::ok("off"),
        (false, true) => Outcome::warning(
            "TCP stays on the stack path, as conntrack's settings could not be written",
            "mount the host's /proc/sys/net for the agent, and pass --proc-sys-net",
        ),
    }
}

fn zone(request: &Check, settings: Option<&Settings>) -> Result<Outcome> {
    let has_zone = match (&request.kubeconfig, settings) {
        (Some(kubeconfig), _) => {
            let name = config::node_name(request.hostname_override.as_deref())?;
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
        let client = api::new_client(api::client_config(Some(kubeconfig)).await?)?;
        let own = ListParams::default().fields(&format!("metadata.name={name}"));
        let nodes = Api::<Object<Node>>::all(client).list(&own).await;
        let nodes =
            nodes.map_err(|it| anyhow!(api::describe(it))).context("cannot read the Node")?;
        Ok(nodes.items.into_iter().find_map(|node| node.model))
    })
}

fn kube_proxy() -> Result<Outcome> {
    let places = rules::of_kube_proxy()?;
    if places.is_empty() {
        return Outcome::ok("none of its rules are left");
    }
    Outcome::warning(
        format!(
            "it has rules in {}, which serve the connections that it opened",
            places.join(" and ")
        ),
        "once it is stopped and those have ended, run `kube-proxy --cleanup`",
    )
}
