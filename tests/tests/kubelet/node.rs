//! A real kubelet and containerd in a node's network namespace, kept off the machine.

use std::{env::consts::ARCH, fs, path::Path, process::Command};

use anyhow::Result;
use lb_image::Image;
use lb_tests::{
    cluster::{KUBECONFIG, ZONE_LABEL},
    host::Host,
    network::pod_cidrs,
    process::{Daemon, output},
    sandbox,
};
use serde_json::json;

/// The name that the manifests know a sleeping image by. Here it is BusyBox.
pub(crate) const PAUSE: &str = "registry.k8s.io/pause:3.10";
const SOCKET: &str = "/run/containerd/containerd.sock";

pub(crate) fn start_containerd(node: &Host) -> Result<Daemon> {
    let tools = sandbox::tools_dir()?;
    let cri = r#"plugins."io.containerd.grpc.v1.cri""#;
    fs::create_dir_all("/run/cni")?;
    fs::write(
        "/run/containerd.toml",
        format!(
            "version = 2\ndisabled_plugins = ['io.containerd.internal.v1.opt']
             [{cri}]\nsandbox_image = '{PAUSE}'\nrestrict_oom_score_adj = true\ndisable_apparmor = true
             [{cri}.containerd]\nsnapshotter = 'native'
             [{cri}.cni]\nbin_dir = '{}'\nconf_dir = '/run/cni'\n",
            tools.join("cni").display()
        ),
    )?;
    let mut command = node.command("containerd");
    let mut containerd =
        Daemon::start("containerd", command.args(["--config", "/run/containerd.toml"]))?;

    let (ours, pause) = (Path::new("/run/zonelb.tar"), Path::new("/run/pause.tar"));
    lb_image::write_zonelb_index(&[(ARCH, sandbox::binaries_dir()?)], ours)?;
    let (programs, entrypoint) = (&[tools.join("bin/busybox")], &["busybox", "sleep", "3600"]);
    Image { name: PAUSE, arch: ARCH, programs, entrypoint }.write(pause)?;
    containerd.until("containerd listens", || Ok(fs::metadata(SOCKET)?))?;
    for archive in [ours, pause] {
        let import = ["--namespace=k8s.io", "images", "import", "--snapshotter=native"];
        output(Command::new("ctr").args(import).arg(archive))?;
    }
    Ok(containerd)
}

pub(crate) fn start_kubelet(node: &Host) -> Result<Daemon> {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failSwapOn": false,
        "localStorageCapacityIsolation": false, "protectKernelDefaults": true,
        "makeIPTablesUtilChains": false, "oomScoreAdj": 0, "resolvConf": "",
        "volumePluginDir": "/run/volume-plugins", "evictionHard": { "memory.available": "0%" },
        "featureGates": { "KubeletInUserNamespace": true },
    });
    fs::write("/run/kubelet.json", config.to_string())?;
    let mut command = node.command("kubelet");
    command.args(["--config=/run/kubelet.json", "--kubeconfig", KUBECONFIG]);
    command.args(["--hostname-override", &node.name, "--node-ip", &node.ips.0[0].to_string()]);
    Daemon::start("kubelet", command.arg(format!("--node-labels={ZONE_LABEL}=a")))
}

/// Routed veths, as kindnet has them, and the bandwidth plugin.
pub(crate) fn install_cni() -> Result<()> {
    let ipam = json!({
        "type": "host-local",
        "ranges": pod_cidrs(1).map(|subnet| json!([{ "subnet": subnet }])),
        "routes": [{ "dst": "0.0.0.0/0" }, { "dst": "::/0" }],
    });
    let limits = json!({ "type": "bandwidth", "capabilities": { "bandwidth": true } });
    let plugins = json!([{ "type": "ptp", "ipam": ipam }, limits]);
    let list = json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": plugins });
    // containerd notices a write, but not a file that is moved into place.
    Ok(fs::write("/run/cni/pods.conflist", list.to_string())?)
}
