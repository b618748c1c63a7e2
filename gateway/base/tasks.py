"""Background tasks that cannot be lost or fail in silence."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)
# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        log.error("a background task failed", exc_info=task.exception())


class SingleFlight(Generic[T]):
    """Concurrent callers with one key share one run, which none of them can cancel for the others."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, asyncio.Task[T]] = {}

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        flight = self._flights.get(key)
        if flight is None:
            flight = self._flights[key] = asyncio.create_task(work())
            flight.add_done_callback(lambda _: self._land(key))
        return await asyncio.shield(flight)

    async def finish(self) -> None:
        if self._flights:
            await asyncio.wait(self._flights.values())

    def _land(self, key: Hashable) -> None:
        flight = self._flights.pop(key)
        if not flight.cancelled():
            flight.exception()  # Its callers may all have left.
