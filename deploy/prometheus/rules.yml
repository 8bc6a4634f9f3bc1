# Every selector names the job, which the Helm chart replaces with its release's own.
groups:
  - name: latency-router.budgets
    rules:
      # Rejected and cancelled requests count neither way.
      - record: job_class:router_budget_missed:ratio_rate5m
        expr: |
          sum by (job, class) (rate(router_budget_total{job="latency-router", result="missed"}[5m]))
          / (sum by (job, class) (rate(router_budget_total{job="latency-router", result=~"met|missed"}[5m])) > 0)
      - record: job_class:router_budget_missed:ratio_rate30m
        expr: |
          sum by (job, class) (rate(router_budget_total{job="latency-router", result="missed"}[30m]))
          / (sum by (job, class) (rate(router_budget_total{job="latency-router", result=~"met|missed"}[30m])) > 0)
      - record: job_class:router_budget_missed:ratio_rate1h
        expr: |
          sum by (job, class) (rate(router_budget_total{job="latency-router", result="missed"}[1h]))
          / (sum by (job, class) (rate(router_budget_total{job="latency-router", result=~"met|missed"}[1h])) > 0)
      - record: job_class:router_budget_missed:ratio_rate6h
        expr: |
          sum by (job, class) (rate(router_budget_total{job="latency-router", result="missed"}[6h]))
          / (sum by (job, class) (rate(router_budget_total{job="latency-router", result=~"met|missed"}[6h])) > 0)
      - record: job_class:router_budget_missed:allowed_ratio
        expr: 1 - max by (job, class) (router_budget_target_ratio{job="latency-router"})

      # The long window shows that it matters, and the short one that it is still going on.
      # A threshold stops at 90%, or a loose target could never alert. Ten misses are needed,
      # or one slow request would page for a quiet class.
      - alert: RouterBudgetBurnFast
        expr: |
          job_class:router_budget_missed:ratio_rate1h{job="latency-router"}
            > clamp_max(14.4 * job_class:router_budget_missed:allowed_ratio{job="latency-router"}, 0.9)
          and job_class:router_budget_missed:ratio_rate5m{job="latency-router"}
            > clamp_max(14.4 * job_class:router_budget_missed:allowed_ratio{job="latency-router"}, 0.9)
          and sum by (job, class) (increase(router_budget_total{job="latency-router", result="missed"}[1h])) >= 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Class {{ $labels.class }} missed {{ $value | humanizePercentage }} of its budgets in the last hour.
      - alert: RouterBudgetBurnSlow
        expr: |
          job_class:router_budget_missed:ratio_rate6h{job="latency-router"}
            > clamp_max(6 * job_class:router_budget_missed:allowed_ratio{job="latency-router"}, 0.9)
          and job_class:router_budget_missed:ratio_rate30m{job="latency-router"}
            > clamp_max(6 * job_class:router_budget_missed:allowed_ratio{job="latency-router"}, 0.9)
          and sum by (job, class) (increase(router_budget_total{job="latency-router", result="missed"}[6h])) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Class {{ $labels.class }} missed {{ $value | humanizePercentage }} of its budgets in the last 6 hours.

  - name: latency-router.backends
    rules:
      - record: job_backend_type:router_tokens:rate5m
        expr: sum by (job, backend, type) (rate(router_tokens_total{job="latency-router"}[5m]))
      - record: job_backend:router_time_to_first_token_seconds:p99_5m
        expr: histogram_quantile(0.99, sum by (job, backend, le) (rate(router_time_to_first_token_seconds_bucket{job="latency-router"}[5m])))
      - record: job_backend:router_time_per_output_token_seconds:p99_5m
        expr: histogram_quantile(0.99, sum by (job, backend, le) (rate(router_time_per_output_token_seconds_bucket{job="latency-router"}[5m])))

      # A backend followed through DNS may have no endpoint at all. One that is all drained, or
      # scaled to zero, is no fault.
      - alert: RouterBackendDown
        expr: |
          max by (job, backend) (router_backend_info{job="latency-router"})
          unless max by (job, backend) (router_endpoint_state{job="latency-router", state=~"up|resting"}) == 1
          unless max by (job, backend) (router_endpoint_healthy{job="latency-router"}) == 1
          unless max by (job, backend) (router_desired_replicas{job="latency-router"}) == 0
          unless min by (job, backend) (
            sum without (state) (router_endpoint_state{job="latency-router", state=~"draining|drained"})
          ) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} has no endpoint in rotation.
      - alert: RouterQuotaLow
        expr: |
          min by (job, backend, resource) (
            router_quota_remaining{job="latency-router"} / router_quota_limit{job="latency-router"}
          ) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} has {{ $value | humanizePercentage }} of its {{ $labels.resource }} left.

  - name: latency-router.money
    rules:
      - record: job_backend:router_cost_usd:per_hour_5m
        expr: 3600 * sum by (job, backend) (rate(router_cost_usd_total{job="latency-router"}[5m]))
      # Every replica counts the same fixed dollars.
      - record: job_backend:router_fixed_cost_usd:per_hour_5m
        expr: 3600 * max by (job, backend) (rate(router_fixed_cost_usd_total{job="latency-router"}[5m]))

      - alert: RouterSpendSurge
        expr: |
          sum by (job) (increase(router_cost_usd_total{job="latency-router"}[1h])) > 5
          and sum by (job) (rate(router_cost_usd_total{job="latency-router"}[1h]))
            > 5 * sum by (job) (rate(router_cost_usd_total{job="latency-router"}[1d] offset 1h))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The last hour cost ${{ $value | printf "%.2f" }}, over five times the mean of the day before.
      - alert: RouterSpendCapNear
        expr: |
          max by (job, scope, name, period) (
            router_spend_cap_used_usd{job="latency-router"} / (router_spend_cap_usd{job="latency-router"} > 0)
          ) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.scope }} {{ $labels.name }} has used {{ $value | humanizePercentage }} of its cap for the {{ $labels.period }}.

  - name: latency-router.gateway
    rules:
      # Neither sort of request has a budget result that the burn rate would see.
      - record: job:router_overloaded_requests:rate5m
        expr: |
          sum by (job) (
            rate(router_decisions_total{job="latency-router", backend="none", reason="overloaded"}[5m])
            or rate(router_refused_requests_total{job="latency-router", code="overloaded"}[5m])
          )

      - alert: RouterDown
        expr: max by (job) (up{job="latency-router"}) == 0 or absent(up{job="latency-router"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the gateway answers a scrape.
      - alert: RouterOverloaded
        expr: |
          job:router_overloaded_requests:rate5m{job="latency-router"}
          > 0.01 * sum by (job) (rate(router_requests_total{job="latency-router"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The gateway turns away {{ $value | printf "%.2g" }} requests a second as overloaded.
      - alert: RouterEventLoopSlow
        expr: |
          histogram_quantile(0.99, sum by (job, instance, le) (
            rate(router_event_loop_lag_seconds_bucket{job="latency-router"}[5m])
          )) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} is short of CPU, and delays tokens by {{ $value | humanizeDuration }} at p99.
      - alert: RouterPolicyErrors
        expr: sum by (job) (increase(router_policy_errors_total{job="latency-router"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The routing policy hit a bug, so a plain rule routed some requests. The log has the traceback.
      - alert: RouterStateDown
        expr: min by (job, store) (router_state_up{job="latency-router"}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Usage cannot be written to the {{ $labels.store }} store.
      - alert: RouterConfigRejected
        expr: min by (job) (router_config_last_reload_successful{job="latency-router"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The config or a key file is bad. An older one is in use, and a restart would fail.
