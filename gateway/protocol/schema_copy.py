"""Rewrites a schema as a flat table of 2020-12 subschemas, each behind a look at the clock."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

from gateway.protocol.messages import Json
from gateway.protocol.schema_keywords import MAX_PATTERN_LENGTH, clock, linear, pattern_parts

MAX_SUBSCHEMAS = 5000
MAX_CHAIN = 24
"""Subschemas that lead one to the next, by `$ref` or a combinator, without entering the value."""
MAX_SIMPLE_SIZE = 64
MAX_PATTERN_MEMORY = 2**23

_BASE = "https://schema.invalid/"
_PLAIN = {
    *("type", "enum", "const", "format", "required", "dependentRequired", "uniqueItems", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "minContains", "maxContains", "minProperties", "maxProperties"),
}
_ON_SAME_VALUE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
_ON_MEMBERS = {
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("items", "prefixItems", "unevaluatedItems", "contains"),
}
_NESTING = {"properties", "items", "additionalProperties"}
_SIMPLE = _NESTING | _PLAIN - {"enum", "const", "dependentRequired", "uniqueItems", "pattern", "multipleOf"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_KNOWN = {*_PLAIN, *_ON_SAME_VALUE, *_ON_MEMBERS, *_REFERENCES}
_SHAPES: dict[str, type] = {
    **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), dict),
    **dict.fromkeys(("dependencies", "dependentRequired"), dict),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "enum"), list),
    **dict.fromkeys((*_REFERENCES, "pattern"), str),
}
_OLD_DRAFTS = (jsonschema_rs.Draft4Validator, jsonschema_rs.Draft6Validator, jsonschema_rs.Draft7Validator)
_NULL = {"type": "null"}


class SchemaCopy:
    """A schema rewritten in one dialect, with only known keywords, and with its references resolved."""

    def __init__(self, original: Any) -> None:
        self.unchecked: list[str] = []
        self.key_pattern_size = 0
        """The compiled size of all `patternProperties`, which the validator compiles itself."""
        self._ref_stands_alone = jsonschema_rs.validator_cls_for(original) in _OLD_DRAFTS
        self._named = {_BASE: original}
        self._bases: dict[int, str] = {}
        self._find_names(original, _BASE)
        self._pattern_sizes: dict[str, int] = {}
        self._copies: dict[int, Any] = {}
        self._queue: list[tuple[Json, str]] = []
        self._chains: dict[str, list[str]] = {}
        root = _simple(original) or self._stand_in(original)
        # The queue grows while it is read.
        table = {str(index): self._entry(index, *queued) for index, queued in enumerate(self._queue)}
        self._check_chains()
        self.needs_clock = bool(table)
        self.schema = {**root, "$defs": table} if table else root

    def _find_names(self, value: Any, base: str) -> None:
        if type(value) is dict:
            clock.spend()
            if type(value.get("$id")) is str:
                name = _resolve(base, value["$id"])
                self._named.setdefault(name, value)
                base = urldefrag(name).url
            for anchor in (value.get("$anchor"), value.get("$dynamicAnchor")):
                if type(anchor) is str:
                    self._named.setdefault(_resolve(base, "#" + anchor), value)
            self._bases[id(value)] = base
        for member in value.values() if type(value) is dict else value if type(value) is list else ():
            self._find_names(member, base)

    def _target(self, reference: str, base: str) -> Any:
        name = _resolve(base, reference)
        document, pointer = urldefrag(name)
        if document.startswith(("http://json-schema.org/", "https://json-schema.org/")):
            return True  # An argument that is itself a schema.
        try:
            if not pointer.startswith("/"):
                return self._named[name]
            target = self._named[document]
            for step in unquote(pointer).split("/")[1:]:
                target = target[
                    int(step) if type(target) is list else step.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"$ref {reference!r} is not within the schema, and none is fetched") from None
        return target

    def _stand_in(self, schema: Any) -> Any:
        """What stands for a subschema in the copy: a bare type as it is, else a place in the table."""
        if type(schema) is bool:
            return schema
        if type(schema) is not dict:
            raise ValueError("a subschema is neither an object nor a boolean")
        if id(schema) not in self._copies:
            alone = self._ref_stands_alone and "$ref" in schema
            copy = _modern({"$ref": schema["$ref"]} if alone else schema)
            if copy.keys() - {"type"}:
                if len(self._queue) == MAX_SUBSCHEMAS:
                    raise ValueError(f"it has more than {MAX_SUBSCHEMAS} subschemas")
                self._queue.append((copy, self._bases[id(schema)]))
                copy = {"$ref": f"#/$defs/{len(self._queue) - 1}"}
            self._copies[id(schema)] = copy
        return self._copies[id(schema)]

    def _entry(self, index: int, schema: Json, base: str) -> Json:
        clock.spend()
        targets = [self._target(schema.pop(key), base) for key in _REFERENCES if key in schema]
        if targets:
            schema["allOf"] = [*targets, *schema.get("allOf", ())]
        key_patterns = self._check_patterns(schema)
        self.key_pattern_size += key_patterns
        chain = self._chains[f"#/$defs/{index}"] = []
        for key in [key for key in schema if key not in _PLAIN]:
            value, shape = schema[key], _SHAPES.get(key)
            members = value.values() if shape is dict else value if shape is list else [value]
            copies = [(key in _NESTING and _simple(member)) or self._stand_in(member) for member in members]
            schema[key] = (
                dict(zip(value, copies, strict=True)) if shape is dict else copies if shape else copies[0]
            )
            if key in _ON_SAME_VALUE:
                chain += [copy["$ref"] for copy in copies if type(copy) is dict and "$ref" in copy]
        for key in ("anyOf", "oneOf"):
            if key in schema:
                schema["allOf"] = [*schema.get("allOf", ()), _choice(key, schema.pop(key))]
        return {"if": {"inTime": key_patterns}, "then": schema}

    def _check_patterns(self, schema: Json) -> int:
        """Takes out what cannot be matched. Returns the size of the patterns for an object's keys."""
        if "pattern" in schema:
            parts = pattern_parts(schema["pattern"])
            self._count(schema["pattern"], sum(part.size for part, _ in parts))
        size = 0
        for pattern in schema.get("patternProperties", ()):
            compiled = linear(pattern, ("ecma262",)) if len(pattern) <= MAX_PATTERN_LENGTH else None
            self._count(pattern, compiled.size if compiled else 0)
            if not compiled:
                schema["patternProperties"] = {"": True}
                return 0
            size += compiled.size
        return size

    def _count(self, pattern: str, size: int) -> None:
        if not size:
            self.unchecked.append(pattern)
        self._pattern_sizes[pattern] = size
        if sum(self._pattern_sizes.values()) > MAX_PATTERN_MEMORY:
            raise ValueError(f"its patterns need more than {MAX_PATTERN_MEMORY} bytes")

    def _check_chains(self) -> None:
        """With a value's depth, this bounds the native stack. A loop is a chain without end."""
        reached = set(self._chains)
        for _ in range(MAX_CHAIN):
            reached = {following for place in reached for following in self._chains[place]}
        if reached:
            raise ValueError(f"$ref and combinators loop, or are nested more than {MAX_CHAIN} deep")


