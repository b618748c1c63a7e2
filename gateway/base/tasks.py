"""Background tasks that cannot be lost or fail in silence."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from prometheus_client import Counter

from gateway.base.backoff import back_off

T = TypeVar("T")

STABLE_SECONDS = 60
"""A supervised task that ran this long before it failed is restarted with the shortest delay."""

log = logging.getLogger(__name__)
FAILURES = Counter("mcp_gateway_task_failures_total", "Background tasks that raised an exception", ["task"])
FAILURES.labels("other")  # A series that starts at zero lets an alert see its first failure.
# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task that cannot be garbage collected while it runs, and whose exception is logged."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        FAILURES.labels("other").inc()
        log.error("a background task failed, which is a bug", exc_info=task.exception())


def supervise(name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
    """Runs `work()` until it returns or is cancelled. If it raises, that is logged and counted, and it
    is started again after a delay. Every loop that the gateway depends on is started this way.

    `name` labels a metric, so it must be a fixed word.
    """

    async def run() -> None:
        failures = 0
        while True:
            began = time.monotonic()
            try:
                return await work()
            except Exception:
                FAILURES.labels(name).inc()
                log.exception("the background task %r failed, and will be restarted; this is a bug", name)
            failures = 1 if time.monotonic() - began > STABLE_SECONDS else failures + 1
            await asyncio.sleep(back_off(failures))

    FAILURES.labels(name)
    return spawn(run())


class SingleFlight(Generic[T]):
    """Concurrent callers with one key share one run, which none of them can cancel for the others."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self._tasks.get(key)
        if task is None:
            task = self._tasks[key] = asyncio.create_task(work())
            task.add_done_callback(lambda _: self._forget(key))
        return await asyncio.shield(task)

    async def finish(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    def _forget(self, key: Hashable) -> None:
        task = self._tasks.pop(key)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio would log it, if all its callers have left.
