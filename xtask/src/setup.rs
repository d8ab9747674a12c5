//! Installs what is missing, and says so first. Only the system's package manager is run as root.

use std::{
    env::consts::ARCH,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use lb_tests::{
    process::{feed, output},
    sandbox::{search_path, tools_dir},
};
use nix::unistd::Uid;

use crate::cargo::{cargo, run};

const BPF_LINKER: &str = "0.10.4";
const KUBERNETES: &str = "1.34.3";
/// The first release with PreferSameZone and PreferSameNode on by default.
const OLDEST_KUBERNETES_MINOR: u32 = 34;
const ETCD: &str = "3.5.21";
const KUBERNETES_PROGRAMS: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-proxy", "kubectl"];

/// Programs, and the Debian packages that have them.
const SYSTEM: [(&str, &str); 8] = [
    ("ip", "iproute2"),
    ("tc", "iproute2"),
    ("unshare", "util-linux"),
    ("setpriv", "util-linux"),
    ("openssl", "openssl"),
    ("nft", "nftables"),
    ("ethtool", "ethtool"),
    ("conntrack", "conntrack"),
];

fn find(program: &str) -> Option<PathBuf> {
    which::which_in(program, search_path().ok(), "/").ok()
}

fn bin_dir() -> Result<PathBuf> {
    let dir = tools_dir()?.join("bin");
    fs::create_dir_all(&dir)?;
    Ok(dir)
}

fn link(target: &Path, name: &str) -> Result<()> {
    let link = bin_dir()?.join(name);
    if link.is_symlink() {
        fs::remove_file(&link)?;
    }
    symlink(target, &link).with_context(|| format!("cannot create {}", link.display()))
}

pub fn everything() -> Result<()> {
    system_packages(&SYSTEM)?;
    compilers()?;
    kubernetes()
}

fn system_packages(needed: &[(&str, &str)]) -> Result<()> {
    let mut missing: Vec<_> =
        needed.iter().filter(|(it, _)| find(it).is_none()).map(|(_, package)| *package).collect();
    missing.dedup();
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    ensure!(
        find("apt-get").is_some(),
        "there is no apt-get: install these with your package manager: {list}"
    );
    eprintln!("Installing with apt-get, as root: {list}");
    let apt = |arguments: &str| {
        let sudo = if Uid::effective().is_root() { "" } else { "sudo " };
        let line = format!("{sudo}env DEBIAN_FRONTEND=noninteractive apt-get -qq {arguments}");
        let words: Vec<_> = line.split(' ').collect();
        run(Command::new(words[0]).args(&words[1..]))
    };
    // One unreachable source fails the update, and may have nothing to do with these packages.
    let updated = apt("update");
    apt(&format!("install -y --no-install-recommends {list}"))
        .map_err(|error| updated.err().unwrap_or(error))
}

fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = tools_dir()?.join(name);
    eprintln!("Installing with micromamba, into {}: {}", prefix.display(), packages.join(" "));
    let arguments = ["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"];
    run(Command::new("micromamba").args(arguments).arg(&prefix).args(packages))?;
    Ok(prefix)
}

/// What building the eBPF programs takes.
pub fn compilers() -> Result<()> {
    let sysroot = PathBuf::from(output(Command::new("rustc").args(["--print", "sysroot"]))?.trim());
    let source = sysroot.join("lib/rustlib/src");
    if !source.join("rust/library").exists() {
        eprintln!("Installing with rustup: rust-src");
        if let Err(error) = run(Command::new("rustup").args(["component", "add", "rust-src"])) {
            find("micromamba").ok_or(error).context("cannot install rust-src")?;
            let version = output(Command::new("rustc").arg("--version"))?;
            let version = version.split(' ').nth(1).context("rustc has no version")?;
            let prefix = conda("rust-src", &[&format!("rust-src={version}")])?;
            run(Command::new("cp").arg("-rT").arg(prefix.join("lib/rustlib/src")).arg(source))?;
        }
    }
    if which::which("bpf-linker").is_err() {
        eprintln!("Installing with cargo, which takes a few minutes: bpf-linker {BPF_LINKER}");
        run(&mut cargo(&format!("install bpf-linker --locked --version {BPF_LINKER}")))?;
    }
    Ok(())
}

fn has_kubernetes() -> bool {
    let minor = || {
        let version = output(Command::new(find("kube-apiserver")?).arg("--version")).ok()?;
        version.split('.').nth(1)?.parse::<u32>().ok()
    };
    KUBERNETES_PROGRAMS.iter().chain(&["etcd"]).all(|program| find(program).is_some())
        && minor().is_some_and(|minor| minor >= OLDEST_KUBERNETES_MINOR)
}

