"""Decodes backslash, HTML, URL and terminal escapes, and maps places in the result back to the source.

Nothing says how a backend's text is encoded, so each encoding is undone wherever it appears, one layer
at a time, until none is left. Each layer is a `DecodedText`, or view for short.
All texts here are UTF-8 bytes.
"""

import functools
import html
import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from html.entities import html5
from itertools import accumulate, islice
from typing import NamedTuple

from gateway.protocol.errors import Failure

MAX_LAYERS = 64
MAX_DECODED_SIZE = 256 * 2**20
"""The bytes of all the layers of one text together."""

Span = tuple[int, int]
Edit = tuple[int, int, bytes]
"""The start and end of a span, and what replaces it."""
CheckTime = Callable[[], None]
"""Raises Failure once the time for the message has run out."""

_ESCAPES_AT_ONCE = 65_536
_REPLACEMENT = "\ufffd".encode()
_CONTROL_CHARACTERS = {b"b": 8, b"t": 9, b"n": 10, b"f": 12, b"r": 13, b"e": 27, b"033": 27}
_HTML_NUMBER = rb"#0{0,64}[0-9]{1,7}|#[xX]0{0,64}[0-9a-fA-F]{1,6}"
_decode_json = json.JSONDecoder(strict=False).decode


class Encoding(NamedTuple):
    """One way to escape characters."""

    marker: int
    """The byte with which each escape starts."""
    pattern: re.Pattern[bytes]
    """Matches one escape. Its only group is all that follows the marker."""
    decode: Callable[[bytes], bytes]
    """Takes that group."""
    is_ambiguous: bool = False
    """Whether plain text often looks like it, as in SQL's `LIKE '%41%'`. Such a text is read both ways."""
    constant: bytes | None = None
    """What every escape becomes, if that is always the same. It is quicker than calling `decode`."""


def _character(code: int) -> bytes:
    return _REPLACEMENT if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF else chr(code).encode()


def _hex_bytes(digits: bytes) -> bytes:
    """One byte by itself is read as Latin-1, as in Python's `\\xe9`."""
    data = bytes.fromhex(digits.decode())
    return _character(data[0]) if len(data) == 1 else data


def _utf16(digits: bytes) -> bytes:
    return bytes.fromhex(digits.decode()).decode("utf-16-be", errors="replace").encode()


@functools.lru_cache(4096)
def _decode_c(escape: bytes) -> bytes:
    if escape in (b"a", b"v"):
        return b"\a" if escape == b"a" else b"\v"
    data = bytes(int(digits, 8) for digits in escape.split(b"\\"))
    return _character(data[0]) if len(data) == 1 else data


@functools.lru_cache(4096)
def _decode_backslash(escape: bytes) -> bytes:
    if escape in _CONTROL_CHARACTERS:
        return _character(_CONTROL_CHARACTERS[escape])
    if len(escape) == 1:
        return escape
    if escape.startswith(b"x"):
        return _hex_bytes(escape.translate(None, b"\\x"))
    if b"\\" in escape:  # A surrogate pair.
        return _utf16(escape.translate(None, b"\\u"))
    return _character(int(escape[1:].strip(b"{}"), 16))


@functools.lru_cache(4096)
def _decode_html(escape: bytes) -> bytes:
    if escape.startswith(b"amp;"):
        return b"&"
    if escape.startswith((b"#x", b"#X")):
        return _character(int(escape[2:-1], 16))
    if escape.startswith(b"#"):
        return _character(int(escape[1:-1]))
    return html5.get(escape.decode(), f"&{escape.decode()}").encode()


@functools.lru_cache(4096)
def _decode_unclosed_html(escape: bytes) -> bytes:
    return html.unescape(f"&{escape.decode()}").encode()


@functools.lru_cache(4096)
def _decode_url(escape: bytes) -> bytes:
    if escape.startswith(b"u"):
        return _utf16(escape.translate(None, b"%u"))
    return b"%" if escape.startswith(b"25") else _hex_bytes(escape.replace(b"%", b""))


def _multibyte(prefix: bytes) -> bytes:
    """Matches the hex digits of a character of two to four bytes, with `prefix` between the bytes."""
    more = rb"(?:%b[89abAB][0-9a-fA-F])" % prefix
    return rb"[cdCD][0-9a-fA-F]%b|[eE][0-9a-fA-F]%b{2}|[fF][0-4]%b{3}" % (more, more, more)


