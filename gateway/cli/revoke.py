"""`mcp-gateway revoke`."""

import asyncio
import shlex
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import click

from gateway.accounts.connections import drop_connections
from gateway.auth.revocations import POLL_SECONDS, Revocation, Revocations
from gateway.cli.options import config_option
from gateway.config.settings import Settings, load_settings
from gateway.store.interface import StoreDown
from gateway.store.opening import open_store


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
    settings, entry = load_settings(config, backends=False), None
    if listing and (undo or any(value is not None for value in target.values())):
        raise click.UsageError("--list takes no other option.")
    if not listing:
        try:
            now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
            entry = Revocation(**target, since=now, lifted=undo, changed=0)
        except ValueError as problem:
            raise click.UsageError(str(problem)) from None
    asyncio.run(_run(settings, entry))


async def _run(settings: Settings, entry: Revocation | None) -> None:
    store = await open_store(settings)
    try:
        revocations = Revocations(settings.data_dir, store)
        current, in_force = await _exchanged(revocations), revocations.table.in_force
        doubt = "" if current else f"Redis cannot be reached, and the copy in {settings.data_dir} may be old"
        if entry is None:
            for each in in_force:
                click.echo(f"{each.since}  {_as_options(each)}")
            if doubt:
                raise click.ClickException(doubt)
            return
        if entry.lifted and not any(each.target == entry.target for each in in_force):
            raise click.ClickException(
                f"there is no revocation with exactly {_as_options(entry)}; {doubt or 'see --list'}"
            )
        revocations.record(entry)
        if entry.tenant and not (entry.lifted or entry.client or entry.token_id):
            with suppress(StoreDown):  # A gateway that has the revocation drops them too.
                await drop_connections(settings, store, entry.tenant, entry.user)
        if settings.redis and await _exchanged(revocations):
            # Once the replicas have had time to copy it, Redis may lose it.
            await asyncio.sleep(2 * POLL_SECONDS)
        done = f"{'Lifted' if entry.lifted else 'Revoked'}: {_as_options(entry)}"
        if not await _exchanged(revocations):
            raise click.ClickException(
                f"Redis cannot be reached. {done}, but for certain only for the replicas that use "
                f"{settings.data_dir}. If one does, it tells the others when Redis is back. "
                "To reach them now, run this command with each one's data folder."
            )
        click.echo(done)
    finally:
        await store.close()


async def _exchanged(revocations: Revocations) -> bool:
    try:
        await revocations.exchange()
    except StoreDown:
        return False
    return True


def _as_options(entry: Revocation) -> str:
    return " ".join(
        f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in entry.target.items()
    )
