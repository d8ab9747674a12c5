//! Gives the tables other sizes while packets flow. Hooks cannot all be swapped at once, so the
//! programs of each stage work beside those of the stage before:
//!
//! | Stage   | Flows are found in | and added to | Then the agent                        |
//! |---------|--------------------|--------------|---------------------------------------|
//! | draft   | old                | old          | copies all but the flows              |
//! | reading | old, new           | old          |                                       |
//! | filling | new, old           | new          | copies the flows                      |
//! | filled  | new, old           | new          | pins the new maps in the old's places |
//!
//! The new maps are pinned in a folder named for the stage, so a later agent goes on from there.
//! A resize that cannot go on is undone by the same steps in reverse. Tables that grow need none of
//! this, only a new limit.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use log::{info, warn};

use super::{Maps, Programs, Sizes, growth::Growth, name::MapName};

/// The folders, in the order of the stages.
pub(crate) const STAGES: [&str; 4] =
    ["resize-draft", "resize-reading", "resize-filling", "resize-filled"];

/// The maps that the programs add to all the while.
const LIVE: [MapName; 4] =
    [MapName::POD_FLOWS, MapName::OUTSIDE_FLOWS, MapName::FLOW_INDEX, MapName::AFFINITY];

/// Whether [`resize`] has anything to do.
pub(crate) fn needs_resize(pin_dir: &Path, wanted: Sizes) -> Result<bool> {
    let pinned = Maps::inspect(&Maps::folder(pin_dir)?, wanted)?;
    Ok(STAGES.iter().any(|stage| pin_dir.join(stage).exists())
        || pinned.iter().any(|(_, wanted, held)| *held != Some(*wanted)))
}

/// Finishes any resize that was interrupted, and then gives the pinned maps the `wanted` sizes.
/// All of them must exist. `attach` puts programs on every hook.
/// Returns why any table has another size.
pub(crate) fn resize(
    pin_dir: &Path,
    wanted: Sizes,
    mut attach: impl FnMut(Programs) -> Result<Attached>,
) -> Result<Vec<String>> {
    let dir = Maps::folder(pin_dir)?;
    let stages = STAGES.map(|name| pin_dir.join(name));
    let mut resize = Resize { pin_dir, dir: &dir, stages: &stages, wanted, attach: &mut attach };
    let mut reasons = Vec::new();
    if let Err(error) = resize.run(&mut reasons) {
        resize.undo().with_context(|| format!("cannot undo a resize that failed ({error:#})"))?;
        reasons.push(format!("the tables keep their old sizes, as the resize failed: {error:#}"));
    }
    for reason in &reasons {
        warn!("{reason}");
    }
    Ok(reasons)
}

/// How far the programs got.
pub(crate) struct Attached {
    /// The devices that still have earlier ones. One that has none at all is in nobody's way.
    pub outdated: Vec<String>,
}

struct Resize<'a> {
    pin_dir: &'a Path,
    dir: &'a Path,
    stages: &'a [PathBuf; 4],
    wanted: Sizes,
    attach: &'a mut dyn FnMut(Programs) -> Result<Attached>,
}

/// Which maps the programs add flows to.
#[derive(Clone, Copy)]
enum Adding {
    Old,
    New,
}

