"""Adds a backend to an existing config, with its starter policy.

The entry is put into the file's text, so that comments and layout stay. The backend is first tried in a copy
of the config, and nothing is changed unless it answers.
"""

import os
import re
import shutil
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import msgspec
import yaml

from gateway.config.reader import ConfigError
from gateway.ops.errors import OperationError
from gateway.ops.init.asking import AskBackends, ask_new_backends
from gateway.ops.init.config_file import NewConfig, convert_servers
from gateway.ops.init.policy_files import WrittenPolicy, write_policies
from gateway.ops.init.sources import read_source
from gateway.ops.init.starter import one_line
from gateway.ops.inventory import Inventory, InventoryFailure
from gateway.ops.loading import load_without_secrets
from gateway.protocol.messages import Json


class AddedBackend(msgspec.Struct, frozen=True, kw_only=True):
    """What has been written, and what an operator should know about it."""

    backend: str
    config: str
    policy: str
    tools: int
    allowed_tools: int
    recipe: str | None
    notes: list[str]
    variables: dict[str, str]
    """The environment variables that it needs, with where each is used."""


def add_backend(
    config: Path, name: str, words: tuple[str, ...], ask: AskBackends, *, use_recipes: bool = True
) -> AddedBackend:
    """`words` are a URL or a command. Raises OperationError, ConfigError or OSError."""
    if not config.exists():
        raise OperationError(f"{config} does not exist. `mcp-gateway init` writes a first one.")
    settings, policies, _ = load_without_secrets(config)
    original = config.read_bytes()
    source = read_source(words, name)
    if list(source.servers) != [name] or not source.typed_by_operator:
        raise OperationError("Give a URL, or a command after --.")
    if stray := next((path for path, backend in policies.strays.items() if backend == name), None):
        raise OperationError(
            f"{stray} is already a policy for {name!r}. Move it away, or choose another name."
        )
    new = convert_servers(config, source, use_recipes=use_recipes)
    with_entry(
        original.decode(), name, new.backends[name]
    )  # A name that is taken must fail before any start.
    for applied in new.recipes.values():
        applied.make_folders()
    # Relative paths in a config start from its folder, so the copy is beside it.
    with tempfile.NamedTemporaryFile(dir=settings.file.parent, prefix=".draft-", suffix=".yaml") as file:
        draft = Path(file.name)
        inventory = _try_backend(draft, original.decode(), new, name, ask)
        settings, policies, _ = load_without_secrets(draft)
        if config.read_bytes() != original:
            raise OperationError(f"{config} has been changed meanwhile. Run this again.")
        results = list(write_policies(settings, policies, {name: inventory}, new.recipes))
        written = next(result for result in results if isinstance(result, WrittenPolicy))
        try:
            _replace(config, draft.read_bytes())
        except OSError:
            os.unlink(written.path)
            raise
    applied_recipe = new.recipes.get(name)
    return AddedBackend(
        backend=name,
        config=str(config),
        policy=os.path.relpath(written.path),
        tools=written.tools,
        allowed_tools=written.allowed_tools,
        recipe=applied_recipe.recipe.name if applied_recipe else None,
        notes=[*new.notes, *(applied_recipe.notes if applied_recipe else ())],
        variables=new.variables,
    )


def _try_backend(draft: Path, text: str, new: NewConfig, name: str, ask: AskBackends) -> Inventory:
    """Leaves in `draft` the config under which it has answered. A URL is tried with both transports."""
    failures: list[InventoryFailure] = []
    for _ in range(2 if "url" in new.backends[name] else 1):
        if failures:
            new.switch_transport(name)
        draft.write_bytes(with_entry(text, name, new.backends[name]).encode())
        try:
            answer = ask_new_backends(draft, ask, only=[name])[name]
        except ConfigError as error:
            raise OperationError(f"Nothing was changed: {str(error).partition(': ')[2]}") from None
        if isinstance(answer, Inventory):
            return answer
        failures.append(answer)
    raise OperationError(
        f"Nothing was changed, since {name} cannot be asked: {failures[0].cause.removesuffix('.')}.",
        f"If it needs more settings, put this under `backends` in {new.path}, add them, and run `init`:",
        f"  {one_line({name: _as_first_tried(new, name, len(failures))})[1:-1]}",
    )


def _as_first_tried(new: NewConfig, name: str, attempts: int) -> Any:
    if attempts > 1:
        new.switch_transport(name)
    return new.backends[name]


def _replace(config: Path, content: bytes) -> None:
    """A running gateway never sees half of the file. It keeps its mode and its owner, and any link to it."""
    target = config.resolve()
    status = target.stat()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".draft-") as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        shutil.copymode(target, draft)
        try:
            os.chown(draft, status.st_uid, status.st_gid)
            os.replace(draft, target)
        except OSError:  # It is another user's file, or is mounted by itself.
            target.write_bytes(content)


def with_entry(text: str, name: str, entry: Json) -> str:
    """Returns a config's text with one more backend, after the others. Raises OperationError."""
    if text.startswith("\ufeff"):
        return "\ufeff" + with_entry(text[1:], name, entry)
    if "\r\n" in text:
        return with_entry(text.replace("\r\n", "\n"), name, entry).replace("\n", "\r\n")
    # This loader takes every value as text, as the gateway does until it knows the key.
    before = yaml.load(text, yaml.BaseLoader)
    backends = before.get("backends") if isinstance(before.get("backends"), dict) else {}
    if name in backends:
        raise OperationError(f"The config already has a backend {name!r}. Choose another name.")
    changed = _inserted(text if text.endswith("\n") else text + "\n", name, entry)
    expected = before | {"backends": backends | yaml.load(one_line({name: entry}), yaml.BaseLoader)}
    try:
        if yaml.load(changed, yaml.BaseLoader) == expected:
            return changed
    except yaml.YAMLError:
        pass
    raise OperationError(
        "The config is laid out in a way that `add` cannot edit. Put this under `backends`, and run `init`:",
        f"  {one_line({name: entry})[1:-1]}",
    )


def _inserted(text: str, name: str, entry: Json) -> str:
    root: Any = yaml.compose(text, yaml.BaseLoader)
    block = yaml.safe_dump({name: entry}, sort_keys=False, allow_unicode=True, width=2**16)
    key, value = next(((key, value) for key, value in root.value if key.value == "backends"), (None, None))
    margin = " " * root.start_mark.column
    if key is None or value is None:
        return text + textwrap.indent(f"\nbackends:\n{textwrap.indent(block, '  ')}", margin)
    start, end = value.start_mark.index, value.end_mark.index
    if not isinstance(value, yaml.MappingNode) or not value.value:  # Nothing, `null` or `{}`.
        rest_of_line, _, rest = text[end:].partition("\n")
        return f"{text[:start].rstrip(' ')}{rest_of_line}\n{textwrap.indent(block, margin + '  ')}{rest}"
    if value.flow_style:
        last = value.value[-1][1].end_mark.index
        return f"{text[:last]}, {one_line({name: entry})[1:-1]}{text[last:]}"
    # The mapping ends where the next key begins. Comments at the margin before that are the next key's.
    lines = text[: text.rfind("\n", 0, end) + 1].splitlines(keepends=True)
    while re.fullmatch(rf"\s*|{margin}#.*\n", lines[-1]):
        lines.pop()
    head = "".join(lines)
    return head + textwrap.indent(block, " " * value.value[0][0].start_mark.column) + text[len(head) :]
