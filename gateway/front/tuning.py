"""Settings of the process that suit many connections and large messages."""

import asyncio
import ctypes
import gc
import resource
from collections.abc import Callable
from contextlib import suppress

BUSY_SPELL = 100
"""Requests."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**18), most))
    # What start-up made lives on, and calls leave few cycles: neither is worth frequent searches.
    gc.freeze()
    gc.set_threshold(50_000)
    # glibc would give each large buffer back at once. Faulting it in again is a third of a large call.
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


async def tidy_when_idle(requests_served: Callable[[], int]) -> None:
    """What those settings hold back goes to the system once a busy spell is over."""
    tidied = seen = requests_served()
    while True:
        await asyncio.sleep(1)
        earlier, seen = seen, requests_served()
        if seen == earlier and seen - tidied >= BUSY_SPELL:
            tidied = seen
            gc.collect()
            with suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)
