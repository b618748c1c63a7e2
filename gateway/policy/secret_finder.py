"""Finds one secret in a text."""

import functools
import re
from collections.abc import Iterator

from gateway.policy.detectors import compiled

BESIDE = "\0"
"""Joins a name and a value that could be ordinary text, and so is a secret only beside that name."""


class SecretFinder:
    """Found also where its punctuation is JSON-escaped, any number of times, or URL-encoded."""

    def __init__(self, secret: str) -> None:
        self._name, _, self._value = secret.rpartition(BESIDE)
        self.clue = max(re.findall(r"[A-Za-z0-9]*", self._value), key=len).encode()
        """The longest part that no escaping changes."""

    @functools.cached_property
    def _pattern(self) -> str:
        value = "".join(map(_spellings, self._value))
        if not self._name:
            return value
        name, end = "".join(map(_spellings, self._name)), r"\b" if self._value[-1].isalnum() else ""
        between = r"""[\\"']* ?[:=] ?[\\"']*""" if self._name[0] != "-" else r"""[\\"',=\s]+"""
        return f"(?i:{name}){between}({value}){end}"

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        if self.clue in data:
            pattern = compiled(self._pattern, groups=True)
            yield from (match.span(pattern.groups) for match in pattern.finditer(data))


def _spellings(sign: str) -> str:
    if sign.isascii() and sign.isalnum():
        return sign
    literal, units = rf"\x{{{ord(sign):x}}}", sign.encode("utf-16-be").hex(" ", 2).split()
    short = {"\n": "n", "\r": "r", "\t": "t"}.get(sign, literal)
    escaped = (
        "".join(rf"\\+u{unit}" for unit in units) + "|" + "".join(f"%(?:25)?{b:02x}" for b in sign.encode())
    )
    return rf"(?:(?i:{escaped})|\\+{short}|{literal}" + (r"|\+)" if sign == " " else ")")
