{{- $opensMetrics := or .Values.metrics.open .Values.balance.enabled .Values.podMonitor.enabled -}}
{{- $counting := include "zonelb.counting" . | fromYaml -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: zonelb
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: zonelb
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: zonelb
  minReadySeconds: {{ .Values.minReadySeconds }}
  # The old pod has to go first: one agent at a time holds a node's datapath.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/name" "zonelb") .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: zonelb
      {{- include "zonelb.pod" . | nindent 6 }}
      {{- include "zonelb.nodeSelector" .Values.nodeSelector | nindent 6 }}
      {{- include "zonelb.affinity" .Values.affinity | nindent 6 }}
      {{- if .Values.mountBpffs }}
      initContainers:
        - name: mount-bpffs
          {{- include "zonelb.image" . | nindent 10 }}
          command: [lbctl, mount-bpffs, /host/bpf]
          # Only a privileged container may pass a mount on to the host.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf, mountPropagation: Bidirectional}
      {{- end }}
      containers:
        - name: agent
          {{- include "zonelb.container" . | nindent 10 }}
          args:
            - --cgroup-root=/host/cgroup
            - --proc-sys-net=/host/net
            - --readyz-bind-address=127.0.0.1:{{ .Values.probePort }}
            {{- if .Values.observe }}
            - --observe
            {{- end }}
            {{- with .Values.apiServers }}
            - {{ printf "--api-server=%s" (join "," .) | quote }}
            {{- end }}
            {{- with .Values.clusterCIDR }}
            - {{ printf "--cluster-cidr=%s" (join "," .) | quote }}
            {{- end }}
            {{- if .Values.kubeProxyConfigMap }}
            - --config=/var/lib/kube-proxy/config.conf
            {{- end }}
            {{- if $opensMetrics }}
            - --metrics-override=0.0.0.0:{{ include "zonelb.metricsPort" . }}
            {{- else if .Values.metrics.port }}
            - --metrics-override=127.0.0.1:{{ .Values.metrics.port }}
            {{- end }}
            {{- if not $counting.watchPods }}
            - --watch-pods=false
            {{- end }}
            {{- with $counting.podLabels }}
            - {{ printf "--pod-labels=%s" (join "," .) | quote }}
            {{- end }}
            {{- if $counting.opencostMetrics }}
            - --opencost-metrics
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- /*
          On the host's network a declared port is reserved, and Gardener's kube-proxy reserves the same one.
          So it is declared only if a value may have moved the metrics from their default place on loopback.
          */}}
          {{- if or $opensMetrics .Values.metrics.port .Values.kubeProxyConfigMap (regexMatch "--(metrics|config)" (join " " .Values.extraArgs)) }}
          ports:
            - {name: metrics, containerPort: {{ include "zonelb.metricsPort" . }}}
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- if not (or .Values.apiServers .Values.kubeProxyConfigMap) }}
          envFrom:
            - configMapRef:
                name: zonelb
                {{- if .Values.observe }}
                # Without it the agent uses the API's ClusterIP, which kube-proxy serves.
                optional: true
                {{- end }}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.probePort }}, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.probePort }}, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            # A container's own /proc/sys is read-only.
            - {name: net, mountPath: /host/net}
            {{- with include "zonelb.netnsMount" . }}{{ nindent 12 . }}{{ end }}
            {{- if .Values.kubeProxyConfigMap }}
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
            {{- end }}
      volumes:
        - {name: bpffs, hostPath: {path: {{ .Values.hostPaths.bpffs }}, type: Directory{{ if .Values.mountBpffs }}OrCreate{{ end }}}}
        - {name: cgroup, hostPath: {path: {{ .Values.hostPaths.cgroup }}, type: Directory}}
        - {name: net, hostPath: {path: /proc/sys/net, type: Directory}}
        {{- with include "zonelb.netnsVolume" . }}{{ nindent 8 . }}{{ end }}
        {{- with .Values.kubeProxyConfigMap }}
        - {name: kube-proxy, configMap: {name: {{ quote . }}}}
        {{- end }}
