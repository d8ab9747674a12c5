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
          description: The node forwards by its last tables, follows no changes, and has no Services if its ruleset is flushed. Read the pod's log.
      - alert: ZonelbDropping
        # A reset far outside its connection's window is forged or stale, and no fault of the node.
        expr: rate(zonelb_drops_total{reason!~"no_endpoints|no_local_endpoints|source_range|out_of_window"}[5m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} drops packets that kube-proxy would forward: {{ $labels.reason }}"
          description: The fast path cannot rewrite them, which may be for lack of memory. --fast-path=off leaves them to the stack.
      - alert: ZonelbDeviceWithoutHooks
        expr: zonelb_devices_unattached > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} devices on {{ $labels.instance }} have no hooks, so their traffic has no fast path and no failover"
          description: lbctl check in the agent's pod names them.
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
        # These three may be full without refusing anything.
        expr: zonelb_table_entries{table!~"affinity|cache|records"} / zonelb_table_capacity > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.table }} table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: Raise its --max flag, or --conntrack-max-per-core for the flows, which conntrack keeps. The restart keeps every flow.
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
      - alert: ZonelbBackendsAiling
        expr: max by (namespace, service, ailment) (zonelb_service_outlier_backends) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} backends of {{ $labels.namespace }}/{{ $labels.service }} are {{ $labels.ailment }}"
          description: kubectl zonelb status names them.
      - alert: ZonelbZoneAiling
        # One Service's backends may be behind a NetworkPolicy, or on one bad node.
        expr: >-
          count by (backend_zone, ailment) (
            max by (backend_zone, ailment, namespace, service) (zonelb_service_outlier_backends{ailment=~"dark|lossy"})
          ) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} Services find their backends in zone {{ $labels.backend_zone }} {{ $labels.ailment }}"
          description: kubectl zonelb status says whether it is the whole zone, which kubectl zonelb zone drain takes out of service.
      - alert: ZonelbCheckFailing
        expr: zonelb_check_failed > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "lbctl check fails on {{ $labels.instance }}, under {{ $labels.finding }}"
          description: Run it in the agent's pod for the remedy.
