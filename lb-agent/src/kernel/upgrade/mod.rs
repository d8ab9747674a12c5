//! Takes over a datapath of pinned layout 1, whose programs did their own NAT. This folder has all that
//! knows of that layout. An agent that is killed at any step leaves the rest to the next:
//!
//! 1. Layout 2 is filled in a draft folder, which gets its name once the kernel has taken the programs.
//! 2. The nftables table is made from it. From here on, it could serve every new connection.
//! 3. The old programs lose their frontends, and then their flows one by one.
//! 4. What is left of layout 1 is removed. Its TC programs do nothing until they are replaced.

mod counts;
mod flows;
mod gate;
mod hooks;
mod layout1;
mod tables;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use lb_common::{Settings, SettingsFlags};
use log::{info, warn};

use self::flows::Converter;
pub(crate) use self::hooks::Namespaces;
use super::{
    datapath::{Maps, Programs, Sizes, pins::Pins},
    nftables::Ruleset,
    node::{Sysctls, conntrack},
};

/// What is in this folder is of no use to the next agent.
const DRAFT: &str = "draft";
/// These hold some of the old maps if an agent was killed in a resize.
const RESIZE_STAGES: [&str; 4] =
    ["resize-filled", "resize-filling", "resize-reading", "resize-draft"];

fn old_folder(pin_dir: &Path) -> PathBuf {
    Maps::layout_folder(pin_dir, 1)
}

fn old_folders(pin_dir: &Path) -> Vec<PathBuf> {
    [old_folder(pin_dir)]
        .into_iter()
        .chain(RESIZE_STAGES.map(|it| pin_dir.join(it)))
        .filter(|it| it.exists())
        .collect()
}

fn remove_draft(pin_dir: &Path) -> Result<()> {
    let draft = pin_dir.join(DRAFT);
    if draft.exists() { fs::remove_dir_all(&draft) } else { Ok(()) }
        .with_context(|| format!("cannot remove {}", draft.display()))
}

/// Whether the node has a datapath of layout 1, whole or in part.
pub(crate) fn is_due(pin_dir: &Path) -> bool {
    old_folder(pin_dir).exists()
}

/// The pinned settings, of either layout.
pub(crate) fn settings(pin_dir: &Path) -> Result<Settings> {
    if is_due(pin_dir) && !Maps::folder(pin_dir)?.exists() {
        return tables::settings(&old_folder(pin_dir));
    }
    Maps::open(pin_dir)?.read_settings()
}

/// The first step. Until it has succeeded, nothing that the old programs read is changed.
pub(crate) fn begin(pin_dir: &Path, sizes: Sizes, logs_packets: bool) -> Result<Programs> {
    let (old, draft, new) = (old_folder(pin_dir), pin_dir.join(DRAFT), Maps::folder(pin_dir)?);
    remove_draft(pin_dir)?;
    let programs = if new.exists() || !old.exists() {
        Programs::new(pin_dir, sizes, logs_packets)?
    } else {
        info!("upgrading the datapath from layout 1");
        let fill = || {
            fs::create_dir(&draft)?;
            tables::share(&old, &draft)?;
            let programs = Programs::in_folder(&draft, tables::sizes(&old, sizes)?, logs_packets)?;
            let maps = Maps::open_in(draft.clone())?;
            tables::fill(&old, &maps)?;
            counts::copy(&old, &maps)?;
            fs::rename(&draft, &new)?;
            anyhow::Ok(programs)
        };
        fill()
            .inspect_err(|_| drop(remove_draft(pin_dir)))
            .context("cannot upgrade from layout 1")?
    };
    // Our table would masquerade a flow that has the mark, if conntrack picked that up in mid-stream.
    if let Some(table) = layout1::open::<u32, layout1::Settings>(&old, "settings")? {
        for (key, mut settings) in table.entries()? {
            settings.flags.remove(
                SettingsFlags::FAST_TCP | SettingsFlags::FAST_UDP | SettingsFlags::FAST_ALL,
            );
            settings.masquerade_mark = 0;
            table.put(&key, &settings)?;
        }
    }
    Ok(programs)
}

/// The last two steps. `ruleset` is the table, unless the agent only observes.
pub(crate) fn finish(
    pin_dir: &Path,
    maps: &Maps,
    ruleset: Option<&Ruleset>,
    sysctls: &Sysctls,
    netns_dir: &Path,
) -> Result<()> {
    if let Some(Err(error)) = ruleset.map(|it| tables::keep_sessions(maps, it)) {
        warn!("some sessions of the node's own UDP may change their backends: {error:#}");
    }
    let (folders, mut converter) = (old_folders(pin_dir), Converter::new(maps)?);
    folders.iter().try_for_each(|it| converter.take_frontends(it))?;
    folders.iter().try_for_each(|it| converter.take_flows(it))?;
    converter.renew_passages(&old_folder(pin_dir), conntrack::established_timeout(sysctls)?)?;
    converter.report();
    counts::copy(&old_folder(pin_dir), maps)?;
    remove(pin_dir, netns_dir)
}

/// The pins of layout 1's maps.
pub(crate) fn map_files(pin_dir: &Path) -> Vec<PathBuf> {
    old_folders(pin_dir)
        .iter()
        .flat_map(|it| it.read_dir().into_iter().flatten().flatten())
        .map(|it| it.path())
        .collect()
}

/// Removes all of layout 1 but the hooks that layout 2 has too.
pub(crate) fn remove(pin_dir: &Path, netns_dir: &Path) -> Result<()> {
    remove_draft(pin_dir)?;
    if is_due(pin_dir) {
        // Only an upgrade can have left it.
        if Maps::folder(pin_dir)?.exists() {
            gate::remove()?;
        }
        hooks::remove(&Pins::under(pin_dir), netns_dir)?;
    }
    for folder in old_folders(pin_dir).iter().rev() {
        fs::rename(folder, pin_dir.join(DRAFT))
            .with_context(|| format!("cannot remove {}", folder.display()))?;
        remove_draft(pin_dir)?;
    }
    Ok(())
}
