{{ include "zonelb.account" (dict "name" "zonelb" "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: zonelb
rules:
  - apiGroups: [""]
    resources: [nodes, services{{ if (include "zonelb.counting" . | fromYaml).watchPods }}, pods{{ end }}]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
# The ConfigMaps are always in kube-system, wherever the agents run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: zonelb
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [zonelb-zones, zonelb-demand, zonelb-ranges, zonelb-defaults]
    verbs: [list, watch]
