"""The step that picks up a call where its last round left off."""

from collections.abc import Awaitable
from contextlib import suppress

from gateway.backends.call import ABANDON
from gateway.catalog.routing import NotVisible
from gateway.pipeline.request import BackendCall
from gateway.pipeline.request_state import FIRST_ROUND, RequestStates
from gateway.pipeline.steps.step import LiveCall, Step
from gateway.protocol.errors import RpcError


class Resume(Step):
    """Opens the sealed `requestState`, and gives the backend its own part of it back."""

    def run(self, call: LiveCall) -> Awaitable[None] | None:
        return self._open_state(call) if "requestState" in call.request.params else None

    async def _open_state(self, call: LiveCall) -> None:
        call.state = await self.services.states.open(call.request, call.target)
        if call.state.backend is not None:
            call.params["requestState"] = call.state.backend
        if call.state.set_secrets:  # Another replica may have sent them.
            call.target.backend.secrets.remember_set(call.request.caller, call.state.set_secrets)


async def abandon_waiting_call(states: RequestStates, call: LiveCall, error: RpcError) -> None:
    """After a later round has failed, has the backend stop waiting for it, and give up its slot.

    An error with its own HTTP status, such as 429 or 403, leaves the call waiting: the client may try again.
    """
    request = call.request
    target = error.target if isinstance(error, NotVisible) else getattr(call, "target", None)
    if error.status != 200 or target is None or request.control.cleanup_call:
        return
    with suppress(RpcError):
        state = await states.open(request, target) if call.state is FIRST_ROUND else call.state
        if state.backend:
            params = {"requestState": state.backend}
            abandon = await target.backend.new_call(request, target.instance_key, ABANDON, params)
            request.control.cleanup_call = BackendCall(target.backend, abandon)
