a headless Service is skipped:
  service: {spec: {clusterIP: None}}
  table: []
an ExternalName Service is skipped:
  service: {spec: {type: ExternalName}}
  table: []
another proxy's Service is skipped:
  service: {metadata: {labels: {service.kubernetes.io/service-proxy-name: ""}}}
  table: []
a malformed Service is skipped:
  service: {spec: {ports: [{port: eighty}]}}
  table: []
slices that are not this Service's, or are malformed, are skipped:
  endpoints: [{addresses: [10.0.0.1]}, {addresses: [nonsense]}, {addresses: ["fd00::1"]}]
  slices:
    - {metadata: {labels: {service.kubernetes.io/headless: ""}}, endpoints: [{addresses: [10.0.0.2]}]}
    - {metadata: {labels: {kubernetes.io/service-name: ""}}, endpoints: [{addresses: [10.0.0.3]}]}
    - {metadata: {namespace: other}, endpoints: [{addresses: [10.0.0.4]}]}
    - {addressType: FQDN, endpoints: [{addresses: [10.0.0.5]}]}
    - {endpoints: 7}
  table: ["10.96.0.1:80/TCP web no_hints cluster: 10.0.0.1:8080"]
ports match by name and protocol, and a backend is an address with its port:
  service: {spec: {ports: [{name: dns, port: 53, protocol: UDP, targetPort: 1}]}}
  slices:
    - {ports: [{name: dns, protocol: UDP, port: 5353}], endpoints: [{addresses: [10.0.0.1]}]}
    - {ports: [{name: dns, protocol: UDP, port: 53}], endpoints: [{addresses: [010.0.0.01]}]}
    - {ports: [{name: dns, port: 53}], endpoints: [{addresses: [10.0.0.2]}]}
    - {ports: [{name: dns, protocol: UDP}, {protocol: UDP, port: 53}], endpoints: [{addresses: [10.0.0.3]}]}
  table: ["10.96.0.1:53/UDP web no_hints cluster: 10.0.0.1:53 10.0.0.1:5353"]
each family is on its own:
  service: {spec: {clusterIPs: [10.96.0.1, "fd00:96::1"]}}
  endpoints: [{addresses: [10.0.0.1], hints: {forZones: [{name: a}]}}]
  slices: [{addressType: IPv6, endpoints: [{addresses: ["fd00::1"]}]}]
  table:
    - "10.96.0.1:80/TCP web zone_hints cluster: 10.0.0.1:8080"
    - "[fd00:96::1]:80/TCP web no_hints cluster: [fd00::1]:8080"
a family without a cluster IP has no other frontend either:
  service: {spec: {externalIPs: ["2001:db8::1", 0.0.0.0, 203.0.113.1], ports: [{port: 80, nodePort: 30080}]}}
  table:
    - "0.0.0.0:30080/TCP web no_endpoints"
    - "10.96.0.1:80/TCP web no_endpoints"
    - "203.0.113.1:80/TCP web no_endpoints"
the external Local policy needs both sets, and only addresses in VIP mode count:
  service:
    spec: {type: LoadBalancer, externalTrafficPolicy: Local}
    status: {loadBalancer: {ingress: [{ip: 203.0.113.1}, {ip: 203.0.113.2, ipMode: Proxy}, {hostname: lb.example}]}}
  endpoints: [{addresses: [10.0.0.1], nodeName: a1}, {addresses: [10.0.0.2]}]
  table:
    - "10.96.0.1:80/TCP web no_hints cluster: 10.0.0.1:8080 10.0.0.2:8080"
    - "203.0.113.1:80/TCP web no_hints cluster: 10.0.0.1:8080 10.0.0.2:8080 local: 10.0.0.1:8080"
a range that holds the node lets the balancer's own address in too:
  node: {status: {addresses: [{type: ExternalIP, address: 198.51.100.1}, {type: InternalIP, address: 192.168.0.11}]}}
  service:
    spec: {loadBalancerSourceRanges: [" 192.168.0.0/24", nonsense, "fd00::/8"]}
    status: {loadBalancer: {ingress: [{ip: 203.0.113.1}]}}
  table: ["10.96.0.1:80/TCP web no_endpoints", "203.0.113.1:80/TCP web no_endpoints ranges=2"]
ranges of the other family guard nothing:
  service:
    spec: {loadBalancerSourceRanges: ["fd00::/8"]}
    status: {loadBalancer: {ingress: [{ip: 203.0.113.1}]}}
  table: ["10.96.0.1:80/TCP web no_endpoints", "203.0.113.1:80/TCP web no_endpoints"]
