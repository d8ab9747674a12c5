{{- with .Values.defaults }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: zonelb-defaults
  namespace: kube-system
data:
  {{- range $key, $value := . }}
  {{ quote $key }}: {{ toString $value | quote }}
  {{- end }}
{{- end }}
