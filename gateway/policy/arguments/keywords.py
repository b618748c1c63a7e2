"""The JSON Schema keywords that an argument rule may use."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal

from msgspec import field

from gateway.config.reader import KeyProblem, Section, keys_of
from gateway.config.template import JsonTemplate, templates_in
from gateway.protocol.messages import Json, decode

_RANGES = (
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
)
_KEYWORDS_BY_TYPE = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern"),
    "array": ("items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"),
    "object": (
        *("properties", "required", "minProperties", "maxProperties"),
        *("additionalProperties", "patternProperties", "propertyNames", "dependentRequired"),
    ),
}
_PARTNERS = {
    "if": ("then", "else"),
    "then": ("if",),
    "else": ("if",),
    "minContains": ("contains",),
    "maxContains": ("contains",),
}
"""Keywords that a validator ignores unless one of their partners is there too."""
# Escapes and character classes come first, so that the braces of \p{L} or [{a}] are skipped.
_PLACEHOLDER_IN_PATTERN = re.compile(r"\\[pPux]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*\]|(\{[A-Za-z_][\w.]*\})")


def implied_types(given: Json) -> dict[str, str]:
    """Returns each JSON type that the keywords apply to, with one such keyword."""
    return {name: key for name, keys in _KEYWORDS_BY_TYPE.items() for key in keys if key in given}


def check_argument_names(names: Iterable[str], key: str) -> None:
    for name in names:
        if "*" in name:
            raise KeyProblem(
                key, f"{name!r} would match no argument: * is no wildcard here, so name each one"
            )


class Number(float):
    """A JSON number in a policy, read with all its digits."""

    @classmethod
    def parse(cls, text: str) -> int | float | Decimal:
        try:
            number = decode(text.encode())
        except ValueError:
            number = None
        if isinstance(number, bool) or not isinstance(number, int | float | Decimal):
            raise ValueError(f"{text!r} is not a number")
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
        self._refuse_placeholders("enum", "const")
        for placeholder in _PLACEHOLDER_IN_PATTERN.findall(self.pattern or ""):
            if placeholder:
                raise KeyProblem("pattern", f"{placeholder} is not filled in; to match a brace, write \\{{")
        check_argument_names(self.properties or (), "properties")
        if self.required in (("true",), ("false",)):
            raise KeyProblem("required", "lists an object's keys; to demand a value, say `optional: false`")
        given = self.given()
        for low, high in _RANGES:
            if low in given and high in given and given[low] > given[high]:
                raise KeyProblem(low, f"is above `{high}`, so no value can pass; change one of the two")
        for key, partners in _PARTNERS.items():
            if key in given and given.keys().isdisjoint(partners):
                raise KeyProblem(
                    key, f"does nothing without `{'` or `'.join(partners)}`; add that, or remove this key"
                )
        self._check_types(implied_types(given))

    def _check_types(self, implied: dict[str, str]) -> None:
        """A keyword lets every value of another type pass, so it must be clear which types are meant."""
        if self.type is not None:
            allowed = {"number" if name == "integer" else name for name in self.type}
            for name, key in implied.items():
                if name not in allowed:
                    raise KeyProblem(
                        key,
                        f"can never apply: it is for the type {name}, which `type` excludes. Remove it, or "
                        "add that type",
                    )
        elif len(implied) > 1:
            (first_type, first), (second_type, second), *_ = implied.items()
            raise KeyProblem(
                second,
                f"is for the type {second_type} and `{first}` for {first_type}, so a value would meet "
                f"only one of them. Put rules for a list's items under `items`; if either type is meant, "
                f"add `type: [{', '.join(implied)}]`",
            )

    def _refuse_placeholders(self, *fields: str) -> None:
        for name in fields:
            for template in templates_in(getattr(self, name)):
                try:
                    template.refuse_placeholder()
                except ValueError as problem:
                    raise KeyProblem(name.rstrip("_"), str(problem)) from None

    def given(self) -> Json:
        """Returns the keywords that are written, by their JSON Schema names."""
        values = {key: getattr(self, info.name) for key, info in keys_of(Keywords).items()}
        return {key: value for key, value in values.items() if value is not None}
