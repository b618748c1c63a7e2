"""The keywords that keep a schema check short: a clock, and linear `pattern`, `enum` and `uniqueItems`.

The validator calls each class with a keyword's value, and reads an exception as "not valid".
"""

import functools
import re
import threading
import time
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import jsonschema_rs
import msgspec

from gateway.protocol.budget import budget
from gateway.protocol.messages import canonical
from gateway.protocol.numbers import normalized, parse_float

MAX_SECONDS = 1.0
MAX_PROBLEM_LENGTH = 400
MAX_PATTERN_LENGTH = 4096
MAX_PATTERN_WORK = 2**33
"""A text's length times a pattern's compiled size. At worst, this much takes about MAX_SECONDS."""
QUICK_FRACTION = 0.005
"""Work that cannot be interrupted is done on the event loop only up to this part of its bound."""
PATTERN_SIZES = (2**10, 2**12, 2**14, 2**16, 2**18, 2**20)

_TOKEN = re.compile(r"\\.|\[(?>\\.|[^\]\\])*+\]|.", re.DOTALL)
_NOT_LINEAR = re.compile(r"(?<=\()\?<?[=!]|\\[1-9]|\\k<\w+>|(?<!\\)\{\d+,?\d*\}")
# What JavaScript or Python would take, and the engine wants written another way.
_LOOSE = re.compile(r"\\[pPux]\{[\w=]*\}|\\[wds]-|\\.|\{(?!\d+,?\d*\})")
_STRICT = {r"\w-": r"\w\-", r"\d-": r"\d\-", r"\s-": r"\s\-", r"\Z": "$", "{": r"\{"}
_decode_normalized = msgspec.json.Decoder(float_hook=lambda text: normalized(parse_float(text))).decode


class Clock(threading.local):
    """The time limit of the current check. It counts processor time, so a busy host does not fail a check.

    Reading processor time is a system call, so the count begins only after the first millisecond.
    """

    counted_from = deadline = 0.0
    ran_out = False

    def start(self) -> None:
        self.counted_from, self.deadline, self.ran_out = time.monotonic() + 0.001, 0.0, False

    def spend(self, pattern_work: int = 0) -> None:
        """Raises ValueError if the time is up, or if the next pattern match would take too long."""
        if pattern_work > MAX_PATTERN_WORK * QUICK_FRACTION:
            budget.use_up()
        if time.monotonic() > self.counted_from:
            budget.check()
            self.deadline = self.deadline or time.thread_time() + MAX_SECONDS
            self.ran_out |= time.thread_time() > self.deadline
        if self.ran_out or pattern_work > MAX_PATTERN_WORK:
            self.ran_out = True
            raise ValueError("it takes too long to check")


clock = Clock()


class LinearPattern(NamedTuple):
    """A compiled pattern that matches in linear time, and a bound on its size in bytes."""

    validator: jsonschema_rs.Validator
    size: int


def linear(pattern: str, syntaxes: Any = ("ecma262", "engine")) -> LinearPattern | None:
    """Compiles a pattern in the smallest size that holds it. Returns None if none does.

    The regex engine's own syntax is tried too, because Pydantic writes its patterns in it.
    """
    for syntax in syntaxes:
        for size in PATTERN_SIZES:
            clock.spend()
            options = jsonschema_rs.RegexOptions(size_limit=size, syntax=syntax)
            try:
                return LinearPattern(
                    jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options), size
                )
            except ValueError:
                continue
    return None


