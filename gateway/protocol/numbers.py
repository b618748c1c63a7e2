"""Reads JSON without rounding its numbers.

A number is an `int`, a `float`, or a `Decimal` where a float would lose digits. Deciding that takes a
Python call for each number, which is many times slower than parsing it. So a message with many floats
is parsed natively and then checked as a whole.
"""

import itertools
import operator
import re
import sys
from decimal import Context, Decimal
from gc import get_referents
from typing import Any, TypeAlias

import msgspec
import re2

Number: TypeAlias = int | float | Decimal

MAX_EXPONENT = 400
"""Wider than a float's range. The cost of exact arithmetic, as in a schema check, grows with it."""
MAX_DIGITS = 4300
"""The same bound that Python puts on an integer."""

_ALWAYS_EXACT_DIGITS = 15
_ALL_DIGITS = Context(prec=MAX_DIGITS)
_SMALL_MESSAGE = 1024
_BYTES_PER_CHECKED_FLOAT = 2048
_BYTES_AS_COSTLY_AS_A_FLOAT = 128
"""Checking this much of a message as a whole takes as long as checking one float."""
_MOST_FLOATS_ON_TRIAL = 256
"""Their checks are wasted if the message turns out to have many more."""
_WHITESPACE = b" \t\r\n"
_LONG_NUMBER = re2.compile(
    rb"(?:^|[\s:,\[])-?(?:[0-9.]{%d}|[0-9.]+[eE][-+]?[0-9]{3})" % (_ALWAYS_EXACT_DIGITS + 1)
)
"""Matches each number that a float might round."""
_FLOAT = re.compile(rb"(?<![0-9])[0-9]++(?:\.[0-9]++(?:[eE][-+]?[0-9]++)?|[eE][-+]?[0-9]++)")


class _TooManyFloats(Exception):
    """Stops a parse that would be quicker without a check of each float."""


class DecimalCount:
    """Counts the Decimals that parsing has made. If a parse adds none, its value need not be searched."""

    made = 0


decimal_count = DecimalCount()


def parse_float(text: str) -> float | Decimal:
    """Reads a JSON number that has a fraction or an exponent. Raises ValueError if it is past a bound."""
    number = float(text)
    is_short = len(text) <= _ALWAYS_EXACT_DIGITS and 1e-300 < abs(number) < 1e300
    if is_short or repr(number) == text:
        return number
    try:
        exact = Decimal(text)
    except ArithmeticError:
        raise ValueError(f"a number has an exponent beyond {MAX_EXPONENT}") from None
    if exact == Decimal(repr(number)):
        return number
    if abs(exact.adjusted()) > MAX_EXPONENT:
        raise ValueError(f"a number has an exponent beyond {MAX_EXPONENT}")
    if len(text) > MAX_DIGITS:
        raise ValueError(f"a number has more than {MAX_DIGITS} digits")
    decimal_count.made += 1
    return exact


def normalized(number: float | Decimal) -> Number:
    """One form for all spellings of a number: an int if it is whole, and no trailing zeros."""
    if number != int(number):
        return number.normalize(_ALL_DIGITS) if isinstance(number, Decimal) else number
    # The float 1e23 stands for ten to the 23rd, not for the nearest binary fraction.
    return int(Decimal(repr(number)) if isinstance(number, float) else number)


def decimals_in(value: Any) -> list[Decimal]:
    """The numbers in a JSON value, at any depth, that a float would round."""
    if type(value) is Decimal:
        return [value]
    found: list[Decimal] = []
    level = get_referents(value)
    while level:
        if Decimal in map(type, level):
            found += [item for item in level if type(item) is Decimal]
            level = [item for item in level if type(item) is not Decimal]
        level = get_referents(*level)
    return found


def rounded(value: Any) -> Any:
    """A JSON value as it is read by a program that keeps its fractions in floats."""
    if type(value) is dict:
        return {key: rounded(item) for key, item in value.items()}
    if type(value) is list:
        return [rounded(item) for item in value]
    if type(value) is Decimal:
        return max(-sys.float_info.max, min(float(value), sys.float_info.max))
    return value


_decode_exactly = msgspec.json.Decoder(float_hook=parse_float).decode
_decode_rounding = msgspec.json.Decoder().decode


def decode_json(data: bytes | bytearray) -> Any:
    """Raises ValueError if the data is not JSON, or holds a number that is past a bound."""
    if len(data) < _SMALL_MESSAGE:
        return _decode_exactly(data)
    try:
        return _decode_few_floats(data)
    except _TooManyFloats:
        pass
    try:
        value = _decode_rounding(data)
        if _nothing_was_rounded(data, value):
            return value
    except ValueError:
        pass  # A number may be too large for a float. Any other error is raised again below.
    return _decode_exactly(data)


def _decode_few_floats(data: bytes | bytearray) -> Any:
    on_trial = min(len(data) // _BYTES_AS_COSTLY_AS_A_FLOAT, _MOST_FLOATS_ON_TRIAL)
    remaining = 16 + max(on_trial, len(data) // _BYTES_PER_CHECKED_FLOAT)

    def parse_counted(text: str) -> float | Decimal:
        nonlocal remaining
        remaining -= 1
        if remaining < 0:
            raise _TooManyFloats
        return parse_float(text)

    return msgspec.json.Decoder(float_hook=parse_counted).decode(data)


def _nothing_was_rounded(data: bytes | bytearray, value: Any) -> bool:
    """Whether `value`, parsed with floats alone, has all the digits of `data`. False when in doubt."""
    if not _LONG_NUMBER.search(data):
        return True
    # Most programs write a float in its shortest form, as we do. Only what differs needs a closer look.
    theirs = data.translate(None, _WHITESPACE)
    ours = msgspec.json.encode(value).translate(None, _WHITESPACE)
    if theirs == ours:
        return True
    their_parts, our_parts = theirs.split(b","), ours.split(b",")
    if len(their_parts) != len(our_parts):
        return False
    different = b",".join(itertools.compress(their_parts, map(operator.ne, their_parts, our_parts)))
    return all(type(parse_float(match[0].decode())) is float for match in _FLOAT.finditer(different))
