"""Settings of the process that suit many connections and large messages."""

import asyncio
import gc
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from gateway.base.allocator import keep_freed_memory, return_freed_memory
from gateway.workers.jobs import HUGE

BUSY_REQUESTS = 100
"""After this many requests, the next idle second is used to give memory back to the system."""
QUICK_COLLECTION_SECONDS = 0.01
REST_FACTOR = 1000
"""The rest after a slow collection lasts this many times as long as that did."""


def raise_descriptor_limit() -> int:
    """Returns how many files and sockets the process may now have open."""
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**18), most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def tune_process() -> None:
    """Call it once start-up is complete."""
    # What start-up has made lives for ever, so no collection need look at it.
    gc.freeze()
    # Python then collects only among the newest objects, which is quick. `collect_garbage` does the rest.
    gc.set_threshold(10_000, 2**30)
    # While a thread parses a reload or starts a child, each step of a call would wait 5 ms for the GIL.
    sys.setswitchinterval(0.0005)
    keep_freed_memory(HUGE)


async def collect_garbage(requests_served: Callable[[], int]) -> None:
    """Runs for ever. It collects when the heap has grown by a tenth, and when a busy period has ended.

    A collection stops every call for a time that grows with the heap, as with long lists. So during a rest
    after a slow one, the heap may double first.
    """
    collected_at = seen = requests_served()
    blocks, rest_ends = sys.getallocatedblocks(), 0.0
    while True:
        await asyncio.sleep(1)
        earlier, seen = seen, requests_served()
        has_become_idle = seen == earlier and seen - collected_at >= BUSY_REQUESTS
        is_resting = time.monotonic() < rest_ends
        if has_become_idle or sys.getallocatedblocks() > blocks * (2 if is_resting else 1.1):
            began = time.thread_time()
            gc.collect()
            blocks, seconds = sys.getallocatedblocks(), time.thread_time() - began
            rest_ends = time.monotonic() + seconds * REST_FACTOR if seconds > QUICK_COLLECTION_SECONDS else 0
        elif not is_resting:
            blocks = min(blocks, sys.getallocatedblocks())
        if has_become_idle:
            collected_at = seen
            return_freed_memory()
