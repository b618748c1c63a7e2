"""The `issuers` section."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self, TypeAlias

import msgspec

from gateway.base.principal import MAX_CLAIM_LENGTH, Principal
from gateway.config.conditions import SCOPE as SCOPE
from gateway.config.conditions import Conditions
from gateway.config.conditions import Scope as Scope
from gateway.config.presets import OWN_CLAIMS, PRESETS, SIGN_IN_ONLY, Claims
from gateway.config.reader import KeyProblem, Section, keys_of, nearest
from gateway.config.units import Duration
from gateway.config.urls import SecureUrl

LOCAL = "local"
"""The gateway's own issuer, in the config and in its tokens' `iss`."""
SERVICE_PREFIX = "service:"
"""Starts the ids of that issuer's users in a tenant that it shares with a provider."""

_OWN_PARAMETERS = (
    "client_id",
    "code_challenge",
    "code_challenge_method",
    "nonce",
    "redirect_uri",
    "resource",
    "response_mode",
    "response_type",
    "scope",
    "state",
)

AuthMethod: TypeAlias = Literal["client_secret_basic", "client_secret_post"]


class IssuerName(str):
    """An issuer's URL, or `local` for the gateway's own."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if "/.well-known/" in text:
            raise ValueError("give the issuer itself, as in its tokens' `iss`, without /.well-known/...")
        return cls(text if text == LOCAL else SecureUrl.parse(text))


class Name(str):
    """The name of a claim, or a value that a claim is compared with."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not 0 < len(text) <= MAX_CLAIM_LENGTH:
            raise ValueError(f"needs 1 to {MAX_CLAIM_LENGTH} characters")
        return cls(text)


class OAuthClient(Section, frozen=True, kw_only=True):
    """The gateway's own registration at a provider."""

    client_id: str
    """The gateway's client ID at the provider."""
    client_secret: str
    """The secret that goes with `client_id`."""
    auth_method: AuthMethod = "client_secret_basic"
    """How the client secret is sent to the provider."""


class IntrospectionSettings(OAuthClient, frozen=True, kw_only=True):
    """How the gateway asks an issuer about opaque tokens (RFC 7662)."""

    endpoint: SecureUrl | None = None
    """The introspection endpoint. By default it is read from the issuer's metadata."""
    cache: Duration = Duration(30)
    """How long the issuer's answer about a token is cached."""


class LoginSettings(OAuthClient, frozen=True, kw_only=True):
    """The gateway's application at an issuer, with which it has browsers sign in there."""

    name: str | None = None
    """What users are shown when they choose among several issuers."""
    scopes: tuple[Scope, ...] | None = None
    """The scopes that the provider is asked for. The default is `openid`, `profile` and `email`."""
    parameters: dict[str, str] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """More parameters for the authorization request. An empty value leaves out one that the gateway adds."""

    def __post_init__(self) -> None:
        check_parameters(self.parameters)

    def with_secret_in_form(self) -> Self:
        return msgspec.structs.replace(self, auth_method="client_secret_post")


def check_parameters(parameters: dict[str, str]) -> None:
    """Raises KeyProblem if an operator's parameters would replace one that the code flow depends on."""
    for name in parameters:
        if name in _OWN_PARAMETERS:
            raise KeyProblem("parameters", f"`{name}` is set by the gateway; remove it")


def _refuse_empty(section: Section, *keys: str) -> None:
    for key in keys:
        value = getattr(section, key)
        if value is not None and not value:
            raise KeyProblem(key, "is empty, so no token could pass; give a value, or leave the key out")


class Requirements(Section, frozen=True, kw_only=True):
    """What a valid token must also have before its caller may use the gateway."""

    scopes: tuple[Scope, ...] = ()
    """The token needs all of these scopes."""
    groups: frozenset[Name] | None = None
    """The user needs one of these groups or roles."""
    clients: frozenset[Name] | None = None
    """The token must have been issued to one of these OAuth clients."""

    def __post_init__(self) -> None:
        _refuse_empty(self, "groups", "clients")


