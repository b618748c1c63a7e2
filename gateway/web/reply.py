"""The answer to one HTTP request: JSON if it is quick, else a stream of events."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from gateway.base.tasks import spawn
from gateway.base.timers import Bucket, timers
from gateway.protocol import sse
from gateway.protocol.errors import Refusal, RpcError
from gateway.protocol.large_json import HoldsLargeJson, encode_if_small, encode_in_pieces
from gateway.protocol.messages import Json, RequestId, error_response
from gateway.web.connection import HttpConnection
from gateway.web.gradual import GradualWriter, write_body
from gateway.workers.in_order import NOTIFICATIONS_DROPPED

Headers: TypeAlias = list[tuple[bytes, bytes]]

QUICK_SECONDS = 2
MAX_BACKLOG = 2**20
"""Bytes waiting for a slow reader, past which it misses notifications."""

_JSON = b"content-type: application/json\r\n"
_STREAM = b"content-type: text/event-stream\r\ncache-control: no-store\r\nx-accel-buffering: no\r\n"


@functools.lru_cache(64)
def _accepted(accept: bytes) -> tuple[bool, bool]:
    """Whether the client takes JSON, and whether it takes a stream. One that names neither gets JSON."""
    accept = accept.lower()
    anything = b"*/*" in accept
    events = anything or b"text/event-stream" in accept or b"text/*" in accept
    return anything or not events or b"application/" in accept, events


class Reply:
    """Writes to the connection directly. It becomes a stream at the first notification, or if slow."""

    __slots__ = (
        "_json",
        "_keep_alive",
        "_timer",
        "_wait_first",
        "_waiting",
        "_writer",
        "can_stream",
        "connection",
        "headers",
        "is_closed",
        "request_id",
        "size",
        "status",
    )

    def __init__(self, connection: HttpConnection, accept: bytes, keep_alive: float) -> None:
        self.connection = connection
        self.headers: Headers = []
        self.request_id: RequestId | None = None
        """Set once it is known, for an error response to carry."""
        self.status = 0
        """Before the end, it is set only if the reply has become a stream."""
        self.size = 0
        self._json, self.can_stream = _accepted(accept[:256])
        self._keep_alive = keep_alive
        self._timer: Bucket | None = None
        self._wait_first: Callable[[], Awaitable[None]] | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._writer: GradualWriter | None = None
        """Set once a large message is sent. All that follows goes through it too, to keep the order."""
        self.is_closed = False

    def stream_if_slow(self, wait_first: Callable[[], Awaitable[None]] | None = None) -> None:
        """If there is no answer after QUICK_SECONDS, and then after `wait_first`, a stream is begun."""
        if self.can_stream:
            self._wait_first = wait_first
            self._timer = timers.after(QUICK_SECONDS, self.keep_alive)

    def keep_alive(self) -> None:
        """Sends a comment now and at intervals, so that no proxy takes the stream for dead."""
        if self._timer:
            self._timer.pop(self.keep_alive, None)
        wait_first, self._wait_first = self._wait_first, None
        if wait_first and not self.status:
            self._waiting = spawn(self._keep_alive_after(wait_first))
            return
        if not self.status or not self._unsent_size():
            self._push(sse.KEEP_ALIVE)
        self._timer = timers.after(self._keep_alive, self.keep_alive)

    async def _keep_alive_after(self, wait: Callable[[], Awaitable[None]]) -> None:
        await wait()
        self.keep_alive()

    def notify(self, message: Json) -> bool:
        if self.is_closed or not self.can_stream or self.connection.is_closing():
            return False
        # Questions cannot pile up: a round's are bounded, and the next round waits for their answers.
        if self._unsent_size() > MAX_BACKLOG and "id" not in message:
            NOTIFICATIONS_DROPPED.inc()
            return False
        self._push_event(message)
        return True

    def _unsent_size(self) -> int:
        return self.connection.unsent_size() + (self._writer.unsent_size if self._writer else 0)

    def _push_event(self, message: Json) -> None:
        try:
            self._push(sse.frame(encode_if_small(message)))
        except HoldsLargeJson:
            self._push(b"")
            self._writer = self._writer or GradualWriter(self.connection)
            self.size += self._writer.add(encode_in_pieces(message), is_event=True)

    def _push(self, data: bytes) -> None:
        if not self.status:
            self.status = 200
            self.connection.begin_stream(_STREAM + self._header_lines())
        self.size += len(data)
        if self._writer:
            self._writer.add([data])
        elif data:
            self.connection.stream(data)

    def _header_lines(self) -> bytes:
        return b"".join(
            b"%b: %b\r\n" % (name, value.translate(None, b"\r\n")) for name, value in self.headers
        )

    async def finish(self, status: int, message: Json | list[Json] | None = None) -> None:
        """Ends the reply. A stream has already had its status, and gets only the message, if there is one."""
        self.close()
        if not self.status and (status != 200 or (self._json and message is not None)):
            try:
                body = b"" if message is None else encode_if_small(message)
            except HoldsLargeJson:
                await self._answer_gradually(status, message)
            else:
                self.status, self.size = status, len(body)
                headers = _JSON if body else b""
                if self.headers:
                    headers += self._header_lines()
                self.connection.answer(status, headers, body)
        else:
            self._push(b"")
            for each in message if isinstance(message, list) else [message] if message else []:
                self._push_event(each)
            if self._writer:
                await self._writer.end()
            else:
                self.connection.end_stream()
        # The request keeps its place in the concurrency limits for as long as its reply takes memory.
        if self.connection.is_congested:
            await self.connection.drain()

    async def _answer_gradually(self, status: int, message: object) -> None:
        pieces = encode_in_pieces(message)
        self.status, self.size = status, sum(map(len, pieces))
        self.connection.begin_answer(status, _JSON + self._header_lines(), self.size)
        await write_body(self.connection, pieces)

    async def fail(self, error: RpcError, status: int | None = None) -> None:
        if self.connection.has_answered:  # The failure came after the reply.
            return
        if isinstance(error, Refusal):
            self.headers += [(name.encode(), value.encode()) for name, value in error.headers.items()]
        await self.finish(status or error.status, error_response(self.request_id, error))

    def close(self) -> None:
        self.is_closed, self._wait_first = True, None
        if self._waiting:
            self._waiting.cancel()
        if self._timer:
            self._timer.pop(self.keep_alive, None)
