"""The deprecated HTTP+SSE transport."""

import asyncio

from gateway.backends.transports.cookies import Cookies
from gateway.backends.transports.http import GET, POST, HttpTransport
from gateway.backends.transports.http_client import is_stream
from gateway.backends.transports.http_failures import failure_for
from gateway.backends.transports.interface import (
    Receiver,
    backend_down,
    backend_lost,
    cancellation,
)
from gateway.backends.transports.urls import within_origin
from gateway.base.tasks import spawn
from gateway.protocol.errors import Failure
from gateway.protocol.sse import EventParser


class HttpWithSse(HttpTransport):
    """One GET stream carries all that the server says; its first event names where to POST."""

    has_call_streams = False

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        announced = asyncio.get_running_loop().create_future()
        self._listening = spawn(self._listen(announced))
        if failure := await announced:
            raise failure

    async def _listen(self, announced: asyncio.Future[Failure | None]) -> None:
        failure = backend_lost("the event stream ended")
        try:
            async with await self._send("GET", GET | self.credentials) as response:
                if response.status >= 300 and response.status not in (400, 404, 405, 406):
                    raise failure_for(response)
                if not is_stream(response):
                    raise backend_down(
                        f"HTTP {response.status} in place of an event stream. Check `url`, whose path is "
                        "often /sse. For a Streamable HTTP server, remove `type: sse`"
                    )
                parser = EventParser(self._client.max_size, cuts=True)
                replies = self._reply_reader()
                async for event in self._client.events(response, parser, replies):
                    if event.name == b"endpoint" and not announced.done():
                        self._use_endpoint(event.data)
                        announced.set_result(None)
                    elif event.name == b"message":
                        await self._receive_shared(event, replies)
        except Failure as cause:
            failure = cause
        finally:
            # After an unexpected exception too, or the instance would stay in use with nobody reading its
            # stream.
            if not announced.done():
                announced.set_result(failure)
            self._receiver.closed(failure)

    def _use_endpoint(self, endpoint: bytearray) -> None:
        url = within_origin(self._url, endpoint.decode(errors="replace").strip())
        if url is None:
            raise backend_down(
                "the server names an endpoint on another origin, where no credential is sent. "
                "Put the server's own name for itself in `url`, or have it name a path alone"
            )
        self._url = url

    async def _exchange(
        self, request_id: int, body: bytes, headers: dict[str, str], cookies: Cookies
    ) -> None:
        async with await self._send("POST", POST | headers, body, cookies) as response:
            if response.status == 404:
                self._receiver.outdated()
                raise backend_down(
                    "HTTP 404 from the endpoint that the server named: it has lost the session, or is behind "
                    "a proxy that adds a path prefix, which the server must be told of"
                )
            if response.status >= 300:
                raise failure_for(response)
            await self._client.body(response)

    def cancel(self, request_id: int) -> None:
        self.send_one_way(cancellation(request_id))
        self._stop_reading(request_id)

    async def begin_session(self, version: str) -> None:
        """Does nothing, since the stream is the session."""
