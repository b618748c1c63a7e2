"""Coarse timers for deadlines that almost never fire.

Every call sets two timers and cancels them again. Here all the deadlines within one tick share a timer of the
event loop, and each is only a dictionary entry. That saves about a microsecond for each.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TypeAlias

from gateway.base.tasks import FAILURES

log = logging.getLogger(__name__)

TICKS_PER_SECOND = 20
LONG_SECONDS = 20

Bucket: TypeAlias = dict[Callable[[], object], None]


class Timers:
    """Groups callbacks into buckets by the tick at which they are due."""

    def __init__(self) -> None:
        self._buckets: dict[int, Bucket] = {}

    def after(self, seconds: float, callback: Callable[[], object]) -> Bucket:
        """Calls back up to a tick late, or a second for long waits. To cancel, pop it from the bucket."""
        now = time.monotonic()
        tick = int((now + seconds) * TICKS_PER_SECOND) + 1
        if seconds > LONG_SECONDS:
            # An emptied bucket stays until it is due. Rounding up to a whole second keeps such buckets few.
            tick += -tick % TICKS_PER_SECOND
        bucket = self._buckets.get(tick)
        if bucket is None:
            bucket = self._buckets[tick] = {}
            asyncio.get_running_loop().call_later(tick / TICKS_PER_SECOND - now, self._fire, tick)
        bucket[callback] = None
        return bucket

    def _fire(self, tick: int) -> None:
        bucket = self._buckets.pop(tick)
        while bucket:
            try:
                bucket.popitem()[0]()
            except Exception:  # The other deadlines of this tick must still fire.
                FAILURES.labels("other").inc()
                log.exception("a timer's callback failed, which is a bug")


timers = Timers()
