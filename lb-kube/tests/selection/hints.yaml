node hints come first:
  endpoints:
    - {addresses: [10.0.0.1], hints: {forNodes: [{name: a1}], forZones: [{name: a}]}}
    - {addresses: [10.0.0.2], hints: {forNodes: [{name: a2}], forZones: [{name: a}]}}
  table: ["10.96.0.1:80/TCP web node_hints cluster: 10.0.0.1:8080"]
node hints for other nodes fall back to the zone:
  endpoints:
    - {addresses: [10.0.0.2], hints: {forNodes: [{name: a2}], forZones: [{name: a}]}}
    - {addresses: [10.0.0.3], hints: {forNodes: [{name: b1}], forZones: [{name: b}]}}
  table: ["10.96.0.1:80/TCP web zone_hints cluster: 10.0.0.2:8080"]
incomplete node hints still allow the zone:
  endpoints:
    - {addresses: [10.0.0.1], hints: {forNodes: [{name: a1}], forZones: [{name: a}]}}
    - {addresses: [10.0.0.2], hints: {forNodes: [], forZones: [{name: b}, {name: a}]}}
    - {addresses: [10.0.0.3], hints: {forZones: [{name: b}]}}
  table: ["10.96.0.1:80/TCP web zone_hints cluster: 10.0.0.1:8080 10.0.0.2:8080"]
node hints work on a node without a zone:
  node: {metadata: {labels: null}}
  endpoints:
    - {addresses: [10.0.0.1], nodeName: b1, hints: {forNodes: [{name: a1}]}}
    - {addresses: [10.0.0.2], nodeName: a1, hints: {forNodes: [{name: b1}]}}
  table: ["10.96.0.1:80/TCP web node_hints cluster: 10.0.0.1:8080"]
one ready endpoint without a hint, in another slice, turns zone routing off:
  endpoints: [{addresses: [10.0.0.1], hints: {forZones: [{name: a}]}}]
  slices: [{endpoints: [{addresses: [10.0.0.2], zone: b}]}]
  table: ["10.96.0.1:80/TCP web missing_hint cluster: 10.0.0.1:8080 10.0.0.2:8080"]
an unready endpoint without a hint does not:
  endpoints:
    - {addresses: [10.0.0.1], hints: {forZones: [{name: a}]}}
    - {addresses: [10.0.0.2], hints: {forZones: [{name: b}]}}
    - {addresses: [10.0.0.3], conditions: {ready: false}}
  table: ["10.96.0.1:80/TCP web zone_hints cluster: 10.0.0.1:8080"]
the hint counts, and not where the endpoint is:
  endpoints:
    - {addresses: [10.0.0.1], zone: a, hints: {forZones: [{name: b}]}}
    - {addresses: [10.0.0.2], zone: b, hints: {forZones: [{name: a}]}}
  table: ["10.96.0.1:80/TCP web zone_hints cluster: 10.0.0.2:8080"]
no hint for this zone:
  endpoints: [{addresses: [10.0.0.1], hints: {forZones: [{name: b}]}}]
  table: ["10.96.0.1:80/TCP web no_hint_for_zone cluster: 10.0.0.1:8080"]
no hint for this node:
  endpoints: [{addresses: [10.0.0.1], hints: {forNodes: [{name: b1}]}}]
  table: ["10.96.0.1:80/TCP web no_hint_for_node cluster: 10.0.0.1:8080"]
a blank zone label is none, and the old label is not read:
  node: {metadata: {labels: {topology.kubernetes.io/zone: "", failure-domain.beta.kubernetes.io/zone: a}}}
  endpoints:
    - {addresses: [10.0.0.1], hints: {forZones: [{name: a}]}}
    - {addresses: [10.0.0.2], hints: {forZones: [{name: b}]}}
  table: ["10.96.0.1:80/TCP web node_without_zone cluster: 10.0.0.1:8080 10.0.0.2:8080"]
trafficDistribution without hints does nothing:
  service: {spec: {trafficDistribution: PreferSameZone}}
  endpoints: [{addresses: [10.0.0.1], zone: a}, {addresses: [10.0.0.2], zone: b}]
  table: ["10.96.0.1:80/TCP web no_hints cluster: 10.0.0.1:8080 10.0.0.2:8080"]
