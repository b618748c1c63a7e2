"""Rate and concurrency limits."""

import math

from gateway.pipeline.request import Request
from gateway.pipeline.routing import Target
from gateway.protocol.errors import OVER_LIMIT, Failure, Refusal
from gateway.store.interface import Limit, Store


async def admit(store: Store, request: Request) -> None:
    """The caller's own limits. They are held until the reply has been sent."""
    limits, user, tenant = request.limits, request.caller.key, request.caller.tenant
    wanted: list[Limit] = [
        ("user_rate/" + user, limits.user_rate),
        ("tenant_rate/" + tenant, limits.tenant_rate),
    ]
    if request.is_stream:
        wanted += (
            ("user_streams/" + user, limits.user_streams),
            ("tenant_streams/" + tenant, limits.tenant_streams),
        )
    else:
        wanted += (
            ("user_concurrency/" + user, limits.user_concurrency),
            ("tenant_concurrency/" + tenant, limits.tenant_concurrency),
        )
    if exceeded := await store.take(wanted):
        raise over_limit(wanted[exceeded.position][0].partition("/")[0], exceeded.retry_after)
    request.held = wanted


def over_limit(name: str, retry_after: float) -> Refusal:
    seconds = math.ceil(retry_after)
    message = f"The {name.replace('_', ' ')} limit is reached. Try again in {seconds} s."
    return Refusal(name, message, code=OVER_LIMIT, status=429, headers={"Retry-After": str(seconds)})


def limits_of(target: Target, request: Request, first_round: bool) -> list[Limit]:
    """Those of the tool and its backend. A call's later rounds are not further calls."""
    backend, rate = target.upstream, target.decision.grant.rate
    wanted: list[Limit] = []
    if rate and first_round:
        # A URI has endless spellings, so resources are counted by their rule.
        counted = target.item.name if target.item else target.decision.rule
        wanted.append((f"tool_rate/{(request.caller.key, backend.name, request.method, counted)}", rate))
    if backend.settings.rate and first_round:
        wanted.append(("backend_rate/" + backend.name, backend.settings.rate))
    if backend.settings.concurrency:
        wanted.append(("backend_concurrency/" + backend.name, backend.settings.concurrency))
    return wanted


async def take(store: Store, wanted: list[Limit]) -> None:
    if exceeded := await store.take(wanted):
        refusal = over_limit(wanted[exceeded.position][0].partition("/")[0], exceeded.retry_after)
        raise Failure(refusal.reason, refusal.message, code=OVER_LIMIT)
