"""Rate and concurrency limits."""

import functools
import math

from gateway.base.principal import Principal
from gateway.config.settings import Limits
from gateway.config.units import Rate
from gateway.pipeline.request import Request
from gateway.pipeline.routing import Target
from gateway.protocol.errors import OVER_LIMIT, Refusal
from gateway.store.interface import Demand, Exceeded, Store


def _rate(key: str, rate: Rate) -> tuple[str, Rate]:
    """A rate that is changed starts afresh: what was used of the old one says nothing of the new."""
    return f"{key}/{rate.count}/{rate.seconds:g}", rate


@functools.lru_cache(20_000)
def callers_demand(tenant: str, user: str, limits: Limits, is_stream: bool) -> Demand:
    """Its slots are held until the reply has been sent."""
    keys = {"user": Principal(tenant=tenant, user=user).key, "tenant": tenant}
    kind = "streams" if is_stream else "concurrency"
    return Demand(
        [_rate(f"{scope}_rate/{key}", getattr(limits, f"{scope}_rate")) for scope, key in keys.items()],
        [(f"{scope}_{kind}/{key}", getattr(limits, f"{scope}_{kind}")) for scope, key in keys.items()],
    )


async def take_broadcast(store: Store, request: Request) -> None:
    """Counted apart from calls, so that a user who is at that limit can still answer and cancel."""
    rate = _rate(f"broadcast_rate/{request.caller.key}", request.limits.user_rate)
    if exceeded := await store.take(Demand([rate])):
        raise refusal_for(exceeded)


def refusal_for(exceeded: Exceeded) -> Refusal:
    return over_limit(exceeded.key.partition("/")[0], exceeded.retry_after)


def over_limit(name: str, retry_after: float) -> Refusal:
    seconds = math.ceil(retry_after)
    message = f"The {name.replace('_', ' ')} limit is reached. Try again in {seconds} s."
    return Refusal(name, message, code=OVER_LIMIT, status=429, headers={"Retry-After": str(seconds)})


def targets_demand(target: Target, request: Request, first_round: bool) -> Demand | None:
    """That of the tool and its backend. A call's later rounds are not further calls."""
    backend, settings, tool_rate = target.upstream.name, target.upstream.settings, target.decision.grant.rate
    rates = []
    if tool_rate and first_round:
        # A URI has endless spellings, so resources are counted by their rule.
        counted = target.item.name if target.item else target.decision.rule
        rates.append(_rate(f"tool_rate/{(request.caller.key, backend, request.method, counted)}", tool_rate))
    if settings.rate and first_round:
        rates.append(_rate(f"backend_rate/{backend}", settings.rate))
    slots = [(f"backend_concurrency/{backend}", settings.concurrency)] if settings.concurrency else ()
    return Demand(rates, slots) if rates or slots else None
