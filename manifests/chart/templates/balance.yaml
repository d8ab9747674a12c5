{{- if .Values.balance.enabled }}
{{ include "zonelb.account" (dict "name" "zonelb-balance" "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: zonelb-balance
rules:
  - apiGroups: [""]
    resources: [services{{ if ne .Release.Namespace "kube-system" }}, pods{{ end }}]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: zonelb-balance
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [zonelb-demand]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [zonelb-defaults]
    verbs: [get]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zonelb-balance
  namespace: {{ .Release.Namespace }}
{{- $command := printf "lbctl, balance, --direct, %q" (print "--interval=" .Values.balance.interval) }}
spec: {{- include "zonelb.helper" (dict "chart" . "name" "balance" "values" .Values.balance "command" $command) | nindent 2 }}
{{- end }}
