"""Puts marks in place of finds, in such a way that JSON or YAML in the text still parses."""

import re
from collections import deque
from collections.abc import Iterator

import msgspec

from gateway.output.redaction.escapes import (
    BACKSLASH,
    HTML,
    TERMINAL,
    URL,
    CheckTime,
    DecodedText,
    Edit,
    Encoding,
)
from gateway.output.redaction.yaml_quoting import starts_like_yaml, with_yaml_quotes

ADDRESS_NEEDS_CARE = r'@[^"\n]*(?:"\s*:|\\|[%&][\w#])|\\"?[^"\n]*@'
"""Matches if an address may be in a key, or in a string with an escape, which a document inside it needs.
Any other address in JSON can simply be replaced."""

_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*+[{\["]')
_ENCODED_START = re.compile(rb"\s*+[{\[%&\x1b]")
# JSON lines, the data of a server-sent event, or an indented document among other text.
_JSON_AMONG_LINES = re.compile(rb'\n(?:data:)?([{\[]\r?\n(?>[ \t].*+\n)*+[}\]]|[ \t]*+[{\["].*+)')
_INDENTED_STRING = re.compile(rb'[ \t]++"')
_TWO_OBJECTS = re.compile(rb"(\{.*+)\n\{")
_PUNCTUATION = b'{}[],:" \t\r\n\xef\xbb\xbf'
_SCALAR = re.compile(rb"[\w.+-]*")
# The rest of a string that has no escape, holds no JSON and is no key.
_SIMPLE_VALUE = re.compile(rb'(?!\s*+[{\[%&])[^"\\]*+"(?!\s*+:)')
_COLON = re.compile(rb"\s*:")
# How each encoding writes a backslash and a quote.
_SPELLINGS = {
    BACKSLASH: (b"\\\\", b'\\"'),
    URL: (b"%5C", b"%22"),
    HTML: (b"\\", b"&quot;"),
    TERMINAL: (b"\\", b'"'),
}
_validate = msgspec.json.Decoder(msgspec.Raw).decode


def marked(text: bytes, finds: list[Edit], check_time: CheckTime) -> tuple[bytes, int]:
    """Also returns the number of marks. Finds that overlap share the mark of the one that starts first."""
    merged: list[Edit] = []
    for find in sorted(finds):
        if not merged or find[0] >= merged[-1][1]:
            merged.append(find)
        elif find[1] > merged[-1][1]:
            start, _, mark = merged[-1]
            merged[-1] = (start, find[1], find[2] if find[0] == start else mark)
    edits = _edits(text, merged, check_time)
    return _applied(text, edits), len(merged) if edits else 0


def may_be_yaml(text: bytes) -> bool:
    """JSON lines often start as YAML does, but never parse as YAML."""
    if not starts_like_yaml(text):
        return False
    lines = _TWO_OBJECTS.match(text)
    return not (lines and _parses(lines[1]))


def is_json(text: bytes) -> bool:
    """Whether it is an object, an array or a string. A bare number is as likely to be plain text."""
    if not _JSON_START.match(text):
        return False
    if _parses(text):
        return True
    # Many parsers also take a byte order mark, these constants and half a surrogate pair.
    text = text.removeprefix(b"\xef\xbb\xbf").replace(b"NaN", b"0").replace(b"Infinity", b"0")
    return _parses(text.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0"))


def _parses(text: bytes) -> bool:
    try:
        _validate(text)
    except (ValueError, RecursionError):
        return False
    return True


def _applied(text: bytes, edits: list[Edit]) -> bytes:
    pieces: list[bytes] = []
    position = 0
    for start, end, replacement in edits:
        if start >= position:
            pieces.append(text[position:start])
            pieces.append(replacement)
        if end > position:
            position = end
    pieces.append(text[position:])
    return b"".join(pieces)


def _edits(text: bytes, finds: list[Edit], check_time: CheckTime) -> list[Edit]:
    """`finds` are in order, and so is the result."""
    if _JSON_START.match(text) and is_json(text):
        return list(_edits_in_json(text, finds, check_time))
    if _ENCODED_START.match(text):
        for encoding in (URL, HTML, TERMINAL):
            view = DecodedText(text, check_time).decoded(encoding)
            if view and is_json(view.text):
                return _edits_through(view, finds, check_time)
    if 0x7B in text or 0x5B in text or 0x22 in text:  # A {, a [ or a quote.
        finds = _edits_among_lines(text, finds, check_time)
    return with_yaml_quotes(text, finds, check_time) if may_be_yaml(text) else finds


def _edits_through(view: DecodedText, finds: list[Edit], check_time: CheckTime) -> list[Edit]:
    """For the parent of a view: edits that replace whole escapes, and keep any JSON in the view valid."""
    inner = [(*view.from_parent(start, end), mark) for start, end, mark in finds]
    return [
        (*view.to_parent(start, end), _spelled(mark, view.encoding))
        for start, end, mark in _edits(view.text, [find for find in inner if find[0] < find[1]], check_time)
    ]


def _edits_among_lines(text: bytes, finds: list[Edit], check_time: CheckTime) -> list[Edit]:
    edits: list[Edit] = []
    pending, position = deque(finds), 0
    for match in _JSON_AMONG_LINES.finditer(b"\n" + text):
        check_time()
        start, end = match.start(1) - 1, match.end(1) - 1
        while pending and pending[0][1] <= start:
            edits.append(pending.popleft())
        if not pending:
            break
        if _INDENTED_STRING.match(match[1]) and (pending[0][0] < start or pending[0][1] > end):
            continue  # Source code writes a key as one string to a line. Those are no documents.
        if pending[0][0] < end and is_json(match[1]):
            # Of a find that runs from one document into the next, the line break between them stays.
            before = _take(pending, start)
            edits += [find for find in before if text[max(find[0], position) : start].strip()]
            inside = _shifted(_take(pending, end), -start)
            edits += _shifted(list(_edits_in_json(match[1], inside, check_time)), start)
            position = end
            if pending and not text[pending[0][0] : pending[0][1]].strip():
                pending.popleft()
    return [*edits, *pending]


def _edits_in_json(text: bytes, finds: list[Edit], check_time: CheckTime) -> Iterator[Edit]:
    """Each string, number and constant that a find touches is marked. The punctuation stays."""
    # The outline is the text with escaped quotes blanked out, so an odd count of quotes means "in a string".
    outline = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
    pending, quotes, counted = deque(finds), 0, 0
    keys: dict[bytes, dict[bytes, int]] = {}
    while pending:
        check_time()
        start, stop, mark = pending[0]
        quotes, counted = quotes + outline.count(b'"', counted, start), start
        if quotes % 2:
            start, end = outline.rfind(b'"', 0, start) + 1, outline.index(b'"', start)
            if stop <= end and _SIMPLE_VALUE.match(text, start):
                while pending and pending[0][1] <= end:
                    yield pending.popleft()
                continue
            string = text[start:end]
            edits = _edits_in_string(string, _shifted(_take(pending, end), -start), check_time)
            yield from _shifted(edits, start)
            if edits and _COLON.match(text, end + 1):
                # Of two keys that have become the same, a parser would keep only one.
                originals = keys.setdefault(_applied(string, edits), {})
                if number := originals.setdefault(string, len(originals)):
                    yield end, end, b" %d" % number
            _take(pending, end + 1)
        elif text[start] in _PUNCTUATION:
            _take(pending, start + 1)
        else:
            while text[start - 1] not in _PUNCTUATION:
                start -= 1
            end = _SCALAR.match(text, start).end()  # type: ignore[union-attr]
            _take(pending, max(end, counted + 1))
            yield start, end, b'"%b"' % mark


def _edits_in_string(string: bytes, finds: list[Edit], check_time: CheckTime) -> list[Edit]:
    if not finds:
        return []
    if view := DecodedText(string, check_time).decoded(BACKSLASH):
        return _edits_through(view, finds, check_time)
    edits = _edits(string, finds, check_time)
    return [(start, end, _spelled(mark, BACKSLASH)) for start, end, mark in edits]


def _spelled(mark: bytes, encoding: Encoding) -> bytes:
    """Escapes the backslashes and quotes in a mark as this encoding does."""
    backslash, quote = _SPELLINGS[encoding]
    return mark.replace(b"\\", backslash).replace(b'"', quote)


def _take(pending: deque[Edit], position: int) -> list[Edit]:
    """Removes and returns what lies before the position. A find that crosses it is split."""
    taken = []
    while pending and pending[0][0] < position:
        start, end, mark = pending.popleft()
        taken.append((start, min(end, position), mark))
        if end > position:
            pending.appendleft((position, end, mark))
    return taken


def _shifted(edits: list[Edit], distance: int) -> list[Edit]:
    return [(start + distance, end + distance, mark) for start, end, mark in edits]
