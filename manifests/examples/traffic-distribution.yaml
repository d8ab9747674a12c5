# Three ways to keep traffic close, for pods labelled `app: web`. zonelb needs no annotation of its own.
apiVersion: v1
kind: Service
metadata:
  name: web-same-zone
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
  # This zone's endpoints, else all of them.
  trafficDistribution: PreferSameZone
---
apiVersion: v1
kind: Service
metadata:
  name: web-same-node
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
  # This node's endpoints, else this zone's, else all of them.
  trafficDistribution: PreferSameNode
---
apiVersion: v1
kind: Service
metadata:
  name: web-local
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
  # This node's endpoints, else the connection is dropped.
  internalTrafficPolicy: Local
