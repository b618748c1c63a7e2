"""The one place where a client's request becomes a call to a backend."""

import time
from collections.abc import Awaitable, Callable

import msgspec

from gateway.backends.call import ABANDON, Call
from gateway.base.batching import batching, next_turn
from gateway.catalog.routing import Target
from gateway.pipeline.checks.asking import OutsideChecks
from gateway.pipeline.checks.results import check_error, check_result
from gateway.pipeline.deadline import Deadline
from gateway.pipeline.flows.delivery import MarkedDelivery
from gateway.pipeline.flows.tracker import FlowTracker
from gateway.pipeline.output import Output
from gateway.pipeline.pages import PageStore
from gateway.pipeline.request import BackendCall, Request
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import TASK_METHODS, Json
from gateway.protocol.questions import ASKING_METHODS


class BackendAnswer(msgspec.Struct, frozen=True):
    """A backend's result as it came. It must pass through `output` before a client gets any of it."""

    result: Json
    output: Output
    call: Call
    seconds: float


class Sender:
    """Used by the Send step, and for completions and tasks."""

    def __init__(self, pages: PageStore, checks: OutsideChecks, flows: FlowTracker) -> None:
        self._pages = pages
        self._checks = checks
        self._flows = flows

    async def send(
        self,
        request: Request,
        target: Target,
        params: Json,
        seconds_spent: float = 0,
        headers: dict[str, str] | None = None,
    ) -> BackendAnswer:
        """Notifications and errors are filtered on the way. `seconds_spent` is the time of earlier rounds."""
        grant, control, channel = target.decision.grant, request.control, request.channel
        # A call has been through its steps, and a task is what such a call has left.
        if grant.checks and request.method not in (*ASKING_METHODS, *TASK_METHODS):
            await self._checks.require_plain_yes(request, target, params)
        began = time.monotonic()
        deadline = Deadline(
            grant.timeout or request.limits.timeout, request.limits, seconds_spent, control.time_out
        )
        try:
            call = await target.backend.new_call(request, target.instance_key, request.method, params)
            output = Output(request, target, call, self._pages)
            call.capabilities, call.log_level = channel.capabilities, channel.log_level
            call.session, call.param_headers = request.session, headers
            call.has_timed_out = control.has_timed_out
            if grant.redact:
                call.detectors = frozenset(detector.pattern for detector in grant.redact)
            if grant.checks and (seeing := self._checks.of_results(target)):
                output.is_checked = True
                # A message that could be from this call or another must not reach the client by the other.
                call.detectors |= {f"check:{name}" for name in seeing}
            notify: Callable[[Json], bool] = output.notify
            delivery = None
            if self._flows.is_on:
                delivery = await self._marked_delivery(request, target, call, output)
                notify = delivery.notify
            # Only a call with a progress token, which is in `_meta`, gets progress.
            call.notify = deadline.renewing(notify) if "_meta" in params else notify
            if batching.is_on:
                await next_turn()
            request.audit.begin_call()
            control.cleanup_call, control.running = None, BackendCall(target.backend, call)
            try:
                transmission = self._transmit(request, target, call)
                result = await (delivery.answer(transmission) if delivery else transmission)
            except RpcError as error:
                if output.is_checked:
                    await check_error(self._checks, request, target, output, error)
                raise await output.error(error) from None
        finally:
            deadline.cancel()
            control.running = None
            seconds = time.monotonic() - began
            request.audit.record.backend_ms += seconds * 1000
        if isinstance(state := result.get("requestState"), str):  # The backend waits for an answer.
            control.cleanup_call = BackendCall(target.backend, call.then(ABANDON, {"requestState": state}))
        if output.notifications:
            await output.notifications.flush()
        if output.is_checked:
            await check_result(self._checks, request, target, output, result)
        return BackendAnswer(result, output, call, seconds)

    async def _marked_delivery(
        self, request: Request, target: Target, call: Call, output: Output
    ) -> MarkedDelivery:
        if request.method not in (*ASKING_METHODS, *TASK_METHODS):
            await self._flows.refuse_if_covered(request.caller, target)
        # A message that could be from any of several calls is carried only by one that has the detectors of
        # them all. With the labels among those, it is also one that leaves the marks of them all.
        labels = target.decision.labels
        call.detectors |= {f"label:{label}" for label in ("untrusted", "private") if getattr(labels, label)}
        return MarkedDelivery(self._flows, request.caller, target, output.notify, began=time.time())

    def _transmit(self, request: Request, target: Target, call: Call) -> Awaitable[Json]:
        """`TracedSender` puts a span around this."""
        return target.backend.send(call)
