{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: zonelb
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml .Values.podMonitor.labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: zonelb
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # Otherwise the agent's own namespace would replace each Service's.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: zonelb
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml .Values.prometheusRule.labels | nindent 4 }}
{{- $alerts := .Files.Get "monitoring/alerts.yaml" | fromYaml }}
{{- $rules := .Files.Get "monitoring/rules.yaml" | fromYaml }}
spec: {{- dict "groups" (concat $alerts.groups $rules.groups) | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: zonelb-dashboard
  namespace: {{ .Values.dashboard.namespace | default .Release.Namespace }}
  labels: {{- toYaml .Values.dashboard.labels | nindent 4 }}
data:
  zonelb.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
