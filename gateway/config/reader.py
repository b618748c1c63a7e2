"""Reads a YAML file into typed structs. The wanted type decides what a scalar means.

So a tool named `no` or a version `1.10` stays the text it was typed as. A struct's field is read as:

- `str`, `int`, `float`, `bool`, `Literal`, `Path` (relative to the file), `Template`, or any class
  with a `parse(text)` class method, from a scalar;
- `tuple[X, ...]` or `frozenset[X]`, from a list or from one scalar;
- `dict[K, X]` or another struct, from a mapping;
- a union, as its first member that takes that kind of node; tagged structs, by their tag field;
- `JsonTemplate`, from anything; `yaml.Node`, left unread;
- `Located[X]`, as X with its line; `Where`, as the struct's own line; `WrittenKeys`, as the keys
  that were typed in it.

A `ValueError` from `parse` or `__post_init__` becomes a `ConfigError` with file, line and key.
"""

import functools
import os
import re
import types
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec
import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from gateway.config.spelling import closest
from gateway.config.stand_ins import CANDIDATES, MissingValue, StandIns, active_stand_ins, candidates
from gateway.config.template import JsonTemplate, NotSet, Template
from gateway.config.yaml_hints import REMOVED_KEYS, pasted_problem, switch_problem, syntax_hint
from gateway.protocol.messages import decode

T = TypeVar("T")

MAX_NODES = 500_000
"""Counted with aliases expanded."""

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NODE_NAMES = {ScalarNode: "a single value", SequenceNode: "a list", MappingNode: "keys and values"}


@dataclass(frozen=True)
class Where:
    """A place in a file. It is left out of comparisons, so that settings which only moved stay equal."""

    file: str = field(default="", compare=False)
    line: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Located(Generic[T]):
    """A value together with the place where it is written."""

    value: T
    where: Where


class WrittenKeys(frozenset[str]):
    """The keys that were typed in a section, to tell a default from the same value written out."""


class ExactName(str):
    """A name that is compared as it is written, so a placeholder in it is a mistake."""


class ExactValue(ExactName):
    """The same for a value, which may well be `true` or `false`."""


class ConfigError(Exception):
    """A problem with a file. Its message starts with the file and, if known, the line."""

    def __init__(self, where: Where | Path, message: str) -> None:
        super().__init__(f"{where}: {message}")


class Section(msgspec.Struct, frozen=True, kw_only=True):
    """A mapping in a config or policy file."""


class KeyProblem(ValueError):
    """Raised by a section's `__post_init__` to point at the line of one of its keys."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class BadKey(NamedTuple):
    """A key of a mapping that is repeated or malformed, with its value and the error to report."""

    name: Node
    value: Node
    error: ConfigError


def read_file(path: Path, wanted: type[T], skip: str = "") -> T:
    """Reads a file as the wanted type. `skip` is a top-level key that is left at its default."""
    try:
        return read_text(path.read_bytes(), path, wanted, skip)
    except OSError as error:
        raise ConfigError(path, f"cannot be read: {error.strerror}") from None


def read_text(text: bytes | str, path: Path, wanted: type[T], skip: str = "") -> T:
    """Reads YAML as the wanted type. `path` is named in errors, and relative paths start from it."""
    try:
        root = yaml.compose(text, yaml.CSafeLoader) or _empty(MappingNode)
        result: T = _Reader(path, skip).read(root, wanted, "")
    except ConfigError as error:
        if isinstance(error.__context__, NotSet):
            error.args = (f"{error}{_also_missing(root, path, wanted, skip, error.__context__.name)}",)
        raise
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = syntax_hint(problem, text.encode() if isinstance(text, str) else text)
        raise ConfigError(Where(str(path), mark.line + 1 if mark else 1), problem + hint) from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            path, f"is not UTF-8 text: {error.reason} at byte {error.position}. Save it as UTF-8"
        ) from None
    except RecursionError:
        raise ConfigError(path, "is nested too deeply, or an alias contains itself") from None
    return result


def _also_missing(root: Node, path: Path, wanted: Any, skip: str, first: str) -> str:
    """Names the file's other missing variables, so that nobody has to find them one run at a time."""
    outer = active_stand_ins.get()
    with StandIns(anywhere=True) as stand_ins, suppress(ConfigError, RecursionError):
        _Reader(path, skip).read(root, wanted, "")
    needed = [value.name for value in stand_ins.missing if not (outer and outer.may_stand_in(value.key))]
    others = [name for name in dict.fromkeys(needed) if name != first]
    return f". Also missing: {', '.join(others)}" if others else ""


