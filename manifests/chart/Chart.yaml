apiVersion: v2
name: zonelb
description: A zone-aware kube-proxy replacement that forwards in eBPF
type: application
version: 0.2.0
appVersion: 0.2.0
