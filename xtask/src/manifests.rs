//! The one-file manifests, which are rendered from the Helm chart.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use lb_tests::process::output;

use crate::{cargo::ROOT, setup};

const RENDERED: [(&str, &str); 2] = [
    ("zonelb.yaml", ""),
    ("uninstall.yaml", " --set uninstall.enabled=true --show-only templates/uninstall.yaml"),
];

fn helm(line: &str) -> Result<String> {
    output(
        Command::new(setup::helm()?).args(line.split(' ')).current_dir(format!("{ROOT}/manifests")),
    )
}

fn render(more: &str) -> Result<String> {
    let text = helm(&format!("template zonelb ./chart --namespace kube-system{more}"))?;
    // Releases of Helm differ in their blank lines.
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source:"));
    let head =
        "# Rendered from the chart by `cargo xtask manifests`. docs/operations.md has the steps.";
    Ok(lines.fold(format!("{head}\n"), |text, line| text + line + "\n"))
}

pub fn write() -> Result<()> {
    for (name, more) in RENDERED {
        fs::write(format!("{ROOT}/manifests/{name}"), render(more)?)?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    let every_value = "apiServers={a:1,b:2},clusterCIDR={10.0.0.0/8},kubeProxyConfigMap=kube-proxy,\
                       nodeSelector.a=b,extraArgs={--trace},imagePullSecrets[0].name=a,uninstall.enabled=true,\
                       balance.enabled=true,metrics.port=9100";
    helm(&format!("lint --strict ./chart --set {every_value}"))?;
    for (name, more) in RENDERED {
        let held = fs::read_to_string(format!("{ROOT}/manifests/{name}"))?;
        ensure!(
            held == render(more)?,
            "manifests/{name} differs from the chart: run `cargo xtask manifests`"
        );
        ensure!(
            held.contains(lb_tests::image::ZONELB),
            "the chart's appVersion is not the workspace's"
        );
    }
    Ok(())
}
