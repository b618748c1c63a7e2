"""`mcp-gateway access`."""

from pathlib import Path

import click

from gateway.cli.explain_text import caller_line
from gateway.cli.printing import as_age, print_json, print_line, print_table
from gateway.cli.running import ask_or_read, gateway_options, print_warnings
from gateway.config.units import Address
from gateway.ops.api.operations import ACCESS
from gateway.ops.reports import AccessRequest, AccessRow
from gateway.ops.users import last_known_caller


@click.command()
@gateway_options
@click.option("--user", metavar="ID|NAME", help="Show what this person may use, by their latest token.")
@click.option("--group", metavar="NAME", help="Show what a member of this group may use.")
@click.option("--tool", metavar="NAME", help="Show who may use this tool.")
@click.option("--tenant", metavar="NAME", help="Show only this tenant's rows.")
@click.option("--backend", metavar="NAME", help="Show only this backend's rows.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(config: Path, admin: Address | None, as_json: bool, as_csv: bool, **chosen: str | None) -> None:
    """Show who may use what. With no option, it lists every grant of every tool."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    access = ask_or_read(config, admin, ACCESS, AccessRequest(**chosen))
    if as_json:
        print_json(access)
        return
    if as_csv:
        from gateway.ops.access import access_csv  # It is slow to import.

        click.echo(access_csv(access.rows), nl=False)
    else:
        if person := access.person:
            print_line(
                f"{caller_line(last_known_caller(person))}, as of their call {as_age(person.last_call)}"
            )
        header = ("BACKEND", "KIND", "NAME", "WHO", "VERDICT", "RESTRICTIONS", "RULE")
        print_table(header, map(_cells, access.rows))
    print_warnings(access)


def _cells(row: AccessRow) -> tuple[str, ...]:
    who = f"{row.tenant}/{row.who}" if row.user else row.who
    verdict = row.verdict if row.state == "served" else f"{row.verdict}, but {row.state.replace('_', ' ')}"
    return (
        row.backend,
        row.kind.removesuffix("s"),
        row.tool,
        who,
        verdict,
        ", ".join(row.restrictions),
        row.rule,
    )
