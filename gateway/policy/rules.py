"""The rule for one argument, as a policy file spells it."""

import functools
import os
from typing import Any, Literal

import msgspec
from msgspec import field

from gateway.config.reader import KeyProblem, Section, Where, keys_of
from gateway.config.template import JsonTemplate, Template, templates_in
from gateway.policy.hosts import check_entry
from gateway.protocol.messages import Json, without
from gateway.protocol.schemas import Schema, compile_schema

_KEYWORDS_BY_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "required", "minProperties", "maxProperties"}
    | {"additionalProperties", "patternProperties", "propertyNames", "dependentRequired"},
}
_RANGES = (
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
)


class Number(float):
    @classmethod
    def parse(cls, text: str) -> int | float:
        try:
            number: int | float = msgspec.json.decode(text, type=int | float)
        except ValueError:
            raise ValueError(f"{text!r} is not a number") from None
        return number


class Keywords(Section, frozen=True, kw_only=True, rename="camel"):
    """JSON Schema's keywords. They are spelt out because a validator ignores one that is misspelt."""

    type: tuple[Literal["string", "number", "integer", "boolean", "array", "object", "null"], ...] | None = (
        None
    )
    enum: tuple[JsonTemplate, ...] | None = None
    const: JsonTemplate | None = None
    minimum: Number | None = None
    maximum: Number | None = None
    exclusive_minimum: Number | None = None
    exclusive_maximum: Number | None = None
    multiple_of: Number | None = None
    min_length: int | None = None
    max_length: int | None = None
    pattern: str | None = None
    items: "Keywords | None" = None
    prefix_items: "tuple[Keywords, ...] | None" = None
    contains: "Keywords | None" = None
    min_contains: int | None = None
    max_contains: int | None = None
    min_items: int | None = None
    max_items: int | None = None
    unique_items: bool | None = None
    properties: "dict[str, Keywords] | None" = None
    pattern_properties: "dict[str, Keywords] | None" = None
    additional_properties: "bool | Keywords | None" = None
    property_names: "Keywords | None" = None
    required: tuple[str, ...] | None = None
    dependent_required: dict[str, tuple[str, ...]] | None = None
    min_properties: int | None = None
    max_properties: int | None = None
    all_of: "tuple[Keywords, ...] | None" = None
    any_of: "tuple[Keywords, ...] | None" = None
    one_of: "tuple[Keywords, ...] | None" = None
    not_: "Keywords | None" = field(default=None, name="not")
    if_: "Keywords | None" = field(default=None, name="if")
    then: "Keywords | None" = None
    else_: "Keywords | None" = field(default=None, name="else")

    def __post_init__(self) -> None:
        for key in ("enum", "const"):
            if any(template.names for template in templates_in(getattr(self, key))):
                raise KeyProblem(key, "cannot depend on the caller; use `equals`")
        if self.required in (("true",), ("false",)):
            raise KeyProblem("required", "lists an object's keys; to demand a value, say `optional: false`")
        given = self.given()
        for low, high in _RANGES:
            if low in given and high in given and given[low] > given[high]:
                raise KeyProblem(low, f"is above `{high}`, so no value can pass")

    def given(self) -> Json:
        values = {key: getattr(self, info.name) for key, info in keys_of(Keywords).items()}
        return {key: value for key, value in values.items() if value is not None}


