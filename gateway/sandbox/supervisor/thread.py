"""The thread that supervises one child."""

import errno
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable

from gateway.base.tasks import FAILURES
from gateway.sandbox import confine
from gateway.sandbox.denials import Denial
from gateway.sandbox.keeper import Confinement
from gateway.sandbox.seccomp import DATAGRAM_CALLS, IPC_CALLS, SHARED_MEMORY, SOCKET_TYPE_MASK, WATCH_CALLS
from gateway.sandbox.supervisor import metadata, opens, processes, watches
from gateway.sandbox.supervisor.cpu_budget import CpuBudget
from gateway.sandbox.supervisor.datagrams import Datagrams
from gateway.sandbox.supervisor.held_calls import HeldCall, prefer_direct_wakeups
from gateway.sandbox.supervisor.name_service import NameService
from gateway.sandbox.supervisor.open_sockets import OpenSockets
from gateway.sandbox.supervisor.poller import Poller
from gateway.sandbox.supervisor.streams import Streams
from gateway.sandbox.syscalls import NUMBERS

log = logging.getLogger(__name__)
_FAILURES = FAILURES.labels("supervisor")


def leave_for_standby(mailbox: socket.socket, listener: int) -> None:
    """Puts a copy of the listener where `standby.py` will look for it."""
    harmless = " ".join(str(NUMBERS[name]) for name in opens.CALLS if name in NUMBERS)
    socket.send_fds(mailbox, [harmless.encode()], [listener])


class Supervisor:
    """Answers the held calls of one child and its descendants, until the last of them has ended.

    Each child has a thread of its own, so a slow name server or disk holds up only the child that asked.
    """

    def __init__(
        self,
        listener: int,
        keeper: int,
        confinement: Confinement,
        report: Callable[[Denial], None],
        on_failure: Callable[[], None],
    ) -> None:
        """Takes over the filter's `listener`. Both callbacks are called in the supervisor's thread.

        `on_failure` must end the child, since no held call is answered after it.
        """
        network, files = confinement.network, confinement.files
        self._listener = listener
        self._files = files
        self._report = report
        self._on_failure = on_failure
        self._poller = poller = Poller()
        self._sockets = sockets = OpenSockets(keeper, poller, network.served)
        names = NameService(network, sockets, poller, report)
        self._streams = Streams(network, files, sockets, poller, names, report)
        self._datagrams = Datagrams(network, confinement.udp_descriptors, sockets, poller, names, report)
        self._metadata = metadata.Metadata(files, report)
        self._opens = opens.Opens(files, keeper, report)
        self._processes = processes.Processes(keeper)
        self._watches = watches.Watches(files)
        self._child_has_ended = False
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            os.close(self._listener)
            raise OSError(f"the child cannot be supervised: {error}") from None

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        try:
            # This binds only this thread, which must be able to do no more than the child could.
            confine.drop_capabilities()
            prefer_direct_wakeups(self._listener)
            self._poller.watch(self._listener, select.POLLIN, self._on_listener)
            budget, used = CpuBudget(), time.thread_time()
            while not self._child_has_ended:
                self._poller.run_once()
                earlier, used = used, time.thread_time()
                if pause := budget.charge(used - earlier):
                    time.sleep(pause)
        except Exception:
            _FAILURES.inc()
            log.exception("a child's supervisor has failed, so the child is ended")
            self._on_failure()
        finally:
            self._sockets.close_all()
            self._watches.close_all()
            os.close(self._listener)

    def _on_listener(self, events: int) -> None:
        if not events & select.POLLIN:
            self._child_has_ended = bool(events & select.POLLHUP)
            return
        try:
            call = HeldCall(self._listener)
        except (FileNotFoundError, InterruptedError):
            return
        try:
            self._answer(call)
        except OSError as error:
            call.fail(error.errno or errno.EACCES)
        finally:
            call.release()

    def _answer(self, call: HeldCall) -> None:
        if call.name in opens.CALLS:
            self._opens.answer(call)
        elif call.name in metadata.CALLS:
            self._metadata.answer(call)
        elif call.name in processes.CALLS:
            self._processes.answer(call)
        elif call.name in WATCH_CALLS:
            self._watches.answer(call)
        elif call.name in IPC_CALLS:
            self._refuse_ipc(call)
        elif call.name == "socket":
            self._create_socket(call)
        else:
            self._use_socket(call)

    def _refuse_ipc(self, call: HeldCall) -> None:
        """The filter holds these calls only so that the operator learns which setting would allow them."""
        if denial := self._files.write_denial(SHARED_MEMORY, is_folder=True):
            self._report(denial)
        call.fail(errno.EACCES)

    def _create_socket(self, call: HeldCall) -> None:
        family, kind, protocol = call.integer(0), call.integer(1) & SOCKET_TYPE_MASK, call.integer(2)
        is_tcp = kind == socket.SOCK_STREAM and protocol in (0, socket.IPPROTO_TCP)
        if is_tcp or family == socket.AF_UNIX:  # The filter has checked the type of a Unix socket.
            self._streams.create(call, family, kind)
        elif kind == socket.SOCK_DGRAM and protocol in (0, socket.IPPROTO_UDP):
            self._datagrams.create(call, family)
        else:
            call.fail(errno.EPROTONOSUPPORT)  # On this error, a program falls back from multipath TCP to TCP.

    def _use_socket(self, call: HeldCall) -> None:
        # These two bytes are a port, or the start of a Unix socket's name.
        if call.name == "bind" and any(call.read_sockaddr(call.arguments[1], call.integer(2))[2:4]):
            self._sockets.sweep()  # The child may just have closed a socket that had this port.
        name = call.describe(call.integer(0))
        if udp := self._datagrams.by_name.get(name):
            self._datagrams.answer(call, udp)
        elif call.name in DATAGRAM_CALLS:
            call.proceed()  # The filter allows these on any other descriptor.
        elif not name.startswith("socket:"):
            call.fail(errno.ENOTSOCK)
        elif call.name == "bind":
            self._streams.bind(call, name)
        elif call.name == "connect":
            self._streams.connect(call, name)
        else:
            self._streams.listen(call, name)
