//! Kubernetes, etcd and Helm: from `PATH`, else by micromamba, else from their official releases.

use std::{
    env::consts::ARCH,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use lb_tests::{
    image::go_arch,
    process::{feed, output},
    sandbox::tools_dir,
};

use super::{bin_dir, conda, find, link, system_packages};
use crate::cargo::run;

const KUBERNETES: &str = "1.34.3";
/// The first release with PreferSameZone and PreferSameNode on by default.
const OLDEST_KUBERNETES_MINOR: u32 = 34;
const HELM: &str = "3.19.0";
const ETCD: &str = "3.5.21";
const KUBERNETES_PROGRAMS: [&str; 6] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubectl",
    "kubelet",
];

fn has_kubernetes() -> bool {
    let minor = || {
        let version = output(Command::new(find("kube-apiserver")?).arg("--version")).ok()?;
        version.split('.').nth(1)?.parse::<u32>().ok()
    };
    KUBERNETES_PROGRAMS.iter().chain(&["etcd"]).all(|program| find(program).is_some())
        && minor().is_some_and(|minor| minor >= OLDEST_KUBERNETES_MINOR)
}

pub fn control_plane() -> Result<()> {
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
    let (bin, arch) = (bin_dir()?, go_arch(ARCH));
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
    extract(&archive, &format!("{name}/etcd"))
}

pub fn helm() -> Result<PathBuf> {
    if find("helm").is_none() && find("micromamba").is_some() {
        link(&conda("helm", &["kubernetes-helm"])?.join("bin/helm"), "helm")?;
    } else if find("helm").is_none() {
        system_packages(&[("curl", "curl")])?;
        eprintln!("Downloading the release of Helm {HELM} into {}", bin_dir()?.display());
        let platform = format!("linux-{}", go_arch(ARCH));
        let url = format!("https://get.helm.sh/helm-v{HELM}-{platform}.tar.gz");
        let archive = download(&url, curl(&format!("{url}.sha256"), &[])?.trim())?;
        extract(&archive, &format!("{platform}/helm"))?;
    }
    find("helm").context("cannot install helm")
}

/// Takes one program out of an archive, and deletes that.
fn extract(archive: &Path, member: &str) -> Result<()> {
    let mut tar = Command::new("tar");
    run(tar
        .arg("-xzf")
        .arg(archive)
        .arg("-C")
        .arg(bin_dir()?)
        .args(["--strip-components=1", member]))?;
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