BACKSLASH = Encoding(
    ord("\\"),
    # JSON's escapes, and those of Python, Go, Rust, Markdown and shells.
    re.compile(
        rb"\\([ -/:-@\[-`{-~btnfr]|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
        rb"|u[0-9a-fA-F]{4}|U00[0-9a-fA-F]{6}|u\{[0-9a-fA-F]{1,6}\}"
        rb"|x(?:%b|[0-9a-fA-F]{2})|e(?=[\[78M]|\(B)|033(?=\[))" % _multibyte(rb"\\x")
    ),
    _decode_backslash,
)
# Octal, as git and protobuf write it, and the other escapes that C and Go have and JSON has not.
C_ESCAPES = Encoding(
    ord("\\"),
    re.compile(
        rb"\\(3[0-3][0-7]\\2[0-7]{2}|3[45][0-7](?:\\2[0-7]{2}){2}|36[0-4](?:\\2[0-7]{2}){3}"
        # What escapes an @ escapes a full stop too. So `C:\orders\1000.txt` is a path, and no address.
        rb'|(?!100[^\\\s.",]*+\.)[0-3][0-7]{2}|[0av])'
    ),
    _decode_c,
    is_ambiguous=True,
)
# Broken pages and redirect loops escape the marker hundreds of times over, so such a run is one escape.
HTML = Encoding(
    ord("&"),
    re.compile(rb"&((?:amp;){1,256}|(?:%b);|[A-Za-z][A-Za-z0-9]{1,31};)" % _HTML_NUMBER),
    _decode_html,
)
# Browsers need no semicolon after a number, or after the oldest names, such as `&nbsp`.
_OLDEST_HTML_NAMES = sorted((name.encode() for name in html5 if name[-1] != ";"), key=len, reverse=True)
UNCLOSED_HTML = Encoding(
    ord("&"),
    re.compile(rb"&(%b|%b)" % (_HTML_NUMBER, b"|".join(_OLDEST_HTML_NAMES))),
    _decode_unclosed_html,
    is_ambiguous=True,
)
URL = Encoding(
    ord("%"),
    # `%u201c` comes from JavaScript's escape(), and a high byte by itself from a page in Latin-1.
    re.compile(
        rb"%%((?:25){4,256}|%b|[0-9a-fA-F]{2}|u(?:[dD][89abAB][0-9a-fA-F]{2}%%u)?[0-9a-fA-F]{4})"
        % _multibyte(b"%")
    ),
    _decode_url,
    is_ambiguous=True,
)
# Colours and cursor movements, character sets, and the codes of one letter, such as "save the cursor".
# Of a title or a link only the frame is matched, because the text inside must be searched too.
TERMINAL = Encoding(
    0x1B,
    re.compile(rb"\x1b(\[[0-?]{0,64}[ -/]?[@-~]|[()*+#][0-9A-Z]|[6-9=>DEHMNOPZc\\\]^_])"),
    lambda _: b"",
    constant=b"",
)
TERMINAL_AS_SPACE = TERMINAL._replace(decode=lambda _: b" ", constant=b" ")
# U+009B is a short form of the two characters with which most terminal codes begin.
EIGHT_BIT_TERMINAL = Encoding(0xC2, re.compile(rb"\xc2(\x9b)"), lambda _: b"\x1b[")

_ENCODINGS = (BACKSLASH, HTML, URL, EIGHT_BIT_TERMINAL, TERMINAL, C_ESCAPES, UNCLOSED_HTML)
"""Of those that a text has, the first is decoded next."""

# The codes of letters and digits, and of the characters that could begin a further escape of one.
_HEX_CODE = r"(?:3[0-9]|[46][1-9a-f]|[57][0-9a]|2[35]|5c|1b)"
_DECIMAL_CODE = r"(?:4[89]|5[0-7]|6[5-9]|[78][0-9]|9[02789]|1[01][0-9]|12[0-2]|3[57]|27)"
ESCAPED_LETTER = (
    rf"(?i:(?:%|%u00|\\(?:x|u00|u000000|u\{{0*)){_HEX_CODE}|#(?:x0*{_HEX_CODE}|0*{_DECIMAL_CODE})[;%&\\]"
    rf"|[&;6}}p\\]#(?:x0*{_HEX_CODE}(?:[^0-9a-f]|$)|0*{_DECIMAL_CODE}(?:\D|$))"
    r"|\\(?:[01][0-7][0-7]|233)|\\(?:x|u00)9b|%c2%9b|\\u\\+\{"
    r"|\x1b|\\e(?:[\[78M(]|%5b|&|\\)|[&;6](?:percnt|num|bsol|fjlig)[;%&\\])|\xc2\x9b"
)
"""A pattern of bytes. Where it does not match, each run of ASCII letters and digits in a view is in the
source too."""


def may_have_escapes(text: bytes) -> bool:
    """Looks for a backslash, `%`, `&`, ESC and U+009B. A number is found faster than a string of one byte."""
    if 0x5C in text or 0x25 in text or 0x26 in text or 0x1B in text:
        return True
    return 0x9B in text and b"\xc2\x9b" in text


