"""OpenTelemetry, set up by its standard variables. Its libraries are imported only if they ask for it."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gateway import __version__

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer

log = logging.getLogger(__name__)

FLUSH_SECONDS = 3


class CannotTrace(Exception):
    """The OTEL_* variables ask for something that cannot be done. The message says what to change."""


@contextmanager
def tracing() -> "Iterator[Tracer | None]":
    """Gives a tracer, or None if tracing is off, and sends the last spans on exit."""
    if not _is_asked_for():
        yield None
        return
    provider = _provider()
    try:
        yield provider.get_tracer("mcp-gateway", __version__)
    finally:
        # On its own, the library would wait half a minute for a collector that is down.
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning(
                "the collector did not take the last spans, so they are lost; check "
                "OTEL_EXPORTER_OTLP_ENDPOINT"
            )


def _variable(*names: str) -> str:
    """Returns the value of the first of these OTEL_* variables that is set, in lower case."""
    for name in names:
        if value := os.environ.get(f"OTEL_{name}", "").strip().lower():
            return value
    return ""


def _is_asked_for() -> bool:
    if _variable("SDK_DISABLED") == "true" or _variable("TRACES_EXPORTER") == "none":
        return False
    return bool(_variable("TRACES_EXPORTER", "EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT"))


def _provider() -> "TracerProvider":
    if _variable("TRACES_EXPORTER") not in ("", "otlp"):
        raise CannotTrace("OTEL_TRACES_EXPORTER must be otlp or none")
    if _variable("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") not in ("", "http/protobuf"):
        raise CannotTrace("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which is usually on port 4318")
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise CannotTrace(
            "OTEL_* variables ask for traces, which need the extra `otel`. In the gateway's source folder, "
            'run: pip install ".[otel]". To do without, set OTEL_TRACES_EXPORTER=none.'
        ) from None
    # They would log each malformed `traceparent` and `tracestate`, which any client can send.
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)
    ours = Resource.create({"service.name": "mcp-gateway", "service.version": __version__})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    try:
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        raise CannotTrace(f"an OTEL_* variable is not valid: {error}") from None
    return provider
