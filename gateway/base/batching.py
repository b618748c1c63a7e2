"""Under load, takes the requests that arrive together through each stage of their work together.

A whole call runs more code than a processor's caches and branch predictor can hold, so each call finds them
cold. One stage fits. If ten requests all parse their bodies, and then all find their routes, nine of them
find that code warm. A stage ends with:

    if batching.is_on:
        await next_turn()

A request that comes alone would only pay for the turns of the event loop, so it takes none.
"""

import types
from collections.abc import Generator

MIN_BATCH = 2
"""With fewer requests than this in a turn of the event loop, the further turns cost more than they save."""


class Batching:
    """Counts the requests that arrive in one turn of the event loop."""

    __slots__ = ("_arrived", "_usual_size", "is_on")

    def __init__(self) -> None:
        self.is_on = False
        self._arrived = 0
        self._usual_size = 0.0

    def note_arrival(self) -> None:
        """Call it when a request's task is made."""
        self._arrived += 1

    def note_start(self) -> None:
        """Call it when that task starts, which is after the last arrival of its turn."""
        if self._arrived:
            # This is a moving average, so that one straggler does not break up the batches before it.
            self._usual_size += (self._arrived - self._usual_size) / 4
            self.is_on = self._usual_size >= MIN_BATCH
            self._arrived = 0


@types.coroutine
def next_turn() -> Generator[None, None, None]:
    """Lets every other task that is ready run first. It is `asyncio.sleep(0)`, at half the cost."""
    yield


batching = Batching()
