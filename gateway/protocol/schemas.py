"""JSON Schema checks, for schemas and values that are both untrusted."""

from typing import Any

import jsonschema_rs

MAX_PROBLEM_LENGTH = 400


class Schema:
    def __init__(self, validator: jsonschema_rs.Validator) -> None:
        self._validator = validator

    def problem(self, value: Any) -> str | None:
        """None if the value is valid, else a short text that says where and why it is not."""
        if self._validator.is_valid(value):
            return None
        error = next(self._validator.iter_errors(value))
        place = "/".join(map(str, error.instance_path))
        return (f"{place}: {error.message}" if place else error.message)[:MAX_PROBLEM_LENGTH]


def compile_schema(schema: Any) -> Schema:
    """Raises ValueError, with a short cause, if the schema is invalid or over a bound."""
    if type(schema) not in (dict, bool):
        raise ValueError("a schema is an object")
    try:
        return Schema(
            jsonschema_rs.validator_for(schema, validate_formats=False, offline=True, mask="the value")
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(str(error).partition("\n")[0][:MAX_PROBLEM_LENGTH]) from None
