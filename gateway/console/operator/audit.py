"""The search of recent audit lines."""

import asyncio
import math
import time

from starlette.responses import Response

from gateway.console.layout import PAGE_SIZE
from gateway.console.operator.charts import PERIODS
from gateway.console.operator.visit import Visit, csv_file
from gateway.ops.errors import OperationError
from gateway.ops.reports import AuditPage, AuditRequest
from gateway.ops.text import csv_text
from gateway.telemetry.reasons import in_words
from gateway.telemetry.record import ACTION_PREFIX

MAX_EXPORTED = 1000
_COLUMNS = (
    "tenant",
    "user",
    "name",
    "client",
    "method",
    "backend",
    "tool",
    "decision",
    "outcome",
    "rule",
    "detail",
    "duration_ms",
)


async def show(visit: Visit) -> Response:
    problem: tuple[str, ...] = ()
    try:
        found = await _search(visit, PAGE_SIZE)
    except OperationError as error:  # The form stays, so that a mistyped name can be corrected.
        found, problem = AuditPage(lines=[]), error.lines
    return await visit.render(
        "audit.html",
        found=found,
        problem=problem,
        periods=[(each.name, f"The last {each.title}") for each in PERIODS.values()],
        in_words=in_words,
        most=MAX_EXPORTED,
    )


async def export(visit: Visit) -> Response:
    found = await _search(visit, MAX_EXPORTED)
    rows = ([line.time.isoformat(), *(str(getattr(line, name)) for name in _COLUMNS)] for line in found.lines)
    return csv_file("audit.csv", await asyncio.to_thread(csv_text, ("time", *_COLUMNS), rows))


async def _search(visit: Visit, limit: int) -> AuditPage:
    kind, period = visit.given("kind"), PERIODS.get(visit.given("period") or "")
    request = AuditRequest(
        tenant=visit.typed("tenant"),
        user=visit.typed("user"),
        backend=visit.given("backend"),
        tool=visit.typed("tool"),
        method={"calls": "tools/call", "actions": ACTION_PREFIX}.get(kind or ""),
        outcome=visit.given("outcome"),
        text=visit.typed("text"),
        denied=kind == "refused",
        since=time.time() - period.seconds if period else 0,
        before=_moment(visit.given("before")),
        limit=limit,
    )
    return await visit.operations.history.search(visit.operator, request)


def _moment(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        moment = float(text)
    except ValueError:
        moment = math.nan
    if not 0 < moment < 2**33:
        raise OperationError("The `before` of this address is not a time. Open the audit log again.")
    return moment
