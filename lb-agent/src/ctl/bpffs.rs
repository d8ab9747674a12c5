//! `lbctl mount-bpffs`: gives a node that has none the filesystem in which maps are pinned.

use std::{io::Write, path::Path};

use anyhow::{Context, Result, ensure};
use nix::mount::MsFlags;
use procfs::process::Process;

use crate::kernel::datapath::preflight;

/// Mounts one on `dir`, unless that would hide something.
pub fn mount(dir: &Path, out: &mut impl Write) -> Result<()> {
    let failed = || format!("cannot mount a BPF filesystem on {}", dir.display());
    let real = dir.canonicalize().with_context(failed)?;
    if preflight::check_bpffs(&real).is_ok() {
        return Ok(writeln!(out, "{} is on a BPF filesystem already.", dir.display())?);
    }
    // In a container the directory is always a bind mount. Its root says whether the host has a mount there.
    let top = Process::myself()?.mountinfo()?.into_iter().rfind(|it| it.mount_point == real);
    if let Some(other) = top.filter(|it| it.root == "/") {
        anyhow::bail!(
            "{}: it has a mount of type {} (choose another directory)",
            failed(),
            other.fs_type
        );
    }
    let is_empty = real.read_dir().with_context(failed)?.next().is_none();
    ensure!(is_empty, "{}: it is not empty (choose another directory)", failed());
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    nix::mount::mount(Some("bpf"), &real, Some("bpf"), flags, Some("mode=0700"))
        .with_context(failed)?;
    Ok(writeln!(out, "Mounted a BPF filesystem on {}.", dir.display())?)
}
