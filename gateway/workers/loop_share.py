"""Keeps a tenant's many middling jobs from adding up to one long pause.

A job that takes 2 ms is within its `budget`, but 64 of them that are ready together would hold the event loop
for 128 ms. So the time of such jobs is charged to their tenant. While the tenant is over its share, the users
who cause them have their jobs done by workers. Their colleagues' quick jobs stay on the event loop.
"""

import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from gateway.base.cache import Cache
from gateway.protocol.budget import OverBudget, budget
from gateway.workers.in_flight import Owner
from gateway.workers.turns import Caller

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SLOW_SECONDS = 0.0004
"""A quicker job is not charged, since handing it to a worker would take the event loop about as long."""
SHARE = 0.5
"""Of the event loop's time, for one tenant's slow jobs."""
BURST_SECONDS = 0.004
"""How far a tenant may get ahead of its share."""
JOBS_WATCHED = 8
"""After a slow job, so many of its user's jobs are timed exactly."""
MAX_WATCHED = 10_000


class PacedCaller(Owner):
    """A caller whose jobs come from a `paced` loop. They already take turns, so they are not charged.

    Otherwise the first list of a few dozen ordinary tools would start a worker.
    """


class LoopShare:
    """Runs jobs on the event loop, for as long as their tenant's share of it lasts."""

    def __init__(self) -> None:
        self._watched: dict[tuple[str, str], int] = {}
        """By tenant and user: how many more jobs are to be timed exactly."""
        self._repaid_at: Cache[str, float] = Cache(MAX_WATCHED)
        """By tenant: when its share will have made up for all that it has been charged."""

    def run(self, caller: Caller, function: Callable[[*Arguments], T], arguments: tuple[*Arguments]) -> T:
        """Returns `function(*arguments)`, or raises OverBudget if a worker must do that."""
        if (
            self._watched
            and (caller.tenant, caller.user) in self._watched
            and type(caller) is not PacedCaller
        ):
            return self._run_and_charge(caller, function, arguments)
        # This clock is cheap, but it also runs while the host does something else. So it only raises a doubt.
        began = time.monotonic()
        try:
            return budget.run(function, arguments)
        finally:
            if time.monotonic() - began > SLOW_SECONDS:
                if len(self._watched) >= MAX_WATCHED:
                    self._watched.clear()
                self._watched[caller.tenant, caller.user] = JOBS_WATCHED

    def _run_and_charge(
        self, caller: Caller, function: Callable[[*Arguments], T], arguments: tuple[*Arguments]
    ) -> T:
        user, now = (caller.tenant, caller.user), time.monotonic()
        repaid_at = self._repaid_at.get(caller.tenant) or now
        if repaid_at - now > BURST_SECONDS / SHARE:
            raise OverBudget
        began = time.thread_time()
        try:
            return budget.run(function, arguments)
        finally:
            spent = time.thread_time() - began
            if spent > SLOW_SECONDS:
                repaid_at += spent / SHARE
                self._repaid_at.put(caller.tenant, repaid_at, repaid_at - now)
                self._watched[user] = JOBS_WATCHED
            elif left := self._watched.pop(user) - 1:
                self._watched[user] = left


loop_share = LoopShare()
