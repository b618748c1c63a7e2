"""What a policy's `redact` can name: a kind of sensitive text, or the operator's own pattern."""

from typing import Self

import msgspec
import re2

from gateway.config.reader import nearest

_PATTERNS = {
    "email": r"[\w.%+-]+@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}",
    "credit_card": r"\b[2-6](?:[ -]?\d){12,18}\b",
    "ssn": r"\b\d{3}-\d{2}-\d{4}\b",
}


class Detector(msgspec.Struct, frozen=True, order=True):
    name: str
    pattern: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) > 2 and text[0] == text[-1] == "/":
            try:
                re2.compile(text[1:-1])
            except re2.error as error:
                raise ValueError(f"{text} is not a valid pattern: {error}") from None
            return cls("pattern", text[1:-1])
        if text not in _PATTERNS:
            raise ValueError(f"{text!r} is neither a /pattern/ nor a detector{nearest(text, _PATTERNS)}")
        return cls(text, _PATTERNS[text])
