"""What the gateway asks of the place where shared state lives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from gateway.config.units import Rate
from gateway.protocol.messages import Json

Limit: TypeAlias = tuple[str, Rate | int]
"""A key, and either the rate at which it may be taken or how many may hold it at once."""


class Exceeded(NamedTuple):
    position: int
    """Of the limit that refused."""
    retry_after: float


class Store(Protocol):
    """Methods that need a shared store raise `Refusal` (503) while it cannot be reached."""

    async def take(self, limits: Sequence[Limit]) -> Exceeded | None:
        """Takes one of each limit, or none of any."""

    def release(self, limits: Sequence[Limit]) -> None:
        """Gives back what a successful `take` holds."""

    async def put(self, shelf: str, key: str, value: bytes, seconds: float, capacity: int) -> list[str]:
        """Keeps a value. Past `capacity` values on a shelf, the oldest go: their keys are returned."""

    async def get(self, shelf: str, key: str) -> bytes | None: ...

    async def delete(self, shelf: str, key: str) -> bool:
        """Whether it was there. Of several callers only one gets True, so this makes a value single-use."""

    def publish(self, topic: str, event: Json) -> None:
        """Tells every replica's subscribers, this one's at once."""

    def subscribe(self, topic: str, handler: Callable[[Json], None]) -> None: ...

    async def close(self) -> None: ...
