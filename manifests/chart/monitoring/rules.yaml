# Recording rules that keep `kubectl zonelb bill` cheap on a large cluster. Each sample is what was sent in the
# five minutes that ended a minute before it, so the interval must stay as it is. docs/costs.md explains them.
groups:
  - name: zonelb-bill
    interval: 300s
    rules:
      # A counter grows from its last value, or else from the one that it had under the node's last agent, or else
      # from zero. What an old node has at its very first scrape is of another time, and so is a value from before a reboot.
      - record: workload:zonelb_bytes:increase5m
        expr: >-
          sum without (instance, node) (
            max without (pod, pod_name, kubernetes_pod_name, uid, container, endpoint, job, service, controller_revision_hash, pod_template_generation, prometheus_replica, replica) (
              last_over_time(zonelb_workload_bytes_total[300s] offset 60s)
              - (
                (
                  last_over_time(zonelb_workload_bytes_total[3600s] offset 360s)
                  or 0 * last_over_time(zonelb_workload_bytes_total[300s] offset 60s)
                    + ignoring (pod, pod_name, kubernetes_pod_name, uid, container, endpoint, job, service, controller_revision_hash, pod_template_generation, prometheus_replica, replica) group_left ()
                    max without (pod, pod_name, kubernetes_pod_name, uid, container, endpoint, job, service, controller_revision_hash, pod_template_generation, prometheus_replica, replica)
                      (last_over_time(zonelb_workload_bytes_total[3600s] offset 360s))
                  or min_over_time(zonelb_workload_bytes_total[300s] offset 60s)
                    and on (instance) (
                      (last_over_time(zonelb_counting_start_time_seconds[300s] offset 60s) < time() - 3600)
                      unless on (instance) last_over_time(zonelb_counting_start_time_seconds[3600s] offset 360s)
                    )
                ) <= min_over_time(zonelb_workload_bytes_total[300s] offset 60s)
                unless (
                  timestamp(zonelb_workload_bytes_total offset 60s)
                    >= on (instance) group_left () max by (instance) (last_over_time(zonelb_counting_start_time_seconds[300s] offset 60s))
                  and on (instance) (
                    max by (instance) (last_over_time(zonelb_counting_start_time_seconds[300s] offset 60s))
                      != min by (instance) (min_over_time(zonelb_counting_start_time_seconds[3600s] offset 360s))
                    and on (instance) zonelb_counting_start_time_seconds offset 360s
                    or max by (instance) (last_over_time(zonelb_counting_start_time_seconds[300s] offset 60s))
                      != max by (instance) (last_over_time(zonelb_counting_start_time_seconds[3600s] offset 360s))
                  )
                  unless ignoring (pod, pod_name, kubernetes_pod_name, uid, container, endpoint, job, service, controller_revision_hash, pod_template_generation, prometheus_replica, replica)
                    timestamp(zonelb_workload_bytes_total offset 360s)
                    >= on (instance) group_left () max by (instance) (last_over_time(zonelb_counting_start_time_seconds[300s] offset 60s))
                )
              )
              or last_over_time(zonelb_workload_bytes_total[300s] offset 60s)
            )
          ) > 0
      # Of the peers only the internet is kept, as it has a price of its own.
      - record: namespace:zonelb_bytes:increase5m
        expr: >-
          sum without (workload, peer) (last_over_time(workload:zonelb_bytes:increase5m{peer!="(internet)"}[1m]))
          or sum without (workload) (last_over_time(workload:zonelb_bytes:increase5m{peer="(internet)"}[1m]))
      - record: cluster:zonelb_counting_nodes:count
        expr: count(count by (instance) (last_over_time(zonelb_counting_start_time_seconds[300s] offset 60s)))
      - record: zone_region:zonelb_zone_info:max
        expr: max by (zone, region) (last_over_time(zonelb_zone_info[300s] offset 60s))
