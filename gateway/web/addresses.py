"""Finds the client's address behind trusted proxies, and slows an address that floods us with no token.

None of it is in use unless `server.trusted_proxies` is written. Without that, an address may be that of a
proxy, and limiting it would let one client keep all the others from signing in.
"""

import asyncio
import functools
import ipaddress
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.base.cache import Cache
from gateway.config.units import Rate
from gateway.telemetry.metrics import THROTTLED
from gateway.web.connection import DirectHandler, HttpConnection

DELAY_SECONDS = 1
MAX_HOPS = 16
MAX_ENTRY_LENGTH = 64
MAX_ADDRESSES = 50_000
MAX_TOKENS = 100_000
TOKEN_SECONDS = 3600

_REFUSAL = b"Too many requests with no valid token have come from your address. Try again shortly.\n"


class Hop(NamedTuple):
    """A client or a proxy that a request has come through."""

    address: str
    network: str
    """What it is limited by. One IPv6 client has a whole /64 to choose from."""
    is_trusted: bool


class TrustedProxies:
    """Reads X-Forwarded-For, to which each proxy appends the address that it got the request from."""

    def __init__(self, ranges: Iterable[str]) -> None:
        self._networks = [ipaddress.ip_network(each) for each in ranges]
        self._hop = functools.lru_cache(MAX_ADDRESSES)(self._parse)

    def client_of(self, peer: str, forwarded_for: bytes) -> Hop:
        """The last hop that is not trusted. Whatever comes before it, it could have made up."""
        client = self._hop(peer) or Hop(peer, peer, False)
        entries = forwarded_for.rsplit(b",", MAX_HOPS)
        while client.is_trusted and entries:
            entry = entries.pop().strip()
            earlier = self._hop(entry.decode("latin-1")) if len(entry) <= MAX_ENTRY_LENGTH else None
            if earlier is None:
                break
            client = earlier
        return client

    def _parse(self, text: str) -> Hop | None:
        # Some proxies add the client's port.
        if text.startswith("["):
            text = text[1:].partition("]")[0]
        elif text.count(":") == 1:
            text = text.partition(":")[0]
        try:
            address = ipaddress.ip_address(text.partition("%")[0])  # A zone may be any text.
        except ValueError:
            return None
        if address.version == 6 and address.ipv4_mapped:
            address = address.ipv4_mapped
        network = ipaddress.ip_network((address, 64), strict=False) if address.version == 6 else address
        return Hop(str(address), str(network), any(address in each for each in self._networks))


class AddressLimit:
    """The rate limit on each address's requests that have no token which is known to be good.

    A request over the limit is served late, which slows a flood and still lets a neighbour sign in.
    """

    def __init__(self, rate: Rate, max_waiting: int) -> None:
        self.good_tokens: Cache[int, bool] = Cache(MAX_TOKENS)
        """Hashes of Authorization headers. They exempt a request from this limit, and from nothing else."""
        self._rate = rate
        self._refilled_at: Cache[str, float] = Cache(MAX_ADDRESSES)
        self._room = max_waiting

    async def admit(self, client: Hop) -> bool:
        """Returns False, at once, for a request over the limit while too many others are waiting."""
        now, period = time.monotonic(), self._rate.seconds
        backlog = (self._refilled_at.get(client.network) or now) - now + period / self._rate.count
        if backlog <= period + 1e-6:
            self._refilled_at.put(client.network, now + backlog, backlog)
            return True
        if not self._room:
            THROTTLED.labels("refused").inc()
            return False
        THROTTLED.labels("delayed").inc()
        self._room -= 1
        try:
            await asyncio.sleep(DELAY_SECONDS)
        finally:
            self._room += 1
        return True


class AddressedConnection(HttpConnection):
    """A connection that works out each request's client, and applies the limit on its address."""

    def __init__(self, proxies: TrustedProxies, limit: AddressLimit, *others: Any, **named: Any) -> None:
        super().__init__(*others, **named)
        self._proxies = proxies
        self._limit = limit
        self._peer = ""
        self._token: int | None = None
        self._pages: ASGIApp = self.app

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._peer = self.address

    def _find_client(self, fields: dict[bytes, bytes]) -> Hop:
        client = self._proxies.client_of(self._peer, fields.get(b"x-forwarded-for", b""))
        self.address, self.client = client.address, (client.address, 0)
        return client

    async def _serve_directly(self, handler: DirectHandler, fields: dict[bytes, bytes]) -> None:
        client = self._find_client(fields)
        self._token = hash(fields[b"authorization"]) if b"authorization" in fields else None
        is_exempt = self._token is not None and self._limit.good_tokens.get(self._token)
        if not is_exempt and not await self._limit.admit(client):
            handler = _refuse
        await super()._serve_directly(handler, fields)

    def _note_status(self, status: int) -> None:
        if self._token is None:
            return
        good_tokens = self._limit.good_tokens
        if status == 401:
            good_tokens.discard(self._token)
        elif status in (200, 202) and not good_tokens.get(self._token):
            good_tokens.put(self._token, True, TOKEN_SECONDS)

    def answer(self, status: int, headers: bytes, body: bytes) -> None:
        self._note_status(status)
        super().answer(status, headers, body)

    def begin_stream(self, headers: bytes, status: int = 200) -> None:
        self._note_status(status)
        super().begin_stream(headers, status)

    def _start_page(self, fields: dict[bytes, bytes], expects_continue: bool) -> None:
        self.app = functools.partial(self._serve_page, self._find_client(fields))
        super()._start_page(fields, expects_continue)

    async def _serve_page(self, client: Hop, scope: Scope, receive: Receive, send: Send) -> None:
        if await self._limit.admit(client):
            await self._pages(scope, receive, send)
        else:
            await Response(_REFUSAL, 429, {"Retry-After": "1"}, "text/plain")(scope, receive, send)


async def _refuse(connection: HttpConnection, method: str, fields: dict[bytes, bytes]) -> None:
    connection.answer(429, b"content-type: text/plain\r\nretry-after: 1\r\n", _REFUSAL)
