# promtool test rules rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: An outage pages within the hour, and the page ends soon after the outage does
    interval: 1m
    input_series:
      - series: router_budget_total{job="latency-router", class="realtime", result="met"}
        values: 0+100x120 12000x19 12000+100x30
      - series: router_budget_total{job="latency-router", class="realtime", result="missed"}
        values: 0x120 100+100x19 2000x30
      - series: router_budget_target_ratio{job="latency-router", class="realtime"}
        values: 0.99x171
    alert_rule_test:
      - {eval_time: 125m, alertname: RouterBudgetBurnFast}
      - eval_time: 135m
        alertname: RouterBudgetBurnFast
        exp_alerts:
          - exp_labels: {job: latency-router, class: realtime, severity: critical}
            exp_annotations:
              summary: Class realtime missed 25% of its budgets in the last hour.
      - {eval_time: 150m, alertname: RouterBudgetBurnFast}

  - name: Each class is judged by its own target, over all replicas
    interval: 1m
    input_series:
      # 10% missed, all on one replica.
      - series: router_budget_total{job="latency-router", instance="a", class="realtime", result="met"}
        values: 0+90x30
      - series: router_budget_total{job="latency-router", instance="b", class="realtime", result="missed"}
        values: 0+10x30
      - series: router_budget_target_ratio{job="latency-router", instance="a", class="realtime"}
        values: 0.99x30
      - series: router_budget_target_ratio{job="latency-router", instance="b", class="realtime"}
        values: 0.99x30
      - series: router_budget_total{job="latency-router", class="batch", result="met"}
        values: 0+90x30
      - series: router_budget_total{job="latency-router", class="batch", result="missed"}
        values: 0+10x30
      - series: router_budget_target_ratio{job="latency-router", class="batch"}
        values: 0.9x30
    alert_rule_test:
      - {eval_time: 30m, alertname: RouterBudgetBurnFast}
      - eval_time: 30m
        alertname: RouterBudgetBurnSlow
        exp_alerts:
          - exp_labels: {job: latency-router, class: realtime, severity: warning}
            exp_annotations:
              summary: Class realtime missed 10% of its budgets in the last 6 hours.

  - name: A loose target still pages when everything is missed
    interval: 1m
    input_series:
      - series: router_budget_total{job="latency-router", class="batch", result="missed"}
        values: 0+10x10
      - series: router_budget_target_ratio{job="latency-router", class="batch"}
        values: 0.8x10
    alert_rule_test:
      - eval_time: 10m
        alertname: RouterBudgetBurnFast
        exp_alerts:
          - exp_labels: {job: latency-router, class: batch, severity: critical}
            exp_annotations:
              summary: Class batch missed 100% of its budgets in the last hour.

  - name: A few misses in a quiet class, and callers who leave, raise nothing
    interval: 1m
    input_series:
      - series: router_budget_total{job="latency-router", class="voice", result="missed"}
        values: 0+0.25x30
      - series: router_budget_total{job="latency-router", class="voice", result="cancelled"}
        values: 0+100x30
      - series: router_budget_target_ratio{job="latency-router", class="voice"}
        values: 0.99x30
    alert_rule_test:
      - {eval_time: 30m, alertname: RouterBudgetBurnFast}
      - {eval_time: 30m, alertname: RouterBudgetBurnSlow}

  - name: A backend is down when no endpoint serves, or when it has none
    interval: 1m
    input_series:
      - {series: 'router_backend_info{job="latency-router", backend="gpu"}', values: 1x10}
      - {series: 'router_backend_info{job="latency-router", backend="tpu"}', values: 1x10}
      - {series: 'router_backend_info{job="latency-router", backend="groq"}', values: 1x10}
      - {series: 'router_backend_info{job="latency-router", backend="pods"}', values: 1x10}
      # One that is back after an outage stays half open until it is used.
      - {series: 'router_backend_info{job="latency-router", backend="idle"}', values: 1x10}
      - series: router_endpoint_healthy{job="latency-router", backend="idle", endpoint="idle"}
        values: 1x10
      # One that is all drained is no fault. One that is half drained and half dead is.
      - {series: 'router_backend_info{job="latency-router", backend="spare"}', values: 1x10}
      - series: router_endpoint_state{job="latency-router", backend="spare", endpoint="spare", state="drained"}
        values: 1x10
      - series: router_endpoint_state{job="latency-router", backend="tpu", endpoint="tpu#2", state="drained"}
        values: 1x10
      - series: router_endpoint_state{job="latency-router", backend="tpu", endpoint="tpu", state="drained"}
        values: 0x10
      - series: router_endpoint_state{job="latency-router", backend="gpu", endpoint="gpu#1", state="up"}
        values: 0x10
      - series: router_endpoint_state{job="latency-router", backend="gpu", endpoint="gpu#2", state="up"}
        values: 1x10
      - series: router_endpoint_state{job="latency-router", backend="tpu", endpoint="tpu", state="up"}
        values: 0x10
      - series: router_backend_info{job="latency-router", backend="at-zero"}
        values: 1x10
      - series: router_desired_replicas{job="latency-router", backend="at-zero"}
        values: 0x10
      - series: router_endpoint_state{job="latency-router", backend="groq", endpoint="groq", state="resting"}
        values: 1x10
    alert_rule_test:
      - eval_time: 10m
        alertname: RouterBackendDown
        exp_alerts:
          - exp_labels: {job: latency-router, backend: tpu, severity: warning}
            exp_annotations: {summary: Backend tpu has no endpoint in rotation.}
          - exp_labels: {job: latency-router, backend: pods, severity: warning}
            exp_annotations: {summary: Backend pods has no endpoint in rotation.}

  - name: Quotas and caps warn before they run out
    interval: 1m
    input_series:
      - series: router_quota_remaining{job="latency-router", backend="groq", resource="tokens"}
        values: 900x4 50x15
      - series: router_quota_limit{job="latency-router", backend="groq", resource="tokens"}
        values: 1000x20
      - series: router_spend_cap_used_usd{job="latency-router", scope="key", name="web", period="day"}
        values: 10x9 48x10
      - series: router_spend_cap_usd{job="latency-router", scope="key", name="web", period="day"}
        values: 50x20
      # A cap of nothing is a way to keep a key on owned hardware.
      - series: router_spend_cap_used_usd{job="latency-router", scope="key", name="free", period="day"}
        values: 1x20
      - series: router_spend_cap_usd{job="latency-router", scope="key", name="free", period="day"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 10m, alertname: RouterQuotaLow}
      - {eval_time: 10m, alertname: RouterSpendCapNear}
      - eval_time: 20m
        alertname: RouterQuotaLow
        exp_alerts:
          - exp_labels: {job: latency-router, backend: groq, resource: tokens, severity: warning}
            exp_annotations: {summary: Backend groq has 5% of its tokens left.}
      - eval_time: 20m
        alertname: RouterSpendCapNear
        exp_alerts:
          - exp_labels: {job: latency-router, scope: key, name: web, period: day, severity: warning}
            exp_annotations: {summary: The key web has used 96% of its cap for the day.}

  - name: Steady spending is no surge, and tenfold spending is
    interval: 1m
    input_series:
      - series: router_cost_usd_total{job="latency-router", backend="groq"}
        values: 0+0.1x1500 151+1x60
    alert_rule_test:
      - {eval_time: 1500m, alertname: RouterSpendSurge}
      - eval_time: 1561m
        alertname: RouterSpendSurge
        exp_alerts:
          - exp_labels: {job: latency-router, severity: warning}
            exp_annotations:
              summary: The last hour cost $60.00, over five times the mean of the day before.

  - name: Replicas add up their metered dollars and tokens, but not their fixed dollars
    interval: 1m
    input_series:
      - {series: 'router_cost_usd_total{job="latency-router", instance="a", backend="tpu"}', values: 0+15x10}
      - {series: 'router_cost_usd_total{job="latency-router", instance="b", backend="tpu"}', values: 0+15x10}
      - {series: 'router_fixed_cost_usd_total{job="latency-router", instance="a", backend="gpu"}', values: 0+15x10}
      - {series: 'router_fixed_cost_usd_total{job="latency-router", instance="b", backend="gpu"}', values: 0+15x10}
      - {series: 'router_tokens_total{job="latency-router", instance="a", backend="gpu", type="output"}', values: 0+600x10}
      - {series: 'router_tokens_total{job="latency-router", instance="b", backend="gpu", type="output"}', values: 0+600x10}
    promql_expr_test:
      - expr: sum(job_backend:router_cost_usd:per_hour_5m)
        eval_time: 10m
        exp_samples: [{labels: "{}", value: 1800}]
      - expr: sum(job_backend:router_fixed_cost_usd:per_hour_5m)
        eval_time: 10m
        exp_samples: [{labels: "{}", value: 900}]
      - expr: sum(job_backend_type:router_tokens:rate5m)
        eval_time: 10m
        exp_samples: [{labels: "{}", value: 20}]

  - name: The gateway is down when its last replica is, and when it has none
    interval: 1m
    input_series:
      - {series: 'up{job="latency-router", instance="a"}', values: 0x19 stale}
      - {series: 'up{job="latency-router", instance="b"}', values: 1x9 0x9 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: RouterDown}
      - eval_time: 15m
        alertname: RouterDown
        exp_alerts: &down
          - exp_labels: {job: latency-router, severity: critical}
            exp_annotations: {summary: No replica of the gateway answers a scrape.}
      - {eval_time: 30m, alertname: RouterDown, exp_alerts: *down}

  - name: Requests turned away at the door and from the queue both count as overload
    interval: 1m
    input_series:
      - {series: 'router_requests_total{job="latency-router", result="met"}', values: 0+6000x30}
      - series: router_decisions_total{job="latency-router", backend="none", reason="overloaded"}
        values: 0+30x30
      - series: router_refused_requests_total{job="latency-router", code="overloaded"}
        values: 0x15 90+90x14
    alert_rule_test:
      - {eval_time: 15m, alertname: RouterOverloaded}
      - eval_time: 30m
        alertname: RouterOverloaded
        exp_alerts:
          - exp_labels: {job: latency-router, severity: critical}
            exp_annotations: {summary: The gateway turns away 2 requests a second as overloaded.}

  - name: One exception in the policy is reported, for 15 minutes
    interval: 1m
    input_series:
      - {series: 'router_policy_errors_total{job="latency-router", instance="a"}', values: 0x30}
      - {series: 'router_policy_errors_total{job="latency-router", instance="b"}', values: 0x5 1x24}
    alert_rule_test:
      - {eval_time: 5m, alertname: RouterPolicyErrors, exp_alerts: []}
      - eval_time: 7m
        alertname: RouterPolicyErrors
        exp_alerts:
          - exp_labels: {job: latency-router, severity: warning}
            exp_annotations:
              summary: The routing policy hit a bug, so a plain rule routed some requests. The log has the traceback.
      - {eval_time: 25m, alertname: RouterPolicyErrors, exp_alerts: []}

  - name: One replica's troubles are reported
    interval: 1m
    input_series:
      - {series: 'router_event_loop_lag_seconds_bucket{job="latency-router", instance="a", le="0.05"}', values: 0+600x15}
      - {series: 'router_event_loop_lag_seconds_bucket{job="latency-router", instance="a", le="+Inf"}', values: 0+600x15}
      - {series: 'router_event_loop_lag_seconds_bucket{job="latency-router", instance="b", le="0.05"}', values: 0+480x15}
      - {series: 'router_event_loop_lag_seconds_bucket{job="latency-router", instance="b", le="0.25"}', values: 0+600x15}
      - {series: 'router_event_loop_lag_seconds_bucket{job="latency-router", instance="b", le="+Inf"}', values: 0+600x15}
      - {series: 'router_state_up{job="latency-router", instance="a", store="shared"}', values: 1x15}
      - {series: 'router_state_up{job="latency-router", instance="b", store="shared"}', values: 0x15}
      - {series: 'router_config_last_reload_successful{job="latency-router", instance="a"}', values: 1x15}
      - {series: 'router_config_last_reload_successful{job="latency-router", instance="b"}', values: 0x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: RouterEventLoopSlow
        exp_alerts:
          - exp_labels: {job: latency-router, instance: b, severity: warning}
            exp_annotations:
              summary: Replica b is short of CPU, and delays tokens by 240ms at p99.
      - eval_time: 15m
        alertname: RouterStateDown
        exp_alerts:
          - exp_labels: {job: latency-router, store: shared, severity: warning}
            exp_annotations: {summary: Usage cannot be written to the shared store.}
      - eval_time: 15m
        alertname: RouterConfigRejected
        exp_alerts:
          - exp_labels: {job: latency-router, severity: warning}
            exp_annotations:
              summary: The config or a key file is bad. An older one is in use, and a restart would fail.
