"""Settings of the process that suit many connections and large messages."""

import ctypes
import gc
import resource
from contextlib import suppress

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
