"""Prometheus metrics. No label takes text that a client chose, and their number is capped."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Metric, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway.telemetry.record import Record

disable_created_metrics()  # type: ignore[no-untyped-call]

AUDIT_DROPPED = Counter("mcp_gateway_audit_dropped_total", "Audit lines that could not be written")
CONNECTIONS = Gauge("mcp_gateway_connections", "Open client connections")
CONNECTIONS_CUT = Counter("mcp_gateway_connections_cut_total", "Connections that we ended", ["reason"])
INSTANCES = Gauge("mcp_gateway_instances", "Running instances", ["backend"])
INSTANCE_ENDS = Counter("mcp_gateway_instance_ends_total", "Instances that ended", ["backend", "cause"])
NOTIFICATIONS_DROPPED = Counter("mcp_gateway_notifications_dropped_total", "Not sent to a slow reader")
PARKED_CALLS = Gauge("mcp_gateway_parked_calls", "Calls of legacy backends that wait for the user")
RELOADS = Counter("mcp_gateway_reloads_total", "Attempts to reload the config and policies", ["result"])
RELOAD_FAILED = Gauge("mcp_gateway_reload_failed", "1 while the files on disk are not the ones in force")
REQUESTS_OPEN = Gauge("mcp_gateway_open_requests", "Calls and streams under way")
SESSIONS = Gauge("mcp_gateway_sessions", "Legacy sessions that this replica has served lately")
TASKS = Gauge("mcp_gateway_tasks", "Tasks on the event loop")
STREAMS = Gauge("mcp_gateway_streams", "Open subscription streams")
TOOLS_WITHHELD = Counter(
    "mcp_gateway_tools_withheld_total", "Definitions left out of lists", ["backend", "reason"]
)

MAX_SERIES = 2000
"""Past this many combinations, tools and tenants are counted as `other`."""
OTHER = "other"
_SECONDS = (0.0002, 0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_BYTES = (256, 1024, 4096, 16384, 65536, 2**18, 2**20, 2**22, 2**24)
_HISTOGRAMS = (
    ("mcp_gateway_overhead_seconds", "Time in the gateway, less the backend's and the user's", _SECONDS),
    ("mcp_gateway_backend_seconds", "Time spent waiting for the backend", _SECONDS),
    ("mcp_gateway_request_bytes", "Size of request bodies", _BYTES),
    ("mcp_gateway_response_bytes", "Size of response bodies", _BYTES),
)


class _Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def buckets(self) -> list[tuple[str, float]]:
        names = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        return [(name, sum(self.counts[: index + 1])) for index, name in enumerate(names)]


class RequestMetrics(Collector):
    """What every request adds to. Plain numbers, since the library's locks would cost a tenth of a call."""

    def __init__(self, by_tenant: bool) -> None:
        self.by_tenant = by_tenant
        self._requests: dict[tuple[str, ...], int] = {}
        self._truncated: dict[str, int] = defaultdict(int)
        self._histograms: dict[tuple[str, str], list[_Histogram]] = {}

    def count(self, record: Record, method: str, tool: str, waited_ms: float) -> None:
        """`method` and `tool` are given apart from the record: as labels they must be ones we know."""
        tenant = record.tenant if self.by_tenant else ""
        labels = (method, record.backend, tool, record.decision, record.outcome, tenant)
        if labels not in self._requests and len(self._requests) >= MAX_SERIES:
            labels = (
                method,
                record.backend,
                tool and OTHER,
                record.decision,
                record.outcome,
                tenant and OTHER,
            )
        self._requests[labels] = self._requests.get(labels, 0) + 1
        histograms = self._histograms.get((method, record.backend))
        if histograms is None:
            histograms = self._histograms[method, record.backend] = [
                _Histogram(each[2]) for each in _HISTOGRAMS
            ]
        overhead, backend, request_size, response_size = histograms
        overhead.observe(max(record.duration_ms - record.backend_ms - waited_ms, 0) / 1000)
        if record.backend_ms:
            backend.observe(record.backend_ms / 1000)
        request_size.observe(record.request_bytes)
        response_size.observe(record.response_bytes)
        if record.truncated:
            self._truncated[record.backend] += 1

    def collect(self) -> Iterator[Metric]:
        labels = ["method", "backend", "tool", "decision", "outcome", "tenant"]
        requests = CounterMetricFamily("mcp_gateway_requests", "Requests, refused ones too", labels=labels)
        for values, count in self._requests.items():
            requests.add_metric(values, count)
        yield requests
        truncated = CounterMetricFamily(
            "mcp_gateway_truncations", "Results that were cut", labels=["backend"]
        )
        for backend, count in self._truncated.items():
            truncated.add_metric([backend], count)
        yield truncated
        for index, (name, description, _) in enumerate(_HISTOGRAMS):
            family = HistogramMetricFamily(name, description, labels=["method", "backend"])
            for values, histograms in self._histograms.items():
                if any(histograms[index].counts):
                    family.add_metric(values, histograms[index].buckets(), histograms[index].total)
            yield family
