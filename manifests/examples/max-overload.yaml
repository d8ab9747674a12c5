# Stays in the client's zone, until that would give an endpoint more than 1.2 times the mean load.
apiVersion: v1
kind: Service
metadata:
  name: web-capped
  annotations:
    zonelb/max-overload: "1.2"
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
  trafficDistribution: PreferSameZone
