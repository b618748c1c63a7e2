"""HTTP requests to a backend. Each is built from the config alone."""

import asyncio
import ssl
from collections.abc import AsyncIterator

import aiohttp
from yarl import URL

from gateway.backends.descriptors import Descriptors
from gateway.backends.transports.cookies import Cookies
from gateway.backends.transports.http_failures import describe, is_encoding_error
from gateway.backends.transports.interface import backend_down, backend_lost, bad_reply, too_large
from gateway.backends.transports.large_replies import ReplyReader
from gateway.backends.transports.urls import within_origin
from gateway.base.proxies import Proxies
from gateway.config.backends import BackendSettings
from gateway.protocol.errors import Failure
from gateway.protocol.identity import IDENTITY
from gateway.protocol.sse import EventParser, EventTooLarge, SseEvent
from gateway.workers.pacing import rest

CONNECT_SECONDS = 10
# Servers commonly close an idle connection after 5 s, and a POST that meets the close cannot be resent.
IDLE_CONNECTION_SECONDS = 4
MAX_REDIRECTS = 5
MAX_HEADER_SIZE = 100 * 2**10

_MANY_LINES, _SLICE_SIZE = 128, 2048
"""Each line of a stream costs microseconds. So a chunk of many is taken in slices, with turns for others."""

Response = aiohttp.ClientResponse

_BEFORE_SENDING = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    ValueError,
)


class HttpClient:
    """One connection pool for all instances of a backend."""

    def __init__(self, settings: BackendSettings, max_size: int, descriptors: Descriptors) -> None:
        self.max_size = max_size
        self._proxies = Proxies(settings.proxy.render() if settings.proxy else None)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                keepalive_timeout=IDLE_CONNECTION_SECONDS,
                ssl=_tls_context(settings) or True,
                socket_factory=lambda address: descriptors.new_socket(*address[:3]),
            ),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=MAX_HEADER_SIZE,
            # Some servers compress all the same. aiohttp inflates a piece at a time, as the reply is read.
            headers={"Accept-Encoding": "identity", "User-Agent": IDENTITY["name"]},
        )

    async def send(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None, cookies: Cookies
    ) -> Response:
        """Makes a request, and returns the response, which the caller must release.

        It follows redirects that stay on the URL's origin and ask for the same request again.
        """
        redirects = 0
        while True:
            response = await self._request(method, url, cookies.added_to(headers, url), body)
            if "Set-Cookie" in response.headers:
                cookies.keep(response)
            if response.status < 300 or redirects == MAX_REDIRECTS:
                return response
            target = _redirect_target(method, url, response)
            if target is None:
                return response
            response.release()
            url, redirects = target, redirects + 1

    async def _request(self, method: str, url: URL, headers: dict[str, str], body: bytes | None) -> Response:
        try:
            proxy = await self._proxies.for_any_host(str(url)) if self._proxies.are_set else None
            return await self._session.request(
                method, url, headers=headers, data=body, allow_redirects=False, proxy=proxy
            )
        except _BEFORE_SENDING as error:
            raise backend_down(describe(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise _broken_reply(error) from None

    async def body(self, response: Response, replies: ReplyReader | None = None) -> bytearray:
        body = bytearray()
        while chunk := await _read(response):
            body += chunk
            if len(body) > self.max_size:
                raise too_large(self.max_size)
            if replies and (room := replies.wait_for_room(len(body))):
                await room
            if response.content.at_eof():
                break
        return body

    async def events(
        self, response: Response, parser: EventParser, replies: ReplyReader | None = None
    ) -> AsyncIterator[SseEvent]:
        """Yields the events of a stream until it ends or breaks off."""
        parser.restart()
        unread = b""
        try:
            while chunk := unread or await _read(response):
                if unread:
                    unread = b""
                    await rest()
                if len(chunk) > _SLICE_SIZE and chunk.count(b"\n") + chunk.count(b"\r") > _MANY_LINES:
                    chunk, unread = chunk[:_SLICE_SIZE], chunk[_SLICE_SIZE:]
                for event in parser.feed(chunk):
                    yield event
                    if replies:
                        replies.end_message()
                if replies and (room := replies.wait_for_room(parser.unfinished_size)):
                    await room
        except EventTooLarge:
            raise too_large(self.max_size) from None
        except Failure as failure:
            if failure.reason == "bad_reply":
                raise

    async def close(self) -> None:
        await self._session.close()


def is_stream(response: Response) -> bool:
    media_type = response.headers.get("Content-Type", "").lower()
    return response.status < 300 and media_type.startswith("text/event-stream")


def _redirect_target(method: str, url: URL, response: Response) -> URL | None:
    # After a 301, 302 or 303, a POST may already have run.
    followed = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
    location = response.headers.get("Location")
    return within_origin(url, location) if location and response.status in followed else None


async def _read(response: Response) -> bytes:
    try:
        if "Content-Encoding" in response.headers:
            # One packet can inflate to many pieces, which would be read without a turn for anyone else.
            await asyncio.sleep(0)
        return await response.content.readany()
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise _broken_reply(error) from None


def _broken_reply(error: Exception) -> Failure:
    return bad_reply(describe(error)) if is_encoding_error(error) else backend_lost(describe(error))


def _tls_context(settings: BackendSettings) -> ssl.SSLContext | None:
    if not settings.tls:
        return None
    try:
        return settings.tls.client_context()
    except OSError as error:
        raise backend_down(f"the files under `tls` cannot be used: {settings.tls.problem or error}") from None
