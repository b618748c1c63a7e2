"""Rate and concurrency limits."""

import functools
import math
from collections.abc import Sequence

from gateway.base.principal import Principal
from gateway.config.settings import Limits
from gateway.config.units import Rate
from gateway.pipeline.request import Request
from gateway.pipeline.routing import Target
from gateway.protocol.errors import OVER_LIMIT, Refusal
from gateway.store.interface import Exceeded, Limit, Store


def _limit(key: str, bound: Rate | int) -> Limit:
    """A rate that is changed starts afresh: what was used of the old one says nothing of the new."""
    return (key if isinstance(bound, int) else f"{key}/{bound.count}/{bound.seconds:g}"), bound


@functools.lru_cache(20_000)
def callers_limits(tenant: str, user: str, limits: Limits, is_stream: bool) -> tuple[Limit, ...]:
    """They are held until the reply has been sent."""
    kind = "streams" if is_stream else "concurrency"
    return tuple(
        _limit(f"{scope}_{name}/{key}", getattr(limits, f"{scope}_{name}"))
        for name in ("rate", kind)
        for scope, key in (("user", Principal(tenant=tenant, user=user).key), ("tenant", tenant))
    )


async def take_broadcast(store: Store, request: Request) -> None:
    """Counted apart from calls, so that a user who is at that limit can still answer and cancel."""
    wanted = [_limit(f"broadcast_rate/{request.caller.key}", request.limits.user_rate)]
    if exceeded := await store.take(wanted):
        raise refusal_for(wanted, exceeded)


def refusal_for(wanted: Sequence[Limit], exceeded: Exceeded) -> Refusal:
    return over_limit(wanted[exceeded.position][0].partition("/")[0], exceeded.retry_after)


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
        wanted.append(
            _limit(f"tool_rate/{(request.caller.key, backend.name, request.method, counted)}", rate)
        )
    if backend.settings.rate and first_round:
        wanted.append(_limit("backend_rate/" + backend.name, backend.settings.rate))
    if backend.settings.concurrency:
        wanted.append(("backend_concurrency/" + backend.name, backend.settings.concurrency))
    return wanted


async def take(store: Store, wanted: list[Limit]) -> None:
    if exceeded := await store.take(wanted):
        raise refusal_for(wanted, exceeded).as_failure()
