"""What the rest of the gateway asks about users' accounts: their tokens, links to connect, and the pages."""

import asyncio
import importlib
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, cast
from urllib.parse import unquote, urlsplit

import msgspec

from gateway.accounts.connections import Connections
from gateway.accounts.records import Attempt, Connection, Key
from gateway.accounts.tickets import Tickets
from gateway.auth.authenticator import Authenticator
from gateway.auth.broker import FAILURE_SECONDS, REQUESTS
from gateway.auth.errors import ProviderError, ProviderRefusal
from gateway.base.cache import Cache
from gateway.base.principal import Principal
from gateway.base.tasks import SingleFlight, spawn
from gateway.config.backends import BackendSettings
from gateway.config.settings import Settings
from gateway.config.template import MissingSecret
from gateway.protocol.errors import UNAVAILABLE, Failure
from gateway.store.interface import Store, StoreDown
from gateway.store.opening import make_sealer
from gateway.store.tables import FileTable

if TYPE_CHECKING:
    from gateway.accounts.oauth import BackendClient
    from gateway.accounts.pages import Pages

CLAIM_SECONDS = 30
"""How long another process is watched refreshing a token before it is taken for dead."""
POLL_SECONDS = 0.1
DOUBT_SECONDS = 10
"""Between two refreshes that a backend causes by refusing a token."""
# The second is GitHub's word for the first.
_GRANT_ENDED = ("invalid_grant", "bad_refresh_token")


