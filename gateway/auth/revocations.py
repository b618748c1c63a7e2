"""Who is shut out: the table that requests are checked against, and the file that keeps it."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from gateway.auth.stored import StoredFile, Versioned
from gateway.base.principal import Principal

_FIELDS = ("tenant", "user", "client", "token_id")


class Revocation(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Covers the callers that have all of its values."""

    tenant: str | None = None
    user: str | None = None
    client: str | None = None
    token_id: str | None = None
    since: str = ""

    def __post_init__(self) -> None:
        if not self.target:
            raise ValueError("name a tenant, a user, a client or a token id")
        if "" in self.target.values():
            raise ValueError("a name cannot be empty")
        if self.user and not self.tenant:
            raise ValueError("a user belongs to a tenant: name that too")

    @property
    def target(self) -> dict[str, str]:
        return {name: value for name in _FIELDS if (value := getattr(self, name)) is not None}


class RevocationTable:
    """A check costs one look-up for each combination of fields in use, however long the table is."""

    def __init__(self, entries: Iterable[Revocation] = ()) -> None:
        shapes: dict[tuple[str, ...], set[Any]] = {}
        for entry in entries:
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


class _Content(Versioned, frozen=True, kw_only=True):
    revoked: tuple[Revocation, ...] = ()


class RevocationFile:
    def __init__(self, data_dir: Path) -> None:
        self._file = StoredFile(data_dir / "revocations.json", _Content(version=1))

    def entries(self) -> tuple[Revocation, ...]:
        """The same object until they change."""
        return self._file.read().revoked

    def add(self, entry: Revocation) -> None:
        self._replace(entry.target, entry)

    def remove(self, entry: Revocation) -> bool:
        """Whether it was there."""
        found = any(other.target == entry.target for other in self.entries())
        if found:
            self._replace(entry.target)
        return found

    def _replace(self, target: dict[str, str], *entries: Revocation) -> None:
        def change(content: _Content) -> _Content:
            others = (other for other in content.revoked if other.target != target)
            return _Content(version=1, revoked=(*others, *entries))

        self._file.update(change)
