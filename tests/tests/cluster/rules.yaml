rule_files: [../../../manifests/monitoring/rules.yaml]
evaluation_interval: 5m
tests:
  - name: a job of one scrape, an agent that is replaced, a reboot, and an old node that is new to Prometheus
    interval: 1m
    input_series:
      - {series: 'zonelb_workload_bytes_total{instance="n1", pod="one", namespace="shop", workload="job", peer="(internet)"}', values: "_x6 31"}
      - {series: 'zonelb_workload_bytes_total{instance="n1", pod="one", namespace="shop", workload="api", peer="shop/db"}', values: "0+10x11"}
      - {series: 'zonelb_workload_bytes_total{instance="n1", pod="two", namespace="shop", workload="api", peer="shop/db"}', values: "_x13 130+10x6 10+10x9"}
      - {series: 'zonelb_workload_bytes_total{instance="n2", namespace="old", workload="api", peer="shop/db"}', values: "_x20 9000+1x9"}
      - {series: 'zonelb_counting_start_time_seconds{instance="n1"}', values: "0x29"}
      - {series: 'zonelb_counting_start_time_seconds{instance="n2"}', values: "_x20 -86400x9"}
    promql_expr_test:
      - expr: sum_over_time(workload:zonelb_bytes:increase5m[1h])
        eval_time: 40m
        exp_samples:
          - {labels: '{namespace="shop", workload="job", peer="(internet)"}', value: 31}
          - {labels: '{namespace="shop", workload="api", peer="shop/db"}', value: 290}
          - {labels: '{namespace="old", workload="api", peer="shop/db"}', value: 9}
      - expr: sum_over_time(namespace:zonelb_bytes:increase5m[1h])
        eval_time: 40m
        exp_samples:
          - {labels: '{namespace="shop", peer="(internet)"}', value: 31}
          - {labels: '{namespace="shop"}', value: 290}
          - {labels: '{namespace="old"}', value: 9}
      - expr: max_over_time(cluster:zonelb_counting_nodes:count[1h])
        eval_time: 40m
        exp_samples: [{labels: "{}", value: 2}]
  - name: a job that sends more after a reboot than before, at once or later, and a gap in the scrapes after that
    interval: 1m
    input_series:
      - {series: 'zonelb_workload_bytes_total{instance="n1", workload="soon"}', values: "_ 10x9 20x13 _x10 20x5"}
      - {series: 'zonelb_workload_bytes_total{instance="n1", workload="later"}', values: "_ 10x9 _x11 20x2 _x10 25x5"}
      - {series: 'zonelb_workload_bytes_total{instance="n1", workload="never"}', values: "_ 10x9"}
      - {series: 'zonelb_counting_start_time_seconds{instance="n1"}', values: "0x10 650x13 _x10 650x5"}
    promql_expr_test:
      - expr: sum_over_time(workload:zonelb_bytes:increase5m[1h])
        eval_time: 50m
        exp_samples:
          - {labels: '{workload="soon"}', value: 30}
          - {labels: '{workload="later"}', value: 35}
          - {labels: '{workload="never"}', value: 10}
