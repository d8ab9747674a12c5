all is well:
  spec: &zone {trafficDistribution: PreferSameZone}
  endpoints: a1+ b1+ c1+ c1-
nothing is requested:
  endpoints: a1 b1 c1
  findings: {nothing_requested: PreferSameZone}
the old name:
  spec: {trafficDistribution: PreferClose}
  endpoints: a1+ b1+ c1+
  findings: {prefer_close_deprecated: same effect}
the removed field:
  spec: {topologyKeys: [topology.kubernetes.io/zone, "*"]}
  endpoints: a1 b1 c1
  findings: {topology_keys_removed: "1.22"}
an unknown value:
  spec: {trafficDistribution: preferSameZone}
  endpoints: a1 b1 c1
  findings: {unknown_traffic_distribution: '"preferSameZone"'}
an unknown annotation:
  metadata: {annotations: {service.kubernetes.io/topology-mode: PreferZone}}
  endpoints: a1 b1 c1
  findings: {unknown_topology_mode: '"PreferZone"'}
Auto beats the field:
  spec: *zone
  metadata: &auto {annotations: {service.kubernetes.io/topology-mode: Auto}}
  endpoints: a1+ a2+ b1+ c1+
  findings: {annotation_overrides: "overrides trafficDistribution: PreferSameZone"}
the old annotation beats the new:
  metadata:
    annotations: {service.kubernetes.io/topology-aware-hints: disabled, service.kubernetes.io/topology-mode: Auto}
  endpoints: a1 b1 c1
  findings: {old_annotation: is not read, nothing_requested: ""}

Auto with a node that has no zone:
  metadata: *auto
  nodes: {a2: &bare {metadata: {labels: null}}}
  endpoints: a1 b1 c1
  findings: {auto_node_without_zone: "label: a2.", node_without_zone: a2}
Auto with a node that has no CPU:
  metadata: *auto
  nodes: {b1: {status: {allocatable: {cpu: 0m}}}}
  endpoints: a1 b1 c1
  findings: {auto_node_without_cpu: "CPU: b1."}
Auto counts neither the control plane nor nodes that are not ready:
  metadata: *auto
  nodes:
    b1: {metadata: {labels: {node-role.kubernetes.io/control-plane: ""}}}
    c1: {status: {conditions: [{type: Ready, status: Unknown}]}}
  endpoints: a1 c1
  findings: {auto_too_few_zones: they are in 1}
Auto with fewer endpoints than zones:
  metadata: *auto
  endpoints: a1 b1
  findings: {auto_fewer_endpoints_than_zones: (2) than zones (3)}
Auto with too few endpoints for the zones' CPUs:
  metadata: *auto
  nodes: {b1: {status: {allocatable: {cpu: 4000m}}}}
  endpoints: a1 b1 c1
  findings: {auto_too_few_endpoints: run 4 replicas}
Auto with an endpoint that has no zone:
  metadata: *auto
  nodes: {a2: {metadata: {labels: {topology.kubernetes.io/zone: null, node-role.kubernetes.io/master: ""}}}}
  endpoints: a1 a2? b1 c1 b1 c1
  findings: {auto_endpoint_without_zone: 10.0.0.2 (pod web-2 on node a2), node_without_zone: a2}
Auto with nothing against it:
  metadata: *auto
  endpoints: a1 a2 b1 c1
  findings: {auto_no_hints: TopologyAwareHintsDisabled}
a hint into another zone:
  metadata: *auto
  endpoints: a1+ b1>a b1+ c1+
  findings: {hint_for_other_zone: 10.0.0.2 (pod web-2 on node b1) is in b and hinted for a}

one endpoint without a hint:
  spec: *zone
  nodes: {a2: *bare}
  endpoints: a1+ a2? b1+ c1+
  findings: {missing_hint: "10.0.0.2 (pod web-2 on node a2). Give a2 the label", node_without_zone: kubectl label node a2}