class Accounts:
    def __init__(
        self,
        settings: Callable[[], Settings],
        store: Store,
        authenticator: Authenticator,
        on_change: Callable[[Key], None] = lambda key: None,
    ) -> None:
        self.settings = settings
        self.authenticator = authenticator
        self.sealer = make_sealer(settings())
        self.connections = Connections(settings(), store, authenticator.revocations, on_change)
        self.tickets = Tickets(store, self.sealer)
        self.issuers = store.table("client-issuers") or FileTable(settings().data_dir, "client-issuers")
        self.url = settings().url.rstrip("/") + "/accounts"
        self.path = unquote(urlsplit(self.url).path) + "/"
        self._process = secrets.token_hex(8)
        self._refreshes: SingleFlight[Connection | None] = SingleFlight()
        self._problems: Cache[Key, str] = Cache(20_000)
        self._doubted: Cache[Key, bool] = Cache(20_000)
        self._pages: Pages | None = None
        self._tending: asyncio.Task[None] | None = None
        self._closing = False

    def start(self) -> None:
        self._tending = spawn(self.connections.tend())

    async def connection(self, name: str, backend: BackendSettings, caller: Principal) -> Connection | None:
        try:
            connection = await self.connections.get(Key(caller.tenant, caller.user, name))
        except StoreDown as down:
            raise Failure(down.reason, down.message, code=UNAVAILABLE, detail=down.detail) from None
        return connection if connection and connection.server.url == url_of(backend, caller) else None

    async def require(self, name: str, backend: BackendSettings, caller: Principal) -> Connection:
        if connection := await self.connection(name, backend, caller):
            return connection
        tool = f"{backend.prefix_as(name)}connect"
        message = f"The user has no account connected at {name}. To connect one, call {tool}."
        detail = (
            f"the user {caller.user!r} of tenant {caller.tenant!r} has not connected an account with {tool}"
        )
        raise Failure("not_connected", message, detail=detail)

    async def headers(self, name: str, backend: BackendSettings, caller: Principal) -> dict[str, str]:
        connection = await self.require(name, backend, caller)
        if connection.renew_at <= time.time():
            try:
                connection = await self._renewed(name, backend, caller)
            except Failure as failure:
                if failure.reason == "not_connected" or connection.expires <= time.time():
                    raise
        return {"Authorization": f"Bearer {connection.access_token}"}

    async def refused(
        self, name: str, backend: BackendSettings, caller: Principal, sent: dict[str, str]
    ) -> None:
        """The backend has answered 401. Raises Failure once it is known what the caller should do."""
        key = Key(caller.tenant, caller.user, name)
        if not self._doubted.get(key):
            await self._renewed(name, backend, caller, sent["Authorization"].removeprefix("Bearer "))
            self._doubted.put(key, True, DOUBT_SECONDS)
            raise Failure(
                "token_renewed", f"{name} refused the user's token. It has been renewed: try again."
            )

    def secrets(self, name: str, caller: Principal) -> set[str]:
        """A backend that is its own authorization server knows more than it is sent."""
        connection = self.connections.remembered(Key(caller.tenant, caller.user, name))
        return {connection.refresh_token} - {""} if connection else set()

    async def _renewed(
        self, name: str, backend: BackendSettings, caller: Principal, refused: str | None = None
    ) -> Connection:
        """No caller can cancel the refresh itself."""
        key = Key(caller.tenant, caller.user, name)
        if not (problem := self._problems.get(key)):
            try:
                await self._refreshes.run(key, lambda: self._refresh(key, backend, refused))
                return await self.require(name, backend, caller)
            except (ProviderError, StoreDown) as error:
                problem = str(error)
        message = f"The user's token for {name} cannot be renewed now. Try again shortly."
        raise Failure("backend_credential", message, detail=problem)

    async def _refresh(self, key: Key, backend: BackendSettings, refused: str | None) -> Connection | None:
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
            connection = await self.connections.update(key, claim)
            if connection is None or not is_due(connection):
                return connection
            if connection.claim == self._process:
                return await self._ask_provider(key, backend, connection)
            await asyncio.sleep(POLL_SECONDS)
        raise ProviderError("the gateway is stopping")

    async def _ask_provider(
        self, key: Key, backend: BackendSettings, claimed: Connection
    ) -> Connection | None:
        server, form = claimed.server, {"grant_type": "refresh_token", "refresh_token": claimed.refresh_token}
        try:
            async with await self.client(backend, server.url) as client:
                granted = claimed.granted(await client.tokens(server, form))
                kept = await self.connections.refreshed(key, granted)
            if not granted.access_token:
                raise ProviderError(f"{server.token_endpoint} answered with no usable `access_token`")
        except ProviderError as error:
            code = error.code if isinstance(error, ProviderRefusal) else ""
            REQUESTS.labels(key.backend, "refused" if code else "failed").inc()
            if code in _GRANT_ENDED or (code == "invalid_client" and server.registration_endpoint):
                return await self.connections.update(key, lambda now: None if now == claimed else now)
            self._problems.put(key, str(error), FAILURE_SECONDS)
            released = msgspec.structs.replace(claimed, claim="")
            await self.connections.update(key, lambda now: released if now == claimed else now)
            raise
        REQUESTS.labels(key.backend, "ok").inc()
        return kept

    async def link(self, name: str, caller: Principal) -> str:
        if not any(issuer.login and issuer.issuer == caller.issuer for issuer in self.settings().issuers):
            raise Failure(
                "no_sign_in", "A service account cannot sign in with a browser to connect an account."
            )
        slim = msgspec.structs.replace(caller, scopes=frozenset(), groups=None, expires=0)
        ticket = await self.tickets.issue(Attempt(caller=slim, backend=name, made=time.time()), "link")
        return f"{self.url}/connect?link={ticket}"

    async def disconnect(self, name: str, backend: BackendSettings, caller: Principal) -> None:
        dropped: list[Connection | None] = []
        await self.connections.update(Key(caller.tenant, caller.user, name), dropped.append)
        last = dropped[-1]
        if last and last.server.revocation_endpoint and last.server.url == url_of(backend, caller):
            async with await self.client(backend, last.server.url) as client:
                await client.give_back(last)

    async def client(self, backend: BackendSettings, url: str) -> "BackendClient":
        return cast("BackendClient", (await _imported("oauth")).BackendClient(backend, url))

    async def pages(self) -> "Pages":
        if self._pages is None:
            module = await _imported("pages")
            self._pages = self._pages or module.Pages(self)
        return self._pages

    async def close(self) -> None:
        """Waits for the providers' answers, and for their tokens to be kept."""
        self._closing = True
        await self._refreshes.finish()
        if self._tending:
            self._tending.cancel()
        with suppress(StoreDown):
            await self.connections.recover()


def url_of(backend: BackendSettings, caller: Principal) -> str:
    """Without the query, which may hold a secret."""
    try:
        return backend.url_for(caller).partition("?")[0]
    except (ValueError, MissingSecret) as error:
        raise Failure(
            "backend_down", "The backend has no address for this user.", detail=str(error)
        ) from None


async def _imported(name: str) -> ModuleType:
    """Their libraries are slow to import, so they load at first use, off the event loop."""
    return await asyncio.to_thread(importlib.import_module, f"gateway.accounts.{name}")
