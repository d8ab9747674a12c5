# The API servers' own addresses, such as 192.0.2.1:6443. The agent fails over between them.
# With neither this nor kubeProxyConfigMap, the pods wait for a ConfigMap named zonelb that has
# the key ZONELB_API_SERVER, and may have ZONELB_CLUSTER_CIDR. Observers do not wait: without
# that ConfigMap they use the API's ClusterIP, which kube-proxy serves.
apiServers: []
# The pods' ranges. They go with apiServers.
clusterCIDR: []
# The name of kubeadm's ConfigMap for kube-proxy, to take the API server and all settings from it.
# It must have kubeadm's keys, config.conf and kubeconfig.conf. EKS's ConfigMaps have others.
kubeProxyConfigMap: ""

# Only count traffic, beside kube-proxy. No packet, socket, sysctl or rule is changed.
observe: false

metrics:
  # Serve the metrics on the node's addresses, and not only on loopback. They need no authentication.
  open: false
  # Zero stands for 10249, or for 10349 while the agents observe.
  port: 0

counting:
  # Let each agent watch its own node's Pods, so that traffic counts for the workload that has sent it.
  # RBAC cannot limit that right to one node. Without it, the metrics name no workload.
  watchPods: true
  # The pods' labels that the workloads' metric has too, such as team.
  podLabels: []
  # Also export each pod's traffic in the two counters that OpenCost reads.
  opencostMetrics: false

# A Deployment that runs `lbctl zone discover --watch`. It watches all Nodes and Pods, and tells the agents
# which addresses each zone has. Without it, traffic that is no Service's has a zone only after `zone discover`.
discovery:
  enabled: true
  nodeSelector: {}
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  resources:
    requests:
      cpu: 10m
      memory: 32Mi

# These two need the Prometheus operator. The PodMonitor opens the metrics.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
# The alerts, and the recording rules for `kubectl zonelb bill`.
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  # The release's namespace unless set.
  namespace: ""
  labels:
    grafana_dashboard: "1"

# A Deployment that runs `lbctl balance`, which tells the agents where each capped Service's clients are.
# It reads the agents' metrics, so it opens them.
balance:
  enabled: false
  interval: 30s
  nodeSelector: {}
  tolerations: []
  resources:
    requests:
      cpu: 10m
      memory: 32Mi

# The zonelb/ settings of the Services that say nothing themselves, such as {prefer: zone, max-overload: 1.25}.
# A key such as shop.algorithm is for one namespace. With any here, the chart owns the ConfigMap zonelb-defaults.
defaults: {}

# For a rollout node by node.
nodeSelector: {}
# The chart adds to it that no pod goes to a Fargate or virtual-kubelet node.
affinity: {}
# A node without the agent has no Services, so it tolerates every taint.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podLabels: {}
podAnnotations: {}
# More flags for lb-agent, and more entries for its container's env.
extraArgs: []
extraEnv: []

image:
  repository: localhost/zonelb
  # The chart's appVersion unless set.
  tag: ""
  # Such as sha256:0123... It takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# There is no memory limit, as the kernel charges the maps and the nftables table to the container that
# made them. The table takes about 200 bytes for each frontend and each backend: 11 MiB for 5,000 Services
# with ten endpoints each, which this request covers, and 105 MiB for 50,000. A limit must allow for that too.
resources:
  requests:
    cpu: 100m
    memory: 192Mi

maxUnavailable: 10%
# How long a new pod must have been ready before a rollout goes on.
minReadySeconds: 0
# The loopback port on which the agent answers its pod's probes. Nothing else on the node may use it:
# kube-proxy has 10256, and Azure's health-probe proxy has 10356.
probePort: 10346

# Mount a BPF filesystem at hostPaths.bpffs if the node has none there, as in kind. A privileged init
# container does that. The agent itself stays unprivileged.
mountBpffs: false

hostPaths:
  bpffs: /sys/fs/bpf
  cgroup: /sys/fs/cgroup
  # Where the container runtime keeps the pods' network namespaces. It must be on a shared mount,
  # as it is under systemd. It only serves to remove the filters that release 0.2.0 put inside pods,
  # and may be empty on nodes that never ran that.
  netns: /run/netns

# A second DaemonSet, which runs `lbctl uninstall` on the nodes that the agent has left.
uninstall:
  enabled: false
  nodeSelector: {}
  # How long to wait for open connections to end. Beside kube-proxy they go on, and there is no wait.
  drain: 10m
  # Remove nothing from a node until a running kube-proxy answers there. Turn it off to move to another proxy.
  requireProxy: true
  # What sleeps once that is done.
  pauseImage: registry.k8s.io/pause:3.10
