"""Cuts out the parts of a text that are worth a search, so that the rest need not be decoded.

In `a,b,"card 4111%201111%201111%201111",c` only the part between the quotes is searched. A part ends at a
line break, a quote or a comma. No escape holds one before its end, apart from a rare terminal code. Nor does
a find, apart from a secret, a private key, a folded number or an operator's pattern, which are not searched
for in this way.
"""

import re
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from gateway.output.redaction.escapes import CheckTime, Edit, Span, views_of
from gateway.output.redaction.general_search import GeneralSearch
from gateway.output.redaction.patterns import compiled_for_bytes

_ENDINGS = r'\n",'
_REST_OF_PART = re.compile(f"[^{_ENDINGS}]*+[{_ENDINGS}]?".encode())
_COST_OF_A_PART = 128
"""Cutting one out takes as long as searching so many bytes."""
_SLACK = 512
"""Once the parts have cost this much more than the text that they come from, all of it is searched."""


class Excerpt:
    """Some parts of a text, joined by line breaks, and decoded."""

    def __init__(self, source: bytes, parts: list[Span], check_time: CheckTime) -> None:
        self._source, self._parts = source, parts
        self.is_whole = parts == [(0, len(source))]
        self.views = views_of(b"\n".join([source[start:end] for start, end in parts]), check_time)

    def finds(self, search: GeneralSearch, check_time: CheckTime) -> list[Edit]:
        """What the search finds here, as spans of the source."""
        finds = search.finds(self.views, check_time)
        if self.is_whole or not finds:
            return finds
        starts = list(accumulate((end - start + 1 for start, end in self._parts), initial=0))
        moved = []
        for start, end, mark in finds:
            part = bisect_right(starts, start) - 1
            distance = self._parts[part][0] - starts[part]
            moved.append((start + distance, end + distance, mark))
        return moved

    def rest(self) -> bytes:
        """The source with spaces in place of these parts."""
        rest = bytearray(self._source)
        for start, end in self._parts:
            rest[start:end] = b" " * (end - start)
        return bytes(rest)


def clue_finder(clues: str) -> Any:
    """Compiles a pattern of bytes, so that it matches from the start of a part to the last clue in it.

    All attempts within a part then start at one place, for which RE2 needs far fewer states.
    """
    return compiled_for_bytes(f"[^{_ENDINGS}]*(?:{clues})")


def excerpt_around(finder: Any, text: bytes, position: int, check_time: CheckTime) -> Excerpt | None:
    """The parts with a clue, from this position on. Each terminal code must count as a clue."""
    parts: list[Span] = []
    whole, cost = [(0, len(text))], 0
    while match := finder.search(text, position):
        check_time()
        start, end = match.span()
        position = _REST_OF_PART.match(text, end - 1).end()  # type: ignore[union-attr]
        # A detector may look at the character before a value, so the first part keeps that.
        parts.append((start if parts else max(start - 1, 0), position))
        cost += position - start + _COST_OF_A_PART
        if cost > position + _SLACK:
            return Excerpt(text, whole, check_time)
    if not parts:
        return None
    excerpt = Excerpt(text, parts, check_time)
    if b"\x1b[" in excerpt.views[-1].text:  # A code such as ESC[0"q has been cut in two.
        return Excerpt(text, whole, check_time)
    return excerpt
