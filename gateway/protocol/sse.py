"""Server-sent events, in both directions."""

from typing import NamedTuple

KEEP_ALIVE = b": keep-alive\n\n"


def frame(data: bytes) -> bytes:
    """`data` is encoded JSON, which holds no line break."""
    return b"event: message\ndata: %b\n\n" % data


class Event(NamedTuple):
    name: bytes
    data: bytes


class EventTooLarge(Exception):
    pass


class EventParser:
    """Takes a stream in chunks that may end anywhere, and holds at most `max_size` bytes of it."""

    def __init__(self, max_size: int) -> None:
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

    def feed(self, chunk: bytes) -> list[Event]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events: list[Event] = []
        for piece in chunk.splitlines(keepends=True):
            self._line += piece
            if len(self._line) + len(self._data) > self._max_size:
                raise EventTooLarge
            if piece.endswith((b"\n", b"\r")):
                line, self._line = self._line.rstrip(b"\r\n"), bytearray()
                self._take(line.removeprefix(b"\xef\xbb\xbf"), events)
        return events

    def _take(self, line: bytearray, events: list[Event]) -> None:
        if not line:
            if len(self._data) > 1:
                events.append(Event(self._name or b"message", bytes(self._data[:-1])))
            self.last_id, self._name, self._data = self._id, b"", bytearray()
            return
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data += value
            self._data += b"\n"
        elif field == b"event":
            self._name = bytes(value)
        elif field == b"id" and b"\0" not in value:
            self._id = bytes(value)
        elif field == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_ms = int(value)
