"""`mcp-gateway pin`."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path

import click

from gateway.base.files import write_private
from gateway.cli.live import ask_backends, cause, printable, user_option
from gateway.cli.options import config_option
from gateway.config.issuers import Name
from gateway.config.settings import load_settings
from gateway.policy.lock import LOCK_NAME, Lock, Pins, fingerprint, pinned_part, read_lock
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import Json

_COLOURS = {"+": "green", "-": "red"}


@click.command()
@config_option
@click.option("--yes", "-y", is_flag=True, help="Record without asking.")
@click.option(
    "--tenant",
    "tenants",
    type=Name.parse,
    metavar="NAME",
    multiple=True,
    help="The tenant to ask the backends as. Repeat it for tenants that are offered different tools.",
)
@user_option
def command(config: Path, yes: bool, tenants: tuple[str, ...], user: str) -> None:
    """Review the backends' tool definitions and instructions, and record them in tools.lock."""
    settings = load_settings(config)
    path = settings.policies / LOCK_NAME
    before = read_lock(path)
    old = before.backends if before else {}
    rounds = [ask_backends(settings, tenant, user) for tenant in tenants or [None]]
    new, unreachable = dict(old), []
    for name in settings.backends:
        answers = [surveys[name] for surveys in rounds]
        if errors := [answer for answer in answers if isinstance(answer, RpcError)]:
            unreachable.append(name)
            effect = "keeps its pins" if name in old else "has no pins, so its tools will be withheld"
            click.echo(f"{name} cannot be asked, and {effect}: {cause(errors[0])}", err=True)
            continue
        found = [answer for answer in answers if not isinstance(answer, RpcError)]
        tools = {fingerprint(tool): pinned_part(tool) for answer in found for tool in answer.tools}
        new[name] = Pins(
            instructions=sorted({answer.instructions for answer in found} - {""}),
            tools=[tools[key] for key in sorted(tools, key=lambda key: (tools[key]["name"], key))],
        )
    changes = [line for name, pins in new.items() for line in _changes(name, old.get(name, Pins()), pins)]
    for line in changes:
        click.secho(printable(line), fg=_COLOURS.get(line[:1]))
    if changes or (before is None and not unreachable):
        if not yes:
            click.confirm(f"Record this in {path}?", abort=True)
        try:
            write_private(path, Lock(version=1, backends=dict(sorted(new.items()))).encoded())
            path.chmod(0o644)
        except OSError as error:
            raise click.ClickException(f"{path} cannot be written: {error.strerror}") from None
        click.echo(f"Pinned {sum(len(pins.tools) for pins in new.values())} tools in {path}.")
    else:
        click.echo("Nothing has changed.")
    raise SystemExit(1 if unreachable else 0)


def _changes(backend: str, old: Pins, new: Pins) -> Iterator[str]:
    if old.instructions != new.instructions:
        yield f"{backend}: {'changed' if old.instructions else 'new'} instructions"
        yield from _difference(*("\n".join(pins.instructions).split("\n") for pins in (old, new)))
    was, now = _lines_by_name(old.tools), _lines_by_name(new.tools)
    for name in sorted(was.keys() | now.keys()):
        if name not in now:
            yield f"{backend}: removed tool {name}"
        elif was.get(name) != now[name]:
            yield f"{backend}: {'changed' if name in was else 'new'} tool {name}"
            yield from _difference(was.get(name, []), now[name])


def _lines_by_name(tools: list[Json]) -> dict[str, list[str]]:
    lines: dict[str, list[str]] = {}
    for tool in tools:
        lines.setdefault(str(tool.get("name")), []).extend(_flattened(tool, ""))
    return lines


def _flattened(value: object, path: str) -> Iterator[str]:
    """One line a value, each with its whole path, so that a changed line is clear by itself."""
    if isinstance(value, dict) and value:
        for key in sorted(value):
            step = key if key.replace("$", "").isidentifier() else json.dumps(key, ensure_ascii=False)
            yield from _flattened(value[key], f"{path}.{step}" if path else step)
    else:
        yield f"{path}: {json.dumps(value, ensure_ascii=False, sort_keys=True)}"


def _difference(old: list[str], new: list[str]) -> Iterator[str]:
    lines = list(difflib.unified_diff(old, new, n=0, lineterm=""))[2:]
    return (f"{line[0]}   {line[1:]}" for line in lines if not line.startswith("@@") and line[1:])
