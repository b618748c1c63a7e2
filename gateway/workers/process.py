"""One worker process: the loop that it runs, and the handle with which the gateway gives it jobs.

Both directions carry the same frame: a count, that many lengths, and then the parts. The first part is a
pickle. The others are the large texts in it, which pickling would copy twice more. Pickles come only from the
gateway and from its own workers, over a socket pair that nothing else holds.
"""

import asyncio
import copyreg
import gc
import io
import mmap
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from msgspec import Raw

from gateway.base.allocator import keep_freed_memory, pin_object_memory
from gateway.protocol.errors import RpcError
from gateway.workers.jobs import HUGE, LARGE, LONG_TRANSFER
from gateway.workers.pacing import rest

NICENESS = 5
"""Where cores are short, the event loop comes first."""
KEPT_OBJECT_MEMORY = 8 * 2**20
_SOCKET_BUFFER = 2**20
_SLICE = 2**19
_NUMBER = struct.Struct("Q")
_NEEDED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")
"""Python may need these to start, and to spell file names as the gateway does. Others may be secrets."""
_START = "import sys; sys.path[:] = sys.argv[1:]; from gateway.workers.process import main; main()"


class JobCrashed(Exception):
    """A job raised something unexpected. The text says where, but holds no message, which could be secret."""


class Outcome(NamedTuple):
    """What a job has returned or raised."""

    value: Any = None
    error: Exception | None = None


def _frame_of(value: Any) -> list[bytes | memoryview]:
    texts: list[memoryview] = []

    def is_kept_in_pickle(text: pickle.PickleBuffer) -> bool:
        if len(text.raw()) <= LARGE:
            return True
        texts.append(text.raw())
        return False

    output = io.BytesIO()
    pickler = pickle.Pickler(output, protocol=5, buffer_callback=is_kept_in_pickle)
    pickler.dispatch_table = copyreg.dispatch_table | {Raw: lambda raw: (Raw, (pickle.PickleBuffer(raw),))}
    pickler.dump(value)
    pickled = output.getvalue()
    numbers = (1 + len(texts), len(pickled), *map(len, texts))
    return [b"".join((*map(_NUMBER.pack, numbers), pickled)), *texts]


class WorkerProcess:
    """The gateway's end of a worker. It runs one job at a time."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                environment = {name: os.environ[name] for name in _NEEDED_VARIABLES if name in os.environ}
                command = (sys.executable, "-I", "-c", _START, *sys.path)
                # The event loop's own way to start a process forks, which takes long in a large process.
                self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)
            except BaseException:
                ours.close()
                raise
        ours.setblocking(False)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self._connection = ours

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    async def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Outcome:
        """Raises OSError if the worker has died."""
        for part in _frame_of((function, arguments)):
            await self._send(memoryview(part))
        (count,) = _NUMBER.unpack(await self._receive(_NUMBER.size))
        sizes = _NUMBER.iter_unpack(await self._receive(count * _NUMBER.size))
        pickled, *texts = [await self._receive(size) for (size,) in sizes]
        outcome: Outcome = pickle.loads(pickled, buffers=texts)
        return outcome

    async def _send(self, data: memoryview) -> None:
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(self._connection, data[:LONG_TRANSFER])
        for start in range(LONG_TRANSFER, len(data), _SLICE):
            await rest()
            await loop.sock_sendall(self._connection, data[start : start + _SLICE])

    async def _receive(self, size: int) -> bytearray | memoryview:
        # A bytearray is zeroed at once, and a mapping only as each page is first written.
        data = bytearray(size) if size <= HUGE else memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        loop = asyncio.get_running_loop()
        missing, step = memoryview(data), size if size <= LONG_TRANSFER else _SLICE
        while missing:
            try:
                count = self._connection.recv_into(missing[:step])  # Most parts are there already.
            except BlockingIOError:
                count = await loop.sock_recv_into(self._connection, missing[:step])
            if not count:
                raise ConnectionError("the worker process has ended")
            missing = missing[count:]
            if size > LONG_TRANSFER:
                await rest()
        return data

    async def stop(self) -> None:
        self._connection.close()
        self._process.kill()
        await asyncio.to_thread(self._process.wait)


def main() -> None:
    """Runs jobs until the gateway closes the socket, which is this process's standard input."""
    # A signal for the whole process group asks the gateway to finish its calls, and it needs us for that.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.nice(NICENESS)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, lose one job, not all.
    keep_freed_memory(32 * 2**20)  # This is the most that glibc allows.
    gc.set_threshold(500_000)  # Avoid a garbage collection while a large message is parsed.
    connection = socket.socket(fileno=0)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
    modules, pins = 0, []
    with suppress(ConnectionError), connection.makefile("rb") as jobs:
        while count := jobs.read(_NUMBER.size):
            _run_job(jobs, _NUMBER.unpack(count)[0], connection)
            if len(sys.modules) > modules:  # What the job has imported has filled the room that was kept.
                modules = len(sys.modules)
                pins += pin_object_memory(KEPT_OBJECT_MEMORY)


def _run_job(jobs: BinaryIO, count: int, connection: socket.socket) -> None:
    pickled, *texts = [jobs.read(size) for (size,) in _NUMBER.iter_unpack(jobs.read(count * _NUMBER.size))]
    try:
        function, arguments = pickle.loads(pickled, buffers=texts)
        frame = _frame_of(Outcome(function(*arguments)))
    except RpcError as error:
        frame = _frame_of(Outcome(error=error))
        error.drop_traceback()
    except Exception as error:
        where = "".join(traceback.format_tb(error.__traceback__))
        frame = _frame_of(Outcome(error=JobCrashed(f"{type(error).__name__} in a worker:\n{where}")))
    for part in frame:
        connection.sendall(part)
