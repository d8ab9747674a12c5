{{- define "zonelb.pod" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
tolerations: {{- toYaml .Values.tolerations | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "zonelb.image" -}}
{{- with .Values.image -}}
image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
{{- end }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "zonelb.metricsPort" -}}
{{ .Values.metrics.port | default (ternary 10349 10249 .Values.observe) }}
{{- end }}

{{- define "zonelb.container" -}}
{{ include "zonelb.image" . }}
securityContext:
  runAsUser: 0
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: [NET_ADMIN, NET_RAW, SYS_ADMIN]
  seccompProfile:
    type: RuntimeDefault
  # The default profiles forbid writing under /sys/fs/bpf.
  appArmorProfile:
    type: Unconfined
  seLinuxOptions:
    type: spc_t
{{- end }}

{{- define "zonelb.nodeSelector" -}}
nodeSelector:
  kubernetes.io/os: linux
  {{- range $key, $value := omit . "kubernetes.io/os" }}
  {{ $key }}: {{ $value | quote }}
  {{- end }}
{{- end }}

{{- /*
An affinity, narrowed to nodes that are real machines. The others run no DaemonSet's pod, so a rollout would
wait for them for ever. Terms are alternatives, so each is narrowed, except an empty one, which matches no node.
*/}}
{{- define "zonelb.affinity" -}}
{{- $machines := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet")) }}
{{- $affinity := deepCopy (default dict .) }}
{{- $nodes := default dict $affinity.nodeAffinity }}
{{- $terms := (default dict $nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms }}
{{- range $terms }}
  {{- if or .matchExpressions .matchFields }}
    {{- $_ := set . "matchExpressions" (concat (default list .matchExpressions) $machines) }}
  {{- end }}
{{- end }}
{{- $terms = default (list (dict "matchExpressions" $machines)) $terms }}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
affinity: {{- set $affinity "nodeAffinity" $nodes | toYaml | nindent 2 }}
{{- end }}

{{- define "zonelb.netnsMount" -}}
{{- if .Values.hostPaths.netns -}}
- {name: netns, mountPath: /run/netns, readOnly: true, mountPropagation: HostToContainer}
{{- end }}
{{- end }}

{{- define "zonelb.netnsVolume" -}}
{{- with .Values.hostPaths.netns -}}
- {name: netns, hostPath: {path: {{ . }}, type: DirectoryOrCreate}}
{{- end }}
{{- end }}

{{- /* `helm upgrade --reuse-values` brings no default for a value that the last chart did not have. */}}
{{- define "zonelb.counting" -}}
{{ mergeOverwrite (dict "watchPods" true) (default dict .Values.counting) | toYaml }}
{{- end }}

{{- /* The pod of a Deployment that runs lbctl. It takes the chart, the Deployment's name and values, and the command. */}}
{{- define "zonelb.helper" -}}
{{- $chart := .chart -}}
replicas: 1
# Two would overwrite each other's ConfigMap.
strategy:
  type: Recreate
selector:
  matchLabels:
    app.kubernetes.io/name: zonelb-{{ .name }}
template:
  metadata:
    labels:
      app.kubernetes.io/name: zonelb-{{ .name }}
  spec:
    serviceAccountName: zonelb-{{ .name }}
    enableServiceLinks: false
    {{- include "zonelb.nodeSelector" (default dict .values.nodeSelector) | nindent 4 }}
    {{- with .values.tolerations }}
    tolerations: {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with $chart.Values.imagePullSecrets }}
    imagePullSecrets: {{- toYaml . | nindent 6 }}
    {{- end }}
    containers:
      - name: {{ .name }}
        {{- include "zonelb.image" $chart | nindent 8 }}
        command: [{{ .command }}]
        {{- with .values.resources }}
        resources: {{- toYaml . | nindent 10 }}
        {{- end }}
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

{{- /* A ServiceAccount, bound to the ClusterRole and the Role of its name. */}}
{{- define "zonelb.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ .namespace }}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $.name }}
  {{- if eq $kind "Role" }}
  namespace: kube-system
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $.name }}
subjects:
  - kind: ServiceAccount
    name: {{ $.name }}
    namespace: {{ $.namespace }}
{{- end }}
{{- end }}
