"""A child's TCP and Unix sockets.

The supervisor creates each socket and keeps a copy until it is connected or listening. So it can call
`connect` on the very socket that the child has, with all its options, and needs no right to take
descriptors from another process, which Docker does not give.
"""

import errno
import os
import select
import socket
from collections.abc import Callable
from typing import NamedTuple

from gateway.base.cache import Cache
from gateway.sandbox import confine
from gateway.sandbox.denials import Denial
from gateway.sandbox.file_rules import FileRules
from gateway.sandbox.network import socket_table, this_host
from gateway.sandbox.network.endpoints import SocketAddress, family_of
from gateway.sandbox.network.rules import NetworkRules
from gateway.sandbox.supervisor.held_calls import HeldCall
from gateway.sandbox.supervisor.name_service import NameService, is_name_server
from gateway.sandbox.supervisor.open_sockets import OpenSockets, name_of, socket_name, timeout_of
from gateway.sandbox.supervisor.pinned_files import pin_as_child
from gateway.sandbox.supervisor.poller import Poller

MAX_REMEMBERED = 1024
ATTEMPT_SECONDS = 600
LISTENER_SECONDS = 10 * 365 * 86400
FULL_BACKLOG_SECONDS = 0.02


class _Attempt(NamedTuple):
    """A TCP connection that the child has asked for, in case it calls `connect` on the socket again."""

    family: int
    ends: tuple[SocketAddress, SocketAddress] | None
    """The local end and the peer, or None if the child has been told that it failed."""


class _Listener(NamedTuple):
    """One of the child's listening sockets."""

    kind: int
    """The socket's type. Each type has abstract addresses of its own, so two sockets can share one."""
    abstract_address: bytes | None


