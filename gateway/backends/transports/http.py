"""What the two HTTP transports have in common."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from gateway.backends.call import Call
from gateway.backends.transports.cookies import Cookies
from gateway.backends.transports.http_client import HttpClient, Response
from gateway.backends.transports.interface import (
    Receiver,
    backend_down,
    bad_reply,
    fail_request_of,
    internal_failure,
    too_large,
)
from gateway.backends.transports.large_replies import ReplyReader
from gateway.backends.transports.urls import as_typed
from gateway.base.cache import Cache
from gateway.base.tasks import spawn
from gateway.config.backends import BackendSettings
from gateway.config.template import MissingSecret
from gateway.protocol.errors import Failure
from gateway.protocol.messages import Json, encode
from gateway.protocol.sse import SseEvent
from gateway.sandbox.network.reserved import RESERVED
from gateway.workers.in_flight import BytesInFlight, Owner

MAX_UNDELIVERED = 1024
"""The most notifications and responses that may be on their way to one instance."""
DELIVERY_SECONDS = 10
MAX_USERS_WITH_COOKIES = 1024

POST = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
GET = {"Accept": "text/event-stream"}


class HttpTransport:
    """Sends each message in a request of its own. A subclass says how the responses come back."""

    pid = None
    _receiver: Receiver

    def __init__(
        self, client: HttpClient, settings: BackendSettings, call: Call, in_flight: BytesInFlight
    ) -> None:
        self._in_flight = in_flight
        self.credentials = call.credentials
        self._client = client
        self._settings = settings
        self._caller = call.caller
        try:
            url = settings.url_for(call.caller)
        except (ValueError, MissingSecret) as error:
            raise backend_down(str(error)) from None
        try:
            self._url = as_typed(url)
        except ValueError:
            raise backend_down("`url` is not a valid URL once its references are filled in") from None
        if settings.url and settings.url.names:
            RESERVED.callers_backends.note(call.caller)
        self._cookies = Cookies()
        self._cookies_by_user: Cache[tuple[str, bool], Cookies] = Cache(2 * MAX_USERS_WITH_COOKIES)
        self._session_headers: dict[str, str] = {}
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._deliveries: set[asyncio.Task[None]] = set()
        self._listening: asyncio.Task[None] | None = None

    @property
    def has_session(self) -> bool:
        return True

    def usage(self) -> None:
        """Returns None, since the server runs elsewhere."""

    def request(self, message: Json, call: Call, headers: dict[str, str]) -> None:
        is_stateless = "Mcp-Method" in headers
        cookies = self._cookies_of(call) if is_stateless else self._cookies
        self._requests[message["id"]] = spawn(
            self._run(message["id"], encode(message), call.credentials | headers, cookies)
        )

    def _cookies_of(self, call: Call) -> Cookies:
        """Users share the instance of a stateless backend, and a cookie must not carry state between them.

        They share its lists too, so a list is never read with the cookies that a user's calls have been set.
        """
        is_shared_list = call.method.endswith("/list") and not call.instance_key.user
        key = (call.caller.key, is_shared_list)
        cookies = self._cookies_by_user.get(key)
        if cookies is None:
            cookies = Cookies()
            self._cookies_by_user.put(key, cookies, self._settings.idle)
        return cookies

    async def _run(self, request_id: int, body: bytes, headers: dict[str, str], cookies: Cookies) -> None:
        try:
            await self._exchange(request_id, body, headers, cookies)
        except Failure as failure:
            self._receiver.failed(request_id, failure)
        except Exception as error:
            # The call would otherwise wait for its timeout.
            self._receiver.failed(request_id, internal_failure(error))
            raise
        finally:
            self._requests.pop(request_id, None)

    async def _exchange(
        self, request_id: int, body: bytes, headers: dict[str, str], cookies: Cookies
    ) -> None:
        raise NotImplementedError

    def send_one_way(self, message: Json) -> asyncio.Task[None] | None:
        if len(self._deliveries) >= MAX_UNDELIVERED:
            return None
        task = spawn(self._deliver("POST", encode(message)))
        self._deliveries.add(task)
        task.add_done_callback(self._deliveries.discard)
        return task

    async def _deliver(self, method: str, body: bytes | None = None) -> None:
        with suppress(Failure, TimeoutError):
            async with asyncio.timeout(DELIVERY_SECONDS):
                (await self._send(method, POST | self.credentials, body)).release()

    def _send(
        self, method: str, headers: dict[str, str], body: bytes | None = None, cookies: Cookies | None = None
    ) -> Coroutine[Any, Any, Response]:
        headers = self._configured_headers() | self._session_headers | headers
        return self._client.send(method, self._url, headers, body, cookies or self._cookies)

    def _configured_headers(self) -> dict[str, str]:
        try:
            return {name: value.render(self._caller) for name, value in self._settings.headers.items()}
        except MissingSecret as missing:
            raise backend_down(str(missing)) from None

    def _reply_reader(self, request_id: int = 0) -> ReplyReader:
        """For the response to one request, or else for a stream that all calls share."""
        call = self._receiver.call_of(request_id)
        caller = call.caller if call else self._caller
        return ReplyReader(self._receiver, self._in_flight, Owner(caller.tenant, caller.user))

    async def _receive_shared(self, event: SseEvent, replies: ReplyReader) -> None:
        """Takes an event of a stream that all calls share. An unreadable one fails its own call alone."""
        if event.is_cut:
            fail_request_of(self._receiver, event.data, too_large(self._client.max_size))
            return
        try:
            message = await replies.decode_and_wait(event.data)
        except ValueError as error:
            fail_request_of(self._receiver, event.data, bad_reply(str(error)))
        else:
            self._receiver.received(message)

    def _stop_reading(self, request_id: int) -> None:
        if task := self._requests.pop(request_id, None):
            task.cancel()

    async def close(self) -> None:
        for task in filter(None, (*self._requests.values(), self._listening)):
            task.cancel()
        if self._deliveries:
            await asyncio.wait(self._deliveries, timeout=1)
