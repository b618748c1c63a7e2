"""Gets each backend a credential of its own, which is never the caller's token."""

import time
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client import Counter

from gateway.auth.oauth.errors import InvalidToken, ProviderError, ProviderRefusal
from gateway.auth.oauth.provider import Provider
from gateway.auth.oauth.responses import access_token
from gateway.auth.tokens.authenticator import bearer_token
from gateway.auth.tokens.issued import ACCESS_TOKEN_PREFIX, IssuedTokens
from gateway.auth.tokens.keyring import KeyRing
from gateway.auth.tokens.minting import claims_about
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.base.tasks import SingleFlight
from gateway.cluster.store import StoreDown
from gateway.config.backends import BackendSettings
from gateway.config.credential_rights import rights_digest
from gateway.config.credentials import (
    Assertion,
    CallerTokenExchange,
    ClientCredentials,
    OnBehalfOf,
    TokenRequest,
)
from gateway.config.reader import ConfigError
from gateway.config.settings import Settings
from gateway.config.template import MissingSecret
from gateway.protocol.errors import Failure

MAX_CREDENTIALS = 20_000
MAX_CACHE_SECONDS = 3600
UNSTATED_LIFETIME_SECONDS = 300
RENEW_EARLY_SECONDS = 30
FAILURE_SECONDS = 2

_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"

REQUESTS = Counter(
    "mcp_gateway_credential_requests", "Credentials fetched or signed for a backend.", ["backend", "outcome"]
)


class _Credential(NamedTuple):
    """A cached header value, or the reason why none could be had."""

    backend: BackendSettings
    header_value: str = ""
    problem: str = ""
    refused: bool = False


