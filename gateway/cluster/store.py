"""What the gateway asks of the place where shared state lives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import msgspec

from gateway.cluster.events import EventBus
from gateway.cluster.messages import Message
from gateway.config.units import Address, Rate
from gateway.protocol.errors import UNAVAILABLE, Refusal

MAX_UNSENT = 128 * 2**20
"""Bytes that may wait to be sent to a shared store."""
RESTATE_SECONDS = 600
"""How often a replica writes its slots and leases again, before a shared store would let them expire."""


class StoreDown(Refusal):
    """The store cannot be reached. The client gets a 503."""

    def __init__(self) -> None:
        message = "The gateway cannot reach its own storage. Try again shortly."
        super().__init__("store_down", message, code=UNAVAILABLE, status=503, headers={"Retry-After": "2"})


class LimitSet(msgspec.Struct, frozen=True, array_like=True):
    """The limits that one request counts against, each with its key."""

    rates: Sequence[tuple[str, Rate]] = ()
    slots: Sequence[tuple[str, int]] = ()
    """Concurrency limits, each with how many requests may run at once."""


class Exceeded(NamedTuple):
    """The limit that refused a request, and the seconds until it would not."""

    key: str
    retry_after: float


class Table(Protocol):
    """Values that last until they are deleted. A store never evicts them, however full it is.

    Whatever must not be forgotten goes here: a revocation, a mark, a credential.
    """

    async def get(self, key: str, known: bytes | None = None) -> bytes | None:
        """`known` is the caller's copy. If it is still current, the store need not transfer the value."""

    async def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Reads up to a few hundred together. A key that has no value is left out."""

    async def swap(self, key: str, old: bytes | None, new: bytes | None) -> bool:
        """Writes only if the value is still `old`, and returns whether it did. None is no value."""

    async def keys(self) -> list[str]: ...


class Store(Protocol):
    """Counts limits, keeps values that expire, and delivers events.

    While a shared store cannot be reached, limits are counted locally, and using a value raises StoreDown.
    """

    epoch: str
    """Changes when the store may have gone back in time, as after a restart or a failover."""
    events: EventBus
    """Delivers this process's own events, and the messages of other replicas."""

    async def acquire(self, limits: LimitSet) -> Exceeded | None:
        """Takes one of each limit, or none of any."""

    def release(self, limits: LimitSet) -> None:
        """Gives back what a successful `acquire` holds."""

    async def put(
        self, namespace: str, key: str, value: bytes, seconds: float, capacity: int, renew: bool = False
    ) -> list[str]:
        """Keeps a value. Past `capacity` values in a namespace, the oldest go: their keys are returned.

        Pinned keys go only when all the others are pinned too. With `renew`, the value that is there
        stays as it is and gets a new lifetime. If there is none, this key is the one that has gone.

        A store that is full may drop any such value early, so its absence must never allow anything.
        """

    async def replace(self, namespace: str, key: str, old: bytes, new: bytes) -> bool:
        """Writes only if the value is still `old`, and returns whether it did. Its lifetime is unchanged."""

    def pin(self, key: str) -> None:
        """Marks a key as in use in all namespaces, until `unpin` is called as often or the replica dies."""

    def unpin(self, key: str) -> None: ...

    async def get(self, namespace: str, key: str) -> bytes | None: ...

    async def delete(self, namespace: str, key: str) -> bool:
        """Whether it was there. Of several callers only one gets True, so this makes a value single-use."""

    def table(self, name: str) -> Table | None:
        """None if this store ends with the process."""

    def publish(self, message: Message) -> None:
        """Tells this replica's subscribers at once, and then those of the others."""

    async def wait_until_delivered(self) -> None:
        """Returns once the other replicas have handled what was published, or have had a second to."""

    async def close(self) -> None: ...


@runtime_checkable
class SharedStore(Store, Protocol):
    """A store that several replicas use. It also holds leases and carries messages between them."""

    replica: str
    """The name of this replica, which is new at each start."""
    up: bool
    up_since: float
    """When the last outage ended, on the monotonic clock."""
    problem: str
    """Why the store is down, while it is."""
    is_unsafe: bool
    """Whether it is down because its server is set to evict tables. Waiting will not cure that."""
    others: set[str]
    """The replicas whose end must be announced with `ContactLost`."""

    def addresses(self) -> list[Address]:
        """Where its servers listen. A change is followed by `ContactLost`."""

    async def other_servers(self) -> list[Address]:
        """Asks where the servers that copy or watch its own server listen. Raises StoreDown."""

    def send(self, message: Message, replica: str = "", max_backlog: int = MAX_UNSENT) -> bool:
        """Sends to one replica, or with no name to all others.

        If it returns True, the message arrives in order or `ContactLost` follows. It returns False while
        the store is down, or more than `max_backlog` bytes are waiting.
        """

    async def use_once(self, namespace: str, key: str, seconds: float, capacity: int) -> bool:
        """Returns True unless the key was used in the last `seconds`, or `capacity` others were.

        Unlike a value or a rate, the record of that is never evicted. Raises StoreDown.
        """

    async def claim(self, lease: str) -> str:
        """Returns the replica that holds the lease: this one, unless a living other does."""

    async def resign(self, lease: str) -> None:
        """Gives up the lease, if this replica holds it."""
