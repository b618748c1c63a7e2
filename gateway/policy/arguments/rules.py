"""The rule for one argument, as a policy file spells it."""

import functools
import os
from typing import Any

from msgspec import field

from gateway.config.reader import KeyProblem, Where
from gateway.config.template import JsonTemplate, Template, templates_in
from gateway.policy.arguments.hosts import check_entry
from gateway.policy.arguments.keywords import Keywords
from gateway.policy.arguments.rule_schema import keys_named_in, schema_of
from gateway.protocol.messages import Json, without
from gateway.protocol.numbers import decimals_in, rounded
from gateway.protocol.schemas import Schema, compile_schema


class Rule(Keywords, frozen=True, kw_only=True, dict=True):
    """The rule for one argument: JSON Schema keywords, and the gateway's own keys."""

    where: Where = Where()
    under: tuple[Template, ...] | None = None
    """The folders that a path must lie within."""
    except_: tuple[Template, ...] = field(default=(), name="except")
    """Patterns of paths that are refused although they lie within `under`."""
    hosts: tuple[Template, ...] | None = None
    """Where a URL may point. A host with no scheme means https."""
    equals: JsonTemplate | None = None
    """The only value that is allowed. It may hold {tenant}, {user} and {claims.NAME}."""
    set: JsonTemplate | None = None
    """A value that is sent in place of the client's. The argument is hidden from the tool's schema."""
    optional: bool | None = None
    """Whether the value may be left out. By default it is required if there is `under`, `hosts` or
    `equals`.
    """
    items: "Rule | None" = None
    """The rule for each item of a list."""
    properties: "dict[str, Rule] | None" = None  # type: ignore[assignment]
    """Rules for the members of an object, by name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_placeholders("set", "equals", "under", "except_", "hosts")
        if self.except_ and self.under is None:
            raise KeyProblem("except", "needs `under`, which names the folder that it is an exception to")
        checks = self.confines or self.given()
        if self.set and (checks or self.optional is not None):
            raise KeyProblem("set", "fixes the value, so the other keys here can never apply; remove them")
        if not (checks or self.set or self.optional is not None):
            raise ValueError(
                "this rule is empty; give a key such as `under`, `enum` or `maximum`, or `optional: true` "
                "to leave the value free"
            )
        if self.under is not None and self.hosts is not None:
            raise KeyProblem(
                "hosts", "does not go with `under`: no value is both a path and a URL. Keep one of the two"
            )
        for root in self.under or ():
            if root.has_blank:
                raise KeyProblem(
                    "under", "holds a variable that is empty, which would widen the folder; set the variable"
                )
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
        _ = self.schema  # Compiling it now makes a bad pattern a load error.

    @property
    def confines(self) -> bool:
        """Whether it has `under`, `hosts` or `equals`."""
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
        """Whether it has `set`, itself or in one of its properties."""
        return bool(self.set) or any(child.sets for child in (self.properties or {}).values())

    @property
    def has_set(self) -> bool:
        """Whether it has `set` at any depth, also for the items of a list."""
        return bool(self.set) or any(child.has_set for child in self.children)

    @property
    def quotes_private(self) -> bool:
        """Whether the validator's explanation could give away a `${VAR}` in an `enum` or a `const`."""
        own = without(self.given(), "properties", "items")
        return any(template.is_private for template in templates_in(own))

    @functools.cached_property
    def accepts_null(self) -> bool:
        if (
            self.under is not None
            or self.hosts is not None
            or (self.equals and self.equals.value is not None)
        ):
            return False
        return self.problem(None) is None

    @functools.cached_property
    def named_keys(self) -> frozenset[str]:
        """The object keys that its keywords refer to, as within `anyOf`. Nested rules have their own."""
        return frozenset(keys_named_in(self.given()))

    def problem(self, value: Any) -> str | None:
        """Returns why the value fails the JSON Schema keywords, or None if it passes."""
        if self.schema is None:
            return None
        problem = self.schema.problem(value, exact=True)
        if problem is None and decimals_in(value):
            # Many backends round: to them, 499.99999999999999999 is not below 500.
            return self._rounded_schema.problem(rounded(value))
        return problem

    @functools.cached_property
    def schema(self) -> Schema | None:
        schema = schema_of(self)
        return _compiled(schema) if schema else None

    @functools.cached_property
    def _rounded_schema(self) -> Schema:
        return _compiled(rounded(schema_of(self)))


def _compiled(schema: Json) -> Schema:
    compiled = compile_schema(schema)
    if compiled.unchecked:
        pattern = compiled.unchecked[0]
        raise ValueError(
            f"the pattern {pattern!r} is too large, or cannot be matched in linear time. Write it without "
            "look-arounds and back-references, or with smaller counts"
        )
    return compiled


def _may_lie_within(pattern: Template, root: Template) -> bool:
    """Whether an `except` pattern can match anything in a folder of `under`.

    `~/.ssh` cannot. Nor can `/secrets` with the folder `/srv`, although it would in a .gitignore.
    """
    start, folder = (_literal_start(template) for template in (pattern, root))
    if start.startswith("~/") or ".." in str(pattern).split("/"):
        return False
    if not (start.startswith("/") and folder):
        return True
    starts, folders = (
        {read(text).casefold().rstrip("/") + "/" for read in (os.path.normpath, os.path.realpath)}
        for text in (start, folder)
    )
    return any(a.startswith(b) or b.startswith(a) for a in starts for b in folders)


def _literal_start(template: Template) -> str:
    """Returns the whole path segments before the first wildcard or claim."""
    text = "".join(part.text if part.kind in ("text", "outside") else "*" for part in template.parts)
    start = (text + "/").partition("*")[0]
    return start[: start.rfind("/") + 1]