one endpoint without a node hint:
  spec: &node {trafficDistribution: PreferSameNode}
  endpoints: a1+! a2+ b1+! c1+!
  findings: {missing_hint: "node hints off on every node: 10.0.0.2"}
no hints at all:
  spec: *zone
  endpoints: a1 b1 c1
  findings: {no_hints_written: Kubernetes 1.34}
no hint for a zone:
  spec: *zone
  endpoints: a1+ b1+
  findings: {no_hint_for_zone: "zone c,"}
no hint for a node:
  spec: *node
  endpoints: a1+! b1+! c1+!
  findings: {no_hint_for_node: "node a2,"}
only the old zone label:
  spec: *zone
  nodes: {a2: {metadata: {labels: {topology.kubernetes.io/zone: null, failure-domain.beta.kubernetes.io/zone: a}}}}
  endpoints: a1+ b1+ c1+
  findings: {node_with_old_zone_label: kubectl label node a2 topology.kubernetes.io/zone=a}
a node that was labelled after its pod started:
  spec: *zone
  endpoints: a1+ a2? b1+ c1+
  findings: {missing_hint: web-2, stale_zone: web-2}

the internal Local policy:
  spec: {internalTrafficPolicy: Local, trafficDistribution: PreferSameZone}
  endpoints: a1+ b1~ c1-
  findings: {local_policy: "dropped on a2, c1."}
the external Local policy:
  spec: {type: NodePort, externalTrafficPolicy: Local, trafficDistribution: PreferSameZone}
  endpoints: a1+ b1+ c1+
  findings: {external_local_policy: dropped on a2.}
only terminating endpoints:
  spec: *zone
  endpoints: a1~ b1-
  findings: {only_terminating: web-1}
no endpoints:
  spec: *zone
  findings: {no_endpoints: refused}
one port without endpoints:
  spec: {trafficDistribution: PreferSameZone, ports: [{port: 80}, {name: dns, port: 53, protocol: UDP}]}
  endpoints: a1+ b1+ c1+
  findings: {no_endpoints: "For 53/UDP over IPv4: No endpoint"}
headless:
  spec: {clusterIP: None, trafficDistribution: PreferSameZone}
  findings: {headless: DNS}
an external name:
  spec: {type: ExternalName, clusterIP: null}
  findings: {external_name: DNS}
no selector:
  spec: {selector: null, trafficDistribution: PreferSameZone}
  endpoints: a1 b1 c1
  findings: {no_selector: writes no hints}
another proxy's:
  metadata: {labels: {service.kubernetes.io/service-proxy-name: mesh}}
  findings: {other_proxy: service-proxy-name=mesh}

an uneven spread under a cap:
  spec: *zone
  metadata: &capped {annotations: {zonelb/max-overload: "1.2"}}
  endpoints: a1+ b1+ b1+ b1+ c1+
  findings: {max_overload: excess, uneven_spread: 'labelSelector: {matchLabels: {\"app\":\"web\"}}'}
a cap without hints:
  metadata: *capped
  endpoints: a1 b1 c1
  findings: {max_overload_unused: zone hint, nothing_requested: ""}
a bad cap:
  spec: *zone
  metadata: {annotations: {zonelb/max-overload: 120%}}
  endpoints: a1+ b1+ c1+
  findings: {bad_max_overload: '"120%"'}

a demand without a cap:
  spec: *zone
  metadata: {annotations: {zonelb/demand: "a=1,b=1,c=1"}}
  endpoints: a1+ b1+ c1+
  findings: {demand_unused: zonelb/max-overload}
values that cannot be read are ignored one by one:
  spec: *zone
  metadata: {annotations: {zonelb/demand: "a=many", zonelb/prefer: rack}}
  endpoints: a1+ b1+ c1+
  findings: {bad_demand: '"a=many"', bad_prefer: '"rack"'}