class Rule(Keywords, frozen=True, kw_only=True, dict=True):
    where: Where = Where()
    under: tuple[Template, ...] | None = None
    """The folders that a path must lie within."""
    except_: tuple[Template, ...] = field(default=(), name="except")
    """Patterns of paths within them that are refused."""
    hosts: tuple[Template, ...] | None = None
    """Where a URL may point. A host with no scheme means https."""
    equals: JsonTemplate | None = None
    set: JsonTemplate | None = None
    """Sent in place of whatever the client gives, and hidden from the listed schema."""
    optional: bool | None = None
    """Whether the value may be left out. By default it may not under `under`, `hosts` or `equals`."""
    items: "Rule | None" = None
    properties: "dict[str, Rule] | None" = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.except_ and self.under is None:
            raise KeyProblem("except", "needs `under`")
        checks = self.confines or self.given()
        if self.set and (checks or self.optional is not None):
            raise KeyProblem("set", "fixes the value, so the other keys here can never apply")
        if not (checks or self.set or self.optional is not None):
            raise ValueError("this rule is empty")
        if self.under is not None and self.hosts is not None:
            raise KeyProblem("hosts", "does not go with `under`: no value is both a path and a URL")
        for root in self.under or ():
            if root.has_blank:
                raise KeyProblem("under", "holds a variable that is empty, which would widen the folder")
            if not root.parts or not (root.parts[0].kind == "data" or root.parts[0].text.startswith("/")):
                raise KeyProblem("under", f"{str(root)!r} must start with / or {{data}}")
            if "*" in str(root):
                raise KeyProblem("under", "takes a folder, with no *; all that is below it is included")
        for pattern in self.except_:
            if not pattern.parts or any(mark in str(pattern) for mark in "?[!,"):
                raise KeyProblem("except", f"{str(pattern)!r} is not a pattern; the wildcards are * and **")
            if not any(_may_lie_within(pattern, root) for root in self.under or ()):
                hint = "give a name for any depth, or a whole path that begins as `under` does"
                raise KeyProblem("except", f"{str(pattern)!r} can never apply: {hint}")
        for entry in self.hosts or ():
            check_entry(entry)
        _ = self.schema

    @property
    def confines(self) -> bool:
        return self.under is not None or self.hosts is not None or self.equals is not None

    @property
    def children(self) -> list["Rule"]:
        return [*(self.properties or {}).values(), *filter(None, [self.items])]

    @functools.cached_property
    def needed(self) -> bool:
        """Whether a call without this value is refused: the backend's default could break the rule."""
        if self.optional is not None:
            return not self.optional
        return self.confines or any(child.needed for child in self.children)

    @functools.cached_property
    def sets(self) -> bool:
        return bool(self.set) or any(child.sets for child in (self.properties or {}).values())

    @property
    def quotes_private(self) -> bool:
        """Whether the validator's explanation could give away a `${VAR}` in an `enum` or a `const`."""
        own = without(self.given(), "properties", "items")
        return any(template.is_private for template in templates_in(own))

    @functools.cached_property
    def schema(self) -> Schema | None:
        schema = _as_json(self.given())
        if not schema:
            return None
        # `maximum` alone says nothing of the string "9999", which a lenient backend reads as a number.
        implied = [name for name, keywords in _KEYWORDS_BY_TYPE.items() if not keywords.isdisjoint(schema)]
        if implied:
            schema.setdefault("type", implied)
        compiled = compile_schema(schema)
        for pattern in compiled.unchecked:
            raise ValueError(f"the pattern {pattern!r} is too large, or cannot be matched in linear time")
        return compiled


def _may_lie_within(pattern: Template, root: Template) -> bool:
    """`/secrets` under `/srv`, as .gitignore would have it, and `~/.ssh` would keep nothing out."""
    start, folder = (_fixed_start(template) for template in (pattern, root))
    if start.startswith("~/") or ".." in str(pattern).split("/"):
        return False
    if not (start.startswith("/") and folder):
        return True
    starts, folders = (
        {read(text).casefold().rstrip("/") + "/" for read in (os.path.normpath, os.path.realpath)}
        for text in (start, folder)
    )
    return any(a.startswith(b) or b.startswith(a) for a in starts for b in folders)


def _fixed_start(template: Template) -> str:
    """Its whole segments before the first wildcard or claim."""
    text = "".join(part.text if part.kind in ("text", "outside") else "*" for part in template.parts)
    start = (text + "/").partition("*")[0]
    return start[: start.rfind("/") + 1]


def _as_json(value: Any) -> Any:
    if isinstance(value, Rule):
        return True  # It is checked in its own turn, so that a refusal names its line.
    if isinstance(value, Keywords):
        return _as_json(value.given())
    if isinstance(value, JsonTemplate):
        return value.render()
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value
