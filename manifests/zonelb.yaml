# Rendered from the chart by `cargo xtask manifests`. docs/operations.md has the steps.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: zonelb-discovery
  namespace: kube-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: zonelb
  namespace: kube-system
---
# The Deployment fills it. It is the chart's, so that it goes when nothing keeps it up any more.
apiVersion: v1
kind: ConfigMap
metadata:
  name: zonelb-ranges
  namespace: kube-system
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
kind: ClusterRole
metadata:
  name: zonelb
rules:
  - apiGroups: [""]
    resources: [nodes, services, pods]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: zonelb-discovery
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: zonelb-discovery
subjects:
  - kind: ServiceAccount
    name: zonelb-discovery
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: zonelb
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: zonelb
subjects:
  - kind: ServiceAccount
    name: zonelb
    namespace: kube-system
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
# The ConfigMaps are always in kube-system, wherever the agents run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: zonelb
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [zonelb-zones, zonelb-demand, zonelb-ranges, zonelb-defaults]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: zonelb-discovery
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: zonelb-discovery
subjects:
  - kind: ServiceAccount
    name: zonelb-discovery
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: zonelb
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: zonelb
subjects:
  - kind: ServiceAccount
    name: zonelb
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: zonelb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: zonelb
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: zonelb
  minReadySeconds: 0
  # The old pod has to go first: one agent at a time holds a node's datapath.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zonelb
    spec:
      serviceAccountName: zonelb
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
      containers:
        - name: agent
          image: "localhost/zonelb:0.2.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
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
          args:
            - --cgroup-root=/host/cgroup
            - --proc-sys-net=/host/net
            - --readyz-bind-address=127.0.0.1:10346
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          envFrom:
            - configMapRef:
                name: zonelb
          resources:
            requests:
              cpu: 100m
              memory: 192Mi
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 10346, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 10346, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            # A container's own /proc/sys is read-only.
            - {name: net, mountPath: /host/net}
            - {name: netns, mountPath: /run/netns, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: net, hostPath: {path: /proc/sys/net, type: Directory}}
        - {name: netns, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zonelb-discovery
  namespace: kube-system
spec:
  replicas: 1
  # Two would overwrite each other's ConfigMap.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: zonelb-discovery
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zonelb-discovery
    spec:
      serviceAccountName: zonelb-discovery
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: CriticalAddonsOnly
          operator: Exists
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
      containers:
        - name: discovery
          image: "localhost/zonelb:0.2.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          command: [lbctl, zone, discover, --watch]
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
