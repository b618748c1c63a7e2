"""One request, from its arrival to its audit line."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from gateway.backends.call import ignore
from gateway.base.principal import Principal
from gateway.config.settings import Limits
from gateway.protocol.errors import Failure, Refusal, RpcError
from gateway.protocol.messages import Json, RequestId
from gateway.protocol.mirrors import Mirror
from gateway.store.interface import Demand
from gateway.telemetry.record import Record

NOBODY = Principal(tenant="", user="")


class Request(msgspec.Struct, eq=False):
    record: Record
    started: float
    limits: Limits
    caller: Principal = NOBODY
    authorization: bytes | None = None
    """The client's own header. Only the auth package reads it."""

    id: RequestId | None = None
    method: str = ""
    params: Json = {}
    capabilities: Json = {}
    log_level: str | None = None
    session: str = ""
    notify: Callable[[Json], bool] = ignore
    """Sends the client a message ahead of the result. Returns False if that cannot be done."""
    check_mirrors: Callable[[tuple[Mirror, ...], Json], None] | None = None
    shape: Callable[[Json], Json] | None = None
    """Puts a backend's result as this client needs it. It may add to it, so it comes before the bound."""
    withdraw: Callable[[str], None] | None = None
    """Told the key of a question whose answer the backend no longer wants."""

    is_stream: bool = False
    is_large: bool = False
    task: asyncio.Task[Any] | None = None
    interruption: RpcError | None = None
    held: Demand | None = None
    unanswerable: Json | None = None
    """The capabilities for want of which a backend's question was turned down."""
    abandon: Callable[[], object] | None = None
    """Gives up the call that the latest round left parked."""
    run_traced: Callable[..., Awaitable[Json]] | None = None
    """Sends a call to its backend within a span."""
    encoded_result: bytes = b""
    """The shaped result, if it was encoded to be measured."""
    error: RpcError | None = None
    tool_label: str = ""
    waited_ms: float = 0
    """For the user, or for a stream's next event."""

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

    def note(self, error: RpcError) -> None:
        self.error = error
        record = self.record
        record.outcome, record.detail = error.reason, error.detail[:1000]
        if isinstance(error, Refusal) or error.reason in _DENIALS:
            record.decision = "deny"


class Cancelled(RpcError):
    """The client no longer wants an answer."""

    reason = "cancelled"

    def __init__(self) -> None:
        super().__init__(-32800, "The request was cancelled.")


_DENIALS = frozenset(
    ("argument_rule", "invalid_arguments", "tool_rate", "backend_rate", "backend_concurrency", "unconfirmed")
)
