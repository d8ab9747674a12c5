{{- if .Values.uninstall.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: zonelb-uninstall
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: zonelb-uninstall
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zonelb-uninstall
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      {{- include "zonelb.pod" . | nindent 6 }}
      {{- include "zonelb.nodeSelector" .Values.uninstall.nodeSelector | nindent 6 }}
      # It refuses, and is tried again, for as long as an agent runs on its node{{ if .Values.uninstall.requireProxy }} or no kube-proxy does{{ end }}.
      initContainers:
        - name: uninstall
          {{- include "zonelb.container" . | nindent 10 }}
          command: [lbctl, uninstall, "--drain={{ .Values.uninstall.drain }}"{{ if .Values.uninstall.requireProxy }}, --require-proxy{{ end }}]
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            {{- with include "zonelb.netnsMount" . }}{{ nindent 12 . }}{{ end }}
      containers:
        - name: done
          image: {{ .Values.uninstall.pauseImage }}
      volumes:
        - {name: bpffs, hostPath: {path: {{ .Values.hostPaths.bpffs }}, type: Directory}}
        {{- with include "zonelb.netnsVolume" . }}{{ nindent 8 . }}{{ end }}
{{- end }}
