# docs/operating.md says what to do about each.
groups:
  - name: bulkhead
    rules:
      - alert: BulkheadNearlyFull
        expr: avg_over_time(bulkhead_in_use[5m]) / bulkhead_max_size > 0.8
        for: 5m
        labels:
          severity: info
        annotations:
          summary: Workload {{ $labels.workload }} uses over 80% of its slots

      - alert: BulkheadRejecting
        expr: sum without (reason) (rate(bulkhead_rejections_total[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Workload {{ $labels.workload }} keeps refusing callers

      - alert: BulkheadSaturated
        expr: rate(bulkhead_saturated_seconds[5m]) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Workload {{ $labels.workload }} has had no free slot for long

      - alert: BulkheadBreakerOpen
        expr: bulkhead_breaker_state > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The circuit breaker of workload {{ $labels.workload }} is open

      - alert: BulkheadUnreachable
        expr: bulkhead_reachable == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Workload {{ $labels.workload }} cannot reach Postgres