class Broker:
    """Fetches or signs the credentials that a backend's `auth` asks for, and caches them.

    For `type: oauth`, see `Accounts`.
    """

    def __init__(self, settings: Settings, issued_tokens: IssuedTokens | None = None) -> None:
        self._settings = settings
        self._issued_tokens = issued_tokens
        self._keys = KeyRing(settings.data_dir, "assertions")
        self._providers: dict[Hashable, Provider] = {}
        self._cache: Cache[Hashable, _Credential] = Cache(MAX_CREDENTIALS)
        self._flights: SingleFlight[_Credential] = SingleFlight()

    async def close(self) -> None:
        for provider in self._providers.values():
            await provider.close()

    async def headers(
        self, name: str, backend: BackendSettings, caller: Principal, authorization: bytes | None
    ) -> dict[str, str]:
        assert backend.auth
        key = _user_key(name, caller) if backend.auth.per_user else name
        credential = self._cache.get(key)
        if credential is None or (credential.backend is not backend and credential.backend != backend):
            credential = await self._flights.run(
                (key, id(backend)), lambda: self._renew(key, name, backend, caller, authorization)
            )
        if credential.problem:
            cause = "was refused a credential" if credential.refused else "could not get a credential"
            raise Failure(
                "backend_credential",
                f"The gateway {cause} for {name}. Try again later, or tell the gateway's operator.",
                detail=credential.problem,
            )
        return {backend.auth.header: credential.header_value}

    def rejected(self, name: str, caller: Principal) -> None:
        self._cache.discard(name)
        self._cache.discard(_user_key(name, caller))

    async def _renew(
        self,
        key: Hashable,
        name: str,
        backend: BackendSettings,
        caller: Principal,
        authorization: bytes | None,
    ) -> _Credential:
        started = time.monotonic()
        try:
            value, lifetime = await self._obtain(backend, caller, authorization)
            credential = _Credential(backend, value)
            seconds = min(lifetime - min(RENEW_EARLY_SECONDS, lifetime / 2), MAX_CACHE_SECONDS)
            seconds -= time.monotonic() - started
            outcome = "ok"
        except (ProviderError, ConfigError, MissingSecret, ValueError) as error:
            credential = _Credential(backend, problem=str(error), refused=isinstance(error, ProviderRefusal))
            seconds = FAILURE_SECONDS
            outcome = "refused" if credential.refused else "failed"
        REQUESTS.labels(name, outcome).inc()
        self._cache.put(key, credential, seconds)
        return credential

    async def _obtain(
        self, backend: BackendSettings, caller: Principal, authorization: bytes | None
    ) -> tuple[str, float]:
        """A header's value, and how many seconds it lasts."""
        auth = backend.auth
        if isinstance(auth, Assertion):
            audience = auth.audience or backend.url_for(caller).partition("?")[0]
            token = self._keys.sign(claims_about(caller, self._settings.url, audience, auth.ttl), "JWT")
            return (f"Bearer {token}" if auth.header.lower() == "authorization" else token), auth.ttl
        if isinstance(auth, ClientCredentials):
            provider = self._provider(auth.token_endpoint, auth.ca)
            return await _request(provider, auth.token_endpoint, auth, {"grant_type": "client_credentials"})
        assert isinstance(auth, CallerTokenExchange)
        return await self._exchange(auth, caller, bearer_token(authorization))

    async def _exchange(self, auth: CallerTokenExchange, caller: Principal, token: str) -> tuple[str, float]:
        if not token:
            message = (
                "This backend needs a signed-in user's token to exchange, and the command line has none."
            )
            raise Failure("backend_credential", message)
        issuer = auth.issuer_among(self._settings.issuers)
        if issuer is None or caller.issuer != issuer.issuer:
            raise ProviderRefusal(f"tokens of {caller.issuer} are not exchanged for this backend")
        if token.startswith(ACCESS_TOKEN_PREFIX):
            token = await self._provider_token(caller)
        if isinstance(auth, OnBehalfOf):
            grant = "urn:ietf:params:oauth:grant-type:jwt-bearer"
            form = {"assertion": token, "requested_token_use": "on_behalf_of"}
        else:
            grant = "urn:ietf:params:oauth:grant-type:token-exchange"
            form = {
                "subject_token": token,
                "subject_token_type": _ACCESS_TOKEN,
                "requested_token_type": _ACCESS_TOKEN,
            }
        provider = self._provider(issuer.issuer, issuer.ca)
        url = issuer.token_endpoint or await provider.endpoint(issuer.issuer, "token_endpoint")
        value, lifetime = await _request(provider, url, auth, {"grant_type": grant, **form})
        if value == f"Bearer {token}":
            raise ProviderError(f"{url} gave the caller's own token back")
        return value, lifetime

    async def _provider_token(self, caller: Principal) -> str:
        """A provider does not know the gateway's tokens, so it is sent its own, from the caller's sign-in."""
        assert self._issued_tokens
        try:
            return await self._issued_tokens.provider_token(caller)
        except InvalidToken as error:
            raise ProviderRefusal(str(error)) from None
        except StoreDown as down:
            raise ProviderError(down.detail or "the sign-in is on Redis, which cannot be reached") from None

    def _provider(self, url: str, ca: Path | None) -> Provider:
        key = (urlsplit(url).netloc, ca)
        if key not in self._providers:
            self._providers[key] = Provider(ca)
        return self._providers[key]


def _user_key(name: str, caller: Principal) -> Hashable:
    """The cache key. It includes the caller's rights, so a weaker token never gets a stronger credential."""
    return (name, caller.key, rights_digest(caller))


async def _request(
    provider: Provider, url: str, auth: TokenRequest, form: dict[str, str]
) -> tuple[str, float]:
    wanted = {"scope": " ".join(auth.scopes), "audience": auth.audience, "resource": auth.resource}
    answer = await provider.post(url, auth, form | {name: value for name, value in wanted.items() if value})
    token, lifetime = access_token(url, answer, UNSTATED_LIFETIME_SECONDS)
    return f"Bearer {token}", lifetime
