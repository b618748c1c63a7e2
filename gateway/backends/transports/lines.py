"""Splits a child's output into messages, a little at a time."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from gateway.backends.transports.interface import Receiver, bad_reply, fail_request_of, too_large
from gateway.backends.transports.large_replies import ReplyReader
from gateway.backends.transports.replies import EDGE
from gateway.base.tasks import spawn
from gateway.workers.jobs import LARGE, LONG_TRANSFER
from gateway.workers.pacing import rest

TURN_SECONDS = 0.002
"""A child whose lines take this long to handle is not read for as long again."""


class LineReader:
    """Passes on the lines that are JSON. Of a line over the bound it keeps only the two ends."""

    def __init__(self, receiver: Receiver, replies: ReplyReader, max_size: int) -> None:
        self.set_reading: Callable[[bool], None] = lambda reading: None
        """Stops and resumes the reading of the pipe."""
        self._receiver = receiver
        self._replies = replies
        self._max_size = max_size
        self._partial = bytearray()
        self._overlong = False
        self._backlog: deque[bytes | Callable[[], None]] | None = None
        """While reading is paused, the chunks and the callbacks that have yet to be handled."""

    def feed(self, chunk: bytes) -> None:
        if self._backlog is not None:
            self._backlog.append(chunk)
            return
        start, began = 0, time.monotonic()
        while (end := chunk.find(b"\n", start)) >= 0:
            if self._partial:
                self._partial += memoryview(chunk)[start:end]
                line, self._partial = self._partial, bytearray()
                self._on_line(line)
                self._replies.end_message()
            elif end > start:
                self._on_line(chunk[start:end])
            start = end + 1
            if self._backlog is not None:  # The line has gone to a worker.
                self._backlog.append(chunk[start:])
                return
            if time.monotonic() - began > TURN_SECONDS and start < len(chunk):
                self._pause(chunk[start:])
                asyncio.get_running_loop().call_later(TURN_SECONDS, self._resume)
                return
        if start < len(chunk):
            self._partial += memoryview(chunk)[start:]
            if self._overlong or len(self._partial) > self._max_size:
                self._overlong = True
                del self._partial[EDGE:-EDGE]
            elif room := self._replies.wait_for_room(len(self._partial)):
                self._pause(b"")
                room.add_done_callback(lambda _: self._resume())
            elif len(self._partial) > LONG_TRANSFER and len(chunk) > LARGE:
                self._pause(b"")
                spawn(rest()).add_done_callback(lambda _: self._resume())

    def after_backlog(self, callback: Callable[[], None]) -> None:
        """Calls back once all that has been fed is handled, so that a child's last words precede its exit."""
        if self._backlog is None:
            callback()
        else:
            self._backlog.append(callback)

    def _pause(self, unhandled: bytes) -> None:
        self._backlog = deque([unhandled])
        self.set_reading(False)

    def _resume(self) -> None:
        backlog, self._backlog = self._backlog, None
        self.set_reading(True)
        for item in backlog or ():
            if callable(item):
                self.after_backlog(item)
            else:
                self.feed(item)

    def _on_line(self, line: bytes | bytearray) -> None:
        if self._overlong or len(line) > self._max_size:
            self._overlong = False
            fail_request_of(self._receiver, line, too_large(self._max_size))
        elif b"{" in line:
            try:
                message = self._replies.decode(line)
            except ValueError as error:
                fail_request_of(self._receiver, line, bad_reply(str(error)))
            else:
                if type(message) is CoroutineType:
                    self._pause(b"")
                    spawn(self._pass_on_when_decoded(line, message))
                else:
                    self._receiver.received(message)

    async def _pass_on_when_decoded(self, line: bytes | bytearray, decoding: Awaitable[Any]) -> None:
        try:
            self._receiver.received(await decoding)
        except ValueError as error:
            fail_request_of(self._receiver, line, bad_reply(str(error)))
        finally:
            self._resume()
