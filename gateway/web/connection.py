"""One client's HTTP connection. Only this module, its subclass in `addresses`, and `server` know uvicorn.

It adds the bounds that uvicorn lacks for facing a network without a proxy. It also lets the MCP endpoint
read a request and write a response directly, since ASGI's scope and messages would cost a quarter of a
call. Pages use plain ASGI.
"""

import asyncio
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import formatdate
from typing import Any, TypeAlias
from urllib.parse import unquote

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from gateway.base.batching import batching
from gateway.telemetry.metrics import CONNECTIONS_CUT

log = logging.getLogger(__name__)

DirectHandler: TypeAlias = Callable[["HttpConnection", str, dict[bytes, bytes]], Awaitable[None]]
"""Takes the connection, the method, and the headers by their names in lower case."""

MAX_HEAD = 64 * 2**10
"""The request line and headers. Tokens with hundreds of groups fit."""
DISCARD_PAUSE_SECONDS = 0.05

_CLOSE = b"connection: close\r\n\r\n"


_date_line = b""


def refresh_date() -> None:
    """Formats the Date header. That takes microseconds, so it is not done for each response."""
    global _date_line
    _date_line = b"date: %b\r\n" % formatdate(usegmt=True).encode()


class ReadDeadlines:
    """Watches the connections from which we await a request, or the rest of one."""

    def __init__(self, read_timeout: float, idle_timeout: float, capacity: int) -> None:
        self.read_timeout = read_timeout
        self.idle_timeout = idle_timeout
        self.capacity = capacity
        self.awaited: dict[HttpConnection, float] = {}
        """Deadlines. The connection that has kept us waiting longest comes first."""

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.read_timeout / 4, self.idle_timeout / 4))
            now = time.monotonic()
            for connection in [each for each, deadline in self.awaited.items() if deadline < now]:
                connection.abort(408, "read_timeout")


class _DirectCycle(RequestResponseCycle):
    """uvicorn's record of one request, without the parts that only ASGI's `send` needs."""

    def __init__(self, connection: "HttpConnection", keep_alive: bool, expects_continue: bool) -> None:
        self.transport, self.flow = connection.transport, connection.flow
        self.keep_alive, self.waiting_for_100_continue = keep_alive, expects_continue
        self.body, self.more_body = bytearray(), True
        self.disconnected = self.response_started = self.response_complete = False
        # Most bodies arrive with their headers. So the event is made only when someone has to wait.
        self.message_event = None  # type: ignore[assignment]


