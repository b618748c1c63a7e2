"""One running child: its pipes, and its end."""

import asyncio
import dataclasses
import fcntl
import functools
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import BinaryIO

from gateway.base.principal import Principal
from gateway.base.tasks import spawn, supervise
from gateway.sandbox.keeper import Plan, send_plan, start_keeper
from gateway.sandbox.limits import Usage, excess, usage_below
from gateway.sandbox.reporting import DenialReporter
from gateway.sandbox.supervisor.thread import Supervisor, leave_for_standby

STDIN_GRACE_SECONDS = 1
STDOUT_GRACE_SECONDS = 0.25
KEEPER_SECONDS = 10
SUPERVISOR_SECONDS = 1
LIMIT_CHECK_SECONDS = 0.25
PIPE_SIZE = 2**16
WIDE_PIPE_SIZE = 2**18
MAX_PIPE_SIZE = 2**20
CHILD_DESCRIPTORS = 5
"""The gateway holds a running child's three streams, its keeper's reports and its filter's listener."""
MAX_LAUNCHES = 4
LAUNCH_DESCRIPTORS = MAX_LAUNCHES * 10
"""Until a child runs, it needs more: the other ends of its pipes, two socket pairs and its lock."""

# `os.read` would allocate the largest size and shrink it each time, which fragments the heap without end.
_buffer = memoryview(bytearray(MAX_PIPE_SIZE))


def _widen(pipe: int) -> None:
    """Enlarges a pipe that has filled up. Not all are enlarged: Linux limits each user's total."""
    with suppress(OSError, AttributeError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, WIDE_PIPE_SIZE)


