"""Mends the JSON Schemas that servers really write into valid ones.

Go writes `"required": null`, PHP writes `"properties": []`, and schemas that come from OpenAPI have
`"exclusiveMinimum": true`. A model's API refuses every request that holds such a tool. Old forms are
rewritten, and a keyword whose value means nothing is left out, so that the backend checks that itself.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from gateway.protocol.budget import budget
from gateway.protocol.messages import Json

MAX_PATTERN_LENGTH = 1024
"""A longer pattern in an output schema is not examined, and so counts as one that a client may reject."""

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_ONE_SCHEMA = (
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
)
_LIST_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAP_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_TUPLE_DIALECTS = re.compile(r"draft-0[67]|2019-09")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, Decimal)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_type(value: Any) -> bool:
    names = value if type(value) is list else [value]
    return bool(names) and all(name in _TYPES for name in names) and len(set(names)) == len(names)


_IS_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), _is_count),
    **dict.fromkeys(("minProperties", "maxProperties", "minContains", "maxContains"), _is_count),
    **dict.fromkeys(
        ("title", "description", "format", "pattern", "$schema", "$id", "$ref", "$comment"),
        lambda value: type(value) is str,
    ),
    **dict.fromkeys(
        ("uniqueItems", "readOnly", "writeOnly", "deprecated"), lambda value: type(value) is bool
    ),
    **dict.fromkeys(_ONE_SCHEMA, lambda value: type(value) in (dict, bool)),
    **dict.fromkeys((*_LIST_OF_SCHEMAS, "enum"), lambda value: type(value) is list and bool(value)),
    **dict.fromkeys(_MAP_OF_SCHEMAS, lambda value: type(value) is dict),
    **dict.fromkeys(("required", "examples"), lambda value: type(value) is list),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "type": _is_type,
}


def mended_schema(schema: Json) -> Json:
    """Returns the same object if nothing needs mending."""
    dialect = str(schema.get("$schema"))
    mended: Json = _mended(schema, has_tuple_items=bool(_TUPLE_DIALECTS.search(dialect)))
    if "draft-04" in dialect or "draft-03" in dialect:  # Their forms have just been rewritten.
        mended.pop("$schema", None)
    return schema if mended == schema else mended


def _mended(schema: Any, has_tuple_items: bool) -> Any:
    if type(schema) is not dict:
        return schema if type(schema) is bool else {}
    budget.check()
    mended = dict(schema)
    _rewrite_old_forms(mended, has_tuple_items)
    for key, value in list(mended.items()):
        if key in _LIST_OF_SCHEMAS or (key == "items" and type(value) is list):
            if value and type(value) is list:
                mended[key] = [_mended(member, has_tuple_items) for member in value]
            else:
                del mended[key]
        elif key in _IS_VALID and not _IS_VALID[key](value):
            del mended[key]
        elif key in _ONE_SCHEMA:
            mended[key] = _mended(value, has_tuple_items)
        elif key in _MAP_OF_SCHEMAS:
            mended[key] = {name: _mended(member, has_tuple_items) for name, member in value.items()}
        elif key == "required":
            mended[key] = list(dict.fromkeys(name for name in value if type(name) is str))
    return mended


def _rewrite_old_forms(schema: Json, has_tuple_items: bool) -> None:
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if schema.get(exclusive) is True and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if type(schema.get("items")) is list and not has_tuple_items:
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    if schema.get("properties", {}) in (None, []):  # Some models' APIs demand the key on an object.
        schema["properties"] = {}


# What JavaScript accepts with its `u` flag is far less than what other languages do. This is a subset of it.
_ESCAPE = r"\\(?:[nrtfv^$\\.*+?()\[\]{}|/]|x[0-9a-fA-F]{2}|u[0-9a-cA-CeEfF][0-9a-fA-F]{3})"
_IN_CLASS = rf"(?:[^\\\]\[-]|{_ESCAPE}|\\-)"
_CLASS = rf"\[\^?-?(?>{_IN_CLASS}-{_IN_CLASS}-?|{_IN_CLASS}|\\[dDwWsS])++-?\]"
_PATTERN_TOKEN = re.compile(
    rf"(?P<atom>[^\\^$*+?()\[\]{{}}|]|{_ESCAPE}|\\[dDwWsS]|{_CLASS})"
    r"|(?P<quantifier>(?:[*+?]|\{[0-9]{1,4}(?:,[0-9]{0,4})?\})\??)"
    r"|(?P<lookaround>\(\?<?[=!])|(?P<group>\((?:\?:)?)|(?P<close>\))|(?P<anchor>[$^|]|\\[bB])"
)
_UNPORTABLE_KEYWORDS = {
    *("id", "$id", "$anchor", "$dynamicAnchor", "$async", "dependencies"),
    *("formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"),
}
_PORTABLE_REFERENCE = re.compile(r"#(/(\$defs|definitions|properties)/[^%]*)?")


def every_client_compiles(schema: Json) -> bool:
    """Whether a mended schema is free of what the TypeScript client's validator refuses to compile."""
    for subschema in _subschemas(schema):
        if not _UNPORTABLE_KEYWORDS.isdisjoint(subschema):
            return False
        if "nullable" in subschema and (subschema["nullable"] is not True or "type" not in subschema):
            return False
        if not _PORTABLE_REFERENCE.fullmatch(subschema.get("$ref", "#")):
            return False
        patterns = list(subschema.get("patternProperties", ()))
        if "pattern" in subschema:
            patterns.append(subschema["pattern"])
        if not all(map(is_portable, patterns)):
            return False
    return True


def is_portable(pattern: str) -> bool:
    """Whether JavaScript surely takes this regular expression. When in doubt, it is False."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        return False
    budget.check()
    position, can_repeat = 0, False
    open_groups: list[str] = []
    while token := _PATTERN_TOKEN.match(pattern, position):
        position, kind = token.end(), token.lastgroup
        if (kind == "quantifier" and not can_repeat) or (kind == "close" and not open_groups):
            return False
        if kind in ("group", "lookaround"):
            open_groups.append(kind)
        can_repeat = open_groups.pop() == "group" if kind == "close" else kind == "atom"
    if position < len(pattern):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)  # This finds open groups, and ranges and counts that are out of order.
    except (re.error, RecursionError):
        return False
    return True


def _subschemas(schema: Any) -> Iterator[Json]:
    if type(schema) is list:
        for member in schema:
            yield from _subschemas(member)
    elif type(schema) is dict:
        yield schema
        for key, value in schema.items():
            if key in _MAP_OF_SCHEMAS:
                yield from _subschemas(list(value.values()))
            elif key in _ONE_SCHEMA or key in _LIST_OF_SCHEMAS:
                yield from _subschemas(value)
