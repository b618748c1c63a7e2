"""Who is shut out: the table that requests are checked against."""

import math
from collections.abc import Callable
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from gateway.auth.tokens.replicated import ReplicatedList, StoredCopy
from gateway.base.principal import Principal
from gateway.cluster.events import RevocationsChanged
from gateway.cluster.store import Store

BY_TENANT = " by the tenant"
"""Ends `since` in an entry that a tenant's own operator made. Replicas of 0.1.0 would refuse a new field."""

_FIELDS = ("tenant", "user", "client", "token_id")
_target_of = attrgetter(*_FIELDS)


class Revocation(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One entry of the table. It applies to the callers that have all of the values that it names."""

    tenant: str | None = None
    user: str | None = None
    client: str | None = None
    token_id: str | None = None
    since: str = ""
    lifted: bool = False
    changed: int = 0
    """Orders the entries for one target. It is in milliseconds since the epoch, unless `by_tenant`."""

    def __post_init__(self) -> None:
        if not self.target:
            raise ValueError("name a tenant, a user, a client or a token id")
        if "" in self.target.values():
            raise ValueError("a name cannot be empty")
        if self.user and not self.tenant:
            raise ValueError("a user belongs to a tenant: name that too")
        if self.by_tenant:
            datetime.fromisoformat(self.since.removesuffix(BY_TENANT))  # Raises ValueError if it is damaged.

    @property
    def target(self) -> dict[str, str]:
        return {name: value for name in _FIELDS if (value := getattr(self, name)) is not None}

    @property
    def by_tenant(self) -> bool:
        return self.since.endswith(BY_TENANT)

    @property
    def time(self) -> float:
        """When it was made, in seconds since the epoch."""
        if self.by_tenant:
            return datetime.fromisoformat(self.since.removesuffix(BY_TENANT)).timestamp()
        return self.changed / 1000


class RevocationTable:
    """The revocations, indexed so that a check costs one look-up for each combination of fields in use."""

    def __init__(self, entries: tuple[Revocation, ...] = ()) -> None:
        self.entries = entries
        self.in_force = [entry for entry in entries if not entry.lifted]
        self._revoked_until = {
            _target_of(entry): entry.time if entry.lifted else math.inf for entry in entries
        }
        shapes: dict[tuple[str, ...], set[Any]] = {}
        for entry in self.in_force:
            shape = tuple(entry.target)
            shapes.setdefault(shape, set()).add(attrgetter(*shape)(entry))
        self._lookups: list[tuple[Callable[[Principal], Any], set[Any]]] = [
            (attrgetter(*shape), values) for shape, values in shapes.items()
        ]

    def covers(self, caller: Principal) -> bool:
        for values_of, revoked in self._lookups:  # noqa: SIM110 (`any` costs a generator on every call)
            if values_of(caller) in revoked:
                return True
        return False

    def covers_user(self, tenant: str, user: str) -> bool:
        """Whether the user is shut out whichever client and token they use."""
        return self.shut_out_until(tenant, user) == math.inf

    def shut_out_until(self, tenant: str, user: str) -> float:
        """When this user, or their whole tenant, was last let back in. 0 if neither was ever revoked."""
        return max(self._revoked_until.get((tenant, each, None, None), 0) for each in (user, None))


class _StoredRevocations(StoredCopy, frozen=True, kw_only=True):
    """One copy of the revocations, in a file or on Redis."""

    entries: tuple[Revocation, ...] = msgspec.field(default=(), name="revoked")


class Revocations(ReplicatedList[Revocation]):
    """Keeps the table in step with its stored copies."""

    def __init__(self, data_dir: Path, store: Store) -> None:
        self.table = RevocationTable()
        self._events = store.events
        super().__init__("revocations", _StoredRevocations, data_dir, store, undo="revoke --undo")

    def _on_change(self) -> None:
        self.table = RevocationTable(self.entries)
        self._events.emit(RevocationsChanged())
