//! Images made from this machine's programs, so that nothing comes from a registry.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use lb_image::Image;
use lb_tests::{process::output, sandbox};

use super::cluster::{Cluster, NAME};
use crate::setup;

pub(super) const NETPERF: &str = "localhost/netperf:kind";

pub(super) fn program(name: &str) -> Result<PathBuf> {
    setup::find(name).with_context(|| format!("cannot find {name} (try `cargo xtask setup`)"))
}

/// Writes a file of an image, and the folders above it.
pub(super) fn put(root: &Path, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
    let file = root.join(path);
    fs::create_dir_all(file.parent().context("not a file")?)?;
    Ok(fs::write(file, content)?)
}

/// Copies a program's shared libraries to where its loader looks by default.
pub(super) fn add_libraries(root: &Path, program: &Path) -> Result<()> {
    // ldd fails for a static program, and then lists nothing.
    let listed = Command::new("ldd").arg(program).output().context("cannot run ldd")?.stdout;
    for line in String::from_utf8(listed)?.lines() {
        let (from, to) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "=>", from, ..] if !name.starts_with('/') => (from, format!("/lib/{name}")),
            [loader, ..] if loader.starts_with('/') => (loader, loader.into()),
            _ => continue,
        };
        let to = root.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().context("not a file")?)?;
        fs::copy(from, to)
            .with_context(|| format!("{} needs {}", program.display(), line.trim()))?;
    }
    Ok(())
}

/// Writes an image of these programs, their libraries, and what `fill` adds.
pub(super) fn write(
    (name, archive): (&str, &Path),
    programs: &[&str],
    entrypoint: &[&str],
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let programs = &programs.iter().copied().map(program).collect::<Result<Vec<_>>>()?;
    Image { name, arch: ARCH, programs, entrypoint }.write_with(archive, |root| {
        fs::create_dir(root.join("tmp"))?;
        // Some Go programs need the loader and no library, and ldd then names neither.
        add_libraries(root, "/bin/sh".as_ref())?;
        programs.iter().try_for_each(|program| add_libraries(root, program))?;
        fill(root)
    })
}

/// Puts the images of zonelb and netperf on every node.
pub(super) fn load(cluster: &Cluster) -> Result<()> {
    let [zonelb, netperf] = ["zonelb.tar", "netperf.tar"].map(|name| cluster.dir.join(name));
    lb_image::write_zonelb(&sandbox::binaries_dir()?, ARCH, &zonelb)?;
    let programs = ["netperf", "netserver", "timeout"];
    write((NETPERF, &netperf), &programs, &["netserver", "-D", "-4"], |_| Ok(()))?;
    for archive in [zonelb, netperf] {
        output(cluster.command(&format!("kind load image-archive --name {NAME}"))?.arg(archive))?;
    }
    Ok(())
}
