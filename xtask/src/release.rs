//! Builds the released commit from git, for the tests that upgrade from it.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use lb_tests::release::{COMMIT, dir};

use crate::cargo::{ROOT, cargo, run};

const BINARIES: [&str; 2] = ["lb-agent", "lbctl"];

/// Puts the released commit into a folder.
fn unpack(into: &Path) -> Result<()> {
    fs::create_dir_all(into)?;
    let archive = into.with_extension("tar");
    run(Command::new("git")
        .current_dir(ROOT)
        .args(["archive", COMMIT, "--output"])
        .arg(&archive))
    .context(
        "the release is needed from the history (in a shallow clone, run `git fetch --unshallow`)",
    )?;
    run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(into))
}

pub fn build() -> Result<()> {
    let dir = dir()?;
    if BINARIES.iter().all(|name| dir.join(name).exists()) {
        return Ok(());
    }
    eprintln!("Building the released commit, {COMMIT}.");
    let source = dir.join("source");
    unpack(&source)?;
    // That profile is the quickest to build.
    let mut build =
        cargo("build --locked --profile emulated -p lb-agent --bins --target-dir target");
    // Its eBPF programs do not pass the verifier if they are built incrementally.
    run(build.current_dir(&source).env("CARGO_INCREMENTAL", "0").env_remove("ZONELB_TARGET_DIR"))?;
    for name in BINARIES {
        fs::copy(source.join("target/emulated").join(name), dir.join(name))?;
    }
    Ok(fs::remove_dir_all(source.join("target"))?)
}