def _resolve(base: str, reference: str) -> str:
    name = base + reference if reference.startswith("#") else urljoin(base, reference)
    if len(name) > MAX_PATTERN_LENGTH:
        raise ValueError("an $id or $ref is too long")
    return name.removesuffix("#")


def _simple(schema: Any) -> Json | None:
    """The copy of a small tree of cheap keywords, which needs no clock: it meets each value once.

    A look at the clock for each row would cost more than checking a table of them.
    """
    root = [schema]
    places: list[tuple[Any, Any]] = [(root, 0)]
    size = 0
    for parent, key in places:  # It grows while it is read.
        if type(parent[key]) is not bool:
            if type(parent[key]) is not dict or not parent[key].keys() & _KNOWN <= _SIMPLE:
                return None
            copy = parent[key] = _modern(parent[key])
            if "properties" in copy:
                copy["properties"] = dict(copy["properties"])
            places += [(copy, name) for name in ("items", "additionalProperties") if name in copy]
            places += [(copy["properties"], name) for name in copy.get("properties", ())]
            size += len(copy["required"]) if type(copy.get("required")) is list else 0
            if copy.keys() - _SIMPLE or size + len(places) > MAX_SIMPLE_SIZE:
                return None
    return root[0] if type(root[0]) is dict else None


def _modern(schema: Json) -> Json:
    """The keywords that assert something. Older forms are read whatever `$schema` says: servers omit it."""
    for key, value in schema.items():
        if type(value) is not _SHAPES.get(key, type(value)):
            raise ValueError(f"{key} has the wrong type")
    copy = {key: value for key, value in schema.items() if key in _KNOWN}
    if schema.get("nullable") is True and type(copy.get("type")) is str and copy["type"] != "null":
        copy["type"] = [copy["type"], "null"]  # This is how OpenAPI 3.0 allows null.
        if "enum" in copy:
            copy["enum"] = [*copy["enum"], None]
    if type(copy.get("items")) is list:
        copy |= {"prefixItems": copy.pop("items") or [True]}
        copy |= {"items": schema["additionalItems"]} if "additionalItems" in schema else {}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if type(copy.get(exclusive)) is bool and copy.pop(exclusive):
            copy[exclusive] = copy.pop(bound, None)
    for kind, key in ((list, "dependentRequired"), (dict | bool, "dependentSchemas")):
        old = {name: item for name, item in schema.get("dependencies", {}).items() if isinstance(item, kind)}
        copy |= {key: old | copy.get(key, {})} if old else {}
    for names in (copy.get("type"), copy.get("required"), *copy.get("dependentRequired", {}).values()):
        # The library would say so too, but only after a slow search for repeats.
        if type(names) is list and any(type(name) is not str for name in names):
            raise ValueError("a list of names or types holds something else")
    return copy


def _choice(key: str, forms: list[Any]) -> Json:
    """Left bare, a failed choice would collect every error of every form, without bound."""
    others = [form for form in forms if form != _NULL]
    if len(others) == 1 and key == "anyOf":
        return {"if": _NULL, "else": others[0]} if len(forms) > 1 else {"allOf": others}
    count = "any" if key == "anyOf" else "exactly one"
    return {"if": {key: forms}, "else": {"refuse": f"the value does not fit {count} of the forms in {key}"}}