class HttpConnection(HttpToolsProtocol):
    """One client's connection. It serves one request at a time."""

    # Without slots, these and uvicorn's attributes would be too many for Python's fast attribute access.
    __slots__ = (
        "_advanced",
        "_body_room",
        "_chunked",
        "_deadlines",
        "_direct",
        "_discarding",
        "_fields",
        "_head_size",
        "_method",
        "_pipelined",
        "_plain_head",
        "_reading",
        "_task",
        "abort_reason",
        "address",
        "on_lost",
        "tls_socket",
    )

    def __init__(
        self, deadlines: ReadDeadlines, direct: Mapping[str, DirectHandler], **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self.on_lost: Callable[[], None] | None = None
        """Called if the client disconnects during the current request. With ASGI, that would take a task."""
        self.abort_reason = ""
        self.address = ""
        self.tls_socket: socket.socket | None = None
        """The socket underneath, if this connection speaks TLS."""
        self._deadlines = deadlines
        self._direct = direct
        self._method = ""
        self._fields: list[tuple[bytes, bytes]] = []
        self._head_size = 0
        self._reading = False
        self._advanced = False
        """Whether this read began a request or its body, each of which has a deadline of its own."""
        self._pipelined = False
        self._plain_head = b""
        """The head of a request that offers an upgrade, without the offer."""
        self._chunked = True
        self._discarding = False
        self._body_room = HIGH_WATER_LIMIT
        """Reading pauses when more of a body than this waits to be taken."""

    def _await_client(self, seconds: float) -> None:
        awaited = self._deadlines.awaited
        awaited.pop(self, None)
        awaited[self] = time.monotonic() + seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.address = self.client[0] if self.client else ""
        self._await_client(self._deadlines.read_timeout)
        if len(self.connections) > self._deadlines.capacity:
            # Close the connection that has kept us waiting longest. If all are at work, that is this one.
            self._reading = True
            next(iter(self._deadlines.awaited)).abort(503, "capacity")

    def connection_lost(self, exc: Exception | None) -> None:
        if self.cycle and not self.cycle.message_event:
            self.cycle.message_event = asyncio.Event()  # uvicorn is about to set it.
        super().connection_lost(exc)
        self._deadlines.awaited.pop(self, None)
        on_lost, self.on_lost = self.on_lost, None
        if on_lost:
            on_lost()

    def _close(self) -> None:
        self.transport.close()
        self._skip_tls_goodbye()

    def _skip_tls_goodbye(self) -> None:
        """TLS waits for the client to close too, which an idle or hostile one never does."""
        if self.tls_socket and self.transport.is_closing() and not self.unsent_size():
            with suppress(OSError):
                self.tls_socket.shutdown(socket.SHUT_RD)

    def shutdown(self) -> None:
        super().shutdown()
        self._skip_tls_goodbye()

    def abort(self, status: int, reason: str) -> None:
        self._deadlines.awaited.pop(self, None)
        self.connections.discard(self)
        if self.transport.is_closing():
            return
        if self._reading:
            self.abort_reason = reason
            CONNECTIONS_CUT.labels(reason).inc()
            if not (self.cycle and self.cycle.more_body and self.cycle.response_started):
                self.transport.write(STATUS_LINE[status] + _date_line + b"content-length: 0\r\n" + _CLOSE)
        if self.cycle:
            self.cycle.disconnected = True
        if reason == "capacity" and (self.unsent_size() or self.tls_socket):
            self.transport.abort()  # Closing would keep the descriptor until the client had read it all.
        else:
            self._close()

    def is_closing(self) -> bool:
        return self.transport.is_closing()

    def unsent_size(self) -> int:
        """Bytes of responses that the client has not read yet."""
        return self.transport.get_write_buffer_size()

    @property
    def has_answered(self) -> bool:
        return self.cycle.response_complete

    @property
    def is_congested(self) -> bool:
        """Whether so much is unsent that a writer should wait for `drain`."""
        return self.flow.write_paused

    async def drain(self) -> None:
        await self.flow.drain()

    @contextmanager
    def read_timeout_suspended(self) -> Iterator[None]:
        """For a time in which we choose not to read. The client then gets its whole timeout again."""
        self._deadlines.awaited.pop(self, None)
        self.flow.pause_reading()
        try:
            yield
        finally:
            self._read_on()
            if self._reading and not self.transport.is_closing():
                self._await_client(self._deadlines.read_timeout)

    def discard_slowly(self) -> None:
        """Throttles the rest of a refused body, as reading it at full speed would take CPU time too."""
        self._discarding = True

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._pipelined:
            return
        self._head_size += len(data)
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except HttpParserError:
            self._refuse_malformed()
        if self._head_size > MAX_HEAD and not self._pipelined:
            self.abort(431, "headers")
        elif self._advanced and self._reading:
            self._await_client(self._deadlines.read_timeout)
        self._advanced = False

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java offers h2c with each request. The parser then skips the body, so a new one starts over."""
        head, self._plain_head, self._head_size = self._plain_head, b"", 0
        if not head:  # CONNECT
            return self._refuse_malformed()
        self.parser = HttpRequestParser(self)
        return self.data_received(head + rest)

    def _refuse_malformed(self) -> None:
        if not self._pipelined:
            self._reading = True
            self.abort(400, "malformed")

    def on_message_begin(self) -> None:
        if self.cycle and (
            not self.cycle.response_complete or self.flow.write_paused or not self.cycle.keep_alive
        ):
            # uvicorn would queue pipelined requests without bound. HTTP lets us answer one and close.
            self._pipelined, self.cycle.keep_alive = True, False
            if self.cycle.response_complete:
                self._close()
            raise _StopParsing
        self._reading = self._advanced = True
        self._fields, self.url = [], b""

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        fields = dict(self._fields)
        if len(fields) < len(self._fields):
            fields = _joined(self._fields)
        self._fields = []
        if (
            self._head_size > MAX_HEAD
            and len(self.url) + sum(map(len, [*fields, *fields.values()])) > MAX_HEAD
        ):
            self.abort(431, "headers")
            raise _StopParsing
        if b"upgrade" in fields and self.parser.should_upgrade():
            del fields[b"upgrade"]
            version = self.parser.get_http_version().encode()
            line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
            self._plain_head = b"\r\n".join((line, *map(b": ".join, fields.items()), b"", b""))
            return
        self._advanced, self._head_size = True, 0
        self._chunked = is_http_1_1 = self.parser.get_http_version() != "1.0"
        expects_continue = is_http_1_1 and b"expect" in fields
        handler = self._direct.get(self.url.decode("latin-1")) or self._direct.get(_path_of(self.url))
        if handler is None:
            self._start_page(fields, expects_continue)
            return
        keep_alive = is_http_1_1 and self.parser.should_keep_alive() and time.monotonic() < self.deadline
        self.cycle = _DirectCycle(self, keep_alive, expects_continue)
        self._method = self.parser.get_method().decode()
        self._task = self.loop.create_task(self._serve_directly(handler, fields))
        self.tasks.add(self._task)
        batching.note_arrival()

    def _start_page(self, fields: dict[bytes, bytes], expects_continue: bool) -> None:
        url = self.url
        super().on_message_begin()  # It makes the ASGI scope, and clears the URL.
        self.url, self.expect_100_continue = url, expects_continue
        self.scope["headers"], self.scope["state"] = fields.items(), {"headers": fields}
        super().on_headers_complete()

    async def _serve_directly(self, handler: DirectHandler, fields: dict[bytes, bytes]) -> None:
        cycle, task = self.cycle, self._task
        batching.note_start()
        try:
            await handler(self, self._method, fields)
        except Exception:
            log.exception("a request failed unexpectedly")
        finally:
            # This is cheaper than a done callback, which the event loop would have to schedule.
            self.tasks.discard(task)
            if not cycle.response_complete:
                self._close()

    def on_body(self, body: bytes) -> None:
        cycle, self._head_size = self.cycle, 0
        if self._discarding:
            if not self.flow.read_paused:
                self.flow.pause_reading()
                self.loop.call_later(DISCARD_PAUSE_SECONDS, self._read_on)
        elif not cycle.response_complete:
            cycle.body += body
            if len(cycle.body) > self._body_room:
                self.flow.pause_reading()
            if cycle.message_event:
                cycle.message_event.set()

    def whole_body(self) -> bytearray | None:
        """The body, if all of it came with the headers as it usually does. If not, use `wait_for_body`."""
        cycle = self.cycle
        if cycle.more_body or cycle.disconnected:
            return None
        body, cycle.body = cycle.body, bytearray()
        if self.flow.read_paused:
            self.flow.resume_reading()  # Otherwise a disconnect would go unnoticed.
        return body

    async def wait_for_body(self, size: int) -> int | None:
        """Reads until the body is whole, or has over `size` bytes. Returns its size so far.

        Returns None if the client has gone. `whole_body` then takes it, so that no part of it is copied.
        """
        cycle = self.cycle
        if cycle.waiting_for_100_continue and not self.transport.is_closing():
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            cycle.waiting_for_100_continue = False
        cycle.message_event = cycle.message_event or asyncio.Event()
        self._body_room = size
        try:
            while cycle.more_body and len(cycle.body) <= size and not cycle.disconnected:
                self._read_on()
                await cycle.message_event.wait()
                cycle.message_event.clear()
        finally:
            self._body_room = HIGH_WATER_LIMIT
        return None if cycle.disconnected else len(cycle.body)

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        cycle = self.cycle
        self._reading = self._discarding = cycle.more_body = False
        if not cycle.response_complete:
            self._deadlines.awaited.pop(self, None)
            if cycle.message_event:
                cycle.message_event.set()
        elif cycle.keep_alive:
            self._await_client(self._deadlines.idle_timeout)
        else:
            self._close()

    def answer(self, status: int, headers: bytes, body: bytes) -> None:
        """Writes a response as one packet. ASGI's `send` makes two, which costs a seventh of a call."""
        cycle = self.cycle
        if status != 204:
            headers += b"content-length: %d\r\n" % len(body)
        if cycle.waiting_for_100_continue and cycle.more_body:
            cycle.keep_alive = False  # The client may or may not send its body now.
        head = STATUS_LINE[status] + _date_line + headers + (b"\r\n" if cycle.keep_alive else _CLOSE)
        if self._method == "HEAD":
            body = b""
        self._end((head, body) if len(body) > 2**14 else (head + body,))

    def begin_answer(self, status: int, headers: bytes, size: int) -> None:
        """Begins a response whose body, of a known size, follows by `stream` and `end_stream`."""
        self._chunked = False
        self.begin_stream(headers + b"content-length: %d\r\n" % size, status)

    def begin_stream(self, headers: bytes, status: int = 200) -> None:
        if self._chunked:
            headers += b"transfer-encoding: chunked\r\n"
        self.cycle.response_started = True
        if not self.transport.is_closing():
            ending = b"\r\n" if self.cycle.keep_alive else _CLOSE
            self.transport.write(STATUS_LINE[status] + _date_line + headers + ending)

    def stream(self, data: bytes | memoryview) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), bytes(data)) if self._chunked else data)

    def end_stream(self) -> None:
        self._end((b"0\r\n\r\n",) if self._chunked else ())

    def _end(self, pieces: tuple[bytes, ...]) -> None:
        cycle = self.cycle
        if self.transport.is_closing():
            cycle.disconnected = True
            return
        self.transport.writelines(pieces)
        cycle.response_started = cycle.response_complete = True
        if not cycle.keep_alive:
            # Closing with a body unread resets the connection, and the client may never see the response.
            if not cycle.more_body:
                self._close()
            elif self.transport.can_write_eof():
                self.transport.write_eof()
        self.on_response_complete()

    def on_response_complete(self) -> None:
        """Replaces uvicorn's method, which sets a timer for every request."""
        self.on_lost = None
        self.cycle.body.clear()  # What a refusal left unread.
        if self.transport.is_closing():
            self._skip_tls_goodbye()  # After a page, it is uvicorn that has closed it.
            return
        if self.flow.read_paused:
            self.flow.resume_reading()
        if not self._reading:
            self._await_client(self._deadlines.idle_timeout)


def _joined(fields: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Joins repeated headers, as HTTP says. Two origins or two tokens thus make one that matches nothing."""
    values = defaultdict(list)
    for name, value in fields:
        values[name].append(value)
    return {name: b", ".join(repeated) for name, repeated in values.items()}


def _path_of(url: bytes) -> str:
    """Leaves out the query, and the host if the URL has one."""
    return unquote(parse_url(url).path.decode("ascii"))


class _StopParsing(Exception):
    """Raised in a callback of the parser, to make it leave the rest of the data unread."""
