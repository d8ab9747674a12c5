//! Which nodes get kube-proxy and which get zonelb, by the guide's steps and the chart. The API server,
//! the DaemonSet controller and kubeadm are real. The Nodes are only objects.

use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use lb_tests::{
    api::{Api, NODES},
    control_plane::{self, ControlPlane, KUBECONFIG},
    eventually, guide,
    network::Network,
    process::{feed, output},
    sandbox,
};
use libtest_mimic::{Arguments, Trial};
use serde_json::{Value, json};

const MANIFESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../manifests");
const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets";
const COMPUTE_TYPE: &str = "eks.amazonaws.com/compute-type";

fn shell(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-o", "pipefail", "-c", script]).current_dir(MANIFESTS);
    command.env("HOME", "/run").env("KUBECONFIG", KUBECONFIG);
    command
}

fn run(script: &str) -> Result<()> {
    output(&mut shell(script)).map(drop)
}

fn add_nodes(api: &Api) -> Result<()> {
    for (name, key, value) in [
        ("fargate", COMPUTE_TYPE, "fargate"),
        ("moved", "zonelb", "on"),
        ("plain", "zonelb", "off"),
        ("virtual", "type", "virtual-kubelet"),
        ("windows", "kubernetes.io/os", "windows"),
    ] {
        let mut labels = json!({ "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64" });
        labels[key] = value.into();
        api.create(NODES, &json!({ "metadata": { "name": name, "labels": labels } }))?;
    }
    Ok(())
}

/// Waits until the controller has seen the DaemonSet as it is now, and has pods for just these nodes.
fn expect_on(api: &Api, name: &str, nodes: &[&str]) -> Result<()> {
    eventually(&format!("{name} is on {nodes:?}"), || {
        let set = api.get(&format!("{DAEMON_SETS}/{name}"))?;
        let status = &set["status"];
        ensure!(status["observedGeneration"] == set["metadata"]["generation"], "{status}");
        ensure!(status["desiredNumberScheduled"] == nodes.len(), "{status}");
        let pods = api.get("/api/v1/namespaces/kube-system/pods")?;
        let mut found: Vec<_> = (pods["items"].as_array().into_iter().flatten())
            .filter(|pod| pod["metadata"]["ownerReferences"][0]["uid"] == set["metadata"]["uid"])
            .filter_map(|pod| {
                let affinity = &pod["spec"]["affinity"]["nodeAffinity"];
                let required = &affinity["requiredDuringSchedulingIgnoredDuringExecution"];
                required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0].as_str()
            })
            .collect();
        found.sort_unstable();
        ensure!(found == nodes, "it is on {found:?}");
        Ok(())
    })
}

fn requiring(terms: &Value) -> Value {
    let required = json!({ "nodeSelectorTerms": terms });
    json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": required } })
}

/// Two alternatives, which between them take every Node, and of which one has no expressions.
fn two_terms() -> Value {
    json!([
        { "matchExpressions": [{ "key": "zonelb", "operator": "Exists" }] },
        { "matchFields": [{ "key": "metadata.name", "operator": "NotIn", "values": ["plain"] }] },
    ])
}

/// If it were deleted and made again, the controller could give the new one the old one's status.
fn replace_kube_proxy(terms: &Value) -> Result<()> {
    let labels = json!({ "k8s-app": "kube-proxy" });
    let pod = json!({
        "affinity": requiring(terms), "tolerations": [{ "operator": "Exists" }],
        "containers": [{ "name": "kube-proxy", "image": "kube-proxy" }],
    });
    let template = json!({ "metadata": { "labels": labels }, "spec": pod });
    let spec = json!({ "selector": { "matchLabels": labels }, "template": template });
    let set = json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": { "name": "kube-proxy" }, "spec": spec });
    feed(&mut shell("kubectl -n kube-system replace -f -"), &set.to_string()).map(drop)
}

