//! Gives the tables other sizes while packets flow. Hooks cannot all be swapped at once, so the
//! programs of each stage work beside those of the stage before:
//!
//! | Stage   | Flows are found in | and added to | Then the agent                        |
//! |---------|--------------------|--------------|---------------------------------------|
//! | draft   | old                | old          | copies the Service tables             |
//! | reading | old, new           | old          |                                       |
//! | filling | new, old           | new          | copies the flows                      |
//! | filled  | new, old           | new          | pins the new maps in the old's places |
//!
//! The new maps are pinned in a folder named for the stage, so a later agent goes on from there.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use log::{info, warn};

use super::{Maps, Programs, Sizes, programs::FLOW_MAPS};

/// The folders, in the order of the stages.
pub const STAGES: [&str; 4] = ["resize-draft", "resize-reading", "resize-filling", "resize-filled"];

/// Finishes any resize that was interrupted, and then gives the pinned maps the `wanted` sizes.
/// `attach` puts programs on every hook.
pub fn resize(
    pin_dir: &Path,
    wanted: Sizes,
    mut attach: impl FnMut(Programs) -> Result<()>,
) -> Result<()> {
    let dir = Maps::folder(pin_dir)?;
    let stages = STAGES.map(|name| pin_dir.join(name));
    let resize = Resize { pin_dir, dir: &dir, stages: &stages, wanted };
    resize.finish(&mut attach)?;
    let pinned = Maps::survey(&dir, wanted)?;
    if pinned.iter().all(|(_, wanted, held)| held.is_none_or(|held| held == *wanted)) {
        return Ok(());
    }
    // An agent that died at its first start may have made only some of the maps.
    drop(Programs::new(pin_dir, wanted, false)?);
    resize.draft()?;
    resize.finish(&mut attach)
}

struct Resize<'a> {
    pin_dir: &'a Path,
    dir: &'a Path,
    stages: &'a [PathBuf; 4],
    wanted: Sizes,
}

impl Resize<'_> {
    fn draft(&self) -> Result<()> {
        let [draft, reading, ..] = self.stages;
        let maps = Maps::open(self.pin_dir)?;
        let sizes = with_room(&maps, self.wanted)?;
        let mut changed = Maps::survey(self.dir, sizes)?;
        changed.retain(|(_, wanted, held)| *held != Some(*wanted));
        let changed: Vec<_> = changed.into_iter().map(|(name, ..)| name).collect();
        if changed.is_empty() {
            return Ok(());
        }
        info!("resizing the maps {}", changed.join(", "));
        fs::create_dir(draft).with_context(|| format!("cannot create {}", draft.display()))?;
        let old = |name: &str| self.dir.join(name);
        let new = |name: &str| if changed.contains(&name) { draft.join(name) } else { old(name) };
        Programs::resizing(self.dir, sizes, new, old)?.verify()?;
        for name in changed.iter().filter(|name| !FLOW_MAPS.contains(name)) {
            maps.copy(name, draft)?;
        }
        rename(draft, reading)
    }

    fn finish(&self, attach: &mut impl FnMut(Programs) -> Result<()>) -> Result<()> {
        let [draft, reading, filling, filled] = self.stages;
        let old = |name: &str| self.dir.join(name);
        let new = |stage: &Path, name: &str| {
            Some(stage.join(name)).filter(|it| it.exists()).unwrap_or_else(|| old(name))
        };
        if draft.exists() {
            fs::remove_dir_all(draft)?;
        }
        if reading.exists() {
            attach(Programs::resizing(self.dir, self.wanted, old, |name| new(reading, name))?)?;
            rename(reading, filling)?;
        }
        if filling.exists() {
            attach(Programs::resizing(self.dir, self.wanted, |name| new(filling, name), old)?)?;
            let maps = Maps::open(self.pin_dir)?;
            let live = FLOW_MAPS.into_iter().chain(["affinity"]);
            for name in live.filter(|name| filling.join(name).exists()) {
                let lost = maps.copy(name, filling)?;
                if lost > 0 {
                    warn!("new flows have filled the resized {name} map: {lost} entries are lost");
                }
            }
            rename(filling, filled)?;
        }
        if filled.exists() {
            for name in Maps::NAMES.iter().filter(|name| filled.join(name).exists()) {
                rename(&filled.join(name), &old(name))?;
            }
            fs::remove_dir_all(filled)?;
            info!("the maps have their new sizes");
        }
        Ok(())
    }
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot rename {}", from.display()))
}

/// The `wanted` sizes, except that no table shrinks below what it needs. Flows need twice the room
/// that they take, as new ones arrive while they are copied.
fn with_room(maps: &Maps, wanted: Sizes) -> Result<Sizes> {
    let held = maps.sizes();
    let size = |flag, wanted: u32, held: u32, needed: &dyn Fn() -> Result<usize>| {
        let needed = if wanted < held { needed()? } else { 0 };
        if needed <= wanted as usize {
            return anyhow::Ok(wanted);
        }
        warn!("{flag} stays at {held} until a later start: what the table holds needs {needed}");
        Ok(held)
    };
    Ok(Sizes {
        max_frontends: size("--max-frontends", wanted.max_frontends, held.max_frontends, &|| {
            Ok(maps.frontends.count()?.max(maps.ranges.count()?).max(maps.ports.count()?))
        })?,
        max_backends: size("--max-backends", wanted.max_backends, held.max_backends, &|| {
            Ok(maps.backends.count()?.max(maps.members.count()?))
        })?,
        max_flows: size("--max-flows", wanted.max_flows, held.max_flows, &|| {
            Ok(2 * maps.pod_flows.count()?)
        })?,
        max_outside_flows: size(
            "--max-outside-flows",
            wanted.max_outside_flows,
            held.max_outside_flows,
            &|| Ok(2 * maps.outside_flows.count()?),
        )?,
        max_affinity: size("--max-affinity", wanted.max_affinity, held.max_affinity, &|| {
            maps.affinity.count()
        })?,
    })
}
