groups:
  - name: llmtop
    rules:
      - alert: ModelServerGone
        expr: llmtop_up == 0
        for: 2m
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} is gone."
      - alert: LlmtopMonitorGone
        expr: up{job="llmtop"} == 0
        for: 5m
        annotations:
          summary: "The monitor on {{ $labels.instance }} does not answer."
      - alert: ClientsWaitForNothing
        expr: |
          sum by (instance, server) (rate(llmtop_wait_seconds_total{part=~"load|queue|reread|stalled"}[10m]))
            / sum by (instance, server) (rate(llmtop_wait_seconds_total[10m])) > 0.5
        for: 10m
        annotations:
          summary: "{{ $value | humanizePercentage }} of the wait on {{ $labels.server }} was for no new token."
          description: "To learn why, run on {{ $labels.instance }}: llmtop history --since 30m"
      - alert: SlowFirstTokens
        expr: |
          histogram_quantile(0.95,
            sum by (instance, server, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket[10m]))) > 5
        for: 10m
        annotations:
          summary: "One request in twenty on {{ $labels.server }} waits over 5 s for its first token."
      - alert: LastingFinding
        expr: llmtop_finding{name!="memory_growth"} == 1
        for: 15m
        annotations:
          summary: "{{ $labels.server }} has had the finding {{ $labels.name }} for a quarter of an hour."
