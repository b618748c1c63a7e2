"""Keeps an issuer's public keys current."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from prometheus_client import Counter

from gateway.auth.oauth.errors import InvalidToken, ProviderError
from gateway.auth.oauth.provider import Provider
from gateway.auth.tokens.keyring import KeyRing
from gateway.auth.tokens.signatures import Keys, UnverifiedJwt, signing_keys
from gateway.base.tasks import spawn
from gateway.config.issuers import IssuerSettings
from gateway.protocol.messages import Json

UNKNOWN_KEY_SECONDS = 5
"""The least time between two fetches that are caused by tokens which then still fail."""
RETRY_SECONDS = 15

log = logging.getLogger(__name__)
_refreshes = Counter(
    "mcp_gateway_key_refreshes", "Fetches of an issuer's signing keys", ["issuer", "outcome"]
)


class KeySet:
    """An issuer's public keys. `on_withdrawal` is called when a key is removed from the set."""

    def __init__(self, on_withdrawal: Callable[[], None]) -> None:
        self.trusted_until = math.inf
        """When the keys become too old to use, on the monotonic clock."""
        self._keys: Keys = []
        self.ids: frozenset[str | None] = frozenset()
        self._on_withdrawal = on_withdrawal

    async def verify(self, token: UnverifiedJwt) -> Json:
        return token.verify(self._keys)

    def _replace(self, keys: Keys) -> None:
        previous, self._keys = self._keys, keys
        self.ids = frozenset(key.id for key in keys)
        if any(key not in keys for key in previous):
            self._on_withdrawal()


class OwnKeys(KeySet):
    """The keys of `issuer: local`, read from the data folder."""

    def __init__(self, ring: KeyRing, on_withdrawal: Callable[[], None]) -> None:
        super().__init__(on_withdrawal)
        self._ring = ring
        self._published: Json = {}

    def reload(self) -> None:
        published = self._ring.public()
        if published != self._published:
            if self._keys and not published["keys"]:
                log.error(
                    "tokens.keys is missing or has no keys, so the gateway's own tokens are refused; "
                    "restore it in `data_dir`, or mint new tokens"
                )
            self._replace(signing_keys(published))
            self._published = published

    async def verify(self, token: UnverifiedJwt) -> Json:
        # Without it, a token made with a stolen key would keep its streams when that key is retired.
        if "kid" not in token.header:
            raise InvalidToken("the gateway's own tokens name their key in `kid`, and this one does not")
        if not token.candidates(self._keys):
            self.reload()
        return await super().verify(token)


class ProviderKeys(KeySet):
    """A provider's keys. They are fetched regularly, and when no known key verifies a token."""

    def __init__(
        self, settings: IssuerSettings, provider: Provider, on_withdrawal: Callable[[], None]
    ) -> None:
        super().__init__(on_withdrawal)
        self.trusted_until = 0
        self._settings = settings
        self._provider = provider
        self._fetching: asyncio.Task[None] | None = None
        self._next_fetch_allowed = {False: 0.0, True: 0.0}
        """One time for unknown key ids and one for known ones, so bad signatures cannot delay a new key."""
        self._problem = ""

    async def keep_current(self) -> None:
        while True:
            await self._refresh()
            await asyncio.sleep(min(self._settings.key_refresh, RETRY_SECONDS if self._problem else math.inf))

    async def verify(self, token: UnverifiedJwt) -> Json:
        """Fetches the keys again if the token fails: a new key may have a new id, the old id or none."""
        is_known, fetches = self._has_key(token), 0
        while True:
            try:
                claims = self._verify_now(token)
                break
            except (InvalidToken, ProviderError):
                # Up to two fetches, as one that was already under way may predate the new key.
                if fetches == 2 or (fetches and self._problem) or not self._may_fetch(is_known):
                    raise
            # Others wait for the same fetch, so this request's end must not cancel it.
            await asyncio.shield(self._refresh())
            fetches += 1
        if fetches:
            self._next_fetch_allowed[is_known] = 0  # The fetch was useful, so it is not rate limited.
        return claims

    def _verify_now(self, token: UnverifiedJwt) -> Json:
        # While the provider is down, an unknown key may be a new one, so the token is not called invalid.
        if not self._has_key(token) and (self._problem or time.monotonic() >= self.trusted_until):
            raise ProviderError(f"the keys of {self._settings.issuer} are not at hand: {self._problem}")
        return token.verify(self._keys)

    def _may_fetch(self, is_known: bool) -> bool:
        if not self._fetching:
            if time.monotonic() < self._next_fetch_allowed[is_known]:
                return False
            self._next_fetch_allowed[is_known] = time.monotonic() + UNKNOWN_KEY_SECONDS
        return True

    def _has_key(self, token: UnverifiedJwt) -> bool:
        return time.monotonic() < self.trusted_until and bool(token.candidates(self._keys))

    def _refresh(self) -> asyncio.Task[None]:
        self._fetching = self._fetching or spawn(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        settings = self._settings
        try:
            self._replace((await fetch_keys(settings, self._provider))[1])
            self.trusted_until = time.monotonic() + settings.key_refresh + settings.key_grace
            self._problem = ""
        except ProviderError as error:
            if str(error) != self._problem:
                log.warning("cannot fetch the keys of %s: %s", settings.issuer, error)
            self._problem = str(error)
        finally:
            self._fetching = None
        _refreshes.labels(settings.issuer, "failed" if self._problem else "ok").inc()


async def fetch_keys(settings: IssuerSettings, provider: Provider) -> tuple[str, Keys]:
    """Returns the URL of the issuer's JWKS, and the signing keys in it."""
    try:
        url = settings.jwks_uri or await provider.endpoint(settings.issuer, "jwks_uri")
    except ProviderError as error:
        raise ProviderError(f"{error}; an issuer with no discovery needs `jwks_uri`") from None
    jwks = await provider.get(url)
    if type(jwks.get("keys")) is not list:
        raise ProviderError(f"{url} is not a key set")
    return url, signing_keys(jwks)
