apiVersion: v1
kind: ServiceAccount
metadata:
  name: zonelb
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: zonelb
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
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
    namespace: {{ .Release.Namespace }}
---
# The zones and the measured demand are always in kube-system, wherever the agents run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: zonelb
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [zonelb-zones, zonelb-demand]
    verbs: [list, watch]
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
    namespace: {{ .Release.Namespace }}
