null conditions are ready:
  endpoints: [{addresses: [10.0.0.1], conditions: {ready: null}}, {addresses: [10.0.0.2], conditions: null}]
  table: ["10.96.0.1:80/TCP web no_hints cluster: 10.0.0.1:8080 10.0.0.2:8080"]
ready is enough, whatever else is said:
  endpoints: [{addresses: [10.0.0.1], conditions: {ready: true, serving: false, terminating: true}}]
  table: ["10.96.0.1:80/TCP web no_hints cluster: 10.0.0.1:8080"]
a null serving does not copy ready, and hints do not narrow draining endpoints:
  endpoints:
    - {addresses: [10.0.0.1], conditions: {ready: false, terminating: true}, hints: {forZones: [{name: a}]}}
    - {addresses: [10.0.0.2], conditions: {ready: false, terminating: true}, hints: {forZones: [{name: b}]}}
    - {addresses: [10.0.0.3], conditions: {ready: false, serving: false, terminating: true}}
  table: ["10.96.0.1:80/TCP web only_terminating cluster: 10.0.0.1:8080 10.0.0.2:8080"]
serving without terminating is of no use:
  endpoints: [{addresses: [10.0.0.1], conditions: {ready: false, serving: true}}]
  table: ["10.96.0.1:80/TCP web no_endpoints"]
the Local policy takes a draining endpoint here over a ready one elsewhere:
  service: {spec: {internalTrafficPolicy: Local}}
  endpoints:
    - {addresses: [10.0.0.1], nodeName: a1, conditions: {ready: false, terminating: true}}
    - {addresses: [10.0.0.2], nodeName: b1}
    - {addresses: [10.0.0.3]}
  table: ["10.96.0.1:80/TCP web no_hints local: 10.0.0.1:8080"]
the Local policy ignores hints:
  service: {spec: {internalTrafficPolicy: Local}}
  endpoints:
    - {addresses: [10.0.0.1], nodeName: a1, hints: {forZones: [{name: b}]}}
    - {addresses: [10.0.0.2], nodeName: a2, hints: {forZones: [{name: a}]}}
  table: ["10.96.0.1:80/TCP web zone_hints local: 10.0.0.1:8080"]
of two copies, the one that is not terminating is taken:
  endpoints: [{addresses: [10.0.0.1], conditions: {ready: false, terminating: true}}]
  slices: [{endpoints: [{addresses: [10.0.0.1, 10.0.0.9]}, {addresses: []}]}]
  table: ["10.96.0.1:80/TCP web no_hints cluster: 10.0.0.1:8080"]
of two copies, the local one is taken:
  service: {spec: {internalTrafficPolicy: Local}}
  endpoints: [{addresses: [10.0.0.1], nodeName: b1}]
  slices: [{endpoints: [{addresses: [10.0.0.1], nodeName: a1}]}]
  table: ["10.96.0.1:80/TCP web no_hints local: 10.0.0.1:8080"]
