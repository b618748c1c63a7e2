"""`mcp-gateway approvals`."""

import time
from pathlib import Path

import click

from gateway.cli.printing import as_duration, print_json, print_line, print_table
from gateway.cli.running import ask, gateway_options
from gateway.config.units import Address
from gateway.ops.api.operations import APPROVALS, APPROVE, DENY
from gateway.ops.reports import ApprovalRow, ApprovalsRequest, DecisionRequest


@click.command()
@gateway_options
@click.option("--tenant", metavar="NAME", help="List only this tenant's calls.")
@click.option("--show", metavar="ID", help="Print one call with its arguments.")
@click.option(
    "--approve", metavar="ID", help="Approve this call in place of its approvers. This is for emergencies."
)
@click.option("--deny", metavar="ID", help="Deny this call.")
def command(
    config: Path,
    admin: Address | None,
    as_json: bool,
    tenant: str | None,
    show: str | None,
    approve: str | None,
    deny: str | None,
) -> None:
    """List the calls that wait for a person, or decide one."""
    if sum(option is not None for option in (tenant, show, approve, deny)) > 1:
        raise click.UsageError("Give only one of --tenant, --show, --approve and --deny.")
    if approve is not None:
        report = ask(config, admin, APPROVE, DecisionRequest(id=approve))
    elif deny is not None:
        report = ask(config, admin, DENY, DecisionRequest(id=deny))
    else:
        report = ask(config, admin, APPROVALS, ApprovalsRequest(tenant=tenant, id=show))
    if as_json:
        print_json(report)
    elif not report.approvals:
        print_line("No call is in the approval queue.")
    elif report.approvals[0].arguments is not None:
        _print_call(report.approvals[0])
    else:
        header = ("ID", "STATUS", "TENANT", "USER", "NAME", "BACKEND", "TOOL", "NEEDS", "EXPIRES")
        print_table(header, map(_cells, report.approvals))


def _cells(row: ApprovalRow) -> tuple[object, ...]:
    needs = " + ".join("|".join(groups) for groups in row.needs)
    expires = f"in {as_duration(row.expires - time.time())}"
    return row.id, row.status, row.tenant, row.user, row.name, row.backend, row.tool, needs, expires


def _print_call(row: ApprovalRow) -> None:
    name = f" ({row.name})" if row.name else ""
    print_line(f"{row.id} is {row.status}: {row.tool} on {row.backend}, by {row.user}{name} of {row.tenant}.")
    for line in (row.arguments or "").split("\n"):
        print_line(line)
