{{- if .Values.balance.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: zonelb-balance
  namespace: {{ .Release.Namespace }}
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
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: zonelb-balance
  {{- if eq $kind "Role" }}
  namespace: kube-system
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: zonelb-balance
subjects:
  - kind: ServiceAccount
    name: zonelb-balance
    namespace: {{ $.Release.Namespace }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zonelb-balance
  namespace: {{ .Release.Namespace }}
spec:
  replicas: 1
  # Two would overwrite each other's weights.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: zonelb-balance
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zonelb-balance
    spec:
      serviceAccountName: zonelb-balance
      enableServiceLinks: false
      {{- include "zonelb.nodeSelector" .Values.balance.nodeSelector | nindent 6 }}
      {{- with .Values.balance.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: balance
          {{- include "zonelb.image" . | nindent 10 }}
          command: [lbctl, balance, --direct, "--interval={{ .Values.balance.interval }}"]
          resources: {{- toYaml .Values.balance.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
{{- end }}
