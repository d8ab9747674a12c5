# For `promtool test rules`. Each case asks which alerts fire after half an hour.
rule_files: [../../../manifests/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy node with refusals by policy and a one-replica database fires nothing
    interval: 1m
    input_series:
      - {series: 'up{job="zonelb", instance="a1"}', values: 1x30}
      - {series: 'up{job="web", instance="other"}', values: 0x30}
      - {series: 'zonelb_drops_total{instance="a1", reason="no_endpoints"}', values: 0+100x30}
      - {series: 'zonelb_drops_total{instance="a1", reason="out_of_window"}', values: 0+100x30}
      - {series: 'zonelb_drops_total{instance="a1", reason="error"}', values: 7x30}
      - {series: 'zonelb_table_entries{instance="a1", table="records"}', values: 100x30}
      - {series: 'zonelb_table_capacity{instance="a1", table="records"}', values: 100x30}
      - {series: 'zonelb_devices_unattached{instance="a1"}', values: 0 1 0x28}
      - {series: 'zonelb_service_scope{instance="a1", namespace="shop", service="db", preference="PreferSameZone", scope="everywhere", reason="no_hint_for_zone"}', values: 1x30}
      - {series: 'zonelb_service_fallback_backends{instance="a1", namespace="shop", service="db"}', values: 1x30}
      - {series: 'zonelb_service_scope{instance="a1", namespace="shop", service="auto", preference="Auto", scope="everywhere", reason="no_hints"}', values: 1x30}
      - {series: 'zonelb_service_fallback_backends{instance="a1", namespace="shop", service="auto"}', values: 1x30}
      - {series: 'zonelb_service_scope{instance="a1", namespace="shop", service="plain", preference="None", scope="everywhere", reason="no_hints"}', values: 1x30}
    promql_expr_test:
      - {expr: 'ALERTS', eval_time: 30m, exp_samples: []}

  - name: a dead agent is noticed under any job name
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="a1"}', values: 1x4 0x25}
      - {series: 'zonelb_build_info{job="pods", instance="a1", version="1"}', values: 1x4 stale}
      - {series: 'up{job="kube-system/zonelb", instance="b1"}', values: 0x30}
    promql_expr_test:
      - expr: &firing 'count by (alertname, instance, service) (ALERTS{alertstate="firing"})'
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ZonelbAgentDown", instance="a1"}', value: 1}
          - {labels: '{alertname="ZonelbAgentDown", instance="b1"}', value: 1}

  - name: each fault of a node has its alert
    interval: 1m
    input_series:
      - {series: 'zonelb_drops_total{instance="a1", reason="error"}', values: 0+1x30}
      - {series: 'zonelb_devices_unattached{instance="a1"}', values: 1x30}
      - {series: 'zonelb_table_entries{instance="a1", table="backends"}', values: 90x30}
      - {series: 'zonelb_table_capacity{instance="a1", table="backends"}', values: 100x30}
      - {series: 'zonelb_services_left_out{instance="a1"}', values: 2x30}
      - {series: 'zonelb_api_staleness_seconds{instance="a1"}', values: 0+60x30}
      - {series: 'zonelb_check_failed{instance="a1", finding="firewall"}', values: 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ZonelbDropping", instance="a1"}', value: 1}
          - {labels: '{alertname="ZonelbDeviceWithoutHooks", instance="a1"}', value: 1}
          - {labels: '{alertname="ZonelbTableNearlyFull", instance="a1"}', value: 1}
          - {labels: '{alertname="ZonelbServiceLeftOut", instance="a1"}', value: 1}
          - {labels: '{alertname="ZonelbStale", instance="a1"}', value: 1}
          - {labels: '{alertname="ZonelbCheckFailing", instance="a1"}', value: 1}

  - name: locality is lost by a missing hint, or by a zone without any of several replicas
    interval: 1m
    input_series:
      - {series: 'zonelb_service_scope{instance="a1", namespace="shop", service="web", preference="PreferSameZone", scope="everywhere", reason="missing_hint"}', values: 1x30}
      - {series: 'zonelb_service_fallback_backends{instance="a1", namespace="shop", service="web"}', values: 2x30}
      - {series: 'zonelb_service_scope{instance="a1", namespace="shop", service="api", preference="PreferSameZone", scope="everywhere", reason="no_hint_for_zone"}', values: 1x30}
      - {series: 'zonelb_service_fallback_backends{instance="a1", namespace="shop", service="api"}', values: 4x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ZonelbLocalityLost", service="web"}', value: 1}
          - {labels: '{alertname="ZonelbLocalityLost", service="api"}', value: 1}

  - name: an outlier has its Service's alert, and those of several Services in one zone have the zone's
    interval: 1m
    input_series:
      - {series: 'zonelb_service_outlier_backends{instance="a1", namespace="shop", service="web", backend_zone="b", ailment="dark"}', values: 2x30}
      - {series: 'zonelb_service_outlier_backends{instance="a1", namespace="shop", service="api", backend_zone="b", ailment="dark"}', values: 1x30}
      - {series: 'zonelb_service_outlier_backends{instance="a1", namespace="shop", service="cart", backend_zone="c", ailment="lossy"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ZonelbBackendsAiling", service="web"}', value: 1}
          - {labels: '{alertname="ZonelbBackendsAiling", service="api"}', value: 1}
          - {labels: '{alertname="ZonelbZoneAiling"}', value: 1}
