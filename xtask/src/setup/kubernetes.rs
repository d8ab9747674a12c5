//! Kubernetes, etcd, Helm and kind: from `PATH`, else by micromamba, else from their official releases.

use std::{
    env::consts::ARCH,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use lb_image::go_arch;
use lb_tests::process::output;

use super::{
    bin_dir, conda,
    download::{curl, download, extract, from_release},
    find, link, system_packages,
};

const KUBERNETES: &str = "1.34.3";
/// The first release with PreferSameZone and PreferSameNode on by default.
const OLDEST_KUBERNETES_MINOR: u32 = 34;
const HELM: &str = "3.19.0";
const ETCD: &str = "3.5.21";
const KIND: &str = "0.31.0";
const KUBERNETES_PROGRAMS: [&str; 7] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubeadm",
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

pub(super) fn control_plane() -> Result<()> {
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

fn install(file: &Path, program: &str) -> Result<()> {
    fs::set_permissions(file, fs::Permissions::from_mode(0o755))?;
    Ok(fs::rename(file, bin_dir()?.join(program))?)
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
        install(&download(&url, curl(&format!("{url}.sha256"), &[])?.trim())?, program)?;
    }
    let release = format!("https://github.com/etcd-io/etcd/releases/download/v{ETCD}");
    let name = format!("etcd-v{ETCD}-linux-{arch}");
    let archive = from_release(&release, &format!("{name}.tar.gz"), "SHA256SUMS")?;
    extract(&archive, &format!("{name}/etcd"))
}

pub(crate) fn helm() -> Result<PathBuf> {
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

pub(crate) fn kind() -> Result<()> {
    if find("kind").is_some() {
        return Ok(());
    }
    if find("micromamba").is_some() {
        let prefix = conda("kind", &[&format!("kubernetes-kind={KIND}")])?;
        return link(&prefix.join("bin/kind"), "kind");
    }
    system_packages(&[("curl", "curl")])?;
    eprintln!("Downloading the release of kind {KIND} into {}", bin_dir()?.display());
    let release = format!("https://github.com/kubernetes-sigs/kind/releases/download/v{KIND}");
    let name = format!("kind-linux-{}", go_arch(ARCH));
    install(&from_release(&release, &name, &format!("{name}.sha256sum"))?, "kind")
}