class DecodedText:
    """A text with one more layer of escapes decoded than its parent has. The source has no parent."""

    def __init__(self, text: bytes, check_time: CheckTime) -> None:
        self.text = text
        self.parent: DecodedText | None = None
        self.encoding = BACKSLASH
        """What was decoded to make it from its parent."""
        self._check_time = check_time

    def decoded(self, encoding: Encoding) -> "DecodedText | None":
        """None if the text has no such escape."""
        if encoding.marker not in self.text or not encoding.pattern.search(self.text):
            return None
        text = _decode_as_json(self.text) if encoding is BACKSLASH else None
        if encoding.constant is not None:
            text = encoding.pattern.sub(encoding.constant, self.text)
        if text is None:
            text = b"".join(b"".join(decoded) for _, decoded in self._pieces(encoding))
        if text == self.text:
            return None
        view = DecodedText(text, self._check_time)
        view.parent, view.encoding = self, encoding
        return view

    def _pieces(self, encoding: Encoding) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """Plain text and escapes in turn, as written and as decoded, in batches of an even length."""
        rest: bytes | None = self.text
        while rest is not None:
            self._check_time()
            written = encoding.pattern.split(rest, _ESCAPES_AT_ONCE)
            rest = written.pop() if len(written) > 2 * _ESCAPES_AT_ONCE else None
            decoded = written.copy()
            decoded[1::2] = map(encoding.decode, written[1::2])
            yield written, decoded

    @functools.cached_property
    def _offsets(self) -> tuple["array[int]", "array[int]"]:
        """Where each piece starts in the parent and here. Most texts have no find, and never need it."""
        assert self.parent
        there, here = array("I", [0]), array("I", [0])
        for written, decoded in self.parent._pieces(self.encoding):
            lengths = list(map(len, written))
            lengths[1::2] = [length + 1 for length in lengths[1::2]]  # The marker.
            there.extend(islice(accumulate(lengths, initial=there[-1]), 1, None))
            here.extend(islice(accumulate(map(len, decoded), initial=here[-1]), 1, None))
        return there, here

    def from_parent(self, start: int, end: int) -> Span:
        there, here = self._offsets
        return _mapped(start, end, there, here)

    def to_parent(self, start: int, end: int) -> Span:
        there, here = self._offsets
        return _mapped(start, end, here, there)

    def to_source(self, start: int, end: int) -> Span:
        view = self
        while view.parent:
            start, end = view.to_parent(start, end)
            view = view.parent
        return start, end

    def escape_around(self, position: int) -> Span | None:
        """The escape in the parent's text that a cut at this position would split."""
        there, here = self._offsets
        piece = bisect_right(there, position) - 1
        if there[piece] < position and _is_escape(piece, there, here):
            return there[piece], there[piece + 1]
        return None


def _is_escape(piece: int, one: "array[int]", other: "array[int]") -> bool:
    """Odd pieces matched the pattern. One that only looks like an escape, as `&word;`, keeps its length."""
    return piece % 2 == 1 and one[piece + 1] - one[piece] != other[piece + 1] - other[piece]


def _mapped(start: int, end: int, origin: "array[int]", target: "array[int]") -> Span:
    """A span that touches an escape grows to hold all of it."""
    first = min(bisect_right(origin, start) - 1, len(origin) - 2)  # An empty span may lie at the very end.
    last = bisect_left(origin, end) - 1
    start = target[first] + (0 if _is_escape(first, origin, target) else start - origin[first])
    end = target[last + 1] - (0 if _is_escape(last, origin, target) else origin[last + 1] - end)
    return start, end


def _decode_as_json(text: bytes) -> bytes | None:
    """Several times faster than the pattern, with the same result. None if an escape is not JSON's."""
    quoted = text.replace(b"\\\\", b"\\u005c").replace(b'\\"', b'"').replace(b'"', b'\\"')
    try:
        decoded: str = _decode_json(f'"{quoted.decode()}"')
        return decoded.encode()
    except ValueError:
        return None


def views_of(text: bytes, check_time: CheckTime) -> list[DecodedText]:
    """The source, then each view's child. Raises Failure past MAX_LAYERS or MAX_DECODED_SIZE."""
    view = DecodedText(text, check_time)
    views, size = [view], 0
    if not may_have_escapes(text):
        return views
    while child := next(filter(None, map(view.decoded, _ENCODINGS)), None):
        check_time()
        views.append(child)
        view, size = child, size + len(child.text)
        if len(views) > MAX_LAYERS or size > MAX_DECODED_SIZE:
            raise Failure("redaction", "The backend did answer, but with text too deeply escaped to redact.")
    return views
