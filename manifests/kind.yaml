# Three zones and no kube-proxy. docs/operations.md has the steps.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: zonelb
networking:
  kubeProxyMode: none
  podSubnet: 10.244.0.0/16
nodes:
  - role: control-plane
    labels: {topology.kubernetes.io/zone: a}
  - role: worker
    labels: {topology.kubernetes.io/zone: a}
  - role: worker
    labels: {topology.kubernetes.io/zone: b}
  - role: worker
    labels: {topology.kubernetes.io/zone: c}
