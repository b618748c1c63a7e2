"""Server-sent events, in both directions."""

import codecs
from typing import NamedTuple

KEEP_ALIVE = b": keep-alive\n\n"
EVENT_START, EVENT_END = b"event: message\ndata: ", b"\n\n"
_KEPT_OF_EACH_END = 512
_LONGEST_OTHER_LINE = 2**16
"""Of a line that is not data, the rest is ignored."""


def frame(data: bytes) -> bytes:
    return b"".join((EVENT_START, on_one_line(data), EVENT_END))


def on_one_line(data: bytes) -> bytes:
    """`data` is encoded JSON, or some whole characters of it, and so holds no line break of ASCII."""
    if data.isascii():
        return data
    # Some clients split lines as Python's `splitlines` does, which also breaks at these three.
    data = data.replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")
    return data.replace(b"\xc2\x85", b"\\u0085")


class SseEvent(NamedTuple):
    """One event of a stream. If it `is_cut`, it was too large, and `data` holds only its two ends."""

    name: bytes
    data: bytearray
    is_cut: bool = False


class EventTooLarge(Exception):
    """An event has grown past the parser's bound."""


class EventParser:
    """Takes a stream in chunks that may end anywhere, and holds at most `max_size` bytes of it.

    A larger event raises EventTooLarge. With `cuts`, it comes out cut instead, and the stream goes on.
    """

    def __init__(self, max_size: int, cuts: bool = False) -> None:
        self._cuts = cuts
        self.last_id = b""
        self.retry_ms: int | None = None
        self._max_size = max_size
        self.restart()

    def restart(self) -> None:
        """For a new connection of the same stream: an unfinished event is lost."""
        self._line = bytearray()
        self._data = bytearray()
        self._name = b""
        self._id = self.last_id
        self._after_cr = False
        self._is_cut = False

    @property
    def unfinished_size(self) -> int:
        return len(self._line) + len(self._data)

    def feed(self, chunk: bytes) -> list[SseEvent]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events: list[SseEvent] = []
        for piece in chunk.splitlines(keepends=True):
            self._line += piece
            if self._is_cut or self.unfinished_size > self._max_size:
                self._cut()
            if piece.endswith((b"\n", b"\r")):
                # A line may be large, so it is trimmed in place, and never copied.
                line, self._line = self._line, bytearray()
                del line[-2 if piece.endswith(b"\r\n") else -1 :]
                if line.startswith(codecs.BOM_UTF8):
                    del line[: len(codecs.BOM_UTF8)]
                self._take(line, events)
        return events

    def _cut(self) -> None:
        if not self._cuts:
            raise EventTooLarge
        self._is_cut = True
        del self._line[_KEPT_OF_EACH_END:-_KEPT_OF_EACH_END]
        del self._data[_KEPT_OF_EACH_END:-_KEPT_OF_EACH_END]

    def _take(self, line: bytearray, events: list[SseEvent]) -> None:
        if not line:
            if len(self._data) > 1:
                del self._data[-1]
                events.append(SseEvent(self._name or b"message", self._data, self._is_cut))
            self.last_id, self._name, self._data = self._id, b"", bytearray()
            self._is_cut = False
            return
        if line.startswith(b"data:") or line == b"data":
            del line[: len(b"data: ") if line.startswith(b"data: ") else len(b"data:")]
            line += b"\n"
            if self._data:
                self._data += line
            else:
                self._data = line
            return
        field, _, value = line[:_LONGEST_OTHER_LINE].partition(b":")
        value = value.removeprefix(b" ")
        if field == b"event":
            self._name = bytes(value)
        elif field == b"id" and b"\0" not in value:
            self._id = bytes(value)
        elif field == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_ms = int(value)
