# A pod with netperf and netserver on every worker, behind a Service that prefers the same node.
# netperf opens two connections, and both must reach one server: hence the session affinity.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: netperf
spec:
  selector:
    matchLabels: {app: netperf}
  template:
    metadata:
      labels: {app: netperf}
    spec:
      containers:
        - name: netperf
          image: debian:12-slim
          command:
            - sh
            - -ec
            - |
              sed -i 's/^Components: main$/& non-free/' /etc/apt/sources.list.d/debian.sources
              apt-get update && apt-get install -y netperf
              exec netserver -D -4
          readinessProbe:
            tcpSocket: {port: 12865}
---
apiVersion: v1
kind: Service
metadata:
  name: netperf
spec:
  selector: {app: netperf}
  trafficDistribution: PreferSameNode
  sessionAffinity: ClientIP
  ports:
    - {name: control, port: 12865, protocol: TCP}
    - {name: tcp, port: 12866, protocol: TCP}
    - {name: udp, port: 12866, protocol: UDP}
---
# A pod to run netperf from. It is no backend, so its traffic is not a pod's to itself.
apiVersion: v1
kind: Pod
metadata:
  name: netperf-client
spec:
  containers:
    - name: netperf
      image: debian:12-slim
      command:
        - sh
        - -ec
        - |
          sed -i 's/^Components: main$/& non-free/' /etc/apt/sources.list.d/debian.sources
          apt-get update && apt-get install -y netperf
          exec sleep infinity
      readinessProbe:
        exec: {command: [netperf, -V]}
