"""Mends a backend's definitions and results, so that the strictest client accepts them.

Some servers write `"description": null`. The Python client lets that pass, but the TypeScript client then
rejects the whole list, which through a gateway holds other backends' tools too. So an optional field of
the wrong type is left out. Fields that the protocol does not define are kept as they are.
"""

import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeAlias

from gateway.protocol.messages import Json
from gateway.protocol.schema_mending import every_client_compiles, mended_schema
from gateway.protocol.skills import checked_skill

_Mender: TypeAlias = Callable[[Any], Any]
"""Returns the value to send, or None to leave the field out."""

MAX_COMPLETIONS = 100

_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)


def _of_type(*types: type) -> _Mender:
    return lambda value: value if type(value) in types else None


def _one_of(*allowed: str) -> _Mender:
    return lambda value: value if value in allowed else None


def _list_of(mend_item: _Mender) -> _Mender:
    def mend(value: Any) -> Any:
        if type(value) is not list:
            return None
        return [item for item in map(mend_item, value) if item is not None]

    return mend


def _object(fields: dict[str, _Mender], required: str | None = None) -> _Mender:
    def mend(value: Any) -> Any:
        if type(value) is not dict:
            return None
        mended = dict(value)
        for name in value.keys() & fields.keys():
            mended[name] = fields[name](value[name])
            if mended[name] is None:
                del mended[name]
        return mended if required is None or required in mended else None

    return mend


def _payload(mender: _Mender) -> _Mender:
    """For the data itself. If it cannot be mended it is passed on, as dropping it would hide the fault."""

    def mend(value: Any) -> Any:
        mended = mender(value)
        return value if mended is None else mended

    return mend


def _completions(values: Any) -> Any:
    return (_list_of(_TEXT)(values) or [])[:MAX_COMPLETIONS]


def _priority(value: Any) -> Any:
    return value if type(value) in (int, float, Decimal) and 0 <= value <= 1 else None


def _timestamp(value: Any) -> Any:
    """Python's `datetime.now().isoformat()` has no time zone, which the TypeScript client demands."""
    if type(value) is not str or not _TIMESTAMP.fullmatch(value):
        return None
    try:
        datetime.fromisoformat(value)
    except ValueError:
        return None
    return value


def _output_schema(value: Any) -> Any:
    """The TypeScript client compiles each one as it reads the list, and fails if any cannot be compiled."""
    if type(value) is not dict:
        return None
    schema = mended_schema(value)
    # That client also caches validators by `$id`, so two backends' schemas could be taken for one.
    schema = {key: item for key, item in schema.items() if key != "$id"}
    return schema if every_client_compiles(schema) else None


_TEXT, _FLAG, _ANY_OBJECT = _of_type(str), _of_type(bool), _of_type(dict)
_ANY = _payload(_TEXT)
_ICON = _object(
    {"src": _TEXT, "mimeType": _TEXT, "sizes": _list_of(_TEXT), "theme": _one_of("light", "dark")}, "src"
)
_ANNOTATIONS = _object(
    {"audience": _list_of(_one_of("user", "assistant")), "priority": _priority, "lastModified": _timestamp}
)
_HINTS = dict.fromkeys(("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"), _FLAG)
_DESCRIBED = {
    "name": _TEXT,
    "title": _TEXT,
    "description": _TEXT,
    "icons": _list_of(_ICON),
    "_meta": _ANY_OBJECT,
}
_RESOURCE_FIELDS = _DESCRIBED | {"mimeType": _TEXT, "annotations": _ANNOTATIONS, "size": _of_type(int)}
_DEFINITIONS = {
    "tools": _object(
        _DESCRIBED | {"annotations": _object({"title": _TEXT} | _HINTS), "outputSchema": _output_schema}
    ),
    "prompts": _object(
        _DESCRIBED | {"arguments": _list_of(_object(_DESCRIBED | {"required": _FLAG}, "name"))}
    ),
    "resources": _object(_RESOURCE_FIELDS),
    "resourceTemplates": _object(_RESOURCE_FIELDS),
}

_RESOURCE_CONTENTS = _payload(_object({"mimeType": _TEXT, "text": _ANY, "blob": _ANY, "_meta": _ANY_OBJECT}))
_BLOCK = _payload(_object(_RESOURCE_FIELDS | {"resource": _RESOURCE_CONTENTS}))
_RESULT = _object(
    {
        "_meta": _ANY_OBJECT,
        "isError": lambda value: None if value is None else bool(value),
        "description": _TEXT,
        "content": _payload(_list_of(_BLOCK)),
        "contents": _payload(_list_of(_RESOURCE_CONTENTS)),
        "messages": _payload(_list_of(_payload(_object({"content": _BLOCK})))),
        "completion": _payload(_object({"values": _completions, "total": _of_type(int), "hasMore": _FLAG})),
    }
)
_REQUIRED_LISTS = {"tools/call": "content", "resources/read": "contents", "prompts/get": "messages"}


def mended_definition(kind: str, definition: Json) -> Json:
    """`kind` is the field that holds the list, such as `tools`. Raises ValueError if it cannot be mended."""
    if kind == "skills":
        return checked_skill(definition)
    mended: Json = _DEFINITIONS[kind](definition)
    if kind == "tools":
        mended["inputSchema"] = _input_schema(definition.get("inputSchema"))
    elif kind != "prompts" and "name" not in mended:
        mended["name"] = definition.get("uri") or definition.get("uriTemplate")
    return mended


def _input_schema(given: Any) -> Json:
    if given is not None and type(given) is not dict and given != []:
        raise ValueError("its inputSchema is not an object")
    schema = mended_schema(given or {})
    types = schema.get("type", "object")
    if types == "object" and "type" in schema:
        return schema
    if "object" not in (types if type(types) is list else [types]):
        raise ValueError("its inputSchema is not of type object")
    return schema | {"type": "object"}


def mended_result(method: str, result: Json) -> Json:
    """Leaves out the nulls that some SDKs write for fields that are not set, and adds a missing list."""
    if method == "tools/call" and _is_plain_text(result):
        return result
    mended: Json = _RESULT(result)
    if method in _REQUIRED_LISTS:
        mended.setdefault(_REQUIRED_LISTS[method], [])
    return mended


def _is_plain_text(result: Json) -> bool:
    """Whether this is the usual result of text blocks alone, which is then spared the walk."""
    content = result.get("content")
    if type(content) is not list or None in result.values():
        return False
    for block in content:  # noqa: SIM110 - a generator would be slower, on every call
        if type(block) is not dict or len(block) != 2 or "text" not in block:
            return False
    return True
