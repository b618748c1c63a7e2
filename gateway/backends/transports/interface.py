"""What a transport does, and what it reports."""

from collections.abc import Awaitable
from typing import Any, Protocol

from gateway.backends.call import Call
from gateway.backends.transports.replies import id_of_unreadable
from gateway.protocol.errors import Failure
from gateway.protocol.messages import Json, notification
from gateway.sandbox.limits import Usage


class Receiver(Protocol):
    """What a transport reports to. `RpcConnection` implements it."""

    def received(self, message: Any, during: int | None = None) -> None:
        """Takes a message. `during` is the id of the request on whose own stream it came, if any."""

    def failed(self, request_id: int, failure: Failure) -> None: ...

    def is_open(self, request_id: int) -> bool: ...

    def call_of(self, request_id: int) -> Call | None:
        """Returns the call that an open request belongs to."""

    def interrupted(self) -> None:
        """Reports that notifications outside of calls may have been missed."""

    def outdated(self) -> None:
        """Reports that new calls need a new connection. Open ones may still finish."""

    def rejected_as_wrong_era(self, request_id: int) -> None:
        """Reports that a request was rejected in the way that a server of the other era would reject it."""

    def closed(self, failure: Failure) -> None: ...


class Transport(Protocol):
    """Carries JSON-RPC messages to and from one instance."""

    credentials: dict[str, str]
    """The credential headers of the latest call. They are used for whatever is sent outside of a call."""
    has_call_streams: bool
    """Whether each request has its own response stream, which shows the call that a message belongs to."""

    @property
    def has_session(self) -> bool:
        """Whether the backend may remember things that end with this connection."""

    @property
    def pid(self) -> int | None:
        """The id of the child process, if there is one."""

    def usage(self) -> Usage | None:
        """Returns what a child uses of this host, if known. It reads /proc, so call it in a thread."""

    async def open(self, receiver: Receiver) -> None: ...

    def request(self, message: Json, call: Call, headers: dict[str, str]) -> None: ...

    def send_one_way(self, message: Json) -> Awaitable[None] | None:
        """Sends a notification or a response. If later messages could overtake it, await the result."""

    def cancel(self, request_id: int) -> None: ...

    async def begin_session(self, version: str) -> None:
        """Called by the handshake adapter, once `initialize` is answered."""

    async def close(self) -> None: ...


class NotSent(Failure):
    """The backend turned the request away unread, so it is safe to send it again."""


class CredentialRefused(Failure):
    """The backend has answered 401 or 403."""

    def __init__(
        self,
        status: int,
        advice: str,
        message: str = "The backend did not accept the gateway's credential. Tell the gateway's operator.",
    ) -> None:
        super().__init__("backend_auth", message, detail=f"HTTP {status}: {advice}")
        self.backend_status = status


def backend_down(detail: str) -> Failure:
    """Returns the failure for a call that has certainly not run."""
    return Failure("backend_down", "The backend is unavailable. Try again later.", detail=detail)


def backend_lost(detail: str) -> Failure:
    """Returns the failure for a call that may have run."""
    return Failure(
        "backend_down",
        "The backend stopped before it answered. The call may have run, so check before you repeat it.",
        detail=detail,
    )


def bad_reply(detail: str) -> Failure:
    return Failure(
        "bad_reply",
        "The backend's reply could not be read. The call may have run, so check before you repeat it.",
        detail=detail,
    )


def internal_failure(error: Exception) -> Failure:
    """Returns the failure for a bug. It names only the type, as an exception's text may hold a secret."""
    return Failure(
        "internal", "The gateway failed on this request. Its log has the cause.", detail=type(error).__name__
    )


def too_large(limit: int) -> Failure:
    message = (
        f"The reply is larger than the {limit} bytes that the gateway reads. The call did run. Ask for less "
        "at a time."
    )
    return Failure(
        "output_size", message, detail=f"a reply is over {limit} bytes. Raise `server.message_size`"
    )


def cancellation(request_id: int) -> Json:
    return notification("notifications/cancelled", {"requestId": request_id})


def fail_request_of(receiver: Receiver, unreadable: bytes | bytearray, failure: Failure) -> None:
    """Fails the request that an oversized or broken message answers, if it shows which that is."""
    request_id = id_of_unreadable(unreadable)
    if request_id is not None:
        receiver.failed(request_id, failure)
