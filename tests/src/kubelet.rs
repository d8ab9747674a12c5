//! Keeps a real kubelet and its pods off the machine.

use std::fs;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::{
    cgroups,
    sandbox::{self, mount_fresh},
};

/// The kubelet refuses to start unless it finds these under `/proc/sys`, or may change them.
pub const MACHINE_SETTINGS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// In a sandbox with [`cgroups::Hierarchies::All`], covers all that a kubelet or its pods would write to.
pub fn isolate() -> Result<()> {
    cgroups::hide_the_machines()?;
    for at in ["/var/lib", "/var/log"] {
        mount_fresh("tmpfs", at.as_ref())?;
    }
    // These are the sandbox's private copies of any mounts that the machine has there.
    while umount2("/sys/fs/bpf", MntFlags::MNT_DETACH).is_ok() {}
    // As under systemd, so that mounts pass between the node and its pods.
    for at in [sandbox::RUN, "/sys"] {
        mount(None::<&str>, at, None::<&str>, MsFlags::MS_SHARED, None::<&str>)?;
    }
    for (name, value) in MACHINE_SETTINGS {
        let file = format!("/run/{}", name.replace('/', "."));
        fs::write(&file, value)?;
        mount(
            Some(&*file),
            &*format!("/proc/sys/{name}"),
            None::<&str>,
            MsFlags::MS_BIND,
            None::<&str>,
        )
        .with_context(|| format!("cannot cover {name}"))?;
    }
    Ok(())
}
