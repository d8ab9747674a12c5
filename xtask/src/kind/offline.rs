//! What kind needs in the sandbox, which reaches no registry: a container engine, a node image and
//! a pod network.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::{Context, Result};
use lb_tests::{
    kubelet,
    process::{feed, output},
    sandbox::{mount_fresh, tools_dir},
};
use nix::mount::{MsFlags, mount};
use serde_json::json;

use super::{
    cluster::Cluster,
    images::{self, put},
};

const NODE_IMAGE: &str = "localhost/zonelb-node:kind";
const NODE_PROGRAMS: &str =
    "busybox containerd containerd-shim-runc-v2 ctr kubeadm kubectl kubelet mount nft runc umount";
const POD_SUBNET: &str = "10.244.0.0/16";

/// Lays the unpacked Podman over `/usr` and `/etc`, for this sandbox alone.
pub(super) fn start_podman(dir: &Path) -> Result<()> {
    kubelet::isolate()?;
    // Podman keeps its locks there.
    mount_fresh("tmpfs", "/dev/shm".as_ref())?;
    let own = dir.join("overlay");
    put(&own, "etc/containers/containers.conf", include_str!("containers.conf"))?;
    // kind mounts this in every node. A kernel without modules does not have it.
    fs::create_dir_all(own.join("usr/lib/modules"))?;
    for top in ["usr", "etc"] {
        let layers = [&own, &tools_dir()?.join("podman"), Path::new("/")].map(|it| it.join(top));
        let option = format!("lowerdir={}", std::env::join_paths(layers)?.display());
        mount(
            Some("overlay"),
            &*format!("/{top}"),
            Some("overlay"),
            MsFlags::MS_RDONLY,
            Some(&*option),
        )
        .with_context(|| format!("cannot lay Podman over /{top}"))?;
    }
    Ok(())
}

/// Writes the images that kubeadm would pull. Returns the name of the one that pods idle in.
fn add_kubernetes_images(root: &Path, version: &str) -> Result<String> {
    let list = ["config", "images", "list", "--kubernetes-version", version];
    let mut pause = None;
    for name in output(Command::new("kubeadm").args(list))?.lines() {
        let short = name.rsplit('/').next().and_then(|it| it.split(':').next()).unwrap_or(name);
        let (nodes, programs, entrypoint): (_, &[_], &[_]) = match short {
            "coredns" => continue,
            "pause" => {
                pause = Some(name.into());
                ("all", &["busybox"], &["busybox", "sleep", "2147483647"])
            }
            "kube-proxy" => ("all", &[short, "nft"], &[]),
            _ => ("control-plane", &[short], &[]),
        };
        let archive = root.join(format!("kind/images/{nodes}/{short}.tar"));
        images::write((name, &archive), programs, entrypoint, |_| Ok(()))?;
    }
    pause.context("kubeadm lists no pause image")
}

fn fill_node(root: &Path) -> Result<()> {
    let version = output(Command::new("kubeadm").args(["version", "-o", "short"]))?;
    let pause = add_kubernetes_images(root, version.trim())?;
    let config = include_str!("containerd.toml").replace("PAUSE", &pause);
    put(root, "etc/containerd/config.toml", config)?;
    put(root, "etc/passwd", "root:x:0:0::/:/bin/sh\n")?;
    put(root, "kind/version", version.trim())?;
    put(root, "kind/node.sh", include_str!("node.sh"))?;
    // kind applies this in place of a CNI's manifest. `connect_pods` does that work.
    let nothing =
        json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "no-cni" } });
    put(root, "kind/manifests/default-cni.yaml", nothing.to_string())?;
    for (name, value) in kubelet::MACHINE_SETTINGS {
        put(root, &format!("kind/settings/{name}"), value)?;
    }
    fs::create_dir_all(root.join("opt/cni/bin"))?;
    for plugin in ["host-local", "loopback", "ptp"] {
        let program = tools_dir()?.join("cni").join(plugin);
        fs::copy(&program, root.join("opt/cni/bin").join(plugin))?;
        images::add_libraries(root, &program)?;
    }
    let applets = output(Command::new("busybox").arg("--list"))?;
    for applet in applets.lines().filter(|it| !NODE_PROGRAMS.split(' ').any(|own| own == *it)) {
        symlink("busybox", root.join("usr/local/bin").join(applet))?;
    }
    Ok(())
}

/// Returns its name. It has no systemd: `node.sh` starts containerd and the kubelet.
pub(super) fn load_node_image(dir: &Path) -> Result<&'static str> {
    let (archive, programs) = (dir.join("node.tar"), NODE_PROGRAMS.split(' ').collect::<Vec<_>>());
    images::write((NODE_IMAGE, &archive), &programs, &["sh", "/kind/node.sh"], fill_node)?;
    output(Command::new("podman").args(["load", "--input"]).arg(&archive))?;
    fs::remove_file(archive)?;
    Ok(NODE_IMAGE)
}

/// Does what kindnet does: routed veths, a route to each other node's pods, and masquerading.
pub(super) fn connect_pods(cluster: &Cluster) -> Result<()> {
    cluster.kubectl("-n kube-system delete deployment coredns")?;
    cluster.kubectl("wait --for=jsonpath={.spec.podCIDR} nodes --all --timeout=2m")?;
    let columns =
        "{range.items[*]}{.metadata.name},{.spec.podCIDR},{.status.addresses[0].address};{end}";
    let listed = cluster.kubectl(&format!("get nodes -o jsonpath={columns}"))?;
    let nodes: Vec<[&str; 3]> = listed
        .split(';')
        .filter_map(|it| it.split(',').collect::<Vec<_>>().try_into().ok())
        .collect();
    for [name, subnet, _] in &nodes {
        let ipam =
            json!({ "type": "host-local", "subnet": subnet, "routes": [{ "dst": "0.0.0.0/0" }] });
        let list = json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": [{ "type": "ptp", "ipam": ipam }] });
        let others = nodes.iter().filter(|[other, ..]| other != name);
        let mut script: Vec<_> =
            others.map(|[_, pods, ip]| format!("ip route add {pods} via {ip}")).collect();
        script.push(format!(
            "nft 'add table ip pods; add chain ip pods out {{ type nat hook postrouting priority srcnat; }}; \
             add rule ip pods out ip saddr {subnet} ip daddr != {POD_SUBNET} masquerade'"
        ));
        script.push(format!("echo '{list}' > /etc/cni/net.d/pods.conflist"));
        feed(Command::new("podman").args(["exec", "-i", name, "sh", "-e"]), &script.join("\n"))?;
    }
    Ok(())
}