fn kubeadm_puts_kube_proxy_back(api: &Api) -> Result<()> {
    let add_on = "kubeadm init phase addon kube-proxy --kubeconfig $KUBECONFIG \
                  --kubernetes-version $(kubeadm version -o short) --apiserver-advertise-address 192.0.2.1";
    // The second round is what follows an upgrade of the cluster.
    for _ in 0..2 {
        run(add_on)?;
        expect_on(api, "kube-proxy", &["fargate", "moved", "plain", "virtual"])?;
        run(&guide::take_kube_proxy_off()?)?;
        expect_on(api, "kube-proxy", &["fargate", "plain", "virtual"])?;
    }
    Ok(())
}

fn kube_proxy_keeps_its_own_affinity(api: &Api) -> Result<()> {
    // EKS keeps it off Windows and Fargate by affinity alone.
    let eks = json!([{ "matchExpressions": [
        { "key": "kubernetes.io/os", "operator": "In", "values": ["linux"] },
        { "key": "kubernetes.io/arch", "operator": "In", "values": ["amd64", "arm64"] },
        { "key": COMPUTE_TYPE, "operator": "NotIn", "values": ["fargate"] },
    ] }]);
    let every_node = ["fargate", "moved", "plain", "virtual", "windows"];
    for (terms, before) in [(eks, &["moved", "plain", "virtual"][..]), (two_terms(), &every_node)] {
        replace_kube_proxy(&terms)?;
        expect_on(api, "kube-proxy", before)?;
        run(&guide::take_kube_proxy_off()?)?;
        let after: Vec<_> = before.iter().copied().filter(|it| *it != "moved").collect();
        expect_on(api, "kube-proxy", &after)?;
        run("kubectl -n kube-system rollout undo daemonset/kube-proxy")?;
        expect_on(api, "kube-proxy", before)?;
    }
    Ok(())
}

fn our_pods_go_to_linux_machines_only(api: &Api) -> Result<()> {
    run("kubectl apply -f zonelb.yaml -f uninstall.yaml")?;
    expect_on(api, "zonelb", &["moved", "plain"])?;
    expect_on(api, "zonelb-uninstall", &["moved", "plain"])?;

    let install = "helm template zonelb chart -n kube-system -f - | kubectl apply -f -";
    let with_an_empty_term = json!([{}, two_terms()[1]]);
    for (values, nodes) in [
        (json!({ "nodeSelector": { "zonelb": "on" } }), &["moved"][..]),
        (json!({ "affinity": requiring(&two_terms()) }), &["moved", "plain"]),
        (json!({ "affinity": requiring(&with_an_empty_term) }), &["moved"]),
    ] {
        feed(&mut shell(install), &values.to_string())?;
        expect_on(api, "zonelb", nodes)?;
    }
    Ok(())
}

fn each_proxy_gets_its_own_nodes() -> Result<()> {
    let (_switch, api) = (Network::switch()?, Api::default());
    let mut plane =
        ControlPlane::start_with("--disable-admission-plugins ServiceAccount --allow-privileged")?;
    plane.wait(&api)?;
    add_nodes(&api)?;
    let _controller = control_plane::start(&format!(
        "kube-controller-manager --kubeconfig {KUBECONFIG} --controllers daemonset
         --leader-elect=false --secure-port 0"
    ))?;
    our_pods_go_to_linux_machines_only(&api)?;
    kubeadm_puts_kube_proxy_back(&api)?;
    kube_proxy_keeps_its_own_affinity(&api)
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let trial = Trial::test("platforms::each_proxy_gets_its_own_nodes", || {
        Ok(each_proxy_gets_its_own_nodes().map_err(|error| format!("{error:#}"))?)
    });
    if sandbox::job()?.is_some() || arguments.list || arguments.is_filtered_out(&trial) {
        return Ok(libtest_mimic::run(&arguments, vec![trial]).exit_code());
    }
    ensure!(sandbox::run("platforms")?.success(), "the platforms test failed");
    Ok(ExitCode::SUCCESS)
}
