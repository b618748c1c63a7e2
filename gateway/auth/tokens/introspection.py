"""Asks a provider about opaque tokens (RFC 7662), with limits that protect it from made-up tokens."""

import asyncio
import time
from collections import deque

from prometheus_client import Counter

from gateway.auth.oauth.errors import InvalidToken, ProviderError, shown
from gateway.auth.oauth.provider import ANSWER_SECONDS, Provider
from gateway.auth.tokens.claims import ClaimRules
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.base.tasks import SingleFlight
from gateway.config.issuers import IntrospectionSettings
from gateway.protocol.messages import Json

MAX_AT_ONCE = 8
MAX_FAILURES_PER_SECOND = 10
"""Introspections that end with no accepted token. Past this, only tokens that passed before are sent."""
MAX_REFUSED = 5000
MAX_KNOWN = 50_000
KNOWN_SECONDS = 86400

_introspections = Counter(
    "mcp_gateway_introspections",
    "Opaque tokens that were not in the cache, by the outcome of asking their issuer",
    ["outcome"],
)


class Introspector:
    """Turns one issuer's opaque tokens into callers."""

    def __init__(
        self, issuer: str, settings: IntrospectionSettings, provider: Provider, rules: ClaimRules
    ) -> None:
        self.settings = settings
        self.issuer = issuer
        self._provider = provider
        self._rules = rules
        self._flights: SingleFlight[Principal] = SingleFlight()
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._failures = deque([-1.0], MAX_FAILURES_PER_SECOND)
        self._refused: Cache[str, tuple[str, str]] = Cache(MAX_REFUSED)
        self._known: Cache[str, bool] = Cache(MAX_KNOWN)

    async def principal(self, token: str, fingerprint: str) -> Principal:
        if refused := self._refused.get(fingerprint):
            raise InvalidToken(*refused)
        return await self._flights.run(fingerprint, lambda: self._ask_within_limits(token, fingerprint))

    async def _ask_within_limits(self, token: str, fingerprint: str) -> Principal:
        self._check_rate_limit(fingerprint)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._slots.acquire()
        except TimeoutError:
            _introspections.labels("throttled").inc()
            raise ProviderError(f"too many tokens are waiting for {self.issuer}") from None
        try:
            self._check_rate_limit(fingerprint)
            return await self._ask_and_remember(token, fingerprint)
        finally:
            self._slots.release()

    def _check_rate_limit(self, fingerprint: str) -> None:
        if time.monotonic() - self._failures[0] < 1 and not self._known.get(fingerprint):
            _introspections.labels("throttled").inc()
            raise ProviderError(f"{self.issuer} was not asked: too many recent questions had no good answer")

    async def _ask_and_remember(self, token: str, fingerprint: str) -> Principal:
        try:
            caller = await self._ask(token, fingerprint)
        except (InvalidToken, ProviderError) as error:
            self._failures.append(time.monotonic())
            if isinstance(error, InvalidToken):
                self._known.discard(fingerprint)
                self._refused.put(fingerprint, (str(error), error.reason), self.settings.cache)
            _introspections.labels("refused" if isinstance(error, InvalidToken) else "failed").inc()
            raise
        self._known.put(fingerprint, True, min(caller.expires - time.time(), KNOWN_SECONDS))
        _introspections.labels("accepted").inc()
        return caller

    async def _ask(self, token: str, fingerprint: str) -> Principal:
        return self._rules.principal(await self.claims(token), fingerprint)

    async def claims(self, token: str) -> Json:
        """Asks the provider at once, with no cache and no rate limit. It is not for a client's token."""
        url = self.settings.endpoint or await self._provider.endpoint(self.issuer, "introspection_endpoint")
        claims = await self._provider.post(
            url, self.settings, {"token": token, "token_type_hint": "access_token"}
        )
        if claims.get("active") is not True:
            raise InvalidToken(f"{self.issuer} says that the token is not active")
        if claims.get("iss", self.issuer) != self.issuer:
            raise InvalidToken(f"issuer found: {shown(claims['iss'])}; issuer expected: '{self.issuer}'")
        # Some providers use the token itself as its id, and ids are written to the audit log.
        return {name: value for name, value in claims.items() if value != token}
