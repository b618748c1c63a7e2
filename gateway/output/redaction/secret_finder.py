"""Finds one secret in a text whose escapes have been decoded."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import re2

from gateway.output.redaction.escapes import Span, views_of
from gateway.output.redaction.patterns import compiled
from gateway.protocol.errors import Failure

BESIDE = "\0"
"""Joins a name and a value that could be ordinary text, and so is a secret only beside that name,
or as the password in a URL."""
MIN_WRAPPED = 20
"""A secret of this length is also found with line breaks and indentation inside it."""
MIN_FRAGMENT = 40
"""So much of a key is redacted wherever it stands. Less may be a header that certificates share."""

_CLUE_LENGTH = 12
_MAX_GAP = 256
_SPACE = b" \t\r\n"
_KEY_LINES = re.compile(rb"(?m)(?:^[ \t]*[A-Za-z0-9+/]{32,}=*\r?(?:\n|\Z))+(?:[ \t]*[A-Za-z0-9+/=]+\r?$)?")
# What stands between a name and its value, as in `NAME = x`, `'NAME' => 'x'`, a table's row or an element.
_SEPARATOR = r"""(?:[\s"'`+:=>|,*\]\x{a0}\x{2502}]|->|</?\w+>)+"""
# A quote is doubled in SQL, CSV and YAML, and is `'"'"'` in a shell. YAML and pprint break lines at a space.
_INNER_GAP = re.compile(r"""(?<=[^ '"])[ '"]+(?=[^ '"])""")
_WRITTEN_GAP = r"""[\s'"\\]+"""
_MAX_WITH_GAPS = 256
_KEY_CHARACTER = re.compile(rb"[A-Za-z0-9+/]")


class SecretFinder:
    """Finds a secret as it was given, wrapped or indented, and any line of a key that it holds.

    Its methods give an empty span for a near miss, so that the caller can check the time.
    """

    def __init__(self, secret: str) -> None:
        self._name, _, value = secret.rpartition(BESIDE)
        layers = _layers(value.encode(errors="replace"))
        # A form writes a space as a plus.
        self._spellings = {*layers, *(layer.replace(b" ", b"+") for layer in layers)}
        self._unwrapped = {layer.translate(None, _SPACE): _clues(layer) for layer in (layers[0], layers[-1])}
        self.clues = {clue for clues in self._unwrapped.values() for clue in clues}
        """Runs of letters and digits, of which a text that holds the whole secret has at least one."""
        self.unbroken_clues = {max(re.findall(rb"[A-Za-z0-9]*", layer), key=len) for layer in layers}
        """The same for a text of one line. They are fewer and longer, and so faster to look for."""
        lines = _KEY_LINES.findall(layers[-1]) if b"\n" in layers[-1] else []
        self.key = _MultilineKey(b"".join(lines).translate(None, _SPACE)) if lines else None

    def spans(self, text: bytes) -> Iterator[Span]:
        if self.key:
            yield from self.key.spans(text)
        if not any(clue in text for clue in self.clues):
            return
        if self._name:
            for pattern in self._short_secret_patterns:
                yield from (match.span(1) for match in pattern.finditer(text))
            return
        exact = 0
        for spelling in self._spellings:
            for start in _positions(text, spelling):
                exact += 1
                yield start, start + len(spelling)
        if self._pattern_with_gaps:
            yield from (match.span() for match in self._pattern_with_gaps.finditer(text))
        for body, clues in self._unwrapped.items():
            for clue in clues:
                if len(body) >= MIN_WRAPPED and text.count(clue) > exact * body.count(clue):
                    yield from _wrapped(text, body, clue)

    @functools.cached_property
    def _pattern_with_gaps(self) -> Any:
        """None unless the secret has a quote or a space inside it, which programs write in several ways."""
        values = [each.decode(errors="replace") for each in self._spellings if len(each) <= _MAX_WITH_GAPS]
        patterns = sorted(_with_gaps(value) for value in values if _INNER_GAP.search(value))
        return compiled("|".join(patterns), groups=False) if patterns else None

    @functools.cached_property
    def _short_secret_patterns(self) -> list[Any]:
        """They find it after its name, also as `name: NAME, value: x`, and as the password in a URL."""
        values = sorted((each.decode(errors="replace") for each in self._spellings), key=len, reverse=True)
        value = f"({'|'.join(map(_with_gaps, values))})"
        end = r"(?:\b|_)" if values[0][-1:].isalnum() and values[0][-1].isascii() else ""
        after_name = f"(?i:{re2.escape(self._name)}{_SEPARATOR}(?:value{_SEPARATOR})?){value}{end}"
        return [compiled(after_name, groups=True), compiled(rf"://[^\s/:]*:{value}@", groups=True)]


class _MultilineKey:
    """The base64 lines of a key, which may be printed one at a time, numbered, or at another width."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        last = len(body) - _CLUE_LENGTH
        self._offsets = {body[at : at + _CLUE_LENGTH]: at for at in (last, *range(0, last, _CLUE_LENGTH))}
        self._pieces = "|".join(re2.escape(piece.decode()) for piece in self._offsets)
        runs = {run for piece in self._offsets for run in re.findall(rb"[A-Za-z0-9]{6,}", piece)}
        self._clues = b"|".join(sorted(runs)).decode()

    def may_be_in(self, text: bytes) -> bool:
        return compiled(self._clues, groups=False).search(text) is not None

    def spans(self, text: bytes) -> Iterator[Span]:
        position = 0
        while match := compiled(self._pieces, groups=False).search(text, position):
            start, end, length = _match_around(text, match.start(), self._body, self._offsets[match[0]])
            is_whole_line = not _KEY_CHARACTER.search(text[max(start - 1, 0) : start] + text[end : end + 1])
            if length >= MIN_FRAGMENT or is_whole_line:
                position = end
                yield start, end
            else:
                position = match.start() + 1
                yield start, start


def _with_gaps(secret: str) -> str:
    return _WRITTEN_GAP.join(map(re2.escape, _INNER_GAP.split(secret)))


def _layers(secret: bytes) -> list[bytes]:
    """What looks like an escape inside a secret is decoded along with the text around it."""
    try:
        views = views_of(secret, lambda: None)
    except Failure:
        return [secret]
    return [view.text for view in views if len(view.text) >= min(len(secret), 4)]


def _clues(secret: bytes) -> set[bytes]:
    """A secret that may be wrapped has two, because a line break may fall inside one."""
    runs = re.findall(rb"[A-Za-z0-9]{1,%d}" % _CLUE_LENGTH, secret) or [b""]
    runs.sort(key=len, reverse=True)
    if len(secret) < MIN_WRAPPED or len(runs) < 2:
        return {runs[0]}
    return {runs[0], [run for run in runs if len(run) == len(runs[1])][-1]}


def _positions(text: bytes, part: bytes) -> Iterator[int]:
    position = text.find(part)
    while position >= 0:
        yield position
        position = text.find(part, position + 1)


def _wrapped(text: bytes, body: bytes, clue: bytes) -> Iterator[Span]:
    offset = body.index(clue)
    for position in _positions(text, clue):
        start, end, length = _match_around(text, position, body, offset)
        yield start, end if length == len(body) else start


def _match_around(text: bytes, position: int, body: bytes, offset: int) -> tuple[int, int, int]:
    """The span around `position` that reads, but for white space, as the body does around `offset`.

    The third number is how much of the body it holds.
    """
    before, matched_before = _walk(text, position - 1, body, offset - 1, -1)
    after, matched_after = _walk(text, position, body, offset, 1)
    return before + 1, after, matched_before + matched_after


def _walk(text: bytes, position: int, body: bytes, offset: int, direction: int) -> tuple[int, int]:
    """Returns the position just past the last byte that agrees, and the number of those bytes."""
    reached, matched = position, 0
    while 0 <= position < len(text) and 0 <= offset < len(body) and abs(position - reached) < _MAX_GAP:
        if text[position] == body[offset]:
            reached, offset, matched = position + direction, offset + direction, matched + 1
        elif text[position] not in _SPACE and not text.startswith(b"\\\n", position):
            break
        position += direction
    return reached, matched
