apiVersion: v2
name: zonelb
description: A zone-aware kube-proxy replacement that forwards in eBPF
type: application
kubeVersion: ">=1.30.0-0"
version: 0.2.0
appVersion: 0.2.0
