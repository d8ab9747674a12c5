# A Prometheus rule file. Under the Prometheus operator, it is the `spec` of a PrometheusRule.
groups:
  - name: zonelb
    rules:
      - alert: ZonelbLocalityLost
        expr: count by (namespace, service, reason) (zonelb_service_scope{preference!="None", scope="everywhere"})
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
