"""`mcp-gateway pin`."""

import asyncio
from pathlib import Path

import click

from gateway.cli.auditing import audit_command
from gateway.cli.live import DEFAULT_USER, ask_backends, user_option
from gateway.cli.options import config_option
from gateway.cli.printing import print_line
from gateway.config.issuers import Name
from gateway.config.settings import load_settings
from gateway.ops.errors import OperationError
from gateway.ops.pin import (
    PinChange,
    lock_path,
    plan_pins,
    read_current_pins,
    settings_to_ask,
    stop_pinning,
    write_pins,
)
from gateway.ops.text import printable

_COLOURS = {"+": "green", "-": "red"}


@click.command()
@config_option
@click.option("--yes", "-y", is_flag=True, help="Record without asking.")
@click.option("--remove", is_flag=True, help="Stop pinning. Deleting tools.lock does not do that.")
@click.option(
    "--backend", "backends", metavar="NAME", multiple=True, help="Pin only this backend. May be repeated."
)
@click.option("--keep", is_flag=True, help="Add to the present pins, in place of replacing them.")
@click.option(
    "--next",
    "next_config",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Ask the backends of this config, which is not in force yet. Implies --keep.",
)
@click.option(
    "--tenant",
    "tenants",
    type=Name.parse,
    metavar="NAME",
    multiple=True,
    help="The tenant to ask the backends as. Repeat it for tenants that are offered different tools.",
)
@user_option
def command(
    config: Path,
    yes: bool,
    remove: bool,
    backends: tuple[str, ...],
    keep: bool,
    next_config: Path | None,
    tenants: tuple[str, ...],
    user: str,
) -> None:
    """Review the backends' tools, and record them in tools.lock.

    Prompts, skills and instructions are recorded too. From then on, whatever is new or has changed is
    kept from clients until you run this again.
    """
    if remove:
        if tenants or user != DEFAULT_USER:
            raise click.UsageError("--remove ends pinning for everyone, so it takes no --tenant or --user.")
        if backends or keep or next_config:
            raise click.UsageError("--remove ends all pinning, so it takes no --backend, --keep or --next.")
        settings = load_settings(config, backends=False)
        stop_pinning(settings)
        audit_command(settings, "pin", "switched pinning off")
        click.echo(
            f"Pinning is off: {lock_path(settings)} now says so. Deploy that file as you do the policies."
        )
        return
    settings = load_settings(config)
    current = read_current_pins(settings)
    if next_config and not current.backends:
        raise OperationError(
            "Nothing is pinned yet, so the running version would be withheld. Run `pin` first."
        )
    asked = settings_to_ask(next_config or config, backends)
    by_tenant = [asyncio.run(ask_backends(asked, tenant, user)) for tenant in tenants or [None]]
    plan = plan_pins(settings, current, by_tenant, keep=keep or next_config is not None)
    for name in plan.unpinned:
        print_line(f"{name} has no pins, so its tools are withheld until it is pinned too.", err=True)
    for backend in plan.unreachable:
        effect = "keeps its pins" if backend.has_pins else "has no pins, so its tools will be withheld"
        print_line(f"{backend.name} cannot be asked, and {effect}: {backend.cause}", err=True)
    for change in plan.changes:
        _print_change(change)
    if plan.needs_writing:
        path = lock_path(settings)
        if not yes:
            click.confirm(f"Record this in {path}?", abort=True)
        write_pins(settings, plan)
        tools = sum(len(pins.tools) for pins in plan.lock.backends.values())
        prompts = sum(len(pins.definitions("prompts")) for pins in plan.lock.backends.values())
        counts = f"{tools} tools and {prompts} prompts" if prompts else f"{tools} tools"
        click.echo(f"Pinned {counts} in {path}.")
        changes = ", ".join(
            f"{each.backend}: {each.kind} {each.subject} {each.name}" for each in plan.changes
        )
        audit_command(settings, "pin", f"pinned {counts}; {changes or 'none has changed'}")
    else:
        click.echo("Nothing has changed.")
    raise SystemExit(1 if plan.unreachable else 0)


def _print_change(change: PinChange) -> None:
    print_line(f"{change.backend}: {change.kind} {change.subject} {change.name}".rstrip())
    for line in change.lines:
        click.secho(printable(f"{line.sign}   {line.text}"), fg=_COLOURS.get(line.sign))