class Streams:
    """Answers `socket`, `bind`, `connect` and `listen` for all but UDP."""

    def __init__(
        self,
        network: NetworkRules,
        files: FileRules,
        sockets: OpenSockets,
        poller: Poller,
        names: NameService,
        report: Callable[[Denial], None],
    ) -> None:
        self._network = network
        self._files = files
        self._sockets = sockets
        self._poller = poller
        self._names = names
        self._report = report
        self._unconnected: dict[str, socket.socket] = {}
        self._attempts: Cache[str, _Attempt] = Cache(MAX_REMEMBERED)
        self._listeners: Cache[str, _Listener] = Cache(MAX_REMEMBERED)
        """The child's listening sockets, by name."""

    def create(self, call: HeldCall, family: int, kind: int) -> None:
        flags = call.integer(1)
        self._sockets.make_room(1)
        created = self._sockets.open(family, kind | flags & socket.SOCK_NONBLOCK)
        try:
            close_on_exec = bool(flags & socket.SOCK_CLOEXEC)
            number = call.succeed_with_descriptor(created.fileno(), close_on_exec=close_on_exec)
        except OSError:
            self._sockets.close(created)
            raise
        self._keep(created, call.descriptor_path(number))

    def bind(self, call: HeldCall, name: str) -> None:
        """A child that held a free port of the gateway's, or of a backend's, could keep it from starting."""
        address = call.read_sockaddr(call.arguments[1], call.integer(2))
        if family_of(address) not in (socket.AF_INET, socket.AF_INET6, socket.AF_UNSPEC):
            # Landlock judges the path of a Unix socket. From Linux 6.7 it also refuses a TCP port, in case
            # another thread has swapped the address. Before that, such a port still cannot be listened on.
            call.proceed()
            return
        own = self._unconnected.get(name)
        if own is None:
            raise OSError(errno.EINVAL, "the socket is in use")
        if denial := self._network.check_local(SocketAddress.from_sockaddr(address)):
            raise self._refusal(denial)
        call.require_waiting()
        confine.call("bind", own.fileno(), address, len(address))
        call.succeed()

    def connect(self, call: HeldCall, name: str) -> None:
        address = call.read_sockaddr(call.arguments[1], call.integer(2))
        own = self._unconnected.get(name) or self._renew(call, name)
        if own.family == socket.AF_UNIX:
            self._connect_unix(call, own, address)
        else:
            self._connect_tcp(call, own, SocketAddress.from_sockaddr(address).as_peer())

    def listen(self, call: HeldCall, name: str) -> None:
        if self._listeners.get(name) is not None:
            call.succeed()  # The backlog stays as it was.
            return
        own = self._unconnected.get(name)
        if own is None:
            raise OSError(errno.EINVAL, "the socket is connected")
        call.require_waiting()
        if own.family != socket.AF_UNIX:
            self._prepare_listener(own)
        own.listen(call.integer(1))
        address = own.getsockname()
        listener = _Listener(own.type, address if isinstance(address, bytes) else None)
        self._listeners.put(name, listener, LISTENER_SECONDS)
        self._drop(own)
        call.succeed()

    def _keep(self, created: socket.socket, path: str) -> None:
        name = name_of(created)
        self._unconnected[name] = created
        self._sockets.track(name, path, lambda: self._drop(created))

    def _drop(self, own: socket.socket) -> None:
        """While we have a copy, the child's `close` would neither end the connection nor free the port."""
        name = name_of(own)
        del self._unconnected[name]
        self._sockets.untrack(name)
        self._sockets.close(own)

    # TCP.

    def _connect_tcp(self, call: HeldCall, own: socket.socket, peer: SocketAddress) -> None:
        try:
            peer = self._checked(peer)
            call.require_waiting()
            code, blocks = _start_connecting(own, peer.to_python(own.family))
        except OSError as error:
            code, blocks = error.errno or errno.EACCES, False
        if blocks and code in (errno.EINPROGRESS, errno.EALREADY):
            self._wait_until_connected(call, own, peer)
        else:
            self._finish(call, own, peer, code)

    def _checked(self, peer: SocketAddress) -> SocketAddress:
        """Returns where to connect, or raises PermissionError."""
        if is_name_server(peer):
            return self._names.stand_in_for(peer)
        listener = socket_table.listener_at(peer) if this_host.is_own(peer.address) else None
        if listener and self._listeners.get(socket_name(listener.inode)) is not None:
            if peer.address.is_loopback:
                return peer
        elif (
            listener
            and listener.interface == socket_table.LOOPBACK_INTERFACE
            and listener.user == os.geteuid()
        ):
            # Every child's listener is bound so, including those of other gateway processes.
            raise self._refusal(Denial.final("connect", str(peer), "Another instance listens there"))
        if denial := self._network.check_peer(peer):
            if peer.address.is_loopback and not listener:
                # Programs poll a port until a process of their own listens there. No setting is missing.
                raise OSError(errno.ECONNREFUSED, "nothing listens there")
            raise self._refusal(denial)
        return peer

    def _wait_until_connected(self, call: HeldCall, own: socket.socket, peer: SocketAddress) -> None:
        def on_ready(events: int) -> None:
            self._finish(call, own, peer, own.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

        self._poller.watch(own.fileno(), select.POLLOUT, on_ready)
        self._sockets.track(
            name_of(own), call.descriptor_path(call.integer(0)), lambda: self._abandon(call, own)
        )
        if seconds := timeout_of(own, socket.SO_SNDTIMEO):
            self._poller.call_later(own, seconds, lambda: self._finish(call, own, peer, errno.EINPROGRESS))

    def _abandon(self, call: HeldCall, own: socket.socket) -> None:
        """Another thread has closed the socket, or the process has ended."""
        self._drop(own)
        call.fail(errno.EBADF)

    def _finish(self, call: HeldCall, own: socket.socket, peer: SocketAddress, code: int) -> None:
        ends = None
        if code in (0, errno.EINPROGRESS, errno.EALREADY):
            ends = (SocketAddress.from_python(own.getsockname()), peer)
        self._attempts.put(name_of(own), _Attempt(own.family, ends), ATTEMPT_SECONDS)
        self._drop(own)
        if code:
            call.fail(code)
        else:
            call.succeed()

    def _renew(self, call: HeldCall, name: str) -> socket.socket:
        """Handles a second `connect` on a socket of which we no longer have a copy.

        Some programs call it to learn how the first went, and that is raised as OSError. Others try again
        after a failure, so a socket that has failed is replaced by a new one.
        """
        attempt = self._attempts.get(name)
        if attempt is None:
            raise OSError(errno.EISCONN, "the socket is connected")
        found = socket_table.socket_between(*attempt.ends) if attempt.ends else None
        if found and socket_name(found.inode) == name:
            raise OSError(errno.EALREADY if found.is_connecting else errno.EISCONN, "connect was called")
        number = call.integer(0)
        flags = call.descriptor_flags(number)
        created = self._sockets.open(attempt.family, socket.SOCK_STREAM | flags & os.O_NONBLOCK)
        self._keep(created, call.descriptor_path(number))
        call.replace_descriptor(number, created.fileno(), close_on_exec=bool(flags & os.O_CLOEXEC))
        if attempt.ends:
            raise OSError(errno.ECONNREFUSED, "the earlier connect has failed")
        return created

    def _prepare_listener(self, own: socket.socket) -> None:
        """Keeps a listener from other hosts, and from a port where it could pose as one of our services."""
        if own.getsockname()[1] == 0:
            own.bind(("", 0))
        local = SocketAddress.from_python(own.getsockname())
        if local.port == 0:
            raise OSError(errno.EINVAL, "the socket has no port")
        if not self._network.may_listen:
            advice = "To allow it, write `network: []`, which opens nothing else, in its `sandbox`"
            raise self._refusal(Denial("listen", "a TCP port", "network", "public", advice))
        if denial := self._network.check_local(local):
            raise self._refusal(denial)
        # Without privileges, a socket's interface can be set once and never changed.
        if own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0") != b"lo":
            own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")

    # Unix sockets.

    def _connect_unix(self, call: HeldCall, own: socket.socket, address: bytes) -> None:
        if family_of(address) != socket.AF_UNIX or len(address) == 2:
            raise OSError(errno.EINVAL, "not the address of a Unix socket")
        if address[2] == 0:
            self._check_abstract(_Listener(own.type, address[2:]))
            code, blocks = _start_connecting(own, address[2:])
        else:
            path = call.absolute(os.fsdecode(address[2:].partition(b"\0")[0]))
            with pin_as_child(call, path) as file:
                call.require_waiting()
                if not self._files.may_write(file.real_path):
                    if denial := self._files.socket_denial(file.real_path):
                        self._report(denial)
                    raise OSError(errno.EACCES, "refused")
                code, blocks = _start_connecting(own, file.handle)
        if blocks and code == errno.EAGAIN:
            self._poller.call_later(own, FULL_BACKLOG_SECONDS, lambda: self._retry_unix(call, own, address))
        elif code:
            call.fail(code)
        else:
            self._drop(own)
            call.succeed()

    def _retry_unix(self, call: HeldCall, own: socket.socket, address: bytes) -> None:
        try:
            call.require_waiting()
            self._connect_unix(call, own, address)
        except OSError as error:
            call.fail(error.errno or errno.EACCES)
        finally:
            call.release()

    def _check_abstract(self, wanted: _Listener) -> None:
        """An abstract address has no file to grant, so only the child's own listeners can be reached."""
        listeners = {name for name, listener in self._listeners.items() if listener == wanted}
        if not listeners or listeners.isdisjoint(self._sockets.in_child()):
            raise OSError(errno.ECONNREFUSED, "the child has no such listener")

    def _refusal(self, denial: Denial) -> OSError:
        self._report(denial)
        return OSError(errno.EACCES, "refused")


def _start_connecting(own: socket.socket, address: tuple[object, ...] | str | bytes) -> tuple[int, bool]:
    """Connects without waiting. Returns the error number, and whether the child expects to wait."""
    blocks = os.get_blocking(own.fileno())
    if not blocks:
        return own.connect_ex(address), False
    os.set_blocking(own.fileno(), False)
    try:
        return own.connect_ex(address), True
    finally:
        os.set_blocking(own.fileno(), True)
