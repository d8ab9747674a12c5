# Rendered from the chart by `cargo xtask manifests`. docs/operations.md has the steps.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: zonelb-uninstall
  namespace: kube-system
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
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      # It refuses, and is tried again, for as long as an agent runs on its node or no kube-proxy does.
      initContainers:
        - name: uninstall
          image: "localhost/zonelb:0.2.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, SYS_ADMIN]
            seccompProfile:
              type: RuntimeDefault
            # The default profiles forbid writing under /sys/fs/bpf.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          command: [lbctl, uninstall, "--drain=10m", --require-proxy]
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: netns, mountPath: /run/netns, readOnly: true, mountPropagation: HostToContainer}
      containers:
        - name: done
          image: registry.k8s.io/pause:3.10
      volumes:
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: netns, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
