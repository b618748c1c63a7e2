"""A bounded table whose entries expire."""

import time
from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Each entry has its own lifetime. When the cache is full, the one written longest ago is evicted."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, tuple[float, V]] = OrderedDict()

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        if entry[0] <= time.monotonic():
            del self._entries[key]
            return None
        return entry[1]

    def put(self, key: K, value: V, seconds: float) -> None:
        entries, now = self._entries, time.monotonic()
        entries.pop(key, None)
        while entries and (len(entries) >= self._capacity or next(iter(entries.values()))[0] <= now):
            entries.popitem(last=False)
        entries[key] = (now + seconds, value)

    def has_room(self) -> bool:
        """Whether a new key can be put without evicting an entry that has not expired."""
        entries = self._entries
        return len(entries) < self._capacity or next(iter(entries.values()))[0] <= time.monotonic()

    def items(self) -> list[tuple[K, V]]:
        now = time.monotonic()
        return [(key, value) for key, (expiry, value) in self._entries.items() if expiry > now]

    def values(self) -> list[V]:
        return [value for _, value in self.items()]

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