class Child:
    """A backend's process, with non-blocking pipes to its three standard streams."""

    pid = 0

    def __init__(
        self,
        plan: Plan,
        on_stdout: Callable[[bytes], None],
        on_stderr: Callable[[bytes], None],
        on_exit: Callable[[int], None],
        redact: Callable[[str], str],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._plan = plan
        self._on_stdout, self._on_stderr, self._on_exit = on_stdout, on_stderr, on_exit
        self.denials = (
            DenialReporter(plan.backend, plan.confinement.files, redact) if plan.confinement else None
        )
        """What the sandbox has refused to this child. None if it is not confined."""
        self._supervisor: Supervisor | None = None
        self._keeper: subprocess.Popen[bytes] | None = None
        self._stdin: int | None = None
        self._unsent = bytearray()
        self._awaits_room = False
        self._readers: dict[int, Callable[[bytes], None]] = {}
        self._stdout = self._reports = -1
        self._reported = True
        self._keeper_gone = asyncio.Event()
        self._stopping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Raises OSError or ValueError. Not to be cancelled; `stop` follows, whatever the outcome."""
        with ExitStack() as our_ends:
            with ExitStack() as child_ends:
                channel, far_end = socket.socketpair()
                our_ends.enter_context(channel).setblocking(False)
                child_ends.enter_context(far_end)
                self._reports, reports = self._output_pipe(self._note_exit, child_ends)
                self._stdout, stdout = self._output_pipe(self._on_stdout, child_ends)
                _, stderr = self._output_pipe(self._note_stderr, child_ends)
                stdin, self._stdin = os.pipe()
                child_ends.callback(os.close, stdin)
                os.set_blocking(self._stdin, False)
                socket.send_fds(channel, [b"\0"], [stdin, stdout, stderr])
                to_mailbox, mailbox = socket.socketpair()
                our_ends.enter_context(to_mailbox)
                mailbox_number = child_ends.enter_context(mailbox).fileno()
                self._keeper = await start_keeper(self._plan, far_end, reports, mailbox_number)
            report = await send_plan(channel, self._plan, self._keeper.pid, mailbox_number)
            if report.listener is not None:
                with suppress(OSError):  # The keeper has gone, or too many descriptors are in transit.
                    leave_for_standby(to_mailbox, report.listener)
        if report.listener is not None:
            assert self._plan.confinement and self.denials
            supervisor = Supervisor(
                report.listener,
                self._keeper.pid,
                self._plan.confinement,
                self.denials.report,
                self._on_unsupervised,
            )
            supervisor.start()
            self._supervisor = supervisor
        if report.problem or not report.pid:
            raise OSError(report.problem or "the process ended before it could run the command")
        if self._plan.confinement and not self._supervisor:
            raise OSError("the process could not be given a supervisor")
        self.pid = report.pid

    def listen(self) -> None:
        """Begins to read the pipes. No callback is called before this."""
        assert self._keeper
        self._reported = False
        for pipe in self._readers:
            self._loop.add_reader(pipe, self._read, pipe)
        if self._plan.sandbox.memory or self._plan.sandbox.processes:
            supervise("child_limits", functools.partial(self._enforce_limits, self._keeper.pid))

    def serve(self, caller: Principal) -> None:
        """Tells the sandbox that the child is about to work for this caller."""
        if self._plan.confinement:
            self._plan.confinement.network.served.add(caller)

    def usage(self) -> Usage | None:
        """Reads /proc, so it belongs in a thread. None where the child's processes cannot be seen."""
        usage = usage_below(self._keeper.pid) if self._keeper else None
        if usage and self._supervisor:
            return usage._replace(threads=usage.threads + 1)
        return usage

    def write(self, data: bytes) -> None:
        """Queues data. All that one turn of the event loop queues is written at once, to save wake-ups."""
        if self._stdin is not None:
            if not self._unsent:
                self._loop.call_soon(self._flush)
            self._unsent += data

    def set_reading_output(self, reading: bool) -> None:
        """While its standard output is not read, a child that goes on writing has to wait."""
        if self._stdout not in self._readers:
            return
        if reading:
            self._loop.add_reader(self._stdout, self._read, self._stdout)
        else:
            self._loop.remove_reader(self._stdout)

    def unsent(self) -> int:
        """The bytes that wait for room in the child's pipe."""
        return len(self._unsent)

    async def stop(self) -> None:
        await asyncio.shield(self._begin_stop())

    def _output_pipe(self, deliver: Callable[[bytes], None], child_ends: ExitStack) -> tuple[int, int]:
        reading, writing = os.pipe()
        child_ends.callback(os.close, writing)
        os.set_blocking(reading, False)
        self._readers[reading] = deliver
        return reading, writing

    def _flush(self) -> None:
        if self._stdin is None:
            return
        try:
            del self._unsent[: os.write(self._stdin, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # Nobody will ever read it.
        if self._unsent and not self._awaits_room:
            _widen(self._stdin)
            self._loop.add_writer(self._stdin, self._flush)
        elif self._awaits_room and not self._unsent:
            self._loop.remove_writer(self._stdin)
        self._awaits_room = bool(self._unsent)

    def _read(self, pipe: int) -> None:
        try:
            data = _buffer[: os.readv(pipe, [_buffer])].tobytes()
        except BlockingIOError:
            return
        if len(data) == PIPE_SIZE and pipe == self._stdout:
            _widen(pipe)
        if data:
            self._readers[pipe](data)
            return
        self._close(pipe)
        if pipe == self._stdout:
            # The child is probably exiting. If it is not, it can never answer again, so it is ended.
            self._loop.call_later(STDOUT_GRACE_SECONDS, self._terminate)
        elif pipe == self._reports:
            if not self._reported:  # The keeper was killed.
                self._kill()
                self._note_exit(b"%d" % (128 + signal.SIGKILL))
            self._keeper_gone.set()

    def _close(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        del self._readers[pipe]
        os.close(pipe)

    def _note_stderr(self, data: bytes) -> None:
        self._on_stderr(data)
        if self.denials and b"ermission denied" in data:
            self.denials.search(data.decode(errors="replace"))

    def _note_exit(self, report: bytes) -> None:
        if self._reported:
            return
        self._reported = True
        self._begin_stop()
        try:
            for pipe in self._readers.keys() - {self._reports}:
                self._read(pipe)
        finally:
            for pipe in self._readers.keys() - {self._reports}:
                self._readers[pipe] = lambda _: None
            self._on_exit(int(report.split()[0]))

    def _terminate(self) -> None:
        if self._keeper and not self._keeper_gone.is_set():
            self._keeper.terminate()

    def _kill(self) -> None:
        """Kills the child's process group. Its keeper then ends the rest."""
        if self.pid and not self._keeper_gone.is_set():
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def _on_unsupervised(self) -> None:
        """Runs in the supervisor's thread. The child would wait for ever at its next held call."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._kill)

    async def _enforce_limits(self, keeper: int) -> None:
        while not await self._keeper_ends_within(LIMIT_CHECK_SECONDS):
            problem = await asyncio.to_thread(excess, keeper, self._plan.sandbox)
            if problem and not self._reported:
                self._on_stderr(f"\nstopped by the gateway: {problem}\n".encode())
                self._kill()
                return

    async def _keeper_ends_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._keeper_gone.wait()
        return self._keeper_gone.is_set()

    def _begin_stop(self) -> asyncio.Task[None]:
        self._stopping = self._stopping or spawn(self._stop())
        return self._stopping

    async def _stop(self) -> None:
        if self._stdin is not None:
            self._flush()
            self._loop.remove_writer(self._stdin)
            os.close(self._stdin)
            self._stdin = None
            self._unsent.clear()
        if self._keeper:
            if self._reports in self._readers:  # It may never have been listened to.
                self._loop.add_reader(self._reports, self._read, self._reports)
            if not await self._keeper_ends_within(STDIN_GRACE_SECONDS):
                self._terminate()
                # Only a process that cannot be killed takes this long.
                if not await self._keeper_ends_within(KEEPER_SECONDS):
                    self._keeper.kill()
                    await self._keeper_gone.wait()
        for pipe in list(self._readers):
            self._close(pipe)
        await asyncio.to_thread(self._clean_up)

    def _clean_up(self) -> None:
        if self._keeper:
            self._keeper.wait()
        if self._supervisor:
            self._supervisor.join(SUPERVISOR_SECONDS)
        shutil.rmtree(self._plan.folder, ignore_errors=True)


@functools.lru_cache(maxsize=1)
def _launch_slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """A semaphore belongs to one event loop, and a command may run several, one after the other."""
    return asyncio.Semaphore(MAX_LAUNCHES)


async def launch(
    make_plan: Callable[[], Plan],
    on_stdout: Callable[[bytes], None],
    on_stderr: Callable[[bytes], None],
    on_exit: Callable[[int], None],
    lock: BinaryIO | None = None,
    redact: Callable[[str], str] = str,
) -> Child:
    """Starts a child. If this is cancelled, the start finishes in the background and the child is stopped.

    `lock` is handed to the keeper, and closed in this process whatever the outcome.
    """

    async def start() -> Child:
        plan = dataclasses.replace(await asyncio.to_thread(make_plan), lock=lock)
        child = Child(plan, on_stdout, on_stderr, on_exit, redact)
        try:
            await child.start()
        except BaseException:
            await child.stop()
            raise
        return child

    async def discard() -> None:
        with suppress(Exception):
            await (await starting).stop()

    with ExitStack() as stack:
        if lock:
            stack.enter_context(lock)
        slots = _launch_slots(asyncio.get_running_loop())
        await slots.acquire()
        stack.callback(slots.release)
        held = stack.pop_all()
    starting = asyncio.create_task(start())
    starting.add_done_callback(lambda _: held.close())
    try:
        child = await asyncio.shield(starting)
    except asyncio.CancelledError:
        spawn(discard())
        raise
    child.listen()
    return child
