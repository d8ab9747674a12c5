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
