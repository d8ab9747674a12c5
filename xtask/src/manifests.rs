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
    let text = helm(&format!(
        "template zonelb ./chart --namespace kube-system --kube-version 1.34.0{more}"
    ))?;
    // Releases of Helm differ in their blank lines.
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source:"));
    let head =
        "# Rendered from the chart by `cargo xtask manifests`. docs/operations.md has the steps.";
    Ok(lines.fold(format!("{head}\n"), |text, line| text + line + "\n"))
}

pub(crate) fn write() -> Result<()> {
    for (name, more) in RENDERED {
        fs::write(format!("{ROOT}/manifests/{name}"), render(more)?)?;
    }
    Ok(())
}

/// Each value, and a line that it must bring about.
const VALUES: [(&str, &str); 30] = [
    ("apiServers={a:1,b:2}", "--api-server=a:1,b:2"),
    ("clusterCIDR={10.0.0.0/8}", "--cluster-cidr=10.0.0.0/8"),
    ("kubeProxyConfigMap=kube-proxy,metrics.open=true", "--metrics-override=0.0.0.0:10249"),
    ("observe=true,podMonitor.enabled=true", "--metrics-override=0.0.0.0:10349"),
    ("observe=true", "optional: true"),
    ("metrics.port=9100", "{name: metrics, containerPort: 9100}"),
    ("podMonitor.enabled=true", "{name: metrics, containerPort: 10249}"),
    ("kubeProxyConfigMap=kube-proxy", "{name: metrics, containerPort: 10249}"),
    ("extraArgs={--metrics-override=0.0.0.0}", "{name: metrics, containerPort: 10249}"),
    ("probePort=9200", "--readyz-bind-address=127.0.0.1:9200"),
    ("prometheusRule.enabled=true", "alert: ZonelbAgentDown"),
    ("dashboard.enabled=true", "zonelb_workload_bytes_total"),
    ("balance.enabled=true", "lbctl, balance"),
    ("prometheusRule.enabled=true", "record: workload:zonelb_bytes:increase5m"),
    ("counting.watchPods=false", "resources: [nodes, services]"),
    ("counting.watchPods=false", "--watch-pods=false"),
    ("counting.podLabels={team,app}", "--pod-labels=team,app"),
    ("counting.opencostMetrics=true", "--opencost-metrics"),
    ("defaults.max-overload=1.25", r#""max-overload": "1.25""#),
    ("nodeSelector.pool=a", "pool: \"a\""),
    ("affinity.nodeAffinity.any=thing", "any: thing"),
    ("tolerations[0].key=spot", "key: spot"),
    ("priorityClassName=high", "priorityClassName: \"high\""),
    ("podLabels.team=net", "team: net"),
    ("podAnnotations.owner=net", "owner: net"),
    ("extraArgs={--trace}", "--trace"),
    ("extraEnv[0].name=RUST_LOG,extraEnv[0].value=debug", "name: RUST_LOG"),
    ("imagePullSecrets[0].name=pull", "name: pull"),
    ("minReadySeconds=30", "minReadySeconds: 30"),
    ("mountBpffs=true", "Bidirectional"),
];

fn check_values() -> Result<()> {
    let plain = render("")?;
    let digest = format!("sha256:{}", "0".repeat(64));
    let pinned = (&*format!("image.digest={digest}"), &*format!("zonelb@{digest}"));
    for (values, line) in VALUES.into_iter().chain([pinned]) {
        let text = render(&format!(" --set {values}"))?;
        ensure!(text.contains(line) && !plain.contains(line), "{values} does not give {line}");
    }
    for wrong in ["toleration=a", "image.digets=a", "image.digest=latest", "observe=yes"] {
        ensure!(render(&format!(" --set {wrong}")).is_err(), "the chart takes {wrong}");
    }
    ensure!(
        !render(" --set discovery.enabled=false")?.contains("zonelb-discovery"),
        "discovery cannot be turned off"
    );
    // `helm upgrade --reuse-values` from release 0.2.0 has neither.
    let reused = render(" --set counting=null,discovery=null")?;
    ensure!(
        reused.contains("zonelb-discovery") && !reused.contains("--watch-pods"),
        "an upgrade loses a default"
    );
    let all = VALUES.map(|it| it.0).join(",");
    helm(&format!("lint --strict ./chart --set {all},uninstall.enabled=true")).map(drop)
}

/// The pods share the node's ports with other software.
fn check_ports() -> Result<()> {
    const AZURE_HEALTH_PROBE_PROXY: &str = "10356";
    for values in ["observe=false", "observe=true", "extraArgs={--trace}"] {
        let text = render(&format!(" --set {values}"))?;
        ensure!(!text.contains(AZURE_HEALTH_PROBE_PROXY), "{values} takes a port of Azure's");
        ensure!(!text.contains("containerPort"), "{values} reserves a port on the host");
    }
    // `helm upgrade --reuse-values` brings the default of release 0.2.0 along.
    let reused = render(" --set probePort=10356")?;
    ensure!(
        reused == render("")?.replace("10346", "10356"),
        "probePort does not move the agent's listener and both of its probes"
    );
    Ok(())
}

pub(crate) fn check() -> Result<()> {
    check_values()?;
    check_ports()?;
    for (name, more) in RENDERED {
        let held = fs::read_to_string(format!("{ROOT}/manifests/{name}"))?;
        ensure!(
            held == render(more)?,
            "manifests/{name} differs from the chart: run `cargo xtask manifests`"
        );
        ensure!(held.contains(lb_image::ZONELB), "the chart's appVersion is not the workspace's");
    }
    Ok(())
}
