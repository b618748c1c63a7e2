"""JSON Schema checks, for schemas and values that are both untrusted.

The native validator cannot be interrupted, and some short schemas run it for hours or overflow its
stack. So it never sees a backend's schema, only a copy: in one dialect, with known keywords alone,
every reference resolved, and a look at the clock before each part.
"""

import functools
from typing import Any

import jsonschema_rs

from gateway.protocol.budget import budget
from gateway.protocol.messages import decode, encode
from gateway.protocol.numbers import decimals_in
from gateway.protocol.schema_copy import SchemaCopy
from gateway.protocol.schema_keywords import (
    KEYWORDS,
    MAX_PROBLEM_LENGTH,
    PATTERN_SIZES,
    QUICK_FRACTION,
    RoundingMultipleOf,
    clock,
)

MAX_SCHEMA_SIZE = 2**19
MAX_DECIMAL_WORK = 2**31
"""The sum of the squared lengths of a value's Decimals. This much takes a fraction of a second."""
_QUICK_COPY_SIZE, _QUICK_PATTERN_SIZE = 2**15, 2**19
"""Compiling cannot be interrupted. So a schema with more than this is compiled and used only in workers."""
_TOO_SLOW = "the value takes too long to check against its schema; send less"


class Schema:
    """A compiled schema that values can be checked against. `compile_schema` makes one."""

    def __init__(self, copy: SchemaCopy) -> None:
        self.unchecked = copy.unchecked
        """Patterns that are not asserted, because they cannot be matched in linear time."""
        self._copy, self._timed = encode(copy.schema), copy.needs_clock
        # A validator is many times the size of its schema, and most listed tools are never called.
        self._validators: dict[tuple[bool, bool], jsonschema_rs.Validator] = {}
        self._is_slow_to_compile = (
            len(self._copy) > _QUICK_COPY_SIZE or copy.key_pattern_size > _QUICK_PATTERN_SIZE
        )
        self._compile(formats=False, rounding=False)

    def __getstate__(self) -> dict[str, Any]:
        """A validator cannot be pickled, so a worker compiles its own."""
        return vars(self) | {"_validators": {}}

    def problem(
        self, value: Any, *, formats: bool = False, exact: bool = False, may_hold_decimals: bool = True
    ) -> str | None:
        """Returns None if the value is valid, or else a short text that says where and why it is not.

        `formats` asserts the `format` keyword too. With `exact`, `multipleOf` counts even the surplus
        digits with which some programs write a float. `may_hold_decimals=False` spares a search of the value.
        """
        decimals = may_hold_decimals and decimals_in(value)
        if decimals:
            work = sum((len(str(number)) + abs(number.adjusted())) ** 2 for number in decimals)
            if work > MAX_DECIMAL_WORK:
                return _TOO_SLOW
            if work > MAX_DECIMAL_WORK * QUICK_FRACTION:
                budget.use_up()
        if self._timed:
            clock.start()
        problem = self._validate(value, formats, False)
        if problem and not exact and b'"multipleOf"' in self._copy and decimals_in(value):
            problem = self._validate(value, formats, True)
        if self._timed:
            budget.check()  # The validator has taken any OverBudget from a keyword for an invalid value.
            if clock.ran_out:
                return _TOO_SLOW
        return problem

    def surely_accepts(self, value: Any) -> bool:
        """Whether the strictest client would: some assert `format`, and all assert every pattern."""
        return not self.unchecked and self.problem(value, formats=True, exact=True) is None

    def _validate(self, value: Any, formats: bool, rounding: bool) -> str | None:
        validator = self._validators.get((formats, rounding))
        if validator is None:
            validator = self._validators[formats, rounding] = self._compile(
                formats=formats, rounding=rounding
            )
        try:
            validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            place = "/".join(map(str, error.instance_path))[-MAX_PROBLEM_LENGTH // 2 :]
            return (f"{place}: {error.message}" if place else error.message)[:MAX_PROBLEM_LENGTH]
        return None

    def _compile(self, *, formats: bool, rounding: bool) -> jsonschema_rs.Validator:
        if self._is_slow_to_compile:
            budget.use_up()
        try:
            return _validator(self._copy, formats, rounding)
        except jsonschema_rs.ValidationError:
            budget.check()  # As in `problem`.
            raise


@functools.lru_cache(16)  # A worker is sent the schema anew with each job.
def _validator(copy: bytes, formats: bool, rounding: bool) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator(
        decode(copy),
        validate_formats=formats,
        formats={"regex": lambda _: True},
        keywords={**KEYWORDS, "multipleOf": RoundingMultipleOf} if rounding else KEYWORDS,
        pattern_options=jsonschema_rs.RegexOptions(size_limit=PATTERN_SIZES[-1]),
        mask="the value",
        offline=True,
    )


def compile_schema(schema: Any) -> Schema:
    """Raises ValueError, with a short cause, if the schema is invalid or over a bound."""
    clock.start()
    try:
        if type(schema) not in (dict, bool):
            raise ValueError("it is not an object")
        text = encode(schema)
        if len(text) > MAX_SCHEMA_SIZE:
            raise ValueError(f"it is larger than {MAX_SCHEMA_SIZE} bytes")
        return Schema(SchemaCopy(decode(text)))
    except jsonschema_rs.ValidationError as error:
        cause = f"{error.instance_path[-1]}: {error.message}" if error.instance_path else error.message
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = str(error)
    except RecursionError:
        cause = "it is nested too deeply"
    raise ValueError(cause.partition("\n")[0][:MAX_PROBLEM_LENGTH])
