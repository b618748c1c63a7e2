"""`mcp-gateway token`."""

import asyncio
import time
from pathlib import Path

import click
import msgspec

from gateway.auth.tokens.minting import own_user
from gateway.auth.tokens.revocations import Revocation
from gateway.cli.auditing import audit_command
from gateway.cli.options import claims_option, config_option, json_option
from gateway.cli.printing import print_json, print_line, print_table
from gateway.config.issuers import SERVICE_PREFIX, Name, Scope
from gateway.config.reader import ConfigError
from gateway.config.settings import Settings, load_settings
from gateway.config.units import Duration
from gateway.ops.minted_tokens import ListedToken, describe_token, list_tokens, record_token
from gateway.ops.tokens import ForeignTenant, KeyPurpose, mint_token, retire_old_keys, rotate_key, sole_tenant
from gateway.policy.wording import bracketed
from gateway.protocol.messages import Json

_KEYS = click.Choice(["tokens", "assertions"])


@click.command()
@config_option
@click.option(
    "--tenant",
    type=Name.parse,
    metavar="NAME",
    help="The user's tenant. Leave it out if the issuer has only one.",
)
@click.option("--user", type=Name.parse, metavar="NAME", help="The user or service account.")
@click.option(
    "--scope",
    "scopes",
    type=Scope.parse,
    metavar="SCOPE",
    multiple=True,
    help="A scope that the token holds. May be repeated.",
)
@click.option(
    "--group",
    "groups",
    type=Name.parse,
    metavar="NAME",
    multiple=True,
    help="A group that the user is in. May be repeated.",
)
@click.option("--client", type=Name.parse, metavar="ID", help="The OAuth client that policies see.")
@claims_option
@click.option("--endpoint", metavar="NAME", default="", help="The only endpoint or backend that it works at.")
@click.option(
    "--ttl",
    type=Duration.parse,
    metavar="TIME",
    default="1h",
    show_default=True,
    help="How long the token is valid, such as 30d.",
)
@click.option("--rotate", type=_KEYS, help="Sign with a new key from now on. The old keys stay valid.")
@click.option("--retire", type=_KEYS, help="Drop the old keys, so that all that they signed stops working.")
@click.option("--list", "listing", is_flag=True, help="Show the tokens that have been minted.")
@json_option
def command(
    config: Path,
    tenant: str | None,
    user: str | None,
    scopes: tuple[str, ...],
    groups: tuple[str, ...],
    client: str | None,
    claims: Json,
    endpoint: str,
    ttl: float,
    rotate: KeyPurpose | None,
    retire: KeyPurpose | None,
    listing: bool,
    as_json: bool,
) -> None:
    """Make a token for a program, or for trying things out.

    The gateway signs it with its own key, so the config needs `issuer: local`. With --list, --rotate or
    --retire, no token is made.
    """
    settings = load_settings(config, backends=False)
    if listing:
        if rotate or retire or scopes or groups or client or claims or endpoint:
            raise click.UsageError("--list takes only --tenant, --user and --json.")
        _print_tokens(settings, tenant, user, as_json)
        return
    if rotate or retire:
        if tenant or user:
            raise click.UsageError("Change keys and mint a token in separate runs.")
        if rotate:
            rotate_key(settings, rotate)
            audit_command(settings, "token", f"rotated the key for {rotate}")
            click.echo(f"A new key signs {rotate}.", err=True)
        if retire:
            retire_old_keys(settings, retire)
            audit_command(settings, "token", f"retired the old keys for {retire}")
            click.echo(f"The old keys for {retire} are gone.", err=True)
        return
    own_tenant = sole_tenant(settings)
    tenant = tenant or own_tenant
    if not tenant:
        raise click.UsageError("Missing option '--tenant'.")
    if not user:
        raise click.UsageError("Missing option '--user'.")
    try:
        token = mint_token(
            settings,
            tenant=tenant,
            user=user,
            scopes=scopes,
            groups=groups,
            client=client or "",
            claims=claims,
            seconds=ttl,
            endpoint=endpoint,
        )
    except ForeignTenant as error:
        raise click.UsageError(str(error)) from None
    if (own_id := own_user(settings, tenant, user)) != user:
        click.echo(f"The tenant is shared with a provider, so this user's id is {own_id}.", err=True)
    minted = describe_token(token)
    try:
        record_token(settings.data_dir, minted)
    except ConfigError as error:
        print_line(f"warning: --list will not show this token: {error}", err=True)
    rights = f"scopes {bracketed(minted.scopes)} and groups {bracketed(minted.groups)}"
    until = _as_time(minted.expires)
    detail = f"minted the token {minted.token_id} for {minted.user}, until {until}, with {rights}"
    if endpoint:
        detail += f", for the endpoint {endpoint}"
    audit_command(settings, "token", detail, tenant)
    if as_json:
        print_json({"token": token, **msgspec.structs.asdict(minted)})
    else:
        click.echo(token)


def _print_tokens(settings: Settings, tenant: str | None, user: str | None, as_json: bool) -> None:
    from gateway.app.command_auth import open_revoker  # Minting need not wait for its libraries.

    async def revocations() -> list[Revocation]:
        async with open_revoker(settings) as revoker:
            return (await revoker.in_force()).entries

    tokens = [
        token
        for token in list_tokens(settings.data_dir, asyncio.run(revocations()))
        if tenant in (None, token.tenant)
        and user in (None, token.user, token.user.removeprefix(SERVICE_PREFIX))
    ]
    if as_json:
        print_json({"tokens": tokens})
        return
    header = ("TOKEN ID", "TENANT", "USER", "STATE", "MINTED", "EXPIRES", "BY", "CLIENT", "GROUPS", "SCOPES")
    print_table(header, map(_cells, tokens))


def _cells(token: ListedToken) -> tuple[str, ...]:
    times = (_as_time(token.minted), _as_time(token.expires))
    rights = (token.client, ",".join(token.groups), ",".join(token.scopes))
    return token.token_id, token.tenant, token.user, token.state, *times, token.by, *rights


def _as_time(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(seconds))
