"""`mcp-gateway revoke`."""

import shlex
from datetime import UTC, datetime
from pathlib import Path

import click

from gateway.auth.revocations import Revocation, RevocationFile
from gateway.cli.options import config_option
from gateway.config.settings import load_settings


@click.command()
@config_option
@click.option("--tenant", metavar="NAME", help="Alone, the whole tenant.")
@click.option("--user", metavar="NAME", help="One user of that tenant.")
@click.option("--client", metavar="ID", help="An OAuth client; with --tenant or --user, only for them.")
@click.option("--token-id", metavar="ID", help="One token, by its `jti`.")
@click.option("--undo", is_flag=True, help="Lift the revocation that was made with the same options.")
@click.option("--list", "listing", is_flag=True, help="Show the revocations in force.")
def command(config: Path, undo: bool, listing: bool, **target: str | None) -> None:
    """Shut out a tenant, user, client or token at once, open streams included."""
    kept = RevocationFile(load_settings(config).data_dir)
    given = {name: value for name, value in target.items() if value is not None}
    if listing:
        if undo or given:
            raise click.UsageError("--list takes no other option.")
        for entry in kept.entries():
            click.echo(f"{entry.since}  {_as_options(entry)}")
        return
    try:
        entry = Revocation(**given, since=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    except ValueError as problem:
        raise click.UsageError(str(problem)) from None
    if not undo:
        kept.add(entry)
    elif not kept.remove(entry):
        raise click.ClickException(f"there is no revocation with exactly {_as_options(entry)}; see --list")
    click.echo(f"{'Lifted' if undo else 'Revoked'}: {_as_options(entry)}")


def _as_options(entry: Revocation) -> str:
    return " ".join(
        f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in entry.target.items()
    )