@functools.lru_cache(256)
def pattern_parts(pattern: str) -> tuple[tuple[LinearPattern, bool], ...]:
    """Linear patterns, each with whether it must match. Empty if there are none that say the same."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        return ()
    strict = _LOOSE.sub(lambda match: _STRICT.get(match[0], match[0]), pattern)
    parts = [(linear(part), wanted) for part, wanted in _split_look_aheads(strict)]
    if all(part for part, _ in parts):
        return tuple((part, wanted) for part, wanted in parts if part)
    if not linear(_NOT_LINEAR.sub("(?:)", strict)):
        raise ValueError(f"{pattern!r} is not a regular expression")
    return ()


def _split_look_aheads(pattern: str) -> list[tuple[str, bool]]:
    """`^(?=a)(?!b)c` holds where `^a` and `^c` match and `^b` does not."""
    if not pattern.startswith(("^(?=", "^(?!")):
        return [(pattern, True)]
    parts, depth, start = [], 0, 1
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            depth += 1
        elif token[0] == ")":
            depth -= 1
        if not depth and token[0] == "|":
            return [(pattern, True)]
        if not depth and token[0] == ")" and pattern.startswith(("(?=", "(?!"), start):
            parts.append((f"^(?:{pattern[start + 3 : token.end()]}", pattern[start + 2] == "="))
            start = token.end()
    if not parts or pattern.startswith(("?", "*", "+", "{"), start):
        return [(pattern, True)]
    return [*parts, ("^" + pattern[start:], True)]


class _Keyword:
    """A keyword of our own, with the constructor that the validator expects."""

    def __init__(self, _parent: Any, value: Any, _path: Any) -> None:
        self.value = value


class _InTime(_Keyword):
    """Checks the clock. Its value is the size of the patterns that an object's keys must match."""

    def validate(self, instance: Any) -> None:
        if self.value and type(instance) is dict:
            clock.spend(self.value * sum(map(len, instance)))
        else:
            clock.spend()


class _Pattern(_Keyword):
    """`pattern`, matched in linear time and within the time limit."""

    def __init__(self, parent: Any, value: Any, path: Any) -> None:
        super().__init__(parent, value, path)
        self.parts = pattern_parts(value)

    def validate(self, instance: Any) -> None:
        if type(instance) is not str:
            return
        for part, wanted in self.parts:
            clock.spend(part.size * len(instance))
            if part.validator.is_valid(instance) != wanted:
                raise ValueError(f"the value does not match the pattern {self.value}")


def _distinct(values: list[Any]) -> set[bytes]:
    """Returns one canonical text for each distinct value. The library would compare them pair by pair."""
    return set(map(canonical, _decode_normalized(canonical(values))))


def same_value(first: Any, second: Any) -> bool:
    """Equality as JSON Schema defines it: 1 equals 1.0, but not true."""
    return canonical(first) == canonical(second) or len(_distinct([first, second])) == 1


class _Enum(_Keyword):
    """`enum`, as a look-up in a set."""

    def __init__(self, parent: Any, value: Any, path: Any) -> None:
        super().__init__(parent, canonical(value).decode()[:MAX_PROBLEM_LENGTH], path)
        self.options = _distinct(value)

    def validate(self, instance: Any) -> None:
        if canonical(instance) not in self.options and not _distinct([instance]) <= self.options:
            raise ValueError(f"the value is not one of {self.value}")


class _Unique(_Keyword):
    """`uniqueItems`, in linear time."""

    def validate(self, instance: Any) -> None:
        if self.value and type(instance) is list and len(_distinct(instance)) < len(instance):
            raise ValueError("the list has an item more than once")


class RoundingMultipleOf(_Keyword):
    """A `multipleOf` that takes a float written with surplus digits for that float.

    C's `%.17g` writes 0.1 as 0.10000000000000001, and whoever sent that meant a multiple of 0.01.
    """

    def validate(self, instance: Any) -> None:
        if type(instance) not in (int, float, Decimal):
            return
        readings = [str(instance)]
        if type(instance) is Decimal:
            digits = len(instance.as_tuple().digits)
            if Decimal(f"{float(instance):.{digits}g}") == instance:
                readings.append(repr(float(instance)))
        if all(Fraction(reading) % Fraction(str(self.value)) for reading in readings):
            raise ValueError(f"the value is not a multiple of {self.value}")


class _Refuse(_Keyword):
    """Accepts nothing. Its value is the message."""

    def validate(self, instance: Any) -> None:
        raise ValueError(self.value)


KEYWORDS: dict[str, Any] = {
    "inTime": _InTime,
    "pattern": _Pattern,
    "enum": _Enum,
    "uniqueItems": _Unique,
    "refuse": _Refuse,
}
