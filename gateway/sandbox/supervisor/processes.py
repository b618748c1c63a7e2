"""Calls that name a process by its id: changes of its scheduling, and signals before Linux 6.12.

The kernel lets a process do these to any other of the same user, which includes the gateway. So they proceed
only for a process of the child's own instance. The id is a number and not a pointer, so the child cannot
change it after the check.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from gateway.sandbox.limits import descendants
from gateway.sandbox.seccomp import PRIORITY_CALLS, SCHEDULER_CALLS, SIGNAL_CALLS
from gateway.sandbox.supervisor.held_calls import HeldCall

CALLS = (*PRIORITY_CALLS, *SCHEDULER_CALLS, *SIGNAL_CALLS, "fcntl")


class Processes:
    """Answers such calls for one child."""

    def __init__(self, keeper: int) -> None:
        self._keeper = keeper

    def answer(self, call: HeldCall) -> None:
        if not _has_own_process_ids(call) and not self._is_own(_target_of(call)):
            raise OSError(errno.EPERM, "not a process of this instance")
        call.proceed()

    def _is_own(self, target: int) -> bool:
        """`target` is a process or a thread, or if it is negative, a process group."""
        if target == -1:
            return False  # It stands for every process.
        if target < 0:
            return self._has_group(-target)
        ancestor = _parent_of(target)
        while ancestor not in (0, self._keeper):
            try:
                ancestor = _parent_of(ancestor)
            except ProcessLookupError:
                return target in descendants(self._keeper)  # An ancestor has just ended.
        return ancestor == self._keeper

    def _has_group(self, group: int) -> bool:
        """A group cannot span sessions, and the child has its own. So one member speaks for them all."""
        for pid in descendants(self._keeper):
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == group:
                    return True
        raise OSError(errno.ESRCH, "no such group in this instance")


def _target_of(call: HeldCall) -> int:
    if call.name == "fcntl":  # F_SETOWN names who gets a signal when the file is ready.
        return call.integer(2)
    return call.integer(1 if call.name in PRIORITY_CALLS else 0)


def _has_own_process_ids(call: HeldCall) -> bool:
    """In a PID namespace of its own, as a browser makes, a process can name no outsider."""
    return os.readlink(f"/proc/{call.thread}/ns/pid") != os.readlink("/proc/self/ns/pid")


def _parent_of(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except FileNotFoundError:
        raise ProcessLookupError(errno.ESRCH, "no such process") from None
    return int(status.partition(b"\nPPid:")[2].split(maxsplit=1)[0])
