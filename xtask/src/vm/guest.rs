//! The guest's kernel, and an initramfs with its modules, a few tools and the tests.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use lb_tests::sandbox;
use serde_json::Value;

use super::KERNELS;
use crate::{
    cargo::{TESTED, run, static_cargo},
    setup::{
        self,
        debian::{Apt, Source, sources},
    },
};

pub const PASSED: &str = "every test has passed";

const ARCH: &str = "aarch64";
const SUITE: &str = "bookworm";
/// BusyBox, and `ip` and `tc` with their libraries.
const TOOLS: &str = "busybox-static iproute2 libbpf1 libbsd0 libc6 libcap2 libelf1 libmd0 libmnl0 libxtables12 zlib1g";
/// With what they depend on. Those that a kernel has built in are not found, and not needed.
const MODULES: &str = "veth sch_ingress cls_bpf virtio virtio_ring virtio_net virtio_pci virtio_pci_legacy_dev \
    virtio_pci_modern_dev net_failover failover dimlib nfnetlink nf_conntrack nf_conntrack_netlink \
    nf_defrag_ipv4 nf_defrag_ipv6 libcrc32c crc32c_generic inet_diag udp_diag";

fn init() -> String {
    format!(
        "#!/bin/busybox sh
export PATH=/zonelb:/sbin:/bin:/applets ZONELB_FUZZ_ROUNDS=2000 RUST_BACKTRACE=0
busybox mkdir -p /applets /proc /sys /dev /run /tmp /var && /bin/busybox --install -s /applets
ln -s /applets/modprobe /sbin/ && ln -s /run /var/ && depmod
mount -t proc proc /proc && mount -t sysfs sys /sys && mount -t devtmpfs dev /dev
mount -t tmpfs run /run && mount -t bpf bpf /sys/fs/bpf && mount -t cgroup2 cgroup /sys/fs/cgroup
modprobe -qa crc32c_generic virtio_pci virtio_net
/sbin/ip link set eth0 up && /sbin/ip address add 10.0.2.15/24 dev eth0
uname -srm
# The loader parses the kernel's types for each test, needlessly and here slowly.
mount -t tmpfs none /sys/kernel/btf; packets --quiet; status=$?; umount /sys/kernel/btf
smoke --nocapture && [ $status = 0 ] && echo '{PASSED}'
poweroff -f
"
    )
}

fn top() -> Result<PathBuf> {
    Ok(sandbox::tools_dir()?.join("vm"))
}

pub fn dir(kernel: &str) -> Result<PathBuf> {
    Ok(top()?.join(format!("linux-{kernel}")))
}

/// Fetches and builds all that the machines need.
pub fn prepare() -> Result<()> {
    setup::emulator()?;
    setup::target(ARCH)?;
    fetch()?;
    let (root, programs) = (top()?.join("root"), top()?.join("root/zonelb"));
    fs::create_dir_all(&programs)?;
    for (name, file) in build()? {
        fs::copy(file, programs.join(name))?;
    }
    fs::write(root.join("init"), init())?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    KERNELS.into_iter().try_for_each(|kernel| pack(&root, &dir(kernel)?))
}

fn fetch() -> Result<()> {
    let root = top()?.join("root");
    if root.exists() {
        return Ok(());
    }
    let line = |Source { origin, url, suite }| {
        let pocket = if suite.ends_with("-security") { "-security" } else { "" };
        (origin == "Debian").then(|| format!("deb {url} {SUITE}{pocket} main"))
    };
    let mut lines: Vec<_> = sources()?.into_iter().filter_map(line).collect();
    lines.dedup();
    ensure!(!lines.is_empty(), "the kernels are Debian's, and apt knows no Debian source here");
    let apt = Apt::new("arm64", Some("arm64"), &lines)?;
    for kernel in KERNELS {
        let names = apt.run("apt-cache", &["pkgnames", &format!("linux-image-{kernel}.")])?;
        let numbers = |name: &&str| -> Vec<u32> {
            name.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect()
        };
        let newest =
            names.lines().filter(|it| it.ends_with("-cloud-arm64-unsigned")).max_by_key(numbers);
        if !dir(kernel)?.exists() {
            apt.unpack(
                &[newest.with_context(|| format!("Debian has no Linux {kernel}"))?],
                &dir(kernel)?,
            )?;
        }
    }
    apt.unpack(&TOOLS.split(' ').collect::<Vec<_>>(), &root)
}

/// The binaries and the tests, by name.
fn build() -> Result<Vec<(String, PathBuf)>> {
    let line = format!(
        "build --profile emulated {TESTED} --bins --test packets --test smoke --message-format=json-render-diagnostics"
    );
    let output = static_cargo(&line, ARCH)?.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot build for {ARCH}");
    let program = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    Ok(String::from_utf8(output.stdout)?.lines().filter_map(program).collect())
}

/// The kernel unpacks one archive after another, so the modules get their own.
fn pack(root: &Path, kernel: &Path) -> Result<()> {
    let script = r#"set -e
        cd "$2"; cp boot/vmlinuz-* vmlinuz; rm -rf chosen
        to=chosen/lib/modules/$(basename boot/vmlinuz-* | cut -d- -f2-); mkdir -p "$to"
        for name in $3; do find . -path ./chosen -prune -o -name "$name.ko*" -exec cp {} "$to" ';'; done
        find chosen -name '*.xz' -exec xz -d {} +
        for dir in "$1" chosen; do
            (cd "$dir"; find . -path ./usr/share -prune -o -print | cpio --quiet -o -H newc -R 0:0)
        done > initrd"#;
    run(Command::new("sh").args(["-c", script, "pack"]).args([root, kernel]).arg(MODULES))
}
