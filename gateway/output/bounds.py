"""Keeps what a backend sends within `output_size`. A size is the length of a value as JSON."""

import contextlib
from typing import Any, Literal

import msgspec

from gateway.output.content import map_texts, texts_of, with_note, with_parsed_structure, with_text
from gateway.output.cutting import CUT_MARK, JsonPath, long_strings, shrink, start_that_fits, text_size
from gateway.output.framing import Frame, label_structured
from gateway.protocol.errors import INTERNAL_ERROR, Failure, RpcError
from gateway.protocol.messages import Json, decode, encode, object_at, tool_error
from gateway.protocol.schemas import Schema

MIN_OUTPUT_SIZE = 1024
"""Always leaves room for a frame, a note and some text. Under it, a result may be withheld instead."""
PAGE_RESERVE = 400
"""Bytes that a page leaves free, for the sentence on how to read on."""
MAX_VALUES_TO_CUT = 1_000_000
"""Cutting visits each value of a result, on the event loop."""

_STRUCTURED_SHARE = 0.6
"""The share of the room that `structuredContent` gets. The next page begins where the text was cut, so with
over half, a client that shows only `structuredContent` misses nothing in between."""


class Bounded(msgspec.Struct, frozen=True):
    """A result that fits its bound, with its JSON text and whether it had to be cut."""

    result: Json
    """To read its `structuredContent`, use `with_parsed_structure`."""
    encoded: bytes
    cut: bool = False
    rest: str = ""
    """With `overflow: page`, the text that was left out."""
    redactions: int = 0
    """How many values were redacted before it was bounded."""


def bound_result(
    result: Json,
    limit: int,
    *,
    tool: bool,
    overflow: Literal["truncate", "page", "reject"],
    output_schema: Schema | None = None,
    untrusted_from: str = "",
    how_to_read_on: str = "",
) -> Bounded:
    """Raises Failure if the result is over the limit and may not, or cannot, be cut."""
    if not untrusted_from:
        encoded = encode(result)
        size = len(encoded)
        if size <= limit:
            return Bounded(result, encoded)
    frame = Frame(untrusted_from)
    if untrusted_from:
        result = frame.around_links(label_structured(result))
        size = len(encode(result)) + frame.size * len(texts_of(result))
        if size <= limit:
            framed = frame.around_texts(result)
            return Bounded(framed, encode(framed))
    excess = f"{size} bytes, over the bound of {limit}"
    if overflow != "reject" and not _has_too_many_values(result := with_parsed_structure(result)):
        read_on = f" {how_to_read_on}" if how_to_read_on else ""
        cutter = _Cutter(result, limit, frame, f"\n[Output truncated: {excess}.{read_on}]")
        if shorter := cutter.cut(output_schema, tool=tool):
            return Bounded(shorter, encode(shorter), True, cutter.rest() if overflow == "page" else "")
    subject = "The tool did run, but its result" if tool else "The result"
    raise Failure("output_size", f"{subject} was withheld: it has {excess}. Ask for less at a time.")


def _has_too_many_values(result: Json) -> bool:
    level: list[Any] = [result]
    count = 0
    while level:
        count += sum(map(len, level))
        if count > MAX_VALUES_TO_CUT:
            return True
        members = (item for parent in level for item in (parent.values() if type(parent) is dict else parent))
        level = [item for item in members if type(item) is dict or type(item) is list]
    return False


