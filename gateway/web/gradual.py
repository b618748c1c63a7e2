"""Writes a large reply a slice at a time, as its client reads it."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator

from gateway.base.tasks import spawn
from gateway.protocol import sse
from gateway.protocol.large_json import Piece
from gateway.web.connection import HttpConnection
from gateway.workers.jobs import LONG_TRANSFER
from gateway.workers.pacing import rest

BODY_SLICE = 2**20
EVENT_SLICE = 2**18
"""Smaller, since each slice of an event is searched and copied."""
MAX_CHARACTER_SIZE = 4


class GradualWriter:
    """A queue of one reply's data. Other calls get a turn between its slices."""

    def __init__(self, connection: HttpConnection) -> None:
        self._connection = connection
        self._queue: deque[tuple[Iterable[bytes | memoryview], int]] = deque()
        self._writing: asyncio.Task[None] | None = None
        self._is_ending = False
        self.unsent_size = 0

    def add(self, pieces: list[Piece], *, is_event: bool = False) -> int:
        """Returns their size. With `is_event`, they are the JSON text of one server-sent event."""
        size = sum(map(len, pieces))
        self._queue.append((_event_slices(pieces) if is_event else _slices(pieces, BODY_SLICE), size))
        self.unsent_size += size
        if self._writing is None:
            self._writing = spawn(self._write())
        return size

    async def end(self) -> None:
        """Ends the reply once the connection has been given everything, or has closed."""
        if self._writing:
            self._is_ending = True
            await self._writing
        else:
            self._connection.end_stream()

    async def _write(self) -> None:
        await self._write_queue()
        # A client may send its next request as soon as it has the last byte, so nothing may run in between.
        if self._is_ending:
            self._connection.end_stream()

    async def _write_queue(self) -> None:
        connection, written = self._connection, 0
        try:
            while self._queue:
                slices, size = self._queue.popleft()
                for each in slices:
                    if written >= EVENT_SLICE:
                        written = 0
                        await (connection.drain() if connection.is_congested else rest())
                    if connection.is_closing():
                        return
                    connection.stream(each)
                    written += len(each)
                self.unsent_size -= size
        finally:
            self._writing = None
            self._queue.clear()


async def write_body(connection: HttpConnection, pieces: list[Piece]) -> None:
    """Writes a whole body, and ends the reply. A short one needs no queue."""
    if sum(map(len, pieces)) <= LONG_TRANSFER:
        for piece in pieces:
            connection.stream(memoryview(piece))
        connection.end_stream()
    else:
        writer = GradualWriter(connection)
        writer.add(pieces)
        await writer.end()


def _slices(pieces: list[Piece], size: int) -> Iterator[memoryview]:
    """No slice is empty, which would end a chunked reply, and none ends inside a character."""
    for piece in pieces:
        left = memoryview(piece)
        while left:
            end = size
            while size - MAX_CHARACTER_SIZE < end < len(left) and _continues_a_character(left[end]):
                end -= 1
            yield left[:end]
            left = left[end:]


def _continues_a_character(byte: int) -> bool:
    return byte & 0b1100_0000 == 0b1000_0000


def _event_slices(pieces: list[Piece]) -> Iterator[bytes]:
    yield sse.EVENT_START
    for each in _slices(pieces, EVENT_SLICE):
        yield sse.on_one_line(bytes(each))
    yield sse.EVENT_END
