//! `lbctl uninstall`: takes all that is ours out of the kernel, and nothing else.

mod drain;

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use lb_common::Device;
use lb_core::text::duration;

use self::drain::{flows, open_flows};
use crate::{
    kernel::{
        datapath::{Maps, RESIZE_STAGES, pins::Pins, preflight},
        node::{handover::NextProxy, pods::Namespaces, sockets},
    },
    tasks::devices::attachment,
};

/// How to go about it.
#[derive(Clone, Debug, Args)]
pub struct Uninstall {
    /// Say what would be removed, and remove nothing
    #[arg(long)]
    pub dry_run: bool,
    /// First stop taking new connections, and wait until zonelb's open ones have ended, or for at most TIMEOUT
    #[arg(long, value_name = "TIMEOUT", num_args = 0..=1, require_equals = true, default_missing_value = "forever", value_parser = timeout)]
    pub drain: Option<Duration>,
    /// Change nothing, and fail, unless a running kube-proxy answers on this node. PORT is its
    /// health or metrics port, if that is not the usual one
    #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true, default_missing_value = "10256")]
    pub require_proxy: Option<u16>,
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
    let mut lock = (!request.dry_run).then(|| lock(pin_dir)).transpose()?;
    let pins = Pins::under(pin_dir);
    let (hooks, files) = (pins.list()?, map_files(&folders));
    // An earlier run may have got as far as removing some of the maps, but it took the hooks first.
    let maps = Maps::open(pin_dir);
    let is_here = match &maps {
        Ok(maps) => maps.read_settings()?.netns_cookie == sockets::netns_cookie()?,
        Err(_) => true,
    };
    ensure!(
        is_here || !hooks.iter().any(|pin| pin.is_mark()),
        "cannot remove the TC filters from outside the agent's network namespace (run this there)"
    );
    let open = || match &maps {
        _ if hooks.is_empty() => Ok(flows(0)),
        Ok(maps) => open_flows(maps, 0).map(|open| flows(open.count)),
        Err(_) => Ok("an unknown number of flows".into()),
    };
    if !hooks.is_empty() {
        let next_proxy =
            NextProxy::find(is_here, request.require_proxy, request.require_proxy.is_some())?;
        if request.require_proxy.is_some() && next_proxy != NextProxy::KubeProxy {
            bail!(
                "nothing is removed, as {} (start kube-proxy first, or leave out --require-proxy to move to another proxy)",
                next_proxy.lack()
            );
        }
        match (&maps, request.drain) {
            (Err(error), Some(_)) => {
                bail!("cannot drain: {error:#} (without --drain, every flow is cut)")
            }
            (Err(error), None) => {
                writeln!(out, "Warning: the flows cannot be counted: {error:#}.")?;
            }
            (Ok(_), _) => {}
        }
        writeln!(out, "{}", next_proxy.outlook(request.dry_run))?;
    }
    let what = format!("{} hooks and {} maps from {shown}", hooks.len(), files.len());
    if request.dry_run {
        for path in hooks.iter().map(|pin| pins.path(*pin)).chain(files) {
            writeln!(out, "{}", path.display())?;
        }
        let fate = if request.drain.is_some() { "wait for" } else { "cut" };
        return Ok(writeln!(out, "Would remove {what}, and {fate} {}.", open()?)?);
    }

    if let (Some(limit), Ok(maps), false) = (request.drain, &maps, hooks.is_empty()) {
        drain::begin(maps)?;
        drop(lock.take());
        lock = Some(drain::wait(pin_dir, maps, limit, out)?);
    }
    let (cut, _lock) = (open()?, lock);
    // Filters in pods that cannot be reached stay there, and do nothing without this entry.
    maps.as_ref().map_or(Ok(()), |maps| maps.devices.delete(&Device::ANY_INSIDE))?;
    attachment::detach_all(&pins, &request.netns.dir)?;
    for file in &map_files(&folders) {
        fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    // A folder that still holds something holds someone else's.
    for folder in folders.iter().map(PathBuf::as_path).chain([pins.dir(), pin_dir]) {
        let _ = fs::remove_dir(folder);
    }
    if hooks.is_empty() && files.is_empty() {
        return Ok(writeln!(out, "{nothing}")?);
    }
    Ok(writeln!(out, "Removed {what}. {} cut.", cut.replacen("an unknown", "An unknown", 1))?)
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
    let all = folders.iter().flat_map(|folder| Maps::names().map(|name| folder.join(name)));
    all.filter(|file| file.exists()).collect()
}
