//! `lbctl uninstall`: takes all that is ours out of the kernel, and nothing else.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use lb_common::{Device, Flow, FlowState, Protocol, SECOND, SettingsFlags};

use crate::{
    config::{Namespaces, duration},
    datapath::{self, Maps, RESIZE_STAGES, pins::Pins, preflight},
    node::{firewall::kube_proxy, placement, sockets},
};

const POLL: Duration = Duration::from_millis(250);
/// A lone UDP exchange, such as a DNS query, is over once it has been silent for this long.
const EXCHANGE: u64 = 5 * SECOND;

/// How to go about it.
#[derive(Clone, Debug, Args)]
pub struct Uninstall {
    /// Say what would be removed, and remove nothing
    #[arg(long)]
    pub dry_run: bool,
    /// First leave new flows to kube-proxy, and wait until ours have ended, or for this long
    #[arg(long, value_name = "TIMEOUT", num_args = 0..=1, require_equals = true, default_missing_value = "forever", value_parser = timeout)]
    pub drain: Option<Duration>,
    /// Where the pods' namespaces are.
    #[command(flatten)]
    pub netns: Namespaces,
}

fn timeout(text: &str) -> Result<Duration> {
    match (text, text.parse()) {
        ("forever", _) => Ok(Duration::MAX),
        (_, Ok(seconds)) => Ok(Duration::from_secs(seconds)),
        _ => duration(text),
    }
}

/// Removes the datapath under `pin_dir`, and reports on it.
pub fn run(pin_dir: &Path, request: &Uninstall, out: &mut impl Write) -> Result<()> {
    let shown = pin_dir.display();
    let nothing = format!("Nothing to remove: zonelb is not installed in {shown}. 0 flows cut.");
    if !pin_dir.try_exists().with_context(|| format!("cannot read {shown} (are you root?)"))? {
        return Ok(writeln!(out, "{nothing}")?);
    }
    let mut folders = vec![Maps::folder(pin_dir)?];
    preflight::check_bpffs(pin_dir)?;
    folders.extend(RESIZE_STAGES.map(|stage| pin_dir.join(stage)));
    let _lock = (!request.dry_run).then(|| lock(pin_dir)).transpose()?;
    let pins = Pins::under(pin_dir);
    let (hooks, files) = (pins.list()?, map_files(&folders));
    // An earlier run may have got as far as removing some of the maps.
    let maps = Maps::open(pin_dir).ok();
    let is_here = match &maps {
        Some(maps) => maps.read_settings()?.netns_cookie == sockets::netns_cookie()?,
        None => true,
    };
    ensure!(
        is_here || !hooks.iter().any(|pin| pin.is_mark()),
        "cannot remove the TC filters from outside the agent's network namespace (run this there)"
    );
    let open = || maps.as_ref().map_or(Ok(0), open_flows);
    let what = format!("{} hooks and {} maps from {shown}", hooks.len(), files.len());
    if request.dry_run {
        for path in hooks.iter().map(|pin| pins.path(*pin)).chain(files) {
            writeln!(out, "{}", path.display())?;
        }
        let fate = if request.drain.is_some() { "wait for" } else { "cut" };
        return Ok(writeln!(out, "Would remove {what}, and {fate} {}.", flows(open()?))?);
    }

    if let Some((limit, maps)) = request.drain.zip(maps.as_ref()) {
        if is_here && kube_proxy::places()?.is_empty() {
            writeln!(out, "Warning: kube-proxy has no rules here, so new connections will fail.")?;
        }
        drain(maps, limit, out)?;
    }
    let cut = open()?;
    // Filters in pods that cannot be reached stay there, and do nothing without this entry.
    maps.as_ref().map_or(Ok(()), |maps| maps.devices.delete(&Device::ANY_INSIDE))?;
    placement::detach_all(&pins, &request.netns.dir)?;
    for file in &files {
        fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    // A folder that still holds something holds someone else's.
    for folder in folders.iter().map(PathBuf::as_path).chain([pins.dir(), pin_dir]) {
        let _ = fs::remove_dir(folder);
    }
    if hooks.is_empty() && files.is_empty() {
        return Ok(writeln!(out, "{nothing}")?);
    }
    Ok(writeln!(out, "Removed {what}. {} cut.", flows(cut))?)
}

fn lock(pin_dir: &Path) -> Result<fs::File> {
    preflight::lock(pin_dir)?.with_context(|| {
        format!(
            "lb-agent or another uninstall is using {} (stop it first: forwarding goes on without it)",
            pin_dir.display()
        )
    })
}

fn map_files(folders: &[PathBuf]) -> Vec<PathBuf> {
    let all = folders.iter().flat_map(|folder| Maps::NAMES.iter().map(|name| folder.join(name)));
    all.filter(|file| file.exists()).collect()
}

fn flows(count: usize) -> String {
    format!("{count} flow{}", if count == 1 { "" } else { "s" })
}

fn is_open(flow: &Flow, now: u64) -> bool {
    let ends_at = match (flow.state(), flow.protocol) {
        (FlowState::Closed, _) => return false,
        (state @ FlowState::Opening, Protocol::UDP) => {
            flow.expires_at.saturating_sub(state.timeout(Protocol::UDP) - EXCHANGE)
        }
        _ => flow.expires_at,
    };
    ends_at > now
}

fn open_flows(maps: &Maps) -> Result<usize> {
    let (now, mut count) = (datapath::now()?, 0);
    maps.for_each_flow(|flow| count += usize::from(is_open(flow, now)))?;
    Ok(count)
}

/// Flows owe nothing to the Service tables, so without frontends they go on and no new one opens.
fn drain(maps: &Maps, limit: Duration, out: &mut impl Write) -> Result<()> {
    let mut settings = maps.read_settings()?;
    // With no agent to keep conntrack's picture true, it has to see every packet.
    settings.flags.remove(
        SettingsFlags::COMPLETE | SettingsFlags::SHORTCUT_TCP | SettingsFlags::SHORTCUT_UDP,
    );
    maps.settings.put(&0, &settings)?;
    // A UDP flow that is due to check its backend would find its Service gone.
    for table in [&maps.pod_flows, &maps.outside_flows] {
        for (id, flow) in table.entries()? {
            if flow.is_unchecked(settings.generation)
                && maps.serves_udp(flow.frontend, flow.backend)?
            {
                table.put(&id, &Flow { generation: settings.generation, ..flow })?;
            }
        }
    }
    maps.frontends.entries()?.iter().try_for_each(|(key, _)| maps.frontends.delete(key))?;

    let (start, mut said) = (Instant::now(), None);
    writeln!(out, "New flows are left to kube-proxy.")?;
    loop {
        out.flush()?;
        // The pause comes first, for the last acknowledgements of flows that have just closed.
        let open = open_flows(maps)?;
        std::thread::sleep(POLL);
        if open == 0 || start.elapsed() >= limit {
            return Ok(());
        }
        let now = start.elapsed().as_secs() / 10;
        if said.replace(now) != Some(now) {
            writeln!(out, "Waiting for {}.", flows(open))?;
        }
    }
}
