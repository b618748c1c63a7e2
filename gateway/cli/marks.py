"""`mcp-gateway marks`."""

import time
from pathlib import Path

import click

from gateway.cli.printing import as_duration, print_json, print_line
from gateway.cli.running import ask, gateway_options, print_warnings
from gateway.config.units import Address
from gateway.ops.api.operations import CLEAR_MARKS, MARKS
from gateway.ops.marks import MarksRequest
from gateway.policy.flows import Doubt, Mark

_DOUBTS: dict[Doubt, str] = {
    "unreadable": "marks cannot be read",
    "lost": "marks were lost",
    "crowded": "too many users of the tenant have marks",
}


@click.command()
@gateway_options
@click.option("--user", metavar="ID|NAME", required=True, help="The user, by id or by name.")
@click.option("--tenant", metavar="NAME", help="The user's tenant, if several tenants have that user.")
@click.option(
    "--clear", is_flag=True, help="Clear the marks. The user should start a new conversation first."
)
def command(
    config: Path, admin: Address | None, as_json: bool, user: str, tenant: str | None, clear: bool
) -> None:
    """Show or clear what a user's model is known to have read.

    Flow rules mark a user whose model has read untrusted text or private data, and then ask before calls
    that could do harm.
    """
    report = ask(config, admin, CLEAR_MARKS if clear else MARKS, MarksRequest(tenant=tenant, user=user))
    if as_json:
        print_json(report)
        return
    who = f"user {report.user} of the tenant {report.tenant}"
    marks = {"untrusted": report.untrusted, "private": report.private}
    if clear:
        print_line(f"Cleared the marks of the {who}.")
    if any(marks.values()):
        print_line(f"The {who} is marked:")
    elif not clear:
        print_line(f"The {who} has no marks.")
    for label, mark in marks.items():
        if mark:
            print_line(f"  {label}: {_cause(mark)}")
    if report.ends:
        print_line(f"With no more calls, that ends in {as_duration(report.ends - time.time())}.")
    print_warnings(report)


def _cause(mark: Mark) -> str:
    return f"assumed, since {_DOUBTS[mark.doubt]}" if mark.doubt else f"by {mark.source} at {mark.when}"
