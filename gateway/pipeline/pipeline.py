"""Admits a request within its caller's limits, runs its handler, and turns any failure into one answer."""

import asyncio
from contextlib import suppress

from gateway.auth.tokens.authenticator import Authenticator
from gateway.base.batching import batching, next_turn
from gateway.base.tasks import spawn
from gateway.cluster.events import RevocationsChanged
from gateway.cluster.limits import caller_limits, refusal_for
from gateway.cluster.store import Store
from gateway.pipeline.encoded_result import EncodedResult
from gateway.pipeline.request import BackendCall, Handler, Request, RequestControl, Result
from gateway.protocol.errors import FORBIDDEN, METHOD_NOT_FOUND, Failure, Refusal, RpcError
from gateway.protocol.messages import tool_error


class Pipeline:
    """Every request of either era goes through `serve`, and then `release`."""

    def __init__(self, store: Store, authenticator: Authenticator) -> None:
        self.open_requests: set[Request] = set()
        self._store = store
        self._authenticator = authenticator
        store.events.subscribe(RevocationsChanged, self._interrupt_revoked)

    async def serve(self, request: Request, handler: Handler | None) -> Result:
        """Raises nothing but RpcError. With no handler, the method is unknown."""
        caller, control = request.caller, request.control
        task = control.task = asyncio.current_task()
        self.open_requests.add(request)
        try:
            # This is checked again, since a revocation may have come while the body was being read.
            if self._authenticator.is_revoked(caller):
                raise _revoked()
            limits = caller_limits(caller.tenant, caller.user, request.limits, request.is_stream)
            if exceeded := await self._store.acquire(limits):
                raise refusal_for(exceeded)
            control.held_limits = limits
            if handler is None:
                raise Refusal("unknown_method", "Method not found", code=METHOD_NOT_FOUND, status=404)
            if batching.is_on:
                await next_turn()
            result = await handler(request)
            if outcome := unusual_outcome(result):
                request.audit.note_result(outcome)
            return result
        except asyncio.CancelledError:
            # The cancellation goes on up unless it came from `interrupt` and from nothing else.
            if control.interruption is None or task is None or task.uncancel():
                raise
            error = request.audit.fail(control.interruption)
        except Exception as raised:
            error = request.audit.fail(raised)
        finally:
            control.task = None
            self.open_requests.discard(request)
        if control.cleanup_call:
            spawn(_send_quietly(control.cleanup_call))
        if isinstance(error, Failure) and request.method == "tools/call":
            return tool_error(error.message)
        raise error

    def release(self, control: RequestControl) -> None:
        """Gives back a request's concurrency slots. Call it once the reply has been sent."""
        if control.held_limits:
            self._store.release(control.held_limits)
        if control.reservation:
            control.reservation.release()

    def interrupt_all(self, cause: RpcError) -> None:
        for request in list(self.open_requests):
            request.control.interrupt(cause.as_failure())

    def _interrupt_revoked(self, event: RevocationsChanged) -> None:
        for request in list(self.open_requests):
            if self._authenticator.is_revoked(request.caller):
                request.control.interrupt(_revoked())


def unusual_outcome(result: Result) -> str:
    """Returns `tool_error`, `input_required`, or nothing for a plain success."""
    if isinstance(result, EncodedResult):
        return "tool_error" if result.is_error else ""
    if result.get("isError"):
        return "tool_error"
    return "input_required" if result.get("resultType") == "input_required" else ""


def _revoked() -> Refusal:
    return Refusal(
        "revoked",
        "Access has been revoked. Sign in again, or ask the gateway's operator.",
        code=FORBIDDEN,
        status=403,
    )


async def _send_quietly(sending: BackendCall) -> None:
    with suppress(RpcError):
        await sending.backend.send(sending.call)
