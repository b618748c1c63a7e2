"""The step that applies the flow rules."""

from collections.abc import Awaitable

from gateway.pipeline.steps.step import LiveCall, ProposedCall, Step
from gateway.policy.flows import Flow, flow_of
from gateway.telemetry.metrics import FLOW_RULES
from gateway.workers.pool import workers


class ApplyFlowRules(Step):
    """Has the user confirm a destructive or outbound call if their marks require it, or refuses the call."""

    @staticmethod
    def decide(call: ProposedCall) -> None:
        _apply(call, _flow_of(call))

    def run(self, call: LiveCall) -> Awaitable[None] | None:
        # In a later round, the backend has the arguments already, and they cannot have changed.
        if not call.proposed.decision.labels.is_risky or call.state.rounds:
            return None
        return self._decide_by_marks(call)

    async def _decide_by_marks(self, call: LiveCall) -> None:
        proposed, tracker = call.proposed, self.services.flows
        proposed.marks = (await tracker.current(proposed.caller)).marks
        proposed.flow_action = tracker.settings_for(proposed.caller).action
        try:
            _apply(proposed, await workers.run_if_slow(proposed.caller, _flow_of, proposed))
        finally:
            if proposed.flow:
                call.request.audit.record.flow = f"{proposed.flow_action}: {proposed.flow.for_operator()}"
                if not call.state.confirming:
                    FLOW_RULES.labels(proposed.flow.rule, proposed.flow_action).inc()


def _flow_of(call: ProposedCall) -> Flow | None:
    if not call.marks:
        return None
    arguments = call.parsed_arguments() if call.decision.labels.exemptions else {}
    return flow_of(call.decision, call.caller, arguments, call.marks)


def _apply(call: ProposedCall, flow: Flow | None) -> None:
    call.flow = flow
    if flow is None or call.flow_action == "log":
        return
    if call.flow_action == "deny":
        raise flow.refusal()
    call.require_confirmation(flow.for_user(), in_browser=call.flow_action == "browser")
