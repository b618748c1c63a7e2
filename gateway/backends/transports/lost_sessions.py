"""Finds out whether a legacy HTTP server has forgotten a session, as it does when it restarts.

The specification has the server answer 404. Real ones also answer 400, 401, 403, 500, or 200 with an error,
and any of these may just as well be about the call or the credential. So a `ping` decides.

A server that is shutting down may give that same answer to a call that it has begun, and the protocol has no
way to tell the two apart. So a tool call counts as turned away only if nothing suggests that it was begun.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from gateway.backends.transports.cookies import Cookies
from gateway.backends.transports.http_client import HttpClient, Response, is_stream
from gateway.backends.transports.replies import decode_reply
from gateway.base.tasks import SingleFlight
from gateway.protocol.errors import Failure
from gateway.protocol.messages import encode, object_at, request
from gateway.protocol.sse import EventParser
from gateway.workers.jobs import LARGE

SESSION = "Mcp-Session-Id"
CHECK_SECONDS = 3
REFUSAL_SECONDS = 0.5
REFUSAL_ROUND_TRIPS = 4
"""A refusal comes within that time and this many times a ping's, which allows for a new TLS connection."""
INITIALIZED = {"jsonrpc": "2.0", "method": "notifications/initialized"}

_ABOUT_SESSION = re.compile(r"session|initiali[sz]", re.IGNORECASE)

Send = Callable[[str, str | None, bytes | None, Cookies], Coroutine[Any, Any, Response]]
"""Makes a request with a method, a session's id, a body and cookies."""

Verdict = Literal["alive", "lost", "turned_away"]
"""What has become of a session. With `turned_away` it is lost, and the request may be sent again."""


class Answer(NamedTuple):
    """How a server has answered: its status and, with 200 or 400, the message of any JSON-RPC error."""

    status: int
    error: str | None = None

    @property
    def shows_call_did_not_run(self) -> bool:
        """With a vaguer answer, the call may have run and be what ended the session."""
        return 400 <= self.status < 500 or bool(_ABOUT_SESSION.search(self.error or ""))


class SessionCheck:
    """Checks one session. It sends only `ping` and the handshake, and never a call."""

    def __init__(
        self, client: HttpClient, send: Send, session: str, cookies: Cookies, initialize: bytes
    ) -> None:
        self._client = client
        self._send = send
        self._session = session
        self._cookies = cookies
        self._initialize = initialize
        self._checks: SingleFlight[Verdict] = SingleFlight()
        self._ping_tells_errors_apart = True
        self._ping_seconds = 0.0
        self._stream_ended_at = 0.0
        self.is_in_doubt = False
        """Whether the session's GET stream has ended, with no sign since then that the session lives."""

    def note_stream_ended(self) -> None:
        """Call it whenever the session's GET stream ends, as it does when its server stops."""
        self._stream_ended_at, self.is_in_doubt = time.monotonic(), True

    async def judge_before_sending(self) -> Verdict:
        """Settles a doubt with a ping, as a server that has just started may refuse a call too slowly."""
        return await self._checks.run(None, self._check_before_sending)

    async def _check_before_sending(self) -> Verdict:
        with suppress(Failure, TimeoutError):
            async with asyncio.timeout(CHECK_SECONDS):
                pinged = await self._ping(self._session, self._cookies)
            is_about_session = _ABOUT_SESSION.search(pinged.error or "")
            if pinged.status == 404 or (pinged.status == 400 and is_about_session):
                return "turned_away"
        self.is_in_doubt = False
        return "alive"

    async def judge_tool_call(self, answer: Answer, sent_at: float) -> Verdict:
        """As `judge`, for the one kind of request that it may be harmful to repeat."""
        seconds = time.monotonic() - sent_at
        verdict = await self.judge(answer)
        was_slow = seconds > REFUSAL_SECONDS + REFUSAL_ROUND_TRIPS * self._ping_seconds
        session_ended_during_call = self._stream_ended_at > sent_at
        return "lost" if verdict == "turned_away" and (was_slow or session_ended_during_call) else verdict

    async def judge(self, answer: Answer) -> Verdict:
        """Finds out whether a request got this answer because the session is gone."""
        if answer.status == 429 or answer.status > 500 or 300 <= answer.status < 400:
            return "alive"
        if answer.status < 300 and not self._ping_tells_errors_apart:
            return "alive"
        return await self._checks.run(answer, lambda: self._check(answer))

    async def _check(self, answer: Answer) -> Verdict:
        with suppress(Failure, TimeoutError):
            async with asyncio.timeout(CHECK_SECONDS):
                began = time.monotonic()
                pinged = await self._ping(self._session, self._cookies)
                self._ping_seconds = time.monotonic() - began
                if answer.status in (400, 404) and pinged == answer:
                    return "turned_away"
                if answer.status == 404:
                    return "alive" if pinged.status == 200 else "lost"
                if answer.status == 400:
                    return "lost" if pinged.status in (400, 404) else "alive"
                if pinged != answer:
                    # If 404 is how this server refuses an old session, the request came while it was alive.
                    return "lost" if pinged.status == 404 else "alive"
                # An expired token would fail the ping too, and must not cost the user their session.
                if await self._new_session_does_better(answer):
                    return "turned_away" if answer.shows_call_did_not_run else "lost"
        if answer.status < 300:
            # The server ignores `ping`, or has one error for everything. Its errors need not wait again.
            self._ping_tells_errors_apart = False
        return "lost" if answer.status == 404 else "alive"

    async def _new_session_does_better(self, answer: Answer) -> bool:
        cookies = Cookies()
        async with await self._send("POST", None, self._initialize, cookies) as response:
            session = response.headers.get(SESSION)
            if await self._read(response) != Answer(200):
                return False
        try:
            (await self._send("POST", session, encode(INITIALIZED), cookies)).release()
            return await self._ping(session, cookies) != answer
        finally:
            if session and session != self._session:
                with suppress(Failure, TimeoutError):
                    async with asyncio.timeout(1):
                        (await self._send("DELETE", session, None, cookies)).release()

    async def _ping(self, session: str | None, cookies: Cookies) -> Answer:
        ping = encode(request(secrets.token_hex(8), "ping", {}))
        async with await self._send("POST", session, ping, cookies) as response:
            return await self._read(response)

    async def _read(self, response: Response) -> Answer:
        if response.status >= 300 and response.status != 400:
            return Answer(response.status)
        data, status = bytearray(), 400 if response.status == 400 else 200
        if is_stream(response):
            async for event in self._client.events(response, EventParser(self._client.max_size)):
                if event.name == b"message":
                    data = event.data
                    break
        else:
            data = await self._client.body(response)
        if len(data) > LARGE:  # No server's refusal of a ping is.
            return Answer(status)
        with suppress(ValueError):
            return Answer(status, error_message(decode_reply(data)))
        return Answer(status)


def error_message(message: Any) -> str | None:
    """Returns the text of a JSON-RPC error response, or None for any other message."""
    error = object_at(message, "error") if type(message) is dict else None
    return str(error.get("message")) if error else None
