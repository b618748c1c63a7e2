"""The metrics that every request adds to. No label takes a client's text, and their number is capped."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway.telemetry.record import Record

MAX_SERIES = 2000
"""Past this many combinations, tools and tenants are counted as `other`."""
OTHER = "other"
_NO_BACKEND_TIME = -1
"""Stands for the backend time of a request that reached no backend."""
_SECONDS = (0.0002, 0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_BYTES = (256, 1024, 4096, 16384, 65536, 2**18, 2**20, 2**22, 2**24)
_HISTOGRAMS = (
    (
        "mcp_gateway_overhead_seconds",
        "Time that a request spent in the gateway, without its waits for the backend and the user",
        _SECONDS,
    ),
    ("mcp_gateway_backend_seconds", "Time spent waiting for the backend", _SECONDS),
    ("mcp_gateway_request_bytes", "Size of request bodies", _BYTES),
    ("mcp_gateway_response_bytes", "Size of response bodies", _BYTES),
)


class _Histograms:
    """The histograms of one method and backend. Observations are put into buckets in batches, for speed."""

    def __init__(self) -> None:
        self.pending: list[tuple[float, float, int, int]] = []
        self.counts = [[0] * (len(bounds) + 1) for _, _, bounds in _HISTOGRAMS]
        """For each histogram, how many observations were at most each bound."""
        self.totals = [0.0] * len(_HISTOGRAMS)

    def flush(self) -> None:
        for index, column in enumerate(zip(*self.pending, strict=True)):
            values = sorted(column)
            del values[: bisect_left(values, 0)]  # Leaves out each _NO_BACKEND_TIME.
            self.totals[index] += sum(values)
            for position, bound in enumerate((*_HISTOGRAMS[index][2], math.inf)):
                self.counts[index][position] += bisect_right(values, bound)
        self.pending.clear()


class _Series(msgspec.Struct):
    """The requests that have one combination of labels."""

    histograms: _Histograms
    requests: int = 0


class RequestMetrics(Collector):
    """Counts requests in plain numbers, since the Prometheus library's locks would cost a tenth of a call."""

    def __init__(self, by_tenant: bool) -> None:
        self.by_tenant = by_tenant
        self._series: dict[tuple[str, ...], _Series] = {}
        self._truncated: dict[str, int] = defaultdict(int)
        self._histograms: dict[tuple[str, str], _Histograms] = defaultdict(_Histograms)

    def count(self, record: Record, method: str, tool: str, waited_ms: float) -> None:
        """The labels `method` and `tool` do not come from the record, where they may be a client's text."""
        tenant = record.tenant if self.by_tenant else ""
        labels = (method, record.backend, tool, record.decision, record.outcome, tenant)
        series = self._series.get(labels) or self._new_series(*labels)
        series.requests += 1
        overhead = abs(record.duration_ms - record.backend_ms - waited_ms) / 1000
        backend_seconds = record.backend_ms / 1000 or _NO_BACKEND_TIME
        pending = series.histograms.pending
        pending.append((overhead, backend_seconds, record.request_bytes, record.response_bytes))
        if len(pending) >= 256:
            series.histograms.flush()
        if record.truncated:
            self._truncated[record.backend] += 1

    def _new_series(
        self, method: str, backend: str, tool: str, decision: str, outcome: str, tenant: str
    ) -> _Series:
        if len(self._series) >= MAX_SERIES:
            tool, tenant = OTHER if tool else "", OTHER if tenant else ""
        labels = (method, backend, tool, decision, outcome, tenant)
        return self._series.setdefault(labels, _Series(self._histograms[method, backend]))

    def total(self) -> int:
        return sum(series.requests for series in self._series.values())

    def collect(self) -> Iterator[Metric]:
        labels = ["method", "backend", "tool", "decision", "outcome", "tenant"]
        requests = CounterMetricFamily(
            "mcp_gateway_requests", "Requests that have ended, including refused ones", labels=labels
        )
        for values, series in self._series.items():
            requests.add_metric(values, series.requests)
        yield requests
        truncated = CounterMetricFamily(
            "mcp_gateway_truncations", "Results that were cut to `output_size`", labels=["backend"]
        )
        for backend, count in self._truncated.items():
            truncated.add_metric([backend], count)
        yield truncated
        for index, (name, description, bounds) in enumerate(_HISTOGRAMS):
            family = HistogramMetricFamily(name, description, labels=["method", "backend"])
            names = [*(str(float(bound)) for bound in bounds), "+Inf"]
            for values, histograms in self._histograms.items():
                histograms.flush()
                if histograms.counts[index][-1]:
                    buckets = list(zip(names, histograms.counts[index], strict=True))
                    family.add_metric(values, buckets, histograms.totals[index])
            yield family
