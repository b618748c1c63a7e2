"""The store of a single process."""

import time
from collections import OrderedDict

from gateway.cluster.events import EventBus
from gateway.cluster.messages import Message
from gateway.cluster.store import Exceeded, LimitSet

SWEEP_SECONDS = 60
PINNED = "pinned/"
"""Pins are counted with the slots, under the key with this prefix."""


class MemoryStore:
    """Keeps limits and values in dictionaries. See `Store` for what each method does."""

    epoch = ""

    def __init__(self) -> None:
        # For a rate, the time at which its allowance is full again (the generic cell rate algorithm).
        self._refilled: dict[str, float] = {}
        self.held: dict[str, int] = {}
        """How many slots of each concurrency limit are in use."""
        self._namespaces: dict[str, OrderedDict[str, tuple[float, bytes]]] = {}
        self.events = EventBus()
        self._next_sweep = 0.0

    async def acquire(self, limits: LimitSet) -> Exceeded | None:
        return self.acquire_now(limits)

    def acquire_now(self, limits: LimitSet) -> Exceeded | None:
        now = time.monotonic()
        if now > self._next_sweep:
            self._sweep(now)
        refilled = {}
        for key, rate in limits.rates:
            full_at = self._refilled.get(key, now)
            if full_at < now:
                full_at = now
            refilled[key] = full_at = full_at + rate.seconds / rate.count
            if (excess := full_at - now - rate.seconds) > 1e-6:
                return Exceeded(key, excess)
        for key, count in limits.slots:
            if self.held.get(key, 0) >= count:
                return Exceeded(key, 1)
        self._refilled |= refilled
        self.hold(limits)
        return None

    def hold(self, limits: LimitSet) -> None:
        """Counts the slots as in use, without checking their limits."""
        held = self.held
        for key, _ in limits.slots:
            held[key] = held.get(key, 0) + 1

    def release(self, limits: LimitSet) -> None:
        held = self.held
        for key, _ in limits.slots:
            if left := held.pop(key) - 1:
                held[key] = left

    def pin(self, key: str) -> None:
        key = PINNED + key
        self.held[key] = self.held.get(key, 0) + 1

    def unpin(self, key: str) -> None:
        key = PINNED + key
        if left := self.held.pop(key) - 1:
            self.held[key] = left

    async def put(
        self, namespace: str, key: str, value: bytes, seconds: float, capacity: int, renew: bool = False
    ) -> list[str]:
        if renew:
            kept = await self.get(namespace, key)
            if kept is None:
                return [key]
            value = kept
        values = self._namespaces.setdefault(namespace, OrderedDict())
        values[key] = (time.monotonic() + seconds, value)
        values.move_to_end(key)
        return self._evict(values, key, capacity) if len(values) > capacity else []

    def _evict(self, values: OrderedDict[str, tuple[float, bytes]], newest: str, capacity: int) -> list[str]:
        excess = len(values) - capacity
        unpinned: list[str] = []
        pinned: list[str] = []
        for key in values:
            if key == newest or len(unpinned) == excess:
                break
            (pinned if PINNED + key in self.held else unpinned).append(key)
        for key in pinned:
            values.move_to_end(key)  # It is in use now, and the next search need not pass it again.
        evicted = (unpinned + pinned)[:excess]
        for key in evicted:
            del values[key]
        return evicted

    async def replace(self, namespace: str, key: str, old: bytes, new: bytes) -> bool:
        if await self.get(namespace, key) != old:
            return False
        values = self._namespaces[namespace]
        values[key] = (values[key][0], new)
        return True

    async def get(self, namespace: str, key: str) -> bytes | None:
        values = self._namespaces.get(namespace)
        if values is None or key not in values:
            return None
        expiry, value = values[key]
        return value if expiry > time.monotonic() else None

    async def delete(self, namespace: str, key: str) -> bool:
        values = self._namespaces.get(namespace)
        if values is None or key not in values:
            return False
        expiry, _ = values.pop(key)
        return expiry > time.monotonic()

    def table(self, name: str) -> None:
        return None

    def publish(self, message: Message) -> None:
        self.events.emit(message)

    async def wait_until_delivered(self) -> None:
        pass

    async def close(self) -> None:
        self.events.clear()

    def _sweep(self, now: float) -> None:
        self._next_sweep = now + SWEEP_SECONDS
        self._refilled = {key: moment for key, moment in self._refilled.items() if moment > now}
        for name, values in list(self._namespaces.items()):
            for key in [key for key, (expiry, _) in values.items() if expiry <= now]:
                del values[key]
            if not values:
                del self._namespaces[name]
