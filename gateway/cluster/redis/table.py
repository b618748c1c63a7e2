"""Lasting values on Redis."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any


class RedisTable:
    """A `Table` in a Redis hash. The hash has no expiry, so no `volatile-*` policy evicts it."""

    def __init__(
        self, name: str, run_step: Callable[..., Awaitable[Any]], attach: Callable[[bytes], int]
    ) -> None:
        """`run_step` runs a step of the store's script, and `attach` hands that script a value."""
        self._name = name
        self._run_step = run_step
        self._attach = attach

    async def get(self, key: str, known: bytes | None = None) -> bytes | None:
        value: bytes | None = await self._run_step("read", self._name, key, digest(known))
        # The script answers with a number if the value is still the known one.
        return known if isinstance(value, int) else value

    async def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        # The store sends concurrent requests to Redis together.
        found = await asyncio.gather(*(self.get(key) for key in keys))
        return {key: value for key, value in zip(keys, found, strict=True) if value is not None}

    async def swap(self, key: str, old: bytes | None, new: bytes | None) -> bool:
        position = 0 if new is None else self._attach(new)
        return bool(await self._run_step("swap", self._name, key, digest(old), position))

    async def keys(self) -> list[str]:
        return [key.decode() for key in await self._run_step("keys", self._name)]


def digest(value: bytes | None) -> str:
    """How the store's script is told which value is expected."""
    return "" if value is None else hashlib.sha1(value, usedforsecurity=False).hexdigest()
