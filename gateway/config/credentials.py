"""A backend's `auth` section."""

import re
from pathlib import Path
from typing import ClassVar, TypeAlias

from gateway.config.issuers import (
    LOCAL,
    AuthMethod,
    IssuerName,
    IssuerSettings,
    OAuthClient,
    Scope,
    check_parameters,
)
from gateway.config.reader import KeyProblem, Section
from gateway.config.units import Duration
from gateway.config.urls import SecureUrl

MAX_ASSERTION_SECONDS = 3600


class TokenRequest(OAuthClient, frozen=True, kw_only=True, tag_field="type"):
    """A token that the gateway asks a provider for."""

    per_user: ClassVar[bool] = True
    """Whether the backend can tell users apart by this credential."""
    header: ClassVar[str] = "Authorization"

    scopes: tuple[Scope, ...] = ()
    """The scopes to ask for."""
    audience: str | None = None
    """The `audience` parameter of the token request."""
    resource: str | None = None
    """The `resource` parameter of the token request (RFC 8707)."""


class ClientCredentials(TokenRequest, frozen=True, kw_only=True, tag="client_credentials"):
    """One token for all callers, from the OAuth client credentials grant."""

    per_user: ClassVar[bool] = False

    token_endpoint: SecureUrl
    """The provider's token endpoint."""
    ca: Path | None = None
    """A PEM file of the authorities to trust for `token_endpoint`."""


class CallerTokenExchange(TokenRequest, frozen=True, kw_only=True):
    """Trades the caller's token for another. It takes no endpoint, so tokens go only to their issuer."""

    issuer: IssuerName | None = None
    """Which of `issuers` exchanges tokens. It is needed if there are several providers."""

    def issuer_among(self, issuers: tuple[IssuerSettings, ...]) -> IssuerSettings | None:
        """Returns the issuer at which this client is registered. No other is sent its secret."""
        found = [each for each in issuers if each.issuer != LOCAL and self.issuer in (None, each.issuer)]
        return found[0] if len(found) == 1 else None


class TokenExchange(CallerTokenExchange, frozen=True, kw_only=True, tag="token_exchange"):
    """OAuth token exchange (RFC 8693)."""


class OnBehalfOf(CallerTokenExchange, frozen=True, kw_only=True, tag="on_behalf_of"):
    """Microsoft Entra's on-behalf-of flow."""

    scopes: tuple[Scope, ...]
    """The backend's scopes to ask for, such as api://hr/.default."""
    auth_method: AuthMethod = "client_secret_post"


class Assertion(Section, frozen=True, kw_only=True, tag_field="type", tag="assertion"):
    """A short-lived JWT about the caller, which the gateway signs."""

    per_user: ClassVar[bool] = True

    audience: str | None = None
    """The JWT's `aud`. The default is the backend's URL."""
    ttl: Duration = Duration(120)
    """How long each JWT is valid, from 2s to 1h."""
    header: str = "Authorization"
    """The header that carries the JWT: Authorization, or a name that starts with X-."""

    def __post_init__(self) -> None:
        if not 2 <= self.ttl <= MAX_ASSERTION_SECONDS:
            raise KeyProblem("ttl", "must be between 2s and 1h")
        if not re.fullmatch(r"authorization|x-[a-z0-9-]+", self.header, re.IGNORECASE | re.ASCII):
            raise KeyProblem("header", "must be Authorization, or a header's name that starts with X-")


class OAuth(Section, frozen=True, kw_only=True, tag_field="type", tag="oauth"):
    """Each user connects an account of their own. What is not given here is discovered."""

    per_user: ClassVar[bool] = True
    header: ClassVar[str] = "Authorization"

    client_id: str | None = None
    """The gateway's client ID at the provider. Without one, the gateway registers itself."""
    client_secret: str | None = None
    """The secret that goes with `client_id`."""
    auth_method: AuthMethod | None = None
    """How the client secret is sent to the provider."""
    issuer: SecureUrl | None = None
    """The authorization server. By default the backend's metadata names it."""
    authorization_endpoint: SecureUrl | None = None
    """Give this and `token_endpoint` for a provider that publishes no metadata."""
    token_endpoint: SecureUrl | None = None
    """Give this and `authorization_endpoint` for a provider that publishes no metadata."""
    scopes: tuple[Scope, ...] | None = None
    """The scopes to ask for. The default is those that the backend names."""
    parameters: dict[str, str] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """More parameters for the authorization request. An empty value leaves out one that the gateway adds."""
    send_resource: bool | None = None
    """Whether requests name the backend as `resource` (RFC 8707). The default is true, except at Entra."""
    private_hosts: frozenset[str] = frozenset()
    """Hosts that the backend's metadata may name though their addresses are not public."""
    ca: Path | None = None
    """A PEM file of the authorities to trust for the provider."""

    def __post_init__(self) -> None:
        if bool(self.authorization_endpoint) != bool(self.token_endpoint):
            raise ValueError("give both `authorization_endpoint` and `token_endpoint`, or neither")
        for key in ("client_secret", "auth_method", "token_endpoint"):
            if getattr(self, key) and not self.client_id:
                raise KeyProblem(key, "needs `client_id`; add that, or remove this key")
        check_parameters(self.parameters)
        check_private_hosts(self.private_hosts)


def check_private_hosts(hosts: frozenset[str]) -> None:
    for host in hosts:
        if not re.fullmatch(r"[A-Za-z0-9._-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*", host):
            raise KeyProblem(
                "private_hosts",
                f"{host!r} is not a host; write a name or an address alone, with no scheme, port, range or *",
            )


BackendAuth: TypeAlias = ClientCredentials | TokenExchange | OnBehalfOf | Assertion | OAuth
