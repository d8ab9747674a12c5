# A Prometheus rule file. The chart's value prometheusRule.enabled installs it as a PrometheusRule.
groups:
  - name: zonelb
    rules:
      - alert: ZonelbAgentDown
        # The job's name is the operator's choice, so a target also counts if it has ever answered as an agent.
        expr: up{job=~".*zonelb.*"} == 0 or (up == 0 and on (job, instance) max_over_time(zonelb_build_info[7d]))
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer"
          description: The node forwards by its last tables, follows no changes, and gives new pods no Services. Read the pod's log.
      - alert: ZonelbDropping
        expr: rate(zonelb_drops_total{reason!~"no_endpoints|no_local_endpoints|source_range"}[5m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} drops packets that kube-proxy would forward: {{ $labels.reason }}"
          description: Run lbctl check in the agent's pod for the cause and the remedy.
      - alert: ZonelbDeviceWithoutHooks
        expr: zonelb_devices_unattached > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} devices on {{ $labels.instance }} have no hooks, so their traffic reaches no Service"
          description: lbctl check in the agent's pod names them.
      - alert: ZonelbDeviceNotServed
        expr: zonelb_device_unsupported > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Services do not work through {{ $labels.device }} on {{ $labels.instance }}: {{ $labels.reason }}"
          description: This is harmless only if the device carries no Service traffic.
      - alert: ZonelbFirewallBypassed
        expr: zonelb_firewall_chain_bypassed > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A rule in the chain {{ $labels.chain }} on {{ $labels.instance }} no longer closes Service ports"
          description: Move the rule to a forward chain, or use --nodeport-source-ranges.
      - alert: ZonelbLocalityLost
        # One replica cannot be near every client, and two cannot be in three zones.
        expr: >-
          count by (namespace, service, reason) (
            (
              zonelb_service_scope{preference!="None", scope="everywhere", reason=~"no_hints|missing_hint|node_without_zone"}
              unless on (instance, namespace, service) zonelb_service_fallback_backends == 1
            ) or (
              zonelb_service_scope{scope="everywhere"}
              and on (instance, namespace, service) zonelb_service_fallback_backends > 2
            )
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} asks for locality, and lacks it on {{ $value }} nodes: {{ $labels.reason }}"
          description: "lbctl explain {{ $labels.namespace }}/{{ $labels.service }} has the cause and the fix."
      - alert: ZonelbTableNearlyFull
        expr: zonelb_table_entries{table!="affinity"} / zonelb_table_capacity > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.table }} table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: Raise its --max flag. The restart keeps every flow.
      - alert: ZonelbServiceLeftOut
        expr: zonelb_services_left_out > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} Services do not fit in the tables on {{ $labels.instance }}"
          description: The agent's log names them. Raise --max-frontends or --max-backends.
      - alert: ZonelbStale
        expr: zonelb_api_staleness_seconds > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not heard from the API server for {{ $value | humanizeDuration }}"
          description: It forwards by its last tables. The agent's log has the cause.
