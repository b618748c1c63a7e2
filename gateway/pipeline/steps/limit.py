"""The step that applies the rate of a grant and the rate of a backend."""

from collections.abc import Awaitable

from gateway.catalog.routing import Target
from gateway.cluster.limits import rate_limit, refusal_for
from gateway.cluster.store import LimitSet, Store
from gateway.pipeline.request import Request
from gateway.pipeline.steps.step import LiveCall, Step


class Limit(Step):
    """Counts a call once, however many rounds it takes. The caller's own limits were applied on admission."""

    def run(self, call: LiveCall) -> Awaitable[None] | None:
        target = call.target
        if not (target.decision.grant.rate or target.backend.settings.rate):
            return None
        # `Approve` has counted a call that it took from the approval queue.
        if call.state.rounds or call.state.approval:
            return None
        return count_against_rates(self.services.store, call.request, target)


async def count_against_rates(store: Store, request: Request, target: Target) -> None:
    """Raises Failure if the rate of the grant or of the backend is used up."""
    rates = []
    if tool_rate := target.decision.grant.rate:
        # A URI has endless spellings, so resources are counted by their rule.
        counted = target.item.name if target.item else target.decision.rule
        key = (request.caller.key, target.backend.name, request.method, counted)
        rates.append(rate_limit(f"tool_rate/{key}", tool_rate))
    if backend_rate := target.backend.settings.rate:
        rates.append(rate_limit(f"backend_rate/{target.backend.name}", backend_rate))
    if rates and (exceeded := await store.acquire(LimitSet(rates))):
        raise refusal_for(exceeded).as_failure()
