"""The `oauth` section: the gateway's own authorization server, for issuers with `sign_in: gateway`."""

import re
from pathlib import Path

from gateway.config.credentials import check_private_hosts
from gateway.config.reader import KeyProblem, Section
from gateway.config.redirects import RedirectRule, RedirectUri
from gateway.config.units import Duration

MAX_ACCESS_SECONDS = 3600
MAX_GRACE_SECONDS = 600
MIN_CLIENT_SECRET_LENGTH = 32


class ConfiguredClient(Section, frozen=True, kw_only=True):
    """An OAuth client that the operator has registered."""

    redirect_uris: tuple[RedirectUri, ...]
    """Where the browser may be sent after sign-in. On loopback, any port matches."""
    name: str | None = None
    """What the consent page calls it. The default is its id."""
    secret: str | None = None
    """Its client secret, of 32 characters or more. Leave it out for a public client."""

    def __post_init__(self) -> None:
        if not self.redirect_uris:
            raise KeyProblem(
                "redirect_uris", "is empty, so nobody could sign in; give the client's redirect URI"
            )
        if self.secret is not None and len(self.secret) < MIN_CLIENT_SECRET_LENGTH:
            raise KeyProblem(
                "secret",
                f"needs {MIN_CLIENT_SECRET_LENGTH} characters or more; `openssl rand -hex 32` makes one",
            )


class OAuthServerSettings(Section, frozen=True, kw_only=True):
    """Which clients may sign users in through the gateway, and how long their tokens last."""

    clients: dict[str, ConfiguredClient] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """Clients that the operator registers, by client ID."""
    dynamic_registration: bool = True
    """Whether clients may register themselves (RFC 7591)."""
    client_documents: bool = True
    """Whether a client's ID may be the URL of a client ID metadata document."""
    redirect_uris: tuple[RedirectRule, ...] = (RedirectRule("loopback"), RedirectRule("well-known"))
    """The redirect URIs that clients outside `clients` may use: loopback, well-known, or URIs."""
    private_hosts: frozenset[str] = frozenset()
    """Hosts from which client documents are fetched though their addresses are not public."""
    ca: Path | None = None
    """A PEM file of the authorities to trust for client documents."""
    access_token_ttl: Duration = Duration(900)
    """How long an access token lasts, up to 1h."""
    refresh_grace: Duration = Duration(120)
    """How long a refresh token still works after it was replaced, up to 10m."""
    sign_in_idle: Duration = Duration(30 * 86400)
    """How long a client stays signed in without refreshing."""
    sign_in_max: Duration = Duration(90 * 86400)
    """How long a client stays signed in at most."""

    def __post_init__(self) -> None:
        for client_id in self.clients:
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", client_id):
                raise KeyProblem("clients", f"{client_id!r}: an id has 1 to 64 letters, digits, ., _ or -")
        check_private_hosts(self.private_hosts)
        if not 1 <= self.access_token_ttl <= MAX_ACCESS_SECONDS:
            raise KeyProblem("access_token_ttl", "must be between 1s and 1h")
        if self.refresh_grace > MAX_GRACE_SECONDS:
            raise KeyProblem("refresh_grace", "must be 10m or less")
        for key in ("sign_in_idle", "sign_in_max"):
            if getattr(self, key) < self.access_token_ttl:
                raise KeyProblem(key, "may not be shorter than `access_token_ttl`")
