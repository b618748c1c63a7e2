"""Keeps track of the sockets that the gateway holds for one child."""

import errno
import os
import resource
import socket
import struct
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gateway.sandbox.limits import descendants
from gateway.sandbox.network.served import ServedCallers
from gateway.sandbox.supervisor.poller import Poller

MAX_PER_CHILD = 512
FEW = 16
"""A child that has no more than this many goes before the others of its tenant."""
SHARE_OF_LIMIT = 4
"""All children together may take one in this many of the gateway's descriptors."""
SWEEP_SECONDS = 1


class SocketQuota:
    """Counts the sockets of all children, by tenant. Any thread may use it."""

    def __init__(self) -> None:
        self._held: Counter[str | None] = Counter()
        self._total = 0
        self._lock = threading.Lock()

    def has_room(self, tenant: str | None, count: int, *, child_has_few: bool) -> bool:
        """A tenant may have half of what the others have left, so it never takes the last of them."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // SHARE_OF_LIMIT
        with self._lock:
            own = self._held[tenant]
            share = (limit - (self._total - own)) // 2
        return own + count <= (share if child_has_few else share // 2)

    def add(self, tenant: str | None, count: int) -> None:
        with self._lock:
            self._total += count
            self._held[tenant] += count
            if not self._held[tenant]:
                del self._held[tenant]


QUOTA = SocketQuota()


class _Shared(NamedTuple):
    """A socket that the child has a copy of."""

    last_seen: str
    """The child's descriptor, as a path in /proc."""
    on_closed: Callable[[], None]


class OpenSockets:
    """Bounds the sockets of one supervisor, and notices when the child has closed its copy of one.

    The kernel does not report that, so the child's descriptors are looked through from time to time.
    """

    def __init__(self, keeper: int, poller: Poller, served: ServedCallers) -> None:
        self._keeper = keeper
        self._poller = poller
        self._served = served
        self._sockets: dict[socket.socket, str | None] = {}
        """Each has the tenant whose quota it counts against."""
        self._shared: dict[str, _Shared] = {}

    def make_room(self, count: int) -> None:
        """Raises OSError unless this many more sockets may be opened. It may close some."""
        if not self._has_room(count):
            self.sweep()
        if not self._has_room(count):
            raise OSError(errno.EMFILE, "too many sockets")

    def _has_room(self, count: int) -> bool:
        wanted = len(self._sockets) + count
        if wanted > MAX_PER_CHILD:
            return False
        return QUOTA.has_room(self._served.tenant, count, child_has_few=wanted <= FEW)

    def open(self, family: int, kind: int) -> socket.socket:
        if not self._has_room(1):
            raise OSError(errno.EMFILE, "too many sockets")
        return self.add(socket.socket(family, kind))

    def add(self, opened: socket.socket) -> socket.socket:
        tenant = self._sockets[opened] = self._served.tenant
        QUOTA.add(tenant, 1)
        return opened

    def close(self, opened: socket.socket) -> None:
        if opened not in self._sockets:
            return
        self._poller.forget(opened.fileno())
        self._poller.cancel(opened)
        QUOTA.add(self._sockets.pop(opened), -1)
        opened.close()

    def close_all(self) -> None:
        for opened in list(self._sockets):
            self.close(opened)

    def track(self, name: str, path: str, on_closed: Callable[[], None]) -> None:
        """Calls `on_closed` some time after the child has closed the socket that it has at `path`."""
        self._shared[name] = _Shared(path, on_closed)
        self._schedule_sweep()

    def untrack(self, name: str) -> None:
        self._shared.pop(name, None)

    def sweep(self) -> None:
        moved = {name for name, shared in self._shared.items() if _target(shared.last_seen) != name}
        if not moved:
            return
        found = self.in_child()
        for name in moved:
            if name in found:
                self._shared[name] = self._shared[name]._replace(last_seen=found[name])
            else:
                self._shared.pop(name).on_closed()

    def in_child(self) -> dict[str, str]:
        """Returns what the child's processes have open, by name, each with a path to it in /proc."""
        found = {}
        for pid in descendants(self._keeper):
            with suppress(OSError):
                for number in os.listdir(f"/proc/{pid}/fd"):
                    path = f"/proc/{pid}/fd/{number}"
                    found[_target(path)] = path
        return found

    def _schedule_sweep(self) -> None:
        if self._shared and not self._poller.has_timer(self):
            self._poller.call_later(self, SWEEP_SECONDS, self._sweep_and_repeat)

    def _sweep_and_repeat(self) -> None:
        self.sweep()
        self._schedule_sweep()


def socket_name(inode: int) -> str:
    """Returns what /proc calls a socket, which is the same in every process that has it."""
    return f"socket:[{inode}]"


def name_of(opened: socket.socket) -> str:
    return socket_name(os.fstat(opened.fileno()).st_ino)


def timeout_of(opened: socket.socket, option: int) -> float:
    """Returns the SO_RCVTIMEO or SO_SNDTIMEO that the child has set, in seconds. 0 stands for none."""
    seconds, microseconds = struct.unpack("qq", opened.getsockopt(socket.SOL_SOCKET, option, 16))
    return float(seconds + microseconds / 1e6)


def _target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
