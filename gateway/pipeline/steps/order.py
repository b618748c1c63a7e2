"""The steps of a call, in order."""

from gateway.base.batching import batching, next_turn
from gateway.pipeline.request import Request, Result
from gateway.pipeline.steps.approve import Approve
from gateway.pipeline.steps.arguments import CheckArguments
from gateway.pipeline.steps.checks import AskOutsideChecks
from gateway.pipeline.steps.filter import Filter
from gateway.pipeline.steps.flows import ApplyFlowRules
from gateway.pipeline.steps.limit import Limit
from gateway.pipeline.steps.resume import Resume, abandon_waiting_call
from gateway.pipeline.steps.route import Authorize, Route
from gateway.pipeline.steps.send import Send
from gateway.pipeline.steps.step import LiveCall, StartOver, Step, StepServices
from gateway.protocol.errors import RpcError

STEPS: tuple[type[Step], ...] = (
    Route,  # Find the backend that has the name or the URI, and the policy's decision.
    Authorize,  # Refuse the call unless that decision allows it.
    CheckArguments,  # Apply the policy's argument rules, and then the tool's own schema.
    AskOutsideChecks,  # Ask the services that the grant's `checks` names.
    Resume,  # If the call answers an earlier question, open the state that the client has sent back.
    ApplyFlowRules,  # Require a confirmation if what the caller has read makes this call a risk.
    Approve,  # Have the user confirm it, and someone else approve it, if that is needed.
    Limit,  # Count the call against the rates of its tool and its backend.
    Send,  # Audit it as begun, send it with the backend's credential, and wait within the time limit.
    Filter,  # Redact and bound what came back.
)


class CallRunner:
    """The handler of `tools/call`, `prompts/get` and `resources/read`."""

    def __init__(self, services: StepServices) -> None:
        self._steps = [step(services).run for step in STEPS]
        self._states = services.states
        self._flows = services.flows

    async def run(self, request: Request) -> Result:
        """Runs one round. When the client answers a question, that round takes every step again."""
        call = LiveCall(request)
        if self._flows.is_on:
            await self._flows.note_call(request.caller)
        try:
            for run_step in self._steps:
                work = run_step(call)
                if work is not None:
                    await work
                    if batching.is_on:
                        await next_turn()
                if call.reply is not None:
                    return call.reply
        except StartOver:
            # These were for the gateway's own question, and a state opens only once.
            request.params.pop("requestState", None)
            request.params.pop("inputResponses", None)
            return await self.run(request)
        except RpcError as error:
            if "requestState" in request.params:
                await abandon_waiting_call(self._states, call, error)
            raise
        raise AssertionError("The last step must set the reply.")
