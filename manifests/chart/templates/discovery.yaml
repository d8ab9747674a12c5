{{- $values := mergeOverwrite (dict "enabled" true) (default dict .Values.discovery) }}
{{- if $values.enabled }}
{{ include "zonelb.account" (dict "name" "zonelb-discovery" "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: zonelb-discovery
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: zonelb-discovery
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [zonelb-ranges]
    verbs: [create, patch]
---
# The Deployment fills it. It is the chart's, so that it goes when nothing keeps it up any more.
apiVersion: v1
kind: ConfigMap
metadata:
  name: zonelb-ranges
  namespace: kube-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zonelb-discovery
  namespace: {{ .Release.Namespace }}
spec: {{- include "zonelb.helper" (dict "chart" . "name" "discovery" "values" $values "command" "lbctl, zone, discover, --watch") | nindent 2 }}
{{- end }}
