"""What a policy's `redact` can name: a kind of sensitive text, or the operator's own pattern."""

import functools
import ipaddress
from collections.abc import Callable, Iterator
from typing import Any, Self

import msgspec
import re2

from gateway.config.reader import nearest

OWN_PATTERN = "pattern"


def _passes_luhn(text: str) -> bool:
    digits = [int(digit) for digit in reversed(text) if digit.isdigit()]
    doubled = sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    return len(digits) >= 13 and (sum(digits[::2]) + doubled) % 10 == 0


def _is_iban(text: str) -> bool:
    text = text.replace(" ", "")
    return len(text) >= 15 and int("".join(str(int(sign, 36)) for sign in text[4:] + text[:4])) % 97 == 1


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


_KEY_EDGE = r"-----{} [A-Z0-9 ]{{0,20}}PRIVATE KEY(?: BLOCK)?-----"
_API_KEYS = (
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{22,}|glpat-[\w-]{20,}",
    r"sk-(?:ant|proj|svcacct|admin)-[\w-]{20,}|sk-[A-Za-z0-9]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"xox[abeprs]-[A-Za-z0-9-]{10,}",
    r"AIza[\w-]{35}",
    r"(?:npm|hf|ntn)_[A-Za-z0-9]{30,}",
    r"SG\.[\w-]{22}\.[\w-]{43}",
)
# Where a pattern has a group, that is the find and the rest is its setting.
_PATTERNS = {
    "email": r"[\p{Latin}\d_.%+-]+(?:@|%40)(?:[\p{Latin}\d-]+\.)+[A-Za-z]{2,}",
    "credit_card": r"(?:^|[^0-9A-Za-z.]|\D\.)"
    r"([2-6]\d{3}(?:\d{9,15}|(?:[ -]\d{4}){3}(?: \d{3})?|[ -]\d{6}[ -]\d{4,5}))\b",
    "phone": r"\+[1-9](?:[ .-]?\(?\d\)?){7,14}\b|(?:\([2-9]\d\d\) ?|\b[2-9]\d\d[.-])\d{3}[.-]\d{4}\b",
    "ssn": r"\b\d{3}-\d{2}-\d{4}\b",
    "iban": r"\b[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?\b",
    "ip_address": r"\b\d{1,3}(?:\.\d{1,3}){3}\b"
    r"|(?i:\b[23f][0-9a-f]{3}(?::[0-9a-f]{0,4}){1,6}:[0-9a-f]{1,4}\b)",
    "jwt": r"\beyJ[\w-]{8,}\.[\w-]*(?:\.[\w-]*){1,3}\w",
    "private_key": _KEY_EDGE.format("BEGIN")
    + rf"(?:(?:-?[^-])*-?{_KEY_EDGE.format('END')}|(?:(?:\s|\\[nr])+[A-Za-z0-9+/=]{{16,}})+)",
    "api_key": rf"\b(?:{'|'.join(_API_KEYS)})",
}
_CHECKS: dict[str, Callable[[str], bool]] = {
    "credit_card": _passes_luhn,
    "iban": _is_iban,
    "ip_address": _is_ip_address,
}


class Detector(msgspec.Struct, frozen=True, order=True):
    name: str
    pattern: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) < 3 or text[0] != "/" or text[-1] != "/":
            if text not in _PATTERNS:
                raise ValueError(f"{text!r} is neither a /pattern/ nor a detector{nearest(text, _PATTERNS)}")
            return cls(text, _PATTERNS[text])
        try:
            if compiled(text[1:-1], groups=False).search(b""):
                raise ValueError(f"{text} matches the empty text")
        except re2.error as error:
            raise ValueError(
                f"{text} is not an RE2 pattern: {error.args[0].decode(errors='replace')}"
            ) from None
        return cls(OWN_PATTERN, text[1:-1])

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Its finds in UTF-8 text. A near miss gives an empty span, for the clock's sake."""
        pattern, check = compiled(self.pattern, groups=self.name != OWN_PATTERN), _CHECKS.get(self.name)
        position = 0
        while position < len(data) and (match := pattern.search(data, position)):
            start, end = match.span(pattern.groups)
            # A number in groups may be followed by a group that is no part of it.
            while check and end > start and not check(data[start:end].decode()):
                end = max(start, data.rfind(b" ", start, end))
            yield start, end
            position = max(end, start + 1)


def any_of(detectors: tuple[Detector, ...]) -> Callable[[bytes], bool]:
    """Whether any of them could find something in a text."""
    if not detectors:
        return lambda data: False
    if any(r"\Q" in each.pattern for each in detectors):  # It may quote the patterns that follow.
        return lambda data: True
    try:
        search = compiled("|".join(f"(?:{each.pattern})" for each in detectors), groups=False).search
    except re2.error:  # Patterns that are valid alone may be too large together.
        return lambda data: True
    return lambda data: search(data) is not None


@functools.lru_cache(256)
def compiled(pattern: str, *, groups: bool) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = not groups
    return re2.compile(pattern.encode(), options)
