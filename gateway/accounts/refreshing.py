"""Refreshes a connection's tokens, once among all the processes that share it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import msgspec

from gateway.accounts.connections import MAX_REMEMBERED, Connections
from gateway.accounts.records import Connection, Key
from gateway.auth.broker import FAILURE_SECONDS, REQUESTS
from gateway.auth.errors import ProviderError, ProviderRefusal
from gateway.base.cache import Cache
from gateway.base.tasks import SingleFlight
from gateway.config.backends import BackendSettings

if TYPE_CHECKING:
    from gateway.accounts.oauth import BackendClient

CLAIM_SECONDS = 30
"""How long another process is watched refreshing a token before it is taken for dead."""
POLL_SECONDS = 0.1
# The second is GitHub's word for the first.
_GRANT_ENDED = ("invalid_grant", "bad_refresh_token")


class Refresher:
    def __init__(
        self, connections: Connections, client: Callable[[BackendSettings, str], Awaitable["BackendClient"]]
    ) -> None:
        self._connections = connections
        self._client = client
        self._process = secrets.token_hex(8)
        self._flights: SingleFlight[None] = SingleFlight()
        self._problems: Cache[Key, str] = Cache(MAX_REMEMBERED)
        self._closing = False

    async def refresh(self, key: Key, backend: BackendSettings, refused: str | None) -> None:
        """If it is due, or holds the `refused` access token. Raises ProviderError or StoreDown."""
        if problem := self._problems.get(key):
            raise ProviderError(problem)
        await self._flights.run(key, lambda: self._in_turn(key, backend, refused))

    async def close(self) -> None:
        """Waits for the providers' answers, and for their tokens to be kept."""
        self._closing = True
        await self._flights.finish()

    async def _in_turn(self, key: Key, backend: BackendSettings, refused: str | None) -> None:
        watched: dict[str, float] = {}

        def is_due(stored: Connection) -> bool:
            return stored.renew_at <= time.time() or stored.access_token == refused

        def claim(stored: Connection | None) -> Connection | None:
            if stored is None or not is_due(stored):
                return stored
            if not stored.refresh_token:
                return None
            since = watched.setdefault(stored.claim, time.monotonic())
            is_free = not stored.claim or time.monotonic() - since > CLAIM_SECONDS
            return msgspec.structs.replace(stored, claim=self._process) if is_free else stored

        while not self._closing:
            connection = await self._connections.update(key, claim)
            if connection is None or not is_due(connection):
                return None
            if connection.claim == self._process:
                return await self._ask_provider(key, backend, connection)
            await asyncio.sleep(POLL_SECONDS)
        raise ProviderError("the gateway is stopping")

    async def _ask_provider(self, key: Key, backend: BackendSettings, claimed: Connection) -> None:
        server, form = claimed.server, {"grant_type": "refresh_token", "refresh_token": claimed.refresh_token}
        try:
            async with await self._client(backend, server.url) as client:
                granted = claimed.granted(await client.tokens(server, form))
                await self._connections.refreshed(key, granted)
            if not granted.access_token:
                raise ProviderError(f"{server.token_endpoint} answered with no usable `access_token`")
            REQUESTS.labels(key.backend, "ok").inc()
        except ProviderError as error:
            code = error.code if isinstance(error, ProviderRefusal) else ""
            REQUESTS.labels(key.backend, "refused" if code else "failed").inc()
            if code in _GRANT_ENDED or (code == "invalid_client" and server.registration_endpoint):
                await self._connections.update(key, lambda now: None if now == claimed else now)
                return
            self._problems.put(key, str(error), FAILURE_SECONDS)
            released = msgspec.structs.replace(claimed, claim="")
            await self._connections.update(key, lambda now: released if now == claimed else now)
            raise