class _Cutter:
    """Keeps the start of a result's text, and shortens the long strings of its `structuredContent`."""

    def __init__(self, result: Json, limit: int, frame: Frame, note: str) -> None:
        self._result, self._limit, self._frame, self._note = result, limit, frame, note
        self._texts = texts_of(result)
        self._left_out: list[str] = []
        self._cut_strings: list[tuple[JsonPath, str, int]] = []
        self._room = 0
        """The bytes that are still free for text."""

    def cut(self, schema: Schema | None, *, tool: bool) -> Json | None:
        """Returns None if no cut makes the result fit."""
        result = self._result
        bare = map_texts(result, _emptied)
        # Room is kept for the note as a block of its own, which is the most that it can take.
        self._room = self._limit - len(encode(bare)) - len(encode(with_note({}, self._note)))
        if tool and "structuredContent" in result:
            result = result | {"structuredContent": self._cut_structured(schema)}
        if self._room < 0:
            return None
        result = map_texts(result, self._cut_text)
        if not self._left_out and tool:
            result = with_note(result, self._note.lstrip())
        return result if (self._left_out or tool) and len(encode(result)) <= self._limit else None

    def _cut_structured(self, schema: Schema | None) -> Any:
        value = self._result["structuredContent"]
        size = len(encode(value))
        whole_text = sum(text_size(text) + self._frame.size + 32 for text in self._texts)
        for_text = min(whole_text, int((self._room + size) * (1 - _STRUCTURED_SHARE)))
        # If the value cannot shrink enough to leave the text its share, the text gets what is left.
        for wanted in (for_text, 0):
            if self._room >= wanted:
                break
            shrunk = shrink(value, wanted - self._room, self._note)
            if shrunk and (not schema or schema.surely_accepts(shrunk[0])):
                value, self._cut_strings = shrunk
                self._room += size - len(encode(value))
                break
        return value

    def _cut_text(self, entry: Json, text: str) -> Json | None:
        emptied = _emptied(entry, text)
        if self._left_out:
            self._left_out.append(text)
            return emptied
        fields = len(encode(with_text(entry, ""))) + 1
        room = self._room - self._frame.size - (0 if emptied else fields)
        if len(text) <= room and (size := text_size(text)) <= room:
            self._room = room - size
            return with_text(entry, self._frame.around(text))
        kept = start_that_fits(text, room)
        self._left_out.append(text[len(kept) :])
        if kept:
            return with_text(entry, self._frame.around(kept) + self._note)
        return with_text(entry if emptied else {"type": "text", "text": ""}, self._note)

    def rest(self) -> str:
        """Returns the text that was left out, then each cut string's rest unless the text repeats it."""
        said = set(self._texts)
        if self._cut_strings:
            for text in self._texts:
                with contextlib.suppress(ValueError):  # The text is often the same value, as JSON.
                    said.update(string for _, string in long_strings(decode(text.encode())))
        lost = [
            f"[structuredContent/{'/'.join(str(step)[:64] for step in path[-4:])} goes on:]\n{text[kept:]}"
            for path, text, kept in self._cut_strings
            if text not in said
        ]
        return "\n".join(self._left_out + lost)


def _emptied(entry: Json, _text: str) -> Json | None:
    """What remains of an entry past the cut: nothing of a text block, and a mark in a resource or message."""
    return None if entry.get("type") == "text" else with_text(entry, CUT_MARK)


def split_pages(rest: str, limit: int, untrusted_from: str = "") -> list[str]:
    """Returns texts each of which fits the limit as a tool's result, with PAGE_RESERVE to spare."""
    frame = Frame(untrusted_from)
    room = limit - PAGE_RESERVE - len(encode(tool_error(""))) - frame.size
    if room < 64:
        raise Failure("output_size", f"The tool did run, but pages need a bound of {MIN_OUTPUT_SIZE} bytes.")
    pages, start = [], 0
    while start < len(rest):
        page = start_that_fits(rest[start : start + room], room)
        pages.append(frame.around(page))
        start += len(page)
    return pages


def bound_error(error: RpcError, limit: int) -> RpcError:
    """The message is cut. If that is not enough, `data` is left out."""
    whole = error.as_json()
    if len(encode(whole)) <= limit:
        return error
    code = error.code if abs(error.code) < 2**63 else INTERNAL_ERROR
    bare = {"code": code, "message": error.message}
    fitted = _cut_field(whole, "message", limit) or _cut_field(bare, "message", limit) or {"message": ""}
    # A copy of the same class. The subclasses' constructors differ, so none is called.
    shorter = Exception.__new__(type(error))
    vars(shorter).update(vars(error), code=code, message=fitted["message"], data=fitted.get("data"))
    return shorter


def bound_notification(message: Json, limit: int, untrusted_from: str = "") -> Json | None:
    """A log line's or a progress report's text is cut. None if it has none, or that is not enough."""
    size = len(encode(message))
    if size <= limit and not untrusted_from:
        return message
    params = object_at(message, "params")
    key = "data" if message.get("method") == "notifications/message" else "message"
    if params.get(key) is None:
        return message if size <= limit else None
    frame = Frame(untrusted_from)
    text = params[key] if type(params[key]) is str else encode(params[key]).decode()
    fitted = _cut_field(params | {key: text}, key, limit - frame.size - (size - len(encode(params))))
    if fitted is None:
        return None
    return message | {"params": frame.around_field(fitted, key)}


def _cut_field(holder: Json, key: str, limit: int) -> Json | None:
    """Shortens one text in an object. Returns None if that would leave it under a quarter of the limit."""
    if len(encode(holder)) <= limit:
        return holder
    room = limit - len(encode(holder | {key: CUT_MARK}))
    return holder | {key: start_that_fits(holder[key], room) + CUT_MARK} if room >= limit // 4 else None
