"""Keeps a call's notifications in order, although some of them have to go to a worker first."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from prometheus_client import Counter

from gateway.base.tasks import spawn
from gateway.protocol.budget import OverBudget
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import Json
from gateway.workers.loop_share import loop_share
from gateway.workers.pacing import give_way
from gateway.workers.pool import workers
from gateway.workers.turns import Caller

MAX_WAITING = 128
"""Notifications that wait behind a slow one. Further ones are dropped."""

NOTIFICATIONS_DROPPED = Counter(
    "mcp_gateway_notifications_dropped_total",
    "Notifications that were dropped because the client read too slowly, or the workers could not keep up",
)


class InOrder:
    """Runs `job` on each notification, and delivers what it returns, unless that is None.

    `deliver_late` is used instead of `deliver` for one that has had to wait, if it is given.
    """

    def __init__(
        self,
        caller: Caller,
        job: Callable[[Json], Json | None],
        deliver: Callable[[Json], bool],
        deliver_late: Callable[[Json], Awaitable[object]] | None = None,
    ) -> None:
        self._caller = caller
        self._job = job
        self._deliver = deliver
        self._deliver_late = deliver_late
        self._waiting: deque[Json] = deque()
        self._working: asyncio.Task[None] | None = None

    def notify(self, message: Json, must_wait: bool = False) -> bool:
        """Returns False if it is already known that the notification cannot be delivered."""
        if not (self._working or must_wait):
            try:
                done = loop_share.run(self._caller, self._job, (message,))
            except OverBudget:
                pass
            else:
                return done is None or self._deliver(done)
        if len(self._waiting) >= MAX_WAITING:
            NOTIFICATIONS_DROPPED.inc()
            return False
        self._waiting.append(message)
        self._working = self._working or spawn(self._work())
        return True

    async def flush(self) -> None:
        """Await it before sending what must come after the notifications so far."""
        if self._working:
            await self._working

    async def _work(self) -> None:
        try:
            while self._waiting:
                try:
                    done = await workers.run_if_slow(self._caller, self._job, self._waiting.popleft())
                    if done and self._deliver_late:
                        await self._deliver_late(done)
                    elif done:
                        self._deliver(done)
                except RpcError:
                    NOTIFICATIONS_DROPPED.inc()
                await give_way(self._caller)
        finally:
            self._working = None
