# docs/operations.md has more on each.
# A counter with labels first appears with the value 1, which `increase` cannot see. `unless ... offset` catches that.
groups:
  - name: mcp-gateway
    rules:
      - alert: GatewayDown
        expr: absent(up{job="mcp-gateway"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica answers.
          description: Read its log. A bad config stops start-up, and is reported with its file and line.

      - alert: GatewayReplicaDown
        expr: up{job="mcp-gateway"} == 0 and max_over_time(up{job="mcp-gateway"}[1d]) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica does not answer.
          description: Read its log. A bad config stops start-up, and is reported with its file and line.

      - alert: GatewayRedisDown
        expr: mcp_gateway_redis_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot reach Redis.
          description: Bring Redis back. The gateway needs no restart.

      - alert: GatewayAuditFailing
        expr: mcp_gateway_audit_failing == 1
        labels: {severity: critical}
        annotations:
          summary: Audit lines cannot be written.
          description: Calls are refused meanwhile. Free the disk, or unblock whatever reads standard output.

      - alert: GatewayAuditLinesDropped
        expr: increase(mcp_gateway_audit_dropped_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Audit lines have been dropped.
          description: Free the disk, or unblock whatever reads standard output.

      - alert: GatewayHistoryFailing
        expr: mcp_gateway_history_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Audit lines cannot be added to the history that operators search.
          description: Free the disk that holds data_dir.

      - alert: GatewayReloadFailed
        expr: mcp_gateway_reload_failed == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The config or policies on disk are not the ones in force.
          description: Run `mcp-gateway check`, and fix what it reports before any restart.

      - alert: GatewayKeysStale
        expr: |
          increase(mcp_gateway_key_refreshes_total{outcome="failed"}[10m]) > 0
          unless ignoring (outcome) increase(mcp_gateway_key_refreshes_total{outcome="ok"}[10m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: An issuer's signing keys cannot be fetched.
          description: Restore the way to the provider. Once key_grace has passed, its tokens get 503.

      - alert: GatewayBackendDown
        expr: min by (backend) (mcp_gateway_backend_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The backend {{ $labels.backend }} does not answer its health probe.
          description: "`mcp-gateway status` shows its last error."

      # Some servers also answer a bad query with an error, so this takes more than the next alert does.
      - alert: GatewayBackendErrors
        expr: |
          sum by (backend) (rate(mcp_gateway_requests_total{outcome="backend_error"}[5m]))
          / sum by (backend) (rate(mcp_gateway_requests_total{backend!="", decision="allow"}[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The backend {{ $labels.backend }} answers over half of its calls with an error.
          description: "`mcp-gateway status` shows its last error."

      - alert: GatewayBackendFailing
        expr: |
          sum by (backend) (rate(mcp_gateway_requests_total{outcome=~"backend_(down|auth|credential)|bad_reply|timeout"}[5m]))
          / sum by (backend) (rate(mcp_gateway_requests_total{backend!="", decision="allow"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the calls to {{ $labels.backend }} get no answer.
          description: "`mcp-gateway audit --backend {{ $labels.backend }}` shows the causes."

      - alert: GatewayInstancesFailing
        expr: sum by (backend) (increase(mcp_gateway_instance_ends_total{cause=~"failed|frozen"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: The instances of {{ $labels.backend }} keep dying.
          description: The gateway's log has what they wrote to standard error.

      - alert: GatewayAtCapacity
        expr: |
          sum by (backend, outcome) (rate(mcp_gateway_requests_total{outcome=~"instances|backend_(busy|concurrency)"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls are refused because {{ $labels.backend }} is full.
          description: "`detail` in the audit log names the limit. Raise it, or shorten the backend's `idle`."

      - alert: GatewayToolsWithheld
        expr: |
          sum by (backend, reason) (
            increase(mcp_gateway_tools_withheld_total[1h]) > 0
            or mcp_gateway_tools_withheld_total unless mcp_gateway_tools_withheld_total offset 1h
          )
        labels: {severity: warning}
        annotations:
          summary: Tools or other items of {{ $labels.backend }} are kept from clients.
          description: The log says why. If they have changed, review them with `mcp-gateway pin`.

      - alert: GatewayInternalErrors
        expr: |
          sum by (instance) (
            increase(mcp_gateway_requests_total{outcome="internal"}[15m]) > 0
            or mcp_gateway_requests_total{outcome="internal"} unless mcp_gateway_requests_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: The gateway failed on a request.
          description: This is a bug. Report it with the traceback from the log.

      - alert: GatewayTasksFailing
        expr: sum by (instance) (increase(mcp_gateway_task_failures_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A background task of the gateway has failed.
          description: This is a bug. Report it with the traceback from the log.

      - alert: GatewaySlow
        expr: |
          histogram_quantile(0.9, sum by (instance, le) (rate(mcp_gateway_overhead_seconds_bucket{method="tools/call"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of calls spend over 100 ms in the gateway.
          description: A replica uses one core, so add another. Check the latency of Redis too.
