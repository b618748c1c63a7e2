"""A request as the pipeline sees it, and the way back to its client."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import msgspec

from gateway.auth.context import CallerContext
from gateway.backends.backend import Backend
from gateway.backends.call import Call
from gateway.cluster.store import LimitSet
from gateway.pipeline.encoded_result import EncodedResult
from gateway.protocol.errors import Failure, RpcError
from gateway.protocol.messages import Json, RequestId
from gateway.workers.in_flight import Reservation

Result: TypeAlias = Json | EncodedResult


class ClientChannel(ABC):
    """All that the pipeline knows of a client. Each era's adapter has its own implementation."""

    __slots__ = ()

    capabilities: Json
    log_level: str | None
    shape: Callable[[Json], Json]
    """Puts a result as this client's revision needs it, which may make it larger. It is a plain function,
    so that a worker can run it."""

    @abstractmethod
    def notify(self, message: Json) -> bool:
        """Sends the client a message ahead of the result. Returns False if that cannot be done."""

    @abstractmethod
    def check_headers(self, values: dict[str, str | None]) -> None:
        """Raises Refusal unless these headers repeat these arguments. None stands for one that is absent."""

    @abstractmethod
    def question_withdrawn(self, key: str) -> None:
        """The backend no longer wants the answer to the question with this key."""

    @abstractmethod
    def question_unanswerable(self, capabilities: Json) -> None:
        """A backend's question was turned down, because the client lacks these capabilities."""


class Cancelled(RpcError):
    """The client no longer wants an answer."""

    reason = "cancelled"

    def __init__(self) -> None:
        super().__init__(-32800, "The request was cancelled.")


class BackendCall(msgspec.Struct, frozen=True):
    """A call, and the backend that it is for."""

    backend: Backend
    call: Call


class RequestControl(msgspec.Struct, eq=False):
    """What a request holds while it runs, and the means to end it from outside."""

    task: asyncio.Task[Any] | None = None
    """The task that is running its handler. `Pipeline` sets this and the next."""
    held_limits: LimitSet | None = None
    reservation: Reservation | None = None
    """The room of a large result, which is kept until the client has read it. `Output` sets it."""
    interruption: RpcError | None = None
    running: BackendCall | None = None
    """The call that is on its way to a backend, or running there. `Sender` sets it."""
    cleanup_call: BackendCall | None = None
    """While a backend waits for the user's answer, the call that stops it if this request fails."""
    approval_awaited: str = ""
    """The fingerprint of the call, once it has waited in the approval queue. `Approve` sets it."""

    def interrupt(self, cause: RpcError) -> None:
        """Ends the work wherever it waits, as if it had raised `cause`."""
        if self.task and not self.interruption:
            self.interruption = cause
            self.task.cancel()

    def cancel(self) -> None:
        self.interrupt(Cancelled())

    def time_out(self) -> None:
        self.interrupt(
            Failure("timeout", "The call took too long and was cancelled. It may have partly run.")
        )

    def has_timed_out(self) -> bool:
        return self.interruption is not None and self.interruption.reason == "timeout"


class Request(CallerContext, frozen=True, eq=False):
    """One JSON-RPC request of an authenticated caller. A client's adapter makes it."""

    id: RequestId | None
    method: str
    params: Json
    channel: ClientChannel
    control: RequestControl
    is_stream: bool = False
    """Whether it stays open for notifications, and so counts against the limits on streams."""
    wrapper: str = ""
    """The tool of a search endpoint through which this call came, if any."""


Handler: TypeAlias = Callable[[Request], Awaitable[Result]]
