"""`mcp-gateway diff`."""

import os
import time
from pathlib import Path

import click

from gateway.cli.printing import counted, print_json, print_line, print_table
from gateway.cli.running import ask_or_read, gateway_options, print_warnings
from gateway.config.units import Address, Duration
from gateway.ops.api.operations import USAGE
from gateway.ops.diff.access import AccessChange
from gateway.ops.diff.report import PolicyDiff, diff_policies
from gateway.ops.diff.sides import Sides
from gateway.ops.loading import load_settings_without_secrets
from gateway.ops.reports import UsageReport, UsageRequest

MAX_NAMED = 10

_SIGNS = {"gain": "+", "loss": "-", "change": "~"}
_VERBS = {"gain": "gained by", "loss": "lost by", "change": "for"}


@click.command()
@gateway_options
@click.option(
    "--since", type=Duration.parse, metavar="TIME", default="7d", show_default=True, help="Of calls."
)
@click.option("--exit-code", is_flag=True, help="Exit with 1 if anything would change.")
@click.argument("folder", type=click.Path(path_type=Path))
def command(
    config: Path, admin: Address | None, as_json: bool, since: float, exit_code: bool, folder: Path
) -> None:
    """Show what a change of policies would do.

    It compares the config's policies with those in FOLDER: who would gain and lose what, and which recent
    calls would be decided otherwise.
    """
    settings, stand_ins = load_settings_without_secrets(config)
    sides, usage = Sides.load(settings, stand_ins, folder), UsageReport()
    if admin or os.access(settings.data_dir, os.X_OK):
        usage = ask_or_read(config, admin, USAGE, UsageRequest(since=time.time() - since))
    with stand_ins:
        diff = diff_policies(sides, usage)
    if as_json:
        print_json(diff)
    else:
        _print_diff(diff)
        print_warnings(diff)
    raise SystemExit(1 if exit_code and (diff.access or diff.calls) else 0)


def _print_diff(diff: PolicyDiff) -> None:
    for change in diff.access:
        _print_change(change)
    if not diff.access:
        click.echo("Nobody's access would change.")
    unknown = sum(call.count for call in diff.calls if call.after == "unknown")
    changed = sum(call.count for call in diff.calls) - unknown
    undecided = f" For {unknown} more, that cannot be known." if unknown else ""
    click.echo(
        f"\nOf {counted(diff.calls_compared, 'recent call')}, {changed} would be decided otherwise."
        f"{undecided} People are judged by their latest token."
    )
    if diff.calls:
        rows = [
            (call.count, call.tenant, call.name or call.user, call.tool, call.before, call.after, call.why)
            for call in diff.calls
        ]
        print_table(("CALLS", "TENANT", "USER", "TOOL", "BEFORE", "AFTER", "WHY"), rows)


def _print_change(change: AccessChange) -> None:
    how = [f"{change.before} becomes {change.after}"] if change.before != change.after else []
    if change.keys:
        how.append(f"other {', '.join(change.keys)}")
    noun = change.kind.removesuffix("s")
    print_line(f"{_SIGNS[change.change]} {change.tool} ({noun} of {change.backend}): {'; '.join(how)}")
    for caller in change.callers:
        print_line(f"    {_VERBS[change.change]} {caller}")
    if change.people:
        named = [f"{person.tenant}/{person.name or person.user}" for person in change.people[:MAX_NAMED]]
        more = f", and {len(change.people) - MAX_NAMED} more" if len(change.people) > MAX_NAMED else ""
        print_line(f"    {_VERBS[change.change]} {', '.join(named)}{more}")
