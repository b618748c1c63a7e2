"""Shares a few places fairly among tenants, and among the users of each."""

import asyncio
from collections import Counter, deque
from typing import TypeAlias

from gateway.base.principal import Principal
from gateway.workers.in_flight import Owner

Caller: TypeAlias = Principal | Owner
"""Whose turn some work takes."""


class Turns:
    """Lets a few jobs run at once. Tenants take turns, and so do the users within each tenant.

    One user never gets all the places, so another's job rarely has to wait at all.
    """

    def __init__(self, places: int) -> None:
        self._places = places
        self._running: Counter[tuple[str, str]] = Counter()
        self._waiting: dict[str, dict[str, deque[asyncio.Future[None]]]] = {}
        """By tenant and then by user. Whoever was served longest ago comes first."""

    @property
    def is_contended(self) -> bool:
        return bool(self._running)

    async def take(self, tenant: str, user: str) -> None:
        turn: asyncio.Future[None] = asyncio.Future()
        self._waiting.setdefault(tenant, {}).setdefault(user, deque()).append(turn)
        self._start_next()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The turn came at the same moment.
                self.give_back(tenant, user)
            raise

    def give_back(self, tenant: str, user: str) -> None:
        self._running -= Counter([(tenant, user)])
        self._start_next()

    def _start_next(self) -> None:
        while self._running.total() < self._places and (chosen := self._next_in_line()):
            tenant, user = chosen
            users = self._waiting.pop(tenant)
            queue = users.pop(user)
            turn = queue.popleft()
            if queue:
                users[user] = queue
            if users:
                self._waiting[tenant] = users
            if not turn.cancelled():
                self._running[chosen] += 1
                turn.set_result(None)

    def _next_in_line(self) -> tuple[str, str] | None:
        """A tenant with no job running goes before the others."""
        busy_tenants = {tenant for tenant, _ in self._running}
        for tenant in sorted(self._waiting, key=busy_tenants.__contains__):
            for user in self._waiting[tenant]:
                if self._running[tenant, user] < self._places - 1:
                    return tenant, user
        return None
