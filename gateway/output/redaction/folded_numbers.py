"""Finds a number in groups where a line was folded at one of its spaces.

    note: ... and she paid with 4111 1111
      1111 1111 on Monday

YAML writers, `pprint` and mail programs fold lines like this. Each half gets its own mark, so the lines stay
as they were. Only one fold counts in a number, since a column of figures would otherwise read as one.
"""

import re
from collections.abc import Callable, Iterator

from gateway.output.redaction.escapes import Span
from gateway.output.redaction.patterns import compiled

_PYTHON_FOLD = r""" ['"]\r?\n +['"]"""  # One string ends, and the next line begins another.
_FOLD = rf"(?:{_PYTHON_FOLD}|[ \\]?\r?\n[ \t>]*)"
_FOLD_IN_MATCH = re.compile(_FOLD.encode())
_ESCAPED_FOLD = r"""(?:[ '"\\\r]|\\r|&[\w#]+;)*(?:\n|\\n)(?:[ \t>'"\\]|\\t|&[\w#]+;)*"""
"""Matches a fold as it stands, and also inside JSON or HTML."""

# The places where each kind of number can be folded. These only say where the detector should look.
_SHAPES = {
    "credit_card": (
        r"\d{4}FOLD\d{4} \d{4} \d{4}",
        r"\d{4} \d{4}FOLD\d{4} \d{4}",
        r"\d{4} \d{4} \d{4}FOLD\d{3}",
        r"\d{4}FOLD\d{6} \d{4}",
        r"\d{4} \d{6}FOLD\d{4}",
    ),
    "iban": (r"[A-Z]{2}\d\dFOLD[A-Z0-9]{4} [A-Z0-9]{4}", r"[A-Z]{2}\d\d(?: [A-Z0-9]{4})+FOLD[A-Z0-9]"),
    "phone": (
        r"\+\d{1,3}FOLD\(?\d+\)? \d",
        r"\+\d{1,3}(?: [\d()]+)+FOLD\(?\d",
        r"\(\d{3}\)FOLD\d{3}[.-]\d{4}",
    ),
}
_AFTER_WORDS = r"[^\d\s.+-][\d \t.+-]*"
"""A line that holds only figures is a row of a table, and was not folded."""


def _any_shape(name: str, fold: str) -> str:
    """A form writes a space as a plus, so either may stand between groups."""
    return "|".join(_SHAPES[name]).replace(" ", "[ +]").replace("FOLD", fold)


FOLDED_PATTERNS = {name: f"{_AFTER_WORDS}(?:{_any_shape(name, _FOLD)})" for name in _SHAPES}
"""For decoded text. A detector finds a folded number only where its pattern here matches."""
FOLDED_CLUES = {name: _any_shape(name, _ESCAPED_FOLD) for name in _SHAPES}
"""Patterns of bytes, for text that has not been decoded."""

_TIME_STAMP = re.compile(rb"(?:19|20)\d\d[-/]\d\d[-/]\d\d\D|\d\d?:\d\d|1\d{9}(?:\d{3})?\b")
"""A line that begins with one is the next entry of a log or a table."""

_REACH = 64
"""More bytes than the longest number has, which is an IBAN in nine groups."""


def folded_spans(name: str, data: bytes, spans_in: Callable[[bytes], Iterator[Span]]) -> Iterator[Span]:
    """Both halves of each folded number. `spans_in` is the detector's search within a line."""
    for match in compiled(FOLDED_PATTERNS[name], groups=False).finditer(data):
        fold = _FOLD_IN_MATCH.search(data, *match.span())
        assert fold
        before = data[max(fold.start() - _REACH, 0) : fold.start()]
        joined, cut = before + b" " + data[fold.end() : fold.end() + _REACH], len(before)
        yield fold.start(), fold.start()  # An empty span lets the caller check the time.
        if _TIME_STAMP.match(data, fold.end()):
            continue
        for start, end in spans_in(joined):
            # If the first line holds a whole number, the next is as likely to begin with another figure.
            if start < cut < end and (start, cut) not in spans_in(before):
                yield fold.start() - (cut - start), fold.start()
                yield fold.end(), fold.end() + end - cut - 1