fn kubernetes() -> Result<()> {
    if has_kubernetes() {
        return Ok(());
    }
    if find("micromamba").is_none() {
        return download_kubernetes();
    }
    let [server, node, client] =
        ["server", "node", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
    let bin = conda("kubernetes", &[&server, &node, &client, "etcd"])?.join("bin");
    KUBERNETES_PROGRAMS
        .iter()
        .chain(&["etcd"])
        .try_for_each(|program| link(&bin.join(program), program))
}

fn download_kubernetes() -> Result<()> {
    system_packages(&[("curl", "curl")])?;
    let (bin, arch) = (bin_dir()?, if ARCH == "aarch64" { "arm64" } else { "amd64" });
    eprintln!(
        "Downloading the releases of Kubernetes {KUBERNETES} and etcd {ETCD} into {}",
        bin.display()
    );
    for program in KUBERNETES_PROGRAMS {
        let url = format!("https://dl.k8s.io/release/v{KUBERNETES}/bin/linux/{arch}/{program}");
        let file = download(&url, curl(&format!("{url}.sha256"), &[])?.trim())?;
        fs::set_permissions(&file, fs::Permissions::from_mode(0o755))?;
        fs::rename(file, bin.join(program))?;
    }
    let release = format!("https://github.com/etcd-io/etcd/releases/download/v{ETCD}");
    let name = format!("etcd-v{ETCD}-linux-{arch}");
    let sums = curl(&format!("{release}/SHA256SUMS"), &[])?;
    let sum = sums.lines().find_map(|line| line.strip_suffix(&format!("{name}.tar.gz")));
    let archive = download(
        &format!("{release}/{name}.tar.gz"),
        sum.context("etcd lists no checksum")?.trim(),
    )?;
    run(Command::new("tar")
        .arg("-xzf")
        .arg(&archive)
        .arg("-C")
        .arg(bin)
        .args(["--strip-components=1", &format!("{name}/etcd")]))?;
    Ok(fs::remove_file(archive)?)
}

fn curl(url: &str, more: &[&str]) -> Result<String> {
    output(
        Command::new("curl")
            .args(["--fail", "--silent", "--show-error", "--location", "--retry", "3", url])
            .args(more),
    )
}

/// Fetches a file to a place that is not on the search path, and checks it.
fn download(url: &str, sha256: &str) -> Result<PathBuf> {
    let file = tools_dir()?.join("download");
    curl(url, &["--output", &file.to_string_lossy()])?;
    feed(Command::new("sha256sum").arg("--check"), &format!("{sha256}  {}\n", file.display()))
        .with_context(|| format!("{url} does not match its published checksum"))?;
    Ok(file)
}

/// What only the benchmarks need.
pub fn benchmarks() -> Result<()> {
    system_packages(&[("iptables-legacy", "iptables")])?;
    // With thousands of Services, kube-proxy's iptables mode is fastest on the legacy tools.
    let legacy = find("xtables-legacy-multi").context("the legacy iptables tools are missing")?;
    for name in ["iptables", "ip6tables"] {
        ["", "-save", "-restore"]
            .iter()
            .try_for_each(|suffix| link(&legacy, &format!("{name}{suffix}")))?;
    }
    if find("netperf").is_none() || find("netserver").is_none() {
        netperf().context("cannot fetch netperf: install it with your package manager")?;
    }
    Ok(())
}

/// Unpacks the package without installing it, which would start a server on this machine. It is
/// not in Debian's or Ubuntu's main component, so it is fetched with package lists of its own.
fn netperf() -> Result<()> {
    let dir = tools_dir()?.join("netperf");
    eprintln!("Unpacking the distribution's netperf package into {}", dir.display());
    fs::create_dir_all(dir.join("lists/partial"))?;
    let format = "$(ORIGIN) $(REPO_URI) $(RELEASE)";
    let known = output(Command::new("apt-get").args([
        "indextargets",
        "--format",
        format,
        "Component: main",
    ]))?;
    let source = known
        .lines()
        .filter(|line| !line.contains("security") && !line.contains("-updates"))
        .find_map(|line| {
            let debian =
                line.strip_prefix("Debian ").map(|source| format!("deb {source} non-free\n"));
            debian.or_else(|| {
                line.strip_prefix("Ubuntu ")
                    .map(|source| format!("deb {source} universe multiverse\n"))
            })
        });
    fs::write(dir.join("sources.list"), source.context("apt knows no Debian or Ubuntu source")?)?;
    let apt = |arguments: &[&str]| {
        let mut command = Command::new("apt-get");
        for (option, value) in [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("Cache", ""),
        ] {
            command.arg(format!("-oDir::{option}={}", dir.join(value).display()));
        }
        output(command.args(arguments).current_dir(&dir))
    };
    apt(&["update"])?;
    apt(&["download", "netperf"])?;
    let package = dir
        .read_dir()?
        .flatten()
        .map(|it| it.path())
        .find(|it| it.extension().is_some_and(|it| it == "deb"));
    run(Command::new("dpkg-deb")
        .arg("--extract")
        .arg(package.context("apt fetched no package")?)
        .arg(&dir))?;
    ["netperf", "netserver"]
        .iter()
        .try_for_each(|program| link(&dir.join("usr/bin").join(program), program))
}
