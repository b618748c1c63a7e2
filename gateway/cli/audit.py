"""`mcp-gateway audit`."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from gateway.cli.printing import print_json, print_line, print_table
from gateway.cli.running import ask_or_read, connect, gateway_options, print_warnings
from gateway.config.units import Address, Duration
from gateway.ops.api.operations import AUDIT, FOLLOW
from gateway.ops.reports import SETTLE_SECONDS, AuditPage, AuditRequest
from gateway.telemetry.record import OPERATOR_PREFIX, Record

DEFAULT_LIMIT = 100
DEFAULT_JSON_LIMIT = 1000
EVERYTHING = 10**9


@click.command()
@gateway_options
@click.option("--user", metavar="ID|NAME", help="Only this user's lines.")
@click.option("--tenant", metavar="NAME", help="Only this tenant's lines.")
@click.option(
    "--tool", metavar="NAME", help="Only this tool, by the name that clients see or by the backend's own."
)
@click.option("--backend", metavar="NAME", help="Only this backend's lines.")
@click.option("--method", metavar="NAME", help="Only this method, such as tools/call or admin/disable.")
@click.option("--outcome", metavar="WORD", help="Only this outcome, such as policy or timeout.")
@click.option("--text", metavar="TEXT", help="Only lines that hold this text, in the same letter case.")
@click.option("--denied", is_flag=True, help="Only refusals.")
@click.option(
    "--since",
    type=Duration.parse,
    metavar="TIME",
    help="Only lines this recent, such as 1d. The default is all that is kept.",
)
@click.option(
    "--limit",
    type=click.IntRange(0),
    metavar="N",
    help=f"The latest N lines; 0 is all. Default: {DEFAULT_LIMIT}, or {DEFAULT_JSON_LIMIT} with --json.",
)
@click.option("--follow", "-f", is_flag=True, help="Go on to print new lines as they come.")
def command(
    config: Path,
    admin: Address | None,
    as_json: bool,
    since: float | None,
    limit: int | None,
    follow: bool,
    **chosen: Any,
) -> None:
    """Search the recent audit lines of all replicas. With --json, each row is one audit line."""
    now = time.time()
    if limit is None:
        limit = DEFAULT_JSON_LIMIT if as_json else DEFAULT_LIMIT
    until = now - SETTLE_SECONDS if follow else None
    request = AuditRequest(
        **chosen, since=now - since if since else 0, before=until, limit=limit or EVERYTHING
    )
    search = functools.partial(ask_or_read, config, admin, AUDIT)
    page = _with_older_lines(search, request, search(request))
    if request.user not in (None, page.user):
        print_line(f"{request.user} is the user {page.user}.", err=True)
    if page.older and not follow:
        print_line(f"These are the latest {len(page.lines)} lines that match. --limit shows more.", err=True)
    _print(page, as_json, has_header=True)
    client = connect(config, admin) if follow else None
    while client and until:
        request = msgspec.structs.replace(request, since=until, before=None, limit=EVERYTHING)
        page = client.ask(FOLLOW, request)
        until = page.until
        _print(_with_older_lines(search, request, page), as_json, has_header=False)


def _with_older_lines(
    search: Callable[[AuditRequest], AuditPage], request: AuditRequest, first: AuditPage
) -> AuditPage:
    """Asks for further pages, until the request's limit is reached."""
    lines, page = list(first.lines), first
    while page.older and len(lines) < request.limit:
        page = search(msgspec.structs.replace(request, before=page.older, limit=request.limit - len(lines)))
        lines += page.lines
    return msgspec.structs.replace(first, lines=lines, older=page.older)


def _print(page: AuditPage, as_json: bool, has_header: bool) -> None:
    print_warnings(page)
    lines = page.lines[::-1]
    if as_json:
        for line in lines:
            print_json(line)
    elif has_header:
        print_table(
            ("TIME (UTC)", "TENANT", "USER", "REQUEST", "DECISION", "OUTCOME", "WHY"), map(_cells, lines)
        )
    else:
        for line in lines:
            print_line("  ".join(cell or "-" for cell in _cells(line)))


def _cells(line: Record) -> tuple[str, ...]:
    why = line.detail
    if line.decision == "deny" and line.rule not in ("", line.outcome) and line.rule not in why:
        why = f"{why.removesuffix('.')} ({line.rule})"
    if isinstance(line.groups, list):
        why = f"{why.removesuffix('.')}. Their groups: [{', '.join(line.groups)}]".removeprefix(". ")
    is_operator = line.user.startswith(OPERATOR_PREFIX) and not line.token_id
    user = line.user if is_operator else line.name or line.user
    request = line.tool if line.method == "tools/call" else f"{line.method} {line.tool}".strip()
    return f"{line.time:%Y-%m-%d %H:%M:%S}", line.tenant, user, request, line.decision, line.outcome, why
