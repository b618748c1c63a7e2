"""What the commands that ask live backends share."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

import click

from gateway.base.principal import Principal
from gateway.config.issuers import Name
from gateway.config.settings import Settings
from gateway.protocol.errors import RpcError

if TYPE_CHECKING:
    from gateway.pipeline.survey import Survey

Surveys: TypeAlias = "dict[str, Survey | RpcError]"

user_option = click.option(
    "--user", type=Name.parse, metavar="NAME", default="operator", help="The user to ask the backends as."
)


def ask_backends(settings: Settings, tenant: str | None = None, user: str = "operator") -> Surveys:
    """By default, as the first tenant that the config names."""
    from gateway.pipeline.survey import survey

    caller = Principal(tenant=str(tenant or next(_tenants(settings), "default")), user=str(user))
    return asyncio.run(survey(settings, caller))


def _tenants(settings: Settings) -> Iterator[str]:
    for issuer in settings.issuers:
        yield from sorted(issuer.own_tenants or ())
    yield from settings.tenants


def cause(error: RpcError) -> str:
    return printable(error.detail or error.message)


def printable(text: str) -> str:
    """A backend's text can neither steer the terminal nor hide from the reader."""
    return "".join(c if c.isprintable() and not _blank(c) else ascii(c)[1:-1] for c in text)


def _blank(character: str) -> bool:
    """Variation selectors count as printable, yet show nothing and can carry a message."""
    return "\ufe00" <= character <= "\ufe0f" or "\U000e0100" <= character <= "\U000e01ef"
