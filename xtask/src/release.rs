//! Builds the released commits from git, for the tests that upgrade from them.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use lb_tests::release::{COMMITS, dir};

use crate::cargo::{ROOT, cargo, run};

const BINARIES: [&str; 2] = ["lb-agent", "lbctl"];

fn unpack(commit: &str, into: &Path) -> Result<()> {
    fs::create_dir_all(into)?;
    let archive = into.with_extension("tar");
    run(Command::new("git")
        .current_dir(ROOT)
        .args(["archive", commit, "--output"])
        .arg(&archive))
    .context(
        "the release is needed from the history (in a shallow clone, run `git fetch --unshallow`)",
    )?;
    run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(into))
}

pub(crate) fn build() -> Result<()> {
    // The releases have most of their dependencies in common.
    let (source, shared) = (dir("source")?, dir("build")?);
    for commit in COMMITS {
        let dir = dir(commit)?;
        if BINARIES.iter().all(|name| dir.join(name).exists()) {
            continue;
        }
        eprintln!("Building the released commit {commit}.");
        unpack(commit, &source.join(commit))?;
        // That profile is the quickest to build.
        let mut build = cargo("build --locked --profile emulated -p lb-agent --bins --target-dir");
        build.arg(&shared).current_dir(source.join(commit)).env_remove("ZONELB_TARGET_DIR");
        // The eBPF programs of 0.1.0 do not pass the verifier if they are built incrementally.
        run(build.env("CARGO_INCREMENTAL", "0"))?;
        fs::create_dir_all(&dir)?;
        for name in BINARIES {
            fs::copy(shared.join("emulated").join(name), dir.join(name))?;
        }
    }
    [source, shared].iter().filter(|it| it.exists()).try_for_each(|it| Ok(fs::remove_dir_all(it)?))
}
