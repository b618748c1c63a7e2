"""Long loops that must stay on the event loop, since they use its caches. They run a slice at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from gateway.base.tasks import spawn
from gateway.protocol.large_json import LargeJson, Piece
from gateway.protocol.messages import encode
from gateway.workers.in_flight import Owner
from gateway.workers.turns import Caller, Turns

T = TypeVar("T")

SLICE_SECONDS = 0.001
MAX_RESTING_ROUNDS, MAX_RESTING_SECONDS = 8, 0.002
BYTES_AT_A_TIME = 128 * 2**10

_NOBODY = Owner("", "")
_turns = Turns(2)
"""However many such loops there are, at most two have a slice in one round of the event loop."""


async def paced(caller: Caller, items: Iterable[T]) -> AsyncIterator[T]:
    """Use it as `async for item in paced(caller, items)`. The items must not change meanwhile."""
    ends = 0 if _turns.is_contended else time.monotonic() + SLICE_SECONDS
    for item in items:
        if time.monotonic() > ends:
            await give_way(caller)
            ends = time.monotonic() + SLICE_SECONDS
        yield item


async def give_way(caller: Caller) -> None:
    """Returns when other calls have had a turn, and so have the long loops of other tenants."""
    await _turns.take(caller.tenant, caller.user)
    try:
        await rest()
    finally:
        _turns.give_back(caller.tenant, caller.user)


async def rest() -> None:
    """Call it between two slices of long work.

    A small call takes five to fifteen rounds of the event loop, and would meet a slice in each if this let
    only one round pass. An idle round takes microseconds.
    """
    ends = time.monotonic() + MAX_RESTING_SECONDS
    for _ in range(MAX_RESTING_ROUNDS):
        await asyncio.sleep(0)
        if time.monotonic() > ends:
            break


async def encoded_list(
    caller: Caller, values: list[T], largest_size: int, prepare: Callable[[list[T]], list[T]] = list
) -> LargeJson:
    """Encodes a long list a part at a time. `prepare` may change each part first."""
    count = max(1, BYTES_AT_A_TIME // max(largest_size, 1))
    pieces: list[Piece] = [b"["]
    async for start in paced(caller, range(0, len(values), count)):
        members = memoryview(encode(prepare(values[start : start + count])))[1:-1]
        pieces += (b",", members) if start else (members,)
    return LargeJson(*pieces, b"]")


def free_gradually(values: list[Any]) -> None:
    """Takes the list, and empties it. Freeing thousands of definitions at once takes long too."""

    async def empty() -> None:
        async for _ in paced(_NOBODY, range(len(values))):
            values.pop()

    with suppress(RuntimeError):  # This is not the event loop's thread, or the loop has ended.
        # Not at once: the garbage collector may have called this, in the middle of anything.
        asyncio.get_running_loop().call_soon(lambda: spawn(empty()))
