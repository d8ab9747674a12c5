//! Checks what the agent needs of its host, so that each lack gets one message with its remedy.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use aya::util::KernelVersion;
use nix::sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, statfs};
use procfs::process::Process;

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;

/// Checks the process's capabilities and the kernel's version.
pub fn check_kernel() -> Result<()> {
    let held = Process::myself().and_then(|me| me.status()).context("cannot read /proc")?.capeff;
    // CAP_SYS_ADMIN includes CAP_BPF and CAP_PERFMON, and is needed to see others' programs.
    let missing: Vec<_> = [(CAP_NET_ADMIN, "CAP_NET_ADMIN"), (CAP_SYS_ADMIN, "CAP_SYS_ADMIN")]
        .into_iter()
        .filter_map(|(bit, name)| (held & 1 << bit == 0).then_some(name))
        .collect();
    ensure!(
        missing.is_empty(),
        "cannot load eBPF programs: missing {} (run as root, or add the capabilities to the container)",
        missing.join(" and ")
    );
    let version = KernelVersion::current().context("cannot tell the kernel's version")?;
    ensure!(
        version >= KernelVersion::new(6, 6, 0),
        "cannot attach to devices: Linux {version} has no TCX (use Linux 6.6 or later)"
    );
    Ok(())
}

/// Creates the pin directory, and holds it against other agents for as long as the file is open.
pub fn claim_pin_dir(dir: &Path) -> Result<File> {
    let failed = || format!("cannot pin maps in {}", dir.display());
    let absolute = std::path::absolute(dir).with_context(failed)?;
    let nearest = absolute.ancestors().find_map(|path| statfs(path).ok());
    ensure!(
        nearest.is_some_and(|fs| fs.filesystem_type() == BPF_FS_MAGIC),
        "{}: not a BPF filesystem (mount one with `mount -t bpf bpf /sys/fs/bpf`)",
        failed()
    );
    fs::create_dir_all(dir).with_context(failed)?;
    let file = File::open(dir).with_context(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "{}: another lb-agent is using it (stop that one, or pass another --pin-dir)",
                failed()
            )
        }
        Err(TryLockError::Error(error)) => Err(error).with_context(failed),
    }
}

/// Opens the cgroup for the socket hooks: the one given, or else the root of the cgroup v2 mount.
pub fn cgroup_root(given: Option<&Path>) -> Result<File> {
    const REMEDY: &str = "mount one with `mount -t cgroup2 none DIR`, and pass --cgroup-root DIR";
    let dir = if let Some(dir) = given {
        dir.to_owned()
    } else {
        let mounts =
            Process::myself().and_then(|me| me.mountinfo()).context("cannot read /proc")?;
        let mount = mounts.into_iter().find(|mount| mount.fs_type == "cgroup2");
        let missing = || format!("cannot attach the socket hooks: no cgroup v2 mount ({REMEDY})");
        mount.with_context(missing)?.mount_point
    };
    let failed = || format!("cannot attach the socket hooks to {}", dir.display());
    ensure!(
        statfs(&dir).is_ok_and(|fs| fs.filesystem_type() == CGROUP2_SUPER_MAGIC),
        "{}: not a directory of a cgroup v2 filesystem ({REMEDY})",
        failed()
    );
    File::open(&dir).with_context(failed)
}
