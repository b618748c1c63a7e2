"""An instance's memory and process limits.

The kernel's own limits fit badly: one on address space kills Node, which reserves gigabytes that it
never uses, and one on processes counts every thread of the user and does not hold for root.
"""

import glob
import os
import sys
from contextlib import suppress
from pathlib import Path

from gateway.config.sandbox import SandboxSettings

STACK_ALLOWANCE = 128 * 2**20
"""Threads' stacks count as data though they are hardly touched: Node's come to 80 MiB."""


def hard_memory_limit(sandbox: SandboxSettings) -> int | None:
    """For each process, so that a sudden large allocation fails before any check would see it."""
    return sandbox.memory + STACK_ALLOWANCE if sandbox.memory and sys.platform == "linux" else None


def excess(keeper: int, sandbox: SandboxSettings) -> str | None:
    """The limit that the keeper's descendants, taken together, are over."""
    processes = memory = 0
    waiting = _children(keeper)
    while waiting:
        pid = waiting.pop()
        waiting += _children(pid)
        processes += 1
        memory += _own_memory(pid)
        if sandbox.processes and processes > sandbox.processes:
            return f"more than {sandbox.processes} processes (sandbox.processes)"
        if sandbox.memory and memory > sandbox.memory:
            return f"more than {sandbox.memory // 2**20} MiB of memory (sandbox.memory)"
    return None


def _children(pid: int) -> list[int]:
    found: list[int] = []
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):
            found += map(int, Path(listing).read_bytes().split())
    return found


def _own_memory(pid: int) -> int:
    """Resident, less the files that it shares with other instances."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
