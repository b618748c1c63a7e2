"""`mcp-gateway revoke`."""

import asyncio
import shlex
from datetime import UTC, datetime
from pathlib import Path

import click

from gateway.app.command_auth import open_revoker
from gateway.auth.tokens.revocations import Revocation
from gateway.cli.auditing import audit_command
from gateway.cli.options import config_option
from gateway.cli.printing import command_error, print_line
from gateway.cli.running import settings_for_steering
from gateway.config.settings import Settings
from gateway.ops.revoke import NotRevoked, describe_revocation


@click.command()
@config_option
@click.option(
    "--tenant", metavar="NAME", help="The tenant. With no other option, all of its users are shut out."
)
@click.option("--user", metavar="ID|NAME", help="One user of that tenant, by id or by name.")
@click.option("--client", metavar="ID", help="An OAuth client; with --tenant or --user, only for them.")
@click.option("--token-id", metavar="ID", help="One token, by its `token_id` in the audit log.")
@click.option("--force", is_flag=True, help="Exit with 0 even if the gateway has never seen the target.")
@click.option("--undo", is_flag=True, help="Lift the revocation that was made with the same options.")
@click.option("--list", "listing", is_flag=True, help="Show the revocations in force.")
def command(config: Path, force: bool, undo: bool, listing: bool, **target: str | None) -> None:
    """Shut out a tenant, user, client or token at once.

    Their running calls and open streams end too. It holds until you give the same options with --undo.
    """
    settings = settings_for_steering(config, also=("redis", "issuers"))
    if listing:
        if undo or force or any(value is not None for value in target.values()):
            raise click.UsageError("--list takes no other option.")
        asyncio.run(_list(settings))
        return
    if target["user"] and target["tenant"] is None:
        raise click.UsageError("Give --tenant too, since a user belongs to a tenant.")
    try:
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        entry = Revocation(**target, since=now, lifted=undo, changed=0)
    except ValueError as problem:
        raise click.UsageError(str(problem)) from None
    asyncio.run(_record(settings, entry, force))


async def _list(settings: Settings) -> None:
    async with open_revoker(settings) as revoker:
        listed = await revoker.in_force()
    for entry in listed.entries:
        print_line(f"{entry.since}  {_as_options(entry)}")
    if listed.redis_unreachable:
        raise command_error(_stale_copy_warning(settings))


async def _record(settings: Settings, entry: Revocation, force: bool) -> None:
    async with open_revoker(settings) as revoker:
        try:
            recorded = await (revoker.lift(entry) if entry.lifted else revoker.revoke(entry))
        except NotRevoked as error:
            advice = _stale_copy_warning(settings) if error.redis_unreachable else "see --list"
            options = _as_options(error.entry)
            raise command_error(f"there is no revocation with exactly {options}; {advice}") from None
    audit_command(settings, "revoke", describe_revocation(recorded.entry), recorded.entry.tenant)
    options, warnings = _as_options(recorded.entry), " ".join(recorded.warnings)
    done = f"{'Lifted' if entry.lifted else 'Revoked'}: {options}"
    if recorded.redis_unreachable:
        message = (
            f"Redis cannot be reached. {done}, but for certain only for the replicas that use "
            f"{settings.data_dir}. If one does, it tells the others when Redis is back. "
            f"To reach them now, run this command with each one's data folder. {warnings}"
        )
        raise command_error(message.rstrip())
    if warnings and not force:
        raise command_error(
            f"{warnings} The revocation is recorded, but it may shut out nobody. If it is a mistake, "
            f"run `revoke --undo {options}`. If it is meant, --force makes this command succeed."
        )
    print_line(done)


def _stale_copy_warning(settings: Settings) -> str:
    return f"Redis cannot be reached, and the copy in {settings.data_dir} may be old"


def _as_options(entry: Revocation) -> str:
    """Returns the options of this command that name the entry's target."""
    return " ".join(
        f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in entry.target.items()
    )