def nearest(word: str, known: Any) -> str:
    """Returns the end of a sentence that suggests the closest of the known words."""
    close = closest(word, known, cutoff=0.5)
    return f"; did you mean {close!r}?" if close else f"; expected one of: {', '.join(known)}"


class _Reader:
    """Converts the YAML nodes of one file. In its methods, `key` is the dotted path to name in errors."""

    def __init__(self, path: Path, skip: str) -> None:
        self._path = path
        self._skip = skip
        self._folder = path.absolute().parent
        self._nodes = 0

    def read(self, node: Node, wanted: Any, key: str) -> Any:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise self._error(node, "", f"the file holds more than {MAX_NODES} values")
        try:
            return self._convert(node, wanted, key)
        except KeyProblem as problem:
            named = self._entries(node, key).get(problem.key)
            raise self._error(named[0] if named else node, _join(key, problem.key), str(problem)) from None
        except ValueError as problem:
            raise self._error(node, key, str(problem)) from None

    def _convert(self, node: Node, wanted: Any, key: str) -> Any:
        origin, arguments = get_origin(wanted), get_args(wanted)
        if not node.tag.startswith("tag:yaml.org"):
            raise ValueError(f"the YAML tag {node.tag} is not supported; put the value in quotes")
        if problem := pasted_problem(node):
            raise ValueError(problem)
        if wanted is Node:
            return node
        if wanted is JsonTemplate:
            return JsonTemplate(self._json(node, key))
        if origin is Located:
            return Located(self.read(node, arguments[0], key), self._where(node))
        if origin in (Union, types.UnionType):
            return self._convert(node, self._choose(node, arguments, key), key)
        kind = _node_kind(wanted)
        if _is_blank(node):
            if kind is ScalarNode:
                raise ValueError("has no value; give one, or leave the key out")
            node = _empty(kind, node)
        if kind is SequenceNode and isinstance(node, ScalarNode):
            if ", " in node.value and not node.style:
                raise ValueError("write several values as [a, b], or put one that has a comma in quotes")
            if _reads_as_switch(node, arguments[0]):
                raise ValueError(switch_problem(node.value, key))
            return origin([self.read(node, arguments[0], key)])
        if not isinstance(node, kind):
            hint = "; put a value that starts with { or [ in quotes" if kind is ScalarNode else ""
            raise ValueError(f"expected {_NODE_NAMES[kind]}, found {_NODE_NAMES[type(node)]}{hint}")
        if kind is ScalarNode:
            return self._scalar(node.value, wanted, key)
        if kind is SequenceNode:
            return origin(self.read(item, arguments[0], key) for item in node.value)
        if origin is dict:
            return {
                self._key(name, arguments[0], key): self.read(value, arguments[1], _join(key, text))
                for text, (name, value) in self._entries(node, key).items()
            }
        return self._section(node, wanted, key)

    def _key(self, node: Node, wanted: Any, key: str) -> Any:
        """Reads a mapping's key. A key is always text, even `null`."""
        if wanted is str:
            return node.value
        tag = "tag:yaml.org,2002:str" if _is_blank(node) else node.tag
        return self.read(ScalarNode(tag, node.value, node.start_mark, node.end_mark), wanted, key)

    def _choose(self, node: Node, members: tuple[Any, ...], key: str) -> Any:
        """Returns the member of a union that the node is read as."""
        members = tuple(member for member in members if member is not type(None))
        fitting = [member for member in members if isinstance(node, _node_kind(member))] or members
        if bool in fitting and isinstance(node, ScalarNode):  # As for `confirm`, which may be a word too.
            for member in fitting:
                if get_origin(member) is Literal and closest(node.value, get_args(member), cutoff=0.7):
                    return member
        tagged = {member.__struct_config__.tag: member for member in fitting if _tag_field(member)}
        if not tagged:
            return fitting[0]
        tag_field = _tag_field(fitting[0]) or ""
        entry = self._entries(node, key).get(tag_field) if isinstance(node, MappingNode) else None
        if entry is None:
            raise ValueError(f"needs `{tag_field}`, one of: {', '.join(tagged)}")
        return tagged[self.read(entry[1], Literal[tuple(tagged)], _join(key, tag_field))]

    def _scalar(self, text: str, wanted: Any, key: str) -> Any:
        try:
            template = Template.parse(text, self._folder)
        except NotSet as missing:
            return self._scalar_with_stand_ins(text, wanted, key, missing)
        _check_user_secrets(template, key)
        if "claims" in template.names and key.startswith("backends."):
            # An instance or a credential outlives the token that it was made for.
            raise ValueError(
                "{claims.NAME} works only in policies; pass the claim in an argument, with `set`"
            )
        return self._typed(template, wanted)

    def _scalar_with_stand_ins(self, text: str, wanted: Any, key: str, missing: NotSet) -> Any:
        """Tries made-up values until the wanted type accepts one. Raises `missing` if that is not allowed."""
        stand_ins = active_stand_ins.get()
        if not (stand_ins and stand_ins.may_stand_in(key)):
            raise missing

        def stand_in(attempt: int, name: str, text_before: str) -> str:
            stand_ins.missing.append(MissingValue(name, key))
            return candidates(name, key, text_before)[attempt]

        for attempt in range(CANDIDATES):
            template = Template.parse(text, self._folder, functools.partial(stand_in, attempt))
            with suppress(ValueError):
                return self._typed(template, wanted)
        raise missing

    def _typed(self, template: Template, wanted: Any) -> Any:
        if wanted is Template:
            return template
        if template.names:
            raise ValueError(
                f"{{{min(template.names)}}} cannot be used here, as this value cannot depend on "
                "the caller; write the value out"
            )
        text = template.render()
        if wanted in (ExactName, ExactValue):
            template.refuse_placeholder()
        if wanted in (str, ExactName, ExactValue):
            return text
        if wanted is Path:
            return self._folder / os.path.expanduser(text)
        if wanted is bool:
            if text.lower() not in _BOOLEANS:
                raise ValueError(f"{text!r} is neither true nor false")
            return _BOOLEANS[text.lower()]
        if wanted in (int, float):
            if not _NUMBER.fullmatch(text) or (wanted is int and not text.lstrip("-").isdigit()):
                raise ValueError(f"{text!r} is not a {'whole ' if wanted is int else ''}number")
            return wanted(text)
        if get_origin(wanted) is Literal:
            if text not in get_args(wanted):
                raise ValueError(f"{text!r} is not valid{nearest(text, get_args(wanted))}")
            return text
        return wanted.parse(text)

    def _section(self, node: Node, wanted: Any, key: str) -> Any:
        fields = keys_of(wanted)
        entries = self._entries(node, key)
        values: dict[str, Any] = {name: self._where(node) for name in _fields_of_type(wanted, Where)}
        values |= {name: WrittenKeys(entries) for name in _fields_of_type(wanted, WrittenKeys)}
        for text, (name, value) in entries.items():
            if text in fields:
                if key or text != self._skip:
                    values[fields[text].name] = self.read(value, fields[text].type, _join(key, text))
            # Top-level keys that start with x- are a place for anchors.
            elif text != _tag_field(wanted) and (key or not text.startswith("x-")):
                hint = REMOVED_KEYS.get(text) or nearest(text, fields)
                raise self._error(name, key, f"unknown key {text!r}{hint}")
        for text, info in fields.items():
            if info.required and info.name not in values:
                raise ValueError(f"`{text}` is missing")
        return wanted(**values)

    def _json(self, node: Node, key: str) -> Any:
        if isinstance(node, MappingNode):
            entries = self._convert(node, dict[str, JsonTemplate], key)
            for name in entries:
                if claim := re.search(r"\{(tenant|user|data|claims\.[^{}]+)\}", name):
                    raise ValueError(f"{claim[0]} is filled in only in values, not in the key {name!r}")
            return {name: item.value for name, item in entries.items()}
        if isinstance(node, SequenceNode):
            return [self.read(item, JsonTemplate, key).value for item in node.value]
        assert isinstance(node, ScalarNode)
        if _is_blank(node):
            if not node.value:
                raise ValueError("has no value; put a value that starts with { in quotes")
            return None
        if not node.style and (node.value.lower() in ("true", "false") or _NUMBER.fullmatch(node.value)):
            return decode(node.value.lower().encode())
        return self._scalar(node.value, Template, key)

    def _entries(
        self, node: Node, key: str, bad_keys: list[BadKey] | None = None
    ) -> dict[str, tuple[Node, Node]]:
        """Returns the unread nodes of each key and its value in a mapping, with `<<` merged in.

        A key that is malformed or repeated raises ConfigError, unless `bad_keys` is given to collect it.
        """
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for name, value in node.value:
            self._nodes += 1
            try:
                self._check_key(name, own, key)
                if name.tag == "tag:yaml.org,2002:merge":
                    merged = self._merged_entries(name, value, key, bad_keys) | merged
                else:
                    own[name.value] = (name, value)
            except ConfigError as error:
                if bad_keys is None or self._nodes > MAX_NODES:
                    raise
                bad_keys.append(BadKey(name, value, error))
        return merged | own

    def _check_key(self, name: Node, earlier: dict[str, tuple[Node, Node]], key: str) -> None:
        if not isinstance(name, ScalarNode):
            raise self._error(name, key, "a key must be a single value; put it in quotes")
        if problem := pasted_problem(name):
            raise self._error(name, key, problem)
        if name.value in earlier:
            first = self._where(earlier[name.value][0]).line
            raise self._error(
                name,
                key,
                f"the key {name.value!r} is repeated; it is on line {first} too. Keep one of the two",
            )

    def _merged_entries(
        self, name: Node, value: Node, key: str, bad_keys: list[BadKey] | None
    ) -> dict[str, tuple[Node, Node]]:
        """Returns the entries that one `<<` brings in. The first source that has a key wins."""
        merged: dict[str, tuple[Node, Node]] = {}
        sources = value.value if isinstance(value, SequenceNode) else [value]
        for source in sources:
            if not isinstance(source, MappingNode) or self._nodes > MAX_NODES:
                raise self._error(name, key, "<< takes an alias of keys and values, as in `<<: *name`")
            merged = self._entries(source, key, bad_keys) | merged
        return merged

    def _where(self, node: Node) -> Where:
        return Where(str(self._path), node.start_mark.line + 1 if node.start_mark else 1)

    def _error(self, node: Node, key: str, message: str) -> ConfigError:
        return ConfigError(self._where(node), f"{key}: {message}" if key else message)


