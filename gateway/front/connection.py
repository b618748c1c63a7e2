"""uvicorn's HTTP protocol, with the bounds that it lacks for facing a network without a proxy."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from gateway.config.settings import ServerSettings
from gateway.telemetry.metrics import CONNECTIONS_CUT

MAX_HEAD = 64 * 2**10
"""The request line and headers. Tokens with hundreds of groups fit."""
IDLE_SECONDS = 75
"""Longer than proxies keep an idle connection, so that they are the ones to close it."""


class Doorman:
    """Watches the connections from which we await a request, or the rest of one."""

    def __init__(self, settings: ServerSettings) -> None:
        self.read_timeout = settings.read_timeout
        self.capacity = settings.connections
        self.awaited: dict[Connection, float] = {}
        """Deadlines. The connection that has kept us waiting longest comes first."""

    async def patrol(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.read_timeout / 4))
            now = time.monotonic()
            for connection in [each for each, deadline in self.awaited.items() if deadline < now]:
                connection.cut(408, "read_timeout")


class Connection(HttpToolsProtocol):
    def __init__(self, doorman: Doorman, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.app_state = {"connection": self}
        self.on_lost: Callable[[], None] | None = None
        """For the request in hand. ASGI could only tell of a disconnect to a second task."""
        self.cut_for = ""
        self._doorman = doorman
        self._fields: dict[bytes, bytes] = {}
        self._head_size = 0
        self._reading = False
        self._pipelined = False
        self._rest = 0.0

    def _await_client(self, seconds: float) -> None:
        awaited = self._doorman.awaited
        awaited.pop(self, None)
        awaited[self] = time.monotonic() + seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_client(self._doorman.read_timeout)
        if len(self.connections) > self._doorman.capacity:
            # Idle and slow connections make room. If all others are at work, this one is first in line.
            self._reading = True
            next(iter(self._doorman.awaited)).cut(503, "capacity")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._doorman.awaited.pop(self, None)
        on_lost, self.on_lost = self.on_lost, None
        if on_lost:
            on_lost()

    def cut(self, status: int, reason: str) -> None:
        self._doorman.awaited.pop(self, None)
        self.connections.discard(self)
        if self.transport.is_closing():
            return
        if self._reading:
            self.cut_for = reason
            CONNECTIONS_CUT.labels(reason).inc()
            if not (self.cycle and self.cycle.more_body and self.cycle.response_started):
                self.transport.write(STATUS_LINE[status] + b"content-length: 0\r\nconnection: close\r\n\r\n")
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()

    def rest(self, seconds: float) -> None:
        """Reads nothing for so long, once the response is out."""
        self._rest = seconds

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def data_received(self, data: bytes) -> None:
        if not self._pipelined:
            self._head_size += len(data)
            super().data_received(data)
            if self._head_size > MAX_HEAD and not self._pipelined:
                self.cut(431, "headers")

    def on_message_begin(self) -> None:
        if self.cycle and (not self.cycle.response_complete or self.flow.write_paused):
            # uvicorn would queue pipelined requests without bound. HTTP lets us answer one and close.
            self._pipelined, self.cycle.keep_alive = True, False
            if self.cycle.response_complete:
                self.transport.close()
            raise _StopParsing
        self._reading, self._fields = True, {}
        self._await_client(self._doorman.read_timeout)
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        """A repeated header is joined, as HTTP says: two origins or tokens make one that fits nothing."""
        name, fields = name.lower(), self._fields
        fields[name] = fields[name] + b", " + value.rstrip() if name in fields else value.rstrip()

    def on_headers_complete(self) -> None:
        fields, self._fields = self._fields, {}  # Trailers must not pass for headers.
        if (
            self._head_size > MAX_HEAD
            and len(self.url) + sum(map(len, [*fields, *fields.values()])) > MAX_HEAD
        ):
            self.cut(431, "headers")
            raise _StopParsing
        self.scope["headers"], self.scope["state"]["headers"] = fields.items(), fields
        self.expect_100_continue = b"expect" in fields
        super().on_headers_complete()
        self._doorman.awaited[self] = time.monotonic() + self._doorman.read_timeout
        self._head_size = 0

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._reading = False
        if self.cycle.response_complete:
            self.cycle.more_body = False
            self._await_client(IDLE_SECONDS)
        else:
            self._doorman.awaited.pop(self, None)
            super().on_message_complete()

    def answer(self, status: int, headers: bytes, body: bytes) -> None:
        """A whole response. ASGI's `send` makes two packets of one, which costs a seventh of a call."""
        cycle = self.cycle
        if cycle.disconnected or self.transport.is_closing():
            cycle.disconnected = True
            return
        if status != 204:
            headers += b"content-length: %d\r\n" % len(body)
        # A client that waits for "100 Continue" may or may not send its body now.
        closing = not cycle.keep_alive or (cycle.waiting_for_100_continue and cycle.more_body)
        head = STATUS_LINE[status] + headers + (b"connection: close\r\n\r\n" if closing else b"\r\n")
        if self.scope["method"] == "HEAD":
            body = b""
        self.transport.writelines((head, body) if len(body) > 2**14 else (head + body,))
        cycle.response_started = cycle.response_complete = True
        if closing:
            self.transport.close()
        self.on_response_complete()

    def on_response_complete(self) -> None:
        """In place of uvicorn's, which sets a timer for every request."""
        self.on_lost = None
        if self.transport.is_closing():
            return
        if self._rest:
            self.flow.pause_reading()
            self.loop.call_later(self._rest, self._read_on)
            self._rest = 0
        elif self.flow.read_paused:
            self.flow.resume_reading()
        if not self._reading:
            self._await_client(IDLE_SECONDS)

    def send_400_response(self, msg: str) -> None:
        if not self._pipelined:
            self._reading = True
            self.cut(400, "malformed")


class _StopParsing(Exception):
    pass
