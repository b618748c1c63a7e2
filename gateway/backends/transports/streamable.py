"""The Streamable HTTP transport, of both eras."""

import asyncio
import re
import time
from collections.abc import Coroutine
from contextlib import suppress
from types import CoroutineType
from typing import Any

from gateway.backends.transports.cookies import Cookies
from gateway.backends.transports.http import GET, POST, HttpTransport
from gateway.backends.transports.http_client import Response, is_stream
from gateway.backends.transports.http_failures import advice_to_wait, failure_for
from gateway.backends.transports.interface import NotSent, Receiver, backend_lost, bad_reply, cancellation
from gateway.backends.transports.lost_sessions import SESSION, Answer, SessionCheck, Verdict, error_message
from gateway.backends.transports.replies import as_integer, id_of_unreadable
from gateway.base.backoff import back_off
from gateway.base.tasks import spawn, supervise
from gateway.base.timers import timers
from gateway.protocol.errors import METHOD_NOT_FOUND, Failure
from gateway.protocol.messages import Json, without
from gateway.protocol.sse import EventParser

RESUME_ATTEMPTS = 4

_SESSION_ID = re.compile(r"[ -~]{1,16384}")


class StreamableHttp(HttpTransport):
    """Sends each request as a POST. In a legacy session, it also holds a GET stream open."""

    has_call_streams = True
    _in_session = False
    _session_check: SessionCheck | None = None

    @property
    def has_session(self) -> bool:
        return SESSION in self._session_headers

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver

    async def _exchange(
        self, request_id: int, body: bytes, headers: dict[str, str], cookies: Cookies
    ) -> None:
        parser, is_legacy = None, "Mcp-Method" not in headers
        replies = self._reply_reader(request_id)
        if self._session_check and self._session_check.is_in_doubt:
            self._give_up_if_lost(await self._session_check.judge_before_sending())
        sent_at = time.monotonic()
        response = await self._send("POST", POST | headers, body, cookies)
        try:
            if response.status >= 300:
                await self._rejected(response, request_id, is_legacy, sent_at)
                return
            if is_legacy and not self._in_session:
                self._adopt_session(response, body)
            if is_stream(response):
                parser = EventParser(self._client.max_size)
                await self._read(response, parser, request_id, sent_at)
            elif data := await self._client.body(response, replies):
                try:
                    message = replies.decode(data)
                    if type(message) is CoroutineType:
                        message = await message
                except ValueError as error:
                    raise _unreadable(data, error) from None
                if self._in_session and type(message) is dict and "error" in message:
                    await self._check_error(message, request_id, sent_at)
                self._receiver.received(message, request_id)
            elif response.status == 202 and self._listening and not self._listening.done():
                return  # Some servers send every answer on the session's GET stream.
        finally:
            response.release()  # `async with` would release it twice, on every call.
        if parser and is_legacy:
            await self._resume(parser, request_id)
        if self._receiver.is_open(request_id):
            raise backend_lost(
                "the reply ended with no answer that has the request's id. Look in the server's log, and at "
                "the time limit of any proxy in front of it"
            )

    def _adopt_session(self, response: Response, initialize: bytes) -> None:
        session = response.headers.get(SESSION, "")
        if _SESSION_ID.fullmatch(session):
            self._session_headers[SESSION] = session
            self._session_check = SessionCheck(
                self._client, self._send_in, session, self._cookies, initialize
            )

    def _send_in(
        self, method: str, session: str | None, body: bytes | None, cookies: Cookies
    ) -> Coroutine[Any, Any, Response]:
        """Makes a request in the given session, which need not be ours, or in none."""
        headers = self._configured_headers() | POST | self.credentials
        if session:
            headers |= self._session_headers | {SESSION: session}
        return self._client.send(method, self._url, headers, body, cookies)

    async def _check_session(self, answer: Answer, request_id: int, sent_at: float) -> None:
        """Gives up the session if it is lost. Then raises NotSent, if the request may be sent again."""
        if not (self._in_session and self._session_check):
            return
        call = self._receiver.call_of(request_id)
        if call and call.method != "tools/call":
            verdict = await self._session_check.judge(answer)
        else:
            verdict = await self._session_check.judge_tool_call(answer, sent_at)
        self._give_up_if_lost(verdict)
        if verdict == "lost" and 400 <= answer.status < 500:
            raise backend_lost(f"HTTP {answer.status}: the server has lost the session, perhaps mid-call")

    def _give_up_if_lost(self, verdict: Verdict) -> None:
        if verdict != "alive":
            self._receiver.outdated()
        if verdict == "turned_away":
            detail = (
                "the server has forgotten the session. If it runs as several processes, its load balancer "
                "must keep each session on one"
            )
            raise NotSent("backend_down", "The backend has lost its session. Try again.", detail=detail)

    async def _check_error(self, message: Json, request_id: int, sent_at: float) -> None:
        text = error_message(message)
        if text is not None and message["error"].get("code") != METHOD_NOT_FOUND:
            await self._check_session(Answer(200, text), request_id, sent_at)

    async def _rejected(self, response: Response, request_id: int, is_legacy: bool, sent_at: float) -> None:
        if response.status != 400:
            await self._check_session(Answer(response.status), request_id, sent_at)
        if response.status in (401, 403):
            raise failure_for(response)
        message: Json = {}
        text = None
        with suppress(ValueError, Failure):
            decoded = await self._reply_reader(request_id).decode_and_wait(await self._client.body(response))
            text = error_message(decoded)
            if text is not None and as_integer(decoded["error"].get("code")) is not None:
                message = decoded
        if response.status == 400:  # It has many meanings, so its words count too.
            await self._check_session(Answer(400, text), request_id, sent_at)
        is_addressed = as_integer(message.get("id")) == request_id
        if response.status in (400, 404, 405) and not self._in_session and not is_addressed:
            self._receiver.rejected_as_wrong_era(request_id)
        # A server that turns a request away unread cannot repeat its id, but its words name the cause.
        is_unaddressed_error = bool(message) and as_integer(message.get("id")) is None
        if not (is_addressed or (is_legacy and response.status == 400 and is_unaddressed_error)):
            raise failure_for(response)
        if wait := advice_to_wait(response):
            message["error"]["message"] = f"{error_message(message)} ({wait})"
        self._receiver.received(without(message, "method") | {"jsonrpc": "2.0", "id": request_id}, request_id)

    async def _read(
        self, response: Response, parser: EventParser, request_id: int, sent_at: float = 0
    ) -> None:
        """Reads a request's own stream. `sent_at` is left out when a stream is resumed."""
        close_timer, replies, is_first = None, self._reply_reader(request_id), sent_at > 0
        async for event in self._client.events(response, parser, replies):
            if event.name == b"message":
                try:
                    message = replies.decode(event.data)
                    if type(message) is CoroutineType:
                        message = await message
                except ValueError as error:
                    if id_of_unreadable(event.data) == request_id:
                        raise bad_reply(str(error)) from None
                    continue  # Such as a keep-alive, or `[DONE]`.
                if is_first and self._in_session and type(message) is dict and "error" in message:
                    await self._check_error(message, request_id, sent_at)
                is_first = False
                self._receiver.received(message, request_id)
            # Reading to the end lets the connection be reused. A server gets one second after its answer to
            # end the stream.
            if close_timer is None and not self._receiver.is_open(request_id):
                stop = self._requests[request_id].cancel if request_id in self._requests else response.close
                close_timer = timers.after(1, stop)
        if close_timer:
            close_timer.pop(stop, None)

    async def _resume(self, parser: EventParser, request_id: int) -> None:
        """Reconnects for the rest of a stream, which a legacy server may close before it has answered."""
        failures = 0
        while parser.last_id and self._receiver.is_open(request_id) and failures < RESUME_ATTEMPTS:
            await asyncio.sleep(max(back_off(2 * failures), (parser.retry_ms or 0) / 1000, 0.05))
            try:
                response = await self._get(parser)
            except Failure:
                failures += 1
                continue
            async with response:
                if is_stream(response):
                    failures = 0
                    await self._read(response, parser, request_id)
                elif _may_pass(response.status):
                    failures += 1
                else:
                    return

    def _get(self, parser: EventParser) -> Coroutine[Any, Any, Response]:
        resume = {"Last-Event-ID": parser.last_id.decode(errors="replace")} if parser.last_id else {}
        return self._send("GET", GET | self.credentials | resume)

    def cancel(self, request_id: int) -> None:
        if self._in_session:
            self.send_one_way(cancellation(request_id))
        self._stop_reading(request_id)

    async def begin_session(self, version: str) -> None:
        self._in_session = True
        self._session_headers["MCP-Protocol-Version"] = version
        listening = asyncio.Event()
        self._listening = supervise("backend_stream", lambda: self._listen(listening))
        # Some servers send no headers before their first event.
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await listening.wait()

    async def _listen(self, listening: asyncio.Event) -> None:
        """Holds the session's GET stream open."""
        parser = EventParser(self._client.max_size, cuts=True)
        failures, worked = 0, False
        while True:
            try:
                async with await self._get(parser) as response:
                    listening.set()
                    if is_stream(response):
                        failures, worked = 0, True
                        await self._read_session_stream(response, parser)
                    elif worked and await self._shows_session_ended(response.status):
                        self._receiver.outdated()
                        return
                    elif response.status in (401, 403) or (worked and response.status == 400):
                        raise failure_for(response)
                    # Some servers refuse the stream until they have `notifications/initialized`.
                    elif not _may_pass(response.status) and (failures > 1 or response.status != 400):
                        return
            except Failure:
                listening.set()
                parser = EventParser(self._client.max_size, cuts=True)
                self._receiver.interrupted()
            failures += 1
            await asyncio.sleep(max(back_off(failures), (parser.retry_ms or 0) / 1000))

    async def _read_session_stream(self, response: Response, parser: EventParser) -> None:
        replies = self._reply_reader()
        if self._session_check:
            self._session_check.is_in_doubt = False
        try:
            async for event in self._client.events(response, parser, replies):
                if event.is_cut:
                    self._receiver.interrupted()  # It may have been a notification.
                if event.name == b"message":
                    await self._receive_shared(event, replies)
        finally:
            if self._session_check:
                self._session_check.note_stream_ended()

    async def _shows_session_ended(self, status: int) -> bool:
        """Judges the refusal of a GET stream. With 400, the server may only think that the last is open."""
        if status == 400 and self._session_check:
            return await self._session_check.judge(Answer(status)) != "alive"
        return status in (400, 404, 405)

    async def close(self) -> None:
        await super().close()
        if SESSION in self._session_headers:
            await asyncio.wait([spawn(self._deliver("DELETE"))], timeout=1)


def _may_pass(status: int) -> bool:
    """Whether a GET that was refused with this status is worth another try."""
    return status >= 500 or status in (408, 409, 429)


def _unreadable(body: bytearray, error: ValueError) -> Failure:
    if body[:1024].lstrip().startswith(b"<"):
        return bad_reply("the reply is a web page. Check `url`, whose path is often /mcp")
    return bad_reply(str(error))
