"""One authenticated HTTP request to the MCP endpoint, as the adapters get it."""

import asyncio
from contextlib import suppress

from gateway.auth.context import CallerContext
from gateway.clients.envelope import ClientMessage
from gateway.pipeline.encoded_result import EncodedResult
from gateway.pipeline.request import ClientChannel, Request, RequestControl, Result
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import Json, response
from gateway.web.reply import Reply

MAX_HOLD_SECONDS = 45
"""Clients and proxies commonly give up after 60 s without a first byte."""
POLL_SECONDS = 0.1
FIRST_ANSWER_SECONDS = 1
"""The time that a newly started backend is given to reject the call."""


class HttpExchange(CallerContext, frozen=True, eq=False):
    """The caller, the request's headers, and the reply to it."""

    headers: dict[bytes, bytes]
    reply: Reply
    control: RequestControl

    def request(
        self, message: ClientMessage, channel: ClientChannel, session: str = "", is_stream: bool = False
    ) -> Request:
        """What the pipeline is given. It has neither the headers nor the reply."""
        return Request(
            self.caller,
            self.limits,
            self.audit,
            self.authorization,
            session,
            message.id,
            message.method,
            message.params,
            channel,
            self.control,
            is_stream,
        )

    async def wait_until_backend_has_started(self) -> None:
        """Holds the HTTP status of a slow reply back while the backend starts.

        A slow reply becomes a stream, whose status is always 200. But only the started backend can show
        that a call needs more scopes (403), or headers or capabilities that the client has not sent (400).
        """
        with suppress(TimeoutError, RpcError):
            async with asyncio.timeout(MAX_HOLD_SECONDS):
                waited = False
                while self.audit.lists_awaited:
                    waited = True
                    await asyncio.sleep(POLL_SECONDS)
                if self.control.running:
                    # An instance answers this as soon as it has started, on whichever replica it runs.
                    backend, call = self.control.running.backend, self.control.running.call
                    probe = asyncio.ensure_future(backend.send(call.then("server/discover", {})))
                    try:
                        await asyncio.wait([probe], timeout=POLL_SECONDS)
                        waited = waited or not probe.done()
                        await probe
                    finally:
                        probe.cancel()
                if waited:
                    await asyncio.sleep(FIRST_ANSWER_SECONDS)


def response_to(request: Request, result: Result) -> Json:
    if isinstance(result, EncodedResult):
        return response(request.id, result.json)
    return response(request.id, request.channel.shape(result))
