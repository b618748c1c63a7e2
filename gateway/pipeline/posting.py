"""Posts JSON to a service that the operator has named: an outside check, or the webhook for approvals."""

import asyncio
import importlib
import io
import ssl
from typing import TYPE_CHECKING, NamedTuple

from gateway.base.cache import Cache
from gateway.base.proxies import Proxies
from gateway.config.backends import TlsSettings
from gateway.protocol.identity import IDENTITY

if TYPE_CHECKING:
    import aiohttp

MAX_ANSWER_SIZE = 256 * 2**10
MAX_CONNECTIONS = 256
"""To one service. Further requests wait for a connection, within their own time limit."""
IDLE_CONNECTION_SECONDS = 4
"""Servers commonly close an idle connection after 5 s, and a request that meets the close fails."""
TLS_FILES_SECONDS = 300
"""Certificates are read again after this long, since they may have been renewed."""


class NoAnswer(Exception):
    """The service gave no usable answer. The message is for the operator, and never quotes the URL."""


class HttpAnswer(NamedTuple):
    """A service's response."""

    status: int
    body: bytes


class Poster:
    """One connection pool, made at the first request. It keeps no cookies, and follows no redirect."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._proxies: Proxies | None = None
        self._tls_contexts: Cache[TlsSettings, ssl.SSLContext] = Cache(64)

    async def post(
        self, url: str, body: bytes, headers: dict[str, str], seconds: float, tls: TlsSettings | None = None
    ) -> HttpAnswer:
        """Raises NoAnswer unless the whole response has come within `seconds`."""
        # These are slow to import, and a gateway with stdio backends alone has no other use for them.
        if self._session is None:
            await asyncio.to_thread(importlib.import_module, "gateway.backends.transports.http_failures")
        import aiohttp

        from gateway.backends.transports.http_failures import describe

        if self._session is None or self._proxies is None:
            self._proxies = Proxies()
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, limit_per_host=MAX_CONNECTIONS, keepalive_timeout=IDLE_CONNECTION_SECONDS
                ),
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"Content-Type": "application/json", "User-Agent": IDENTITY["name"]},
            )
        try:
            async with asyncio.timeout(seconds):
                proxy = await self._proxies.for_any_host(url) if self._proxies.are_set else None
                context = await self._tls_context(tls) if tls else True
                # aiohttp writes a file a piece at a time, but bytes all at once.
                data = io.BytesIO(body) if len(body) > MAX_ANSWER_SIZE else body
                async with self._session.post(
                    url, data=data, headers=headers, proxy=proxy, ssl=context, allow_redirects=False
                ) as response:
                    return HttpAnswer(response.status, await _read(response))
        except TimeoutError:
            raise NoAnswer(f"no answer came within {seconds:g} s") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            raise NoAnswer(describe(error)) from None

    async def _tls_context(self, tls: TlsSettings) -> ssl.SSLContext:
        context = self._tls_contexts.get(tls)
        if context is None:
            try:
                context = await asyncio.to_thread(tls.client_context)
            except OSError as error:
                raise NoAnswer(f"the files under `tls` cannot be used: {tls.problem or error}") from None
            self._tls_contexts.put(tls, context, TLS_FILES_SECONDS)
        return context

    async def close(self) -> None:
        if self._session:
            await self._session.close()


async def _read(response: "aiohttp.ClientResponse") -> bytes:
    body = b""
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_ANSWER_SIZE:
            raise NoAnswer(f"the answer has more than {MAX_ANSWER_SIZE} bytes")
    return body
