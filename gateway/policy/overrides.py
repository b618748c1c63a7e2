"""`overrides`: the names and descriptions that clients see in place of a backend's own.

Only lists and the look-up of a name use them. Policy, pins and audit keep the backend's names.
"""

import copy
import re
from collections.abc import Mapping
from typing import TypeVar

from gateway.config.reader import ConfigError, KeyProblem, Located, Section
from gateway.policy.arguments.declared import branches_of
from gateway.protocol.messages import Json, object_at
from gateway.protocol.names import MAX_NAME_LENGTH, public_name

T = TypeVar("T")


class Override(Section, frozen=True, kw_only=True):
    """What clients see of one tool or prompt."""

    name: str | None = None
    """The name to list it under. The backend's prefix is put before it."""
    description: str | None = None
    """Replaces its description."""
    arguments: dict[str, str] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Replaces the descriptions of these arguments."""

    def __post_init__(self) -> None:
        if self.name is None and self.description is None and not self.arguments:
            raise ValueError("is empty; give a `name`, a `description` or `arguments`")
        if self.name is not None and not re.fullmatch(r"[A-Za-z0-9_-]+", self.name):
            raise KeyProblem("name", "may hold only ASCII letters, digits, _ and -")


class Overrides:
    """The overrides of one backend.

    A public name has the backend's prefix. The `original` is the public name with no override, by which
    lists are cached, and the `shown` name is the one that clients use.
    """

    def __init__(self, written: dict[Located[str], Override], prefix: str) -> None:
        self._by_own_name = {key.value: override for key, override in written.items()}
        self._shown: dict[str, str] = {}
        self._originals: dict[str, str] = {}
        self._own_names: dict[str, str] = {}
        for key, override in written.items():
            try:
                self._add(key.value, override, prefix)
            except ValueError as problem:
                raise ConfigError(key.where, f"overrides.{key.value}: {problem}") from None

    def _add(self, own_name: str, override: Override, prefix: str) -> None:
        if "*" in own_name:
            raise ValueError("an override is for one name, not for a pattern; write one for each tool")
        if override.name is None:
            return
        original, shown = public_name(prefix, own_name), prefix + override.name
        if len(shown) > MAX_NAME_LENGTH:
            raise ValueError(
                f"with its prefix, the name {shown} has more than {MAX_NAME_LENGTH} characters; choose a "
                "shorter one"
            )
        if shown in self._own_names:
            raise ValueError(f"{self._own_names[shown]} gets the name {override.name} too; choose another")
        self._shown[original], self._originals[shown], self._own_names[shown] = shown, original, own_name

    def shown_name(self, original: str) -> str:
        return self._shown.get(original, original)

    def own_name(self, shown: str) -> str | None:
        """Returns the backend's own name for what was renamed to this, if anything was."""
        return self._own_names.get(shown)

    def find(self, by_original: Mapping[str, T], shown: str) -> T | None:
        """Returns the item that clients know by this name. A renamed one hides any that had the name."""
        original = self._originals.get(shown)
        if original is not None and original in by_original:
            return by_original[original]
        return None if shown in self._shown else by_original.get(shown)

    def applied(self, own_name: str, listed: Json) -> Json:
        """Returns a tool or prompt as clients see it. `listed` has its original public name."""
        override = self._by_own_name.get(own_name)
        if override is None:
            return listed
        shown = listed | {"name": self.shown_name(listed["name"])}
        if override.description is not None:
            shown["description"] = override.description
        if override.arguments:
            shown = copy.deepcopy(shown)
            _describe_arguments(shown, override.arguments)
        return shown


def _describe_arguments(definition: Json, descriptions: dict[str, str]) -> None:
    schema = object_at(definition, "inputSchema")
    for branch in branches_of(schema, schema):
        members = object_at(branch, "properties")
        for name in descriptions.keys() & members.keys():
            if members[name] is not False:
                members[name] = object_at(members, name) | {"description": descriptions[name]}
    if type(definition.get("arguments")) is list:
        for argument in definition["arguments"]:
            if type(argument) is dict and str(argument.get("name")) in descriptions:
                argument["description"] = descriptions[str(argument["name"])]