impl Resize<'_> {
    fn run(&mut self, reasons: &mut Vec<String>) -> Result<()> {
        self.finish()?;
        let sizes = with_room(&Maps::open(self.pin_dir)?, self.wanted, reasons)?;
        let (mut replaced, mut limits) = (Vec::new(), Vec::new());
        for (name, size, held) in Maps::inspect(self.dir, sizes)? {
            match Growth::of(self.dir, name) {
                _ if held == Some(size) => {}
                Some(growth) => limits.push((growth, size)),
                None => replaced.push(name),
            }
        }
        if !replaced.is_empty() {
            self.draft(sizes, &replaced)?;
            self.finish()?;
        }
        limits.iter().try_for_each(|(growth, limit)| growth.set_limit(*limit))
    }

    fn draft(&self, sizes: Sizes, names: &[MapName]) -> Result<()> {
        let [draft, reading, ..] = self.stages;
        info!("resizing the maps {}", names.iter().map(|it| it.0).collect::<Vec<_>>().join(", "));
        fs::create_dir(draft).with_context(|| format!("cannot create {}", draft.display()))?;
        let old = |name: MapName| self.dir.join(name);
        let new = |name: MapName| if names.contains(&name) { draft.join(name) } else { old(name) };
        Programs::resizing(self.dir, sizes, new, old)?.verify()?;
        for name in names.iter().copied().filter(|name| !MapName::FLOWS.contains(name)) {
            Maps::copy(name, self.dir, draft)?;
        }
        rename(draft, reading)
    }

    /// Attaches programs that find flows in the old maps and in those of a stage.
    fn attach(&mut self, stage: &Path, adding: Adding) -> Result<Attached> {
        let old = |name: MapName| self.dir.join(name);
        let new = |name: MapName| {
            Some(stage.join(name)).filter(|it| it.exists()).unwrap_or_else(|| old(name))
        };
        (self.attach)(match adding {
            Adding::Old => Programs::resizing(self.dir, self.wanted, old, new)?,
            Adding::New => Programs::resizing(self.dir, self.wanted, new, old)?,
        })
    }

    fn attach_everywhere(&mut self, stage: &Path, adding: Adding) -> Result<()> {
        let outdated = self.attach(stage, adding)?.outdated;
        ensure!(outdated.is_empty(), "the programs on {} cannot be replaced", outdated.join(", "));
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let [draft, reading, filling, filled] = self.stages;
        if draft.exists() {
            fs::remove_dir_all(draft)?;
        }
        if reading.exists() {
            self.attach_everywhere(reading, Adding::Old)?;
            rename(reading, filling)?;
        }
        if filling.exists() {
            self.attach_everywhere(filling, Adding::New)?;
            copy_live(filling, self.dir, filling)?;
            rename(filling, filled)?;
        }
        if filled.exists() {
            for name in Maps::names().filter(|name| filled.join(name).exists()) {
                rename(&filled.join(name), &self.dir.join(name))?;
            }
            fs::remove_dir_all(filled)?;
            info!("the maps have their new sizes");
        }
        Ok(())
    }

    fn undo(&mut self) -> Result<()> {
        let [draft, reading, filling, filled] = self.stages;
        ensure!(!filled.exists(), "some of the old maps have been replaced");
        if filling.exists()
            && let Err(error) = self
                .attach(filling, Adding::Old)
                .and_then(|_| copy_live(filling, filling, self.dir))
        {
            warn!("connections that were opened during the resize may be lost: {error:#}");
        }
        let mut stages = [draft, reading, filling].into_iter().filter(|stage| stage.exists());
        Ok(stages.try_for_each(fs::remove_dir_all)?)
    }
}

/// Copies those of the [`LIVE`] maps that `stage` has.
fn copy_live(stage: &Path, from: &Path, to: &Path) -> Result<()> {
    for name in LIVE.into_iter().filter(|name| stage.join(name).exists()) {
        let lost = Maps::copy(name, from, to)?;
        if lost > 0 {
            warn!("new flows have filled the resized {name} map: {lost} entries are lost");
        }
    }
    Ok(())
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot rename {}", from.display()))
}

/// The `wanted` sizes, except that no table shrinks below what it needs. Flows need twice the room
/// that they take, as new ones arrive while they are copied.
fn with_room(maps: &Maps, wanted: Sizes, reasons: &mut Vec<String>) -> Result<Sizes> {
    let held = maps.sizes();
    let mut size = |flag, wanted: u32, held: u32, needed: &dyn Fn() -> Result<usize>| {
        let needed = if wanted < held { needed()? } else { 0 };
        if needed <= wanted as usize {
            return anyhow::Ok(wanted);
        }
        reasons.push(format!(
            "{flag} stays at {held} until a later start: what the table holds needs {needed}"
        ));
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
