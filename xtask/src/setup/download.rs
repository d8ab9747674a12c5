//! Programs from their makers' own releases, checked against the published checksums.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use lb_image::go_arch;
use lb_tests::{
    process::{feed, output},
    sandbox::tools_dir,
};

use super::{bin_dir, system_packages};
use crate::cargo::run;

pub(super) fn actionlint(version: &str) -> Result<()> {
    system_packages(&[("curl", "curl")])?;
    eprintln!("Downloading the release of actionlint {version} into {}", bin_dir()?.display());
    let release = format!("https://github.com/rhysd/actionlint/releases/download/v{version}");
    let name = format!("actionlint_{version}_linux_{}.tar.gz", go_arch(ARCH));
    extract(
        &from_release(&release, &name, &format!("actionlint_{version}_checksums.txt"))?,
        "actionlint",
    )
}

/// Fetches the file `name` of a release whose checksums are listed in the file `sums`.
pub(super) fn from_release(release: &str, name: &str, sums: &str) -> Result<PathBuf> {
    let sums = curl(&format!("{release}/{sums}"), &[])?;
    let sum = sums.lines().find_map(|line| line.strip_suffix(name));
    download(
        &format!("{release}/{name}"),
        sum.with_context(|| format!("{name} has no checksum"))?.trim(),
    )
}

/// Takes one program out of an archive, and deletes that.
pub(super) fn extract(archive: &Path, member: &str) -> Result<()> {
    let mut tar = Command::new("tar");
    run(tar
        .arg("-xzf")
        .arg(archive)
        .arg("-C")
        .arg(bin_dir()?)
        .args(["--transform=s|.*/||", member]))?;
    Ok(fs::remove_file(archive)?)
}

pub(super) fn curl(url: &str, more: &[&str]) -> Result<String> {
    output(
        Command::new("curl")
            .args(["--fail", "--silent", "--show-error", "--location", "--retry", "3", url])
            .args(more),
    )
}

/// Fetches a file to a place that is not on the search path, and checks it.
pub(super) fn download(url: &str, sha256: &str) -> Result<PathBuf> {
    let file = tools_dir()?.join("download");
    curl(url, &["--output", &file.to_string_lossy()])?;
    feed(Command::new("sha256sum").arg("--check"), &format!("{sha256}  {}\n", file.display()))
        .with_context(|| format!("{url} does not match its published checksum"))?;
    Ok(file)
}
