"""Prometheus metrics of the process and its instances."""

from prometheus_client import Counter, Gauge, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

AUDIT_DROPPED = Counter("mcp_gateway_audit_dropped_total", "Audit lines that could not be written")
AUDIT_FAILING = Gauge("mcp_gateway_audit_failing", "1 while audit lines cannot be written")
BACKEND_UP = Gauge("mcp_gateway_backend_up", "1 if the backend answers, and 0 if it does not", ["backend"])
CONNECTIONS = Gauge("mcp_gateway_connections", "Open client connections")
THROTTLED = Counter(
    "mcp_gateway_throttled_requests_total", "Requests over `address_rate`, by what was done", ["action"]
)
CONNECTIONS_CUT = Counter(
    "mcp_gateway_connections_cut_total",
    "Client connections that the gateway closed early, by reason",
    ["reason"],
)
HISTORY_FAILING = Gauge(
    "mcp_gateway_history_failing", "1 while audit lines cannot be added to the searchable history"
)
FLOW_RULES = Counter(
    "mcp_gateway_flow_rules_total",
    "Calls that a flow rule covered, by rule and by what was done",
    ["rule", "action"],
)
INSTANCES = Gauge(
    "mcp_gateway_instances",
    "Running instances of a backend: child processes, or sessions with an HTTP server",
    ["backend"],
)
INSTANCE_ENDS = Counter(
    "mcp_gateway_instance_ends_total", "Instances of a backend that ended, by cause", ["backend", "cause"]
)
LOG_LINES_DROPPED = Counter("mcp_gateway_log_lines_dropped_total", "Log lines that could not be written")
PARKED_CALLS = Gauge(
    "mcp_gateway_parked_calls",
    "Calls that a backend of MCP's 2025 revisions holds open while it waits for the user's answer",
)
RELOADS = Counter("mcp_gateway_reloads_total", "Attempts to reload the config and policies", ["result"])
RELOAD_FAILED = Gauge("mcp_gateway_reload_failed", "1 while the files on disk are not the ones in force")
REQUESTS_OPEN = Gauge("mcp_gateway_open_requests", "Calls and streams under way")
SESSIONS = Gauge("mcp_gateway_sessions", "Client sessions that this replica has served lately")
TASKS = Gauge("mcp_gateway_tasks", "Tasks on the event loop")
STREAMS = Gauge("mcp_gateway_streams", "Open subscription streams")
TOOLS_WITHHELD = Counter(
    "mcp_gateway_tools_withheld_total",
    "Times that a tool, prompt or resource was left out of a list, by reason",
    ["backend", "reason"],
)
