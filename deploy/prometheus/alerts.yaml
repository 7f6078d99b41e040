# Example rules for a scrape job named gpusched. The limits suit the default intervals.
groups:
  - name: gpusched
    rules:
      - alert: GpuschedTeardownStuck
        expr: gpusched_stuck_teardowns > 0
        labels: {severity: page}
        annotations:
          summary: A machine could not be ended and may be billing. See `gpusched status`.
      - alert: GpuschedOrphan
        expr: gpusched_orphans > 0
        labels: {severity: page}
        annotations:
          summary: A machine looks like ours and has no order. See `gpusched reap`.
      - alert: GpuschedNoWorker
        expr: gpusched_workers == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No worker is up, so no job starts and no machine is torn down.
      - alert: GpuschedBrokerDown
        expr: gpusched_broker_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The broker does not answer.
      - alert: GpuschedUnobserved
        expr: up{job="gpusched"} == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The dashboard or the database is down, so no other rule here can fire.
      - alert: GpuschedStepsLag
        expr: max(gpusched_step_lag_seconds) > 60
        for: 5m
        labels: {severity: warn}
        annotations:
          summary: Due steps wait over a minute. Check beat, or add workers.
      - alert: GpuschedScanStale
        expr: gpusched_scan_age_seconds{provider!~"local@.*"} > 600
        labels: {severity: warn}
        annotations:
          summary: "{{ $labels.provider }} has had no good scan for 10 minutes. Check beat and its key."
      - alert: GpuschedProviderFailing
        expr: increase(gpusched_provider_errors_total[15m]) > 20
        labels: {severity: warn}
        annotations:
          summary: "Calls to {{ $labels.provider }} keep failing. See `gpusched doctor`."
      - alert: GpuschedProviderPaused
        expr: gpusched_provider_paused == 1
        labels: {severity: warn}
        annotations:
          summary: "Nothing is bought on {{ $labels.provider }}. Check its balance and key."
      - alert: GpuschedBudgetNearlySpent
        expr: sum without (provider) (gpusched_spent_today_usd) > 0.9 * gpusched_daily_budget_usd
        labels: {severity: warn}
        annotations:
          summary: Over 90% of today's budget is spent.
