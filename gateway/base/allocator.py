"""Tunes the memory allocators for large messages. What concerns glibc does nothing with another C library."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_FILLER_SIZE = 400
"""Python takes objects of up to 512 bytes from its own heap."""


def keep_freed_memory(largest: int) -> None:
    """glibc would give each large buffer back at once. Faulting it in again is a third of a large call.

    A buffer of over `largest` bytes gets a mapping of its own, and so can grow without being copied.
    """
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, largest)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def share_one_heap() -> None:
    """Call it before starting threads. Each would get its own, whose unused end is never given back."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def pin_object_memory(size: int) -> list[bytes]:
    """Keeps about so many bytes of Python's own heap mapped, for as long as the caller keeps the result.

    Python unmaps each MiB of that heap as soon as it is empty. Faulting it in again is an eighth of parsing
    and checking a message with many values. So this fills the heap, and leaves a few objects in each MiB.
    """
    return [bytes(_FILLER_SIZE) for _ in range(size // _FILLER_SIZE)][::500]