class IssuerSettings(Section, frozen=True, kw_only=True):
    """One entry of `issuers`: an identity provider whose tokens are accepted."""

    issuer: IssuerName
    """The `iss` of its tokens, or `local` for tokens that the gateway signs."""
    audience: tuple[Name, ...] | None = None
    """A token's `aud` must hold one of these. The default is the gateway's `url`."""
    tenant: Name | None = None
    """The tenant that all of this issuer's users belong to."""
    tenants: frozenset[Name] | None = None
    """The only tenants that this issuer's tokens may name."""
    require: Requirements = Requirements()
    """What a token must have before its caller may use the gateway."""

    sign_in: Literal["provider", "gateway"] = "provider"
    """Who gives clients their tokens. With `gateway`, the provider need only know the `login` application."""
    scopes: dict[Scope, Conditions] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """With `sign_in: gateway`, the scopes that the gateway may grant, and the conditions for each."""
    domains: frozenset[Name] | None = None
    """With `preset: google`, the Workspace domains whose users may sign in."""
    organizations: frozenset[Name] | None = None
    """With `preset: github`, the organizations whose members may sign in."""

    preset: str | None = None
    """Sets the names of the claims for keycloak, entra, auth0, okta, cognito, google or github."""
    tenant_claim: tuple[Name, ...] | None = None
    """The claim that holds the tenant. Of a list, the first that a token has is used."""
    user_claim: tuple[Name, ...] | None = None
    """The claim that holds the user's id."""
    name_claim: tuple[Name, ...] | None = None
    """The claim that holds the user's name, which is shown to operators and never decides access."""
    client_claim: tuple[Name, ...] | None = None
    """The claim that holds the OAuth client's id."""
    scope_claim: tuple[Name, ...] | None = None
    """The claim that holds the scopes."""
    groups_claim: tuple[Name, ...] | None = None
    """The claims that hold groups and roles. All of them are read."""

    advertised_scopes: tuple[Scope, ...] | None = None
    """The scopes that clients are told to ask for. The default is `require.scopes` and `scopes`."""
    scope_implies: dict[Scope, tuple[Scope, ...]] = {}  # noqa: RUF012 (msgspec makes a new one each time)
    """For a broad scope, the narrower ones that a token with it also counts as having."""
    scope_prefix: Scope | None = None
    """What clients must put before a scope to ask for it, and tokens leave out."""

    jwks_uri: SecureUrl | None = None
    """Where the issuer publishes its keys. By default it is read from the issuer's metadata."""
    token_endpoint: SecureUrl | None = None
    """The issuer's token endpoint. By default it is read from the issuer's metadata."""
    introspection: IntrospectionSettings | None = None
    """Accepts opaque tokens, by asking the issuer about them."""
    login: LoginSettings | None = None
    """The gateway's application at the provider, with which browsers sign in."""
    ca: Path | None = None
    """A PEM file of the authorities to trust for this issuer."""
    key_refresh: Duration = Duration(300)
    """How often the issuer's keys are fetched."""
    key_grace: Duration = Duration(3600)
    """How long keys stay in use after they were due to be fetched again."""

    def __post_init__(self) -> None:
        _refuse_empty(self, "audience", "tenants", "tenant_claim", "user_claim", "domains", "organizations")
        if self.issuer == LOCAL:
            for key, field in keys_of(IssuerSettings).items():
                if key not in _OWN_KEYS and getattr(self, key) not in (field.default, {}):
                    raise KeyProblem(
                        key,
                        f"does not go with `issuer: {LOCAL}`, whose tokens the gateway makes itself; remove "
                        "it",
                    )
        if self.preset is not None and self.preset not in PRESETS:
            raise KeyProblem("preset", f"{self.preset!r} is not valid{nearest(self.preset, PRESETS)}")
        if self.tenant and self.tenants:
            raise KeyProblem("tenants", "give either `tenant` or `tenants`")
        if not self.tenant and not self.claims.tenant:
            raise ValueError("give `tenant` if all its users are one tenant, or else `tenant_claim`")
        if self.login and self.preset != "github" and "openid" not in self.login_scopes:
            raise KeyProblem(
                "login", "`scopes` must hold `openid`, or the provider will not say who has signed in"
            )
        self._check_public_provider()
        if self.sign_in == "gateway":
            self._check_gateway_sign_in()
        elif self.scopes:
            raise KeyProblem("scopes", "needs `sign_in: gateway`; to demand scopes, use `require.scopes`")
        if self.ca and not self.ca.is_file():
            raise KeyProblem("ca", f"{self.ca} is not a file; give the path of a PEM file")

    def _check_public_provider(self) -> None:
        for preset, key in SIGN_IN_ONLY.items():
            if self.preset != preset and getattr(self, key):
                raise KeyProblem(key, f"goes only with `preset: {preset}`; add that, or remove this key")
            if self.preset == preset and not getattr(self, key):
                raise KeyProblem("preset", f"anyone can have an account at {preset}, so give `{key}`")
            if self.preset == preset and (self.sign_in != "gateway" or self.introspection):
                raise KeyProblem("preset", f"{preset} needs `sign_in: gateway`, and takes no `introspection`")
        for name in self.organizations or ():
            if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
                raise KeyProblem("organizations", f"{name!r} is not a name as in github.com/NAME")
        for name in self.domains or ():
            if not re.fullmatch(r"[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+", name):
                raise KeyProblem("domains", f"{name!r} is not a domain, such as example.com: no @ and no *")

    def _check_gateway_sign_in(self) -> None:
        if not self.login:
            raise KeyProblem("sign_in", "needs `login`: the gateway's application at the provider")
        if self.scope_prefix:
            raise KeyProblem(
                "scope_prefix", "does not go with `sign_in: gateway`, whose scopes have no prefix; remove it"
            )
        for scope, offer in self.scopes.items():
            if offer.scopes or (offer.unless and offer.unless.scopes):
                raise KeyProblem("scopes", f"{scope} cannot depend on other scopes; see `scope_implies`")
        offered = self.implied_by(self.scopes)
        for key, named in (("require", self.require.scopes), ("advertised_scopes", self.advertised_scopes)):
            for scope in named or ():
                if scope not in offered:
                    advice = f'to offer it to everyone, add `scopes: {{"{scope}": {{}}}}`'
                    raise KeyProblem(key, f"the gateway grants nobody the scope {scope}; {advice}")

    @property
    def own_tenants(self) -> frozenset[str] | None:
        """The tenants that its tokens may name, or None for any."""
        return frozenset({self.tenant}) if self.tenant else self.tenants

    @property
    def claims(self) -> Claims:
        """The names of its claims: the preset's, overridden by the `*_claim` keys."""
        if self.issuer == LOCAL:
            return OWN_CLAIMS
        given = {
            "tenant": self.tenant_claim or (() if self.tenant else None),
            "user": self.user_claim,
            "name": self.name_claim,
            "client": self.client_claim,
            "scope": self.scope_claim,
            "groups": self.groups_claim,
        }
        preset = PRESETS[self.preset] if self.preset else Claims()
        return msgspec.structs.replace(preset, **{k: v for k, v in given.items() if v is not None})

    @property
    def login_scopes(self) -> list[str]:
        """The scopes that the provider is asked for when a browser signs in."""
        if self.login and self.login.scopes is not None:
            return list(map(str, self.login.scopes))
        return ["read:org"] if self.preset == "github" else ["openid", "profile", "email"]

    def implied_by(self, scopes: Iterable[str]) -> frozenset[str]:
        """Returns these scopes and all that they imply, through any number of steps."""
        found = set(map(str, scopes))
        pending = list(found)
        while pending:
            narrower = set(map(str, self.scope_implies.get(Scope(pending.pop()), ()))) - found
            found |= narrower
            pending += narrower
        return frozenset(found)

    def audiences(self, url: str) -> tuple[str, ...]:
        """Returns the values of `aud` that are accepted, given the gateway's URL."""
        if self.audience:
            return self.audience
        # A URL with no path is the same with a slash, and clients' URL libraries add one.
        bare = url.removesuffix("/")
        return (url, bare if bare != url else f"{url}/") if bare.count("/") == 2 else (url,)