@functools.cache
def keys_of(section: Any) -> dict[str, msgspec.structs.FieldInfo]:
    """Returns the keys that a user may type in a section."""
    fields = msgspec.structs.fields(section)
    return {info.encode_name: info for info in fields if info.type not in (Where, WrittenKeys)}


@functools.cache
def _fields_of_type(section: Any, wanted: type) -> list[str]:
    return [info.name for info in msgspec.structs.fields(section) if info.type is wanted]


def _check_user_secrets(template: Template, key: str) -> None:
    """Other processes can read a child's arguments, and a URL is written to logs."""
    if template.user_secrets and not re.fullmatch(r"backends\..+\.(env|headers)\..+", key):
        raise ValueError("${user_secret:NAME} works only in a backend's `env` and `headers`")


def _reads_as_switch(node: ScalarNode, item_type: Any) -> bool:
    """Whether a word in place of a list, as in `audit: true`, was probably meant as on or off."""
    if node.style or item_type in (JsonTemplate, ExactValue):
        return False
    if get_origin(item_type) is Literal and node.value in get_args(item_type):
        return False
    word = node.value.lower()
    return word in _BOOLEANS or (item_type is ExactName and word in ("all", "none"))


@functools.cache
def _tag_field(wanted: Any) -> str | None:
    return wanted.__struct_config__.tag_field if _is_section(wanted) else None


def _is_section(wanted: Any) -> bool:
    return isinstance(wanted, type) and issubclass(wanted, Section)


@functools.cache
def _node_kind(wanted: Any) -> type[Node]:
    origin = get_origin(wanted)
    if origin is Located:
        return _node_kind(get_args(wanted)[0])
    if origin in (tuple, frozenset):
        return SequenceNode
    return MappingNode if origin is dict or _is_section(wanted) else ScalarNode


def _is_blank(node: Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _empty(kind: type[Node], place: Node | None = None) -> Node:
    return kind("tag:yaml.org,2002:empty", [], place.start_mark if place else None, None)


def _join(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key
