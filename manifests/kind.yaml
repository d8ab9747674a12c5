# The cluster of `cargo xtask kind`: three zones, with zonelb on three nodes and kube-proxy on two.
# For a cluster without kube-proxy, set kubeProxyMode to none and give the chart `apiServers`.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: zonelb
networking:
  kubeProxyMode: nftables
  podSubnet: 10.244.0.0/16
nodes:
  - role: control-plane
    labels: {topology.kubernetes.io/zone: a}
  - role: worker
    labels: {topology.kubernetes.io/zone: b}
  - role: worker
    labels: {topology.kubernetes.io/zone: a, zonelb: "on"}
  - role: worker
    labels: {topology.kubernetes.io/zone: b, zonelb: "on"}
  - role: worker
    labels: {topology.kubernetes.io/zone: c, zonelb: "on"}