_OWN_KEYS = ("issuer", "audience", "tenant", "tenants", "require", "scope_implies")


def with_implied_scopes(caller: Principal, issuers: Sequence[IssuerSettings]) -> Principal:
    """Applies `scope_implies`. A caller who was described, and so has no issuer, gets their tenant's."""
    for entry in issuers:
        if caller.issuer:
            is_theirs = entry.issuer == caller.issuer
        elif caller.tenant in shared_tenants(issuers):
            is_local = caller.user.startswith(SERVICE_PREFIX)
            is_theirs = caller.tenant in (entry.own_tenants or ()) and is_local == (entry.issuer == LOCAL)
        else:
            is_theirs = entry.own_tenants is None or caller.tenant in entry.own_tenants
        if is_theirs and entry.scope_implies:
            return msgspec.structs.replace(caller, scopes=entry.implied_by(caller.scopes))
    return caller


def shared_tenants(issuers: Sequence[IssuerSettings]) -> frozenset[str]:
    """Returns the tenants that the gateway's own issuer shares with a provider."""
    own = {tenant for entry in issuers if entry.issuer == LOCAL for tenant in entry.own_tenants or ()}
    others = {tenant for entry in issuers if entry.issuer != LOCAL for tenant in entry.own_tenants or ()}
    return frozenset(own & others)


def may_share_user_ids(issuers: Sequence[IssuerSettings]) -> bool:
    """Whether two issuers may each have a user with the same id, so that it takes a tenant to say which."""
    shared = shared_tenants(issuers)
    if shared and all(entry.own_tenants == shared for entry in issuers):
        return False  # One provider and the gateway's own issuer, whose users all have SERVICE_PREFIX.
    return len(issuers) > 1


def check_issuers(issuers: tuple[IssuerSettings, ...]) -> None:
    """Raises ValueError if there is no issuer, or if two of them conflict."""
    if not issuers:
        raise ValueError("name at least one issuer: authentication cannot be switched off")
    if sum(1 for entry in issuers if entry.introspection) > 1:
        raise ValueError(
            "only one issuer can have `introspection`: an opaque token does not say whose it is. Remove it "
            "from the others"
        )
    for position, entry in enumerate(issuers):
        if entry.own_tenants is None and len(issuers) > 1:
            raise ValueError(f"with several issuers, {entry.issuer} must name its `tenant` or `tenants`")
        for other in issuers[:position]:
            if other.issuer == entry.issuer:
                raise ValueError(f"{entry.issuer} is listed twice; keep one entry")
            if LOCAL in (entry.issuer, other.issuer):
                continue  # Their users cannot be confused: see SERVICE_PREFIX.
            if shared := (entry.own_tenants or frozenset()) & (other.own_tenants or frozenset()):
                tenant = min(shared)
                raise ValueError(
                    f"the tenant {tenant!r} belongs to both {other.issuer} and {entry.issuer}. Give each "
                    "provider its own tenant, so that neither can speak for the other's users"
                )
