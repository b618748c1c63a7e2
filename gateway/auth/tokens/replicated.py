"""A list whose loss would switch a guard off, such as the revocations, and the copies that keep it.

Each data folder has two copies, and Redis has one. Of two entries for one target the later counts, and an
undo is an entry too. So copies can be merged in any order, and an old or missing one does no harm.

An entry by the operator of one tenant must never overrule one by an operator of all tenants, even one that is
still on its way from another replica. So it is not dated by the clock. It counts as made a millisecond after
the entry that it replaces.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from gateway.auth.tokens.stored import StoredFile, Versioned
from gateway.base.files import LAST_GOOD, is_temporary
from gateway.cluster.store import Store, StoreDown
from gateway.config.reader import ConfigError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25


class ReplicatedEntry(Protocol):
    """What the list needs of an entry, which must also be a frozen Struct."""

    @property
    def target(self) -> dict[str, str]: ...

    @property
    def since(self) -> str: ...

    @property
    def lifted(self) -> bool: ...

    @property
    def changed(self) -> int: ...

    @property
    def by_tenant(self) -> bool: ...


E = TypeVar("E", bound=ReplicatedEntry)


class NotTheTenants(Exception):
    """The operator of one tenant has tried to replace what an operator of all tenants has put in force."""


class StoredCopy(Versioned, frozen=True, kw_only=True):
    """One copy of a list, in a file or on Redis. A subclass gives the type and the name of `entries`."""

    entries: tuple[Any, ...] = ()
    shared: bool = False
    """Whether it has ever been merged with the one on Redis."""


class ReplicatedList(Generic[E]):
    """Keeps `entries` in step with the stored copies.

    It raises ConfigError for a copy that is damaged or cannot be written. The entries then stay as they are.
    """

    def __init__(
        self, name: str, stored_as: type[StoredCopy], data_dir: Path, store: Store, undo: str
    ) -> None:
        """`name` is a plural, and names the files and the table on Redis. `undo` is a command's name."""
        self.entries: tuple[E, ...] = ()
        self._name = name
        self._format = stored_as
        self._undo = undo
        path, backup = data_dir / f"{name}.json", data_dir / LAST_GOOD / f"{name}.json"
        advice = "Mend it, or delete it if {} is whole"
        self._file = StoredFile(path, stored_as(version=1), advice.format(backup))
        self._backup = StoredFile(backup, stored_as(version=1), advice.format(path))
        self._last_read: dict[Path, StoredCopy] = {}
        self._redis = store.table(name)
        self._text: bytes | None = None
        self._on_redis: tuple[E, ...] = ()
        self._shared = False
        self._saved: tuple[object, ...] = ()
        self.known = self._redis is None
        """False on a new replica, until it has heard from Redis."""
        self.behind = False
        """True while the file has changed and cannot be read for a temporary reason."""
        self.read_file()

    def _on_change(self) -> None:
        """Called when `entries` has changed."""
        raise NotImplementedError

    def read_file(self) -> None:
        """Adds what the files hold to the entries. Nothing is lifted by being absent from them."""
        # The backup is written last and read first, so it is ahead only if the main file has lost entries.
        try:
            self._read(self._backup)
        finally:
            try:
                self._read(self._file)
                self.behind = False
            except ConfigError as error:
                self.behind = is_temporary(error)
                raise

    def follow_file(self) -> None:
        """Takes up changes to the files, and writes back whatever they have lost."""
        self.read_file()
        self._save()

    def _read(self, file: StoredFile[StoredCopy]) -> None:
        copy = file.read()
        if copy is self._last_read.get(file.path):
            return
        if file is self._file:
            earlier = [entry for each in self._last_read.values() for entry in each.entries]
            if _merged(copy.entries, earlier) != _merged(copy.entries):
                log.error(
                    "%s is missing or has lost entries. They stay in force: only `%s` lifts one",
                    file.path,
                    self._undo,
                )
        self._last_read[file.path] = copy
        self._shared = self._shared or copy.shared
        self.known = self.known or copy.shared
        self._adopt(copy.entries, self.entries)

    def _save(self) -> None:
        """Brings both files up to date with the entries. It writes nothing if they are."""

        def completed(copy: StoredCopy) -> StoredCopy:
            entries = _merged(copy.entries, self.entries)
            return self._format(version=1, entries=entries, shared=copy.shared or self._shared)

        state: tuple[object, ...] = (self.entries, self._shared, self._file.read(), self._backup.read())
        if state == self._saved:
            return
        for file in (self._file, self._backup):
            copy = file.read()
            if completed(copy) != msgspec.structs.replace(copy, entries=_merged(copy.entries)):
                file.update(completed)
                state = ()  # The next call checks what was written.
        self._saved = state

    async def exchange(self) -> None:
        """Brings the copy on Redis and this one up to date with each other. May raise StoreDown."""
        if self._redis is None:
            return
        while True:
            text = await self._redis.get("all", self._text)
            if text != self._text:
                self._text, self._on_redis = text, self._decoded(text)
            if self._on_redis != self.entries:
                self._adopt(self._on_redis, self.entries)
            entries, self.known = self.entries, True
            if self._on_redis == entries or await self._redis.swap(
                "all", text, msgspec.json.encode(self._format(version=1, entries=entries))
            ):
                break
        self._shared = True
        self.follow_file()

    def record(self, entry: E) -> None:
        """Adds an entry to the file. It overrules earlier ones for its target, even if this clock is slow.

        Raises NotTheTenants.
        """

        def change(own: StoredCopy) -> StoredCopy:
            known = _merged(own.entries, self.entries)
            earlier = next((other for other in known if other.target == entry.target), None)
            changed = earlier.changed + 1 if earlier else 0
            if not entry.by_tenant:
                changed = max(changed, int(time.time() * 1000))
            elif earlier and not earlier.lifted and not earlier.by_tenant:
                raise NotTheTenants
            stamped = msgspec.structs.replace(entry, changed=changed)  # type: ignore[type-var]
            return msgspec.structs.replace(own, entries=_merged(known, [stamped]))

        self._file.update(change)
        self.follow_file()

    def _adopt(self, *copies: Iterable[E]) -> None:
        if (entries := _merged(*copies)) != self.entries:
            self.entries = entries
            self._on_change()

    def _decoded(self, text: bytes | None) -> tuple[E, ...]:
        try:
            return msgspec.json.decode(text, type=self._format).entries if text else ()
        except ValueError as error:
            message = f"its {self._name} are damaged, or from a later version: {error}"
            raise ConfigError(Path("Redis"), message) from None


def _merged(*copies: Iterable[E]) -> tuple[E, ...]:
    """Keeps the latest entry for each target, sorted. An entry wins a tie with its undo."""
    ordered = sorted(chain(*copies), key=lambda each: (each.changed, not each.lifted, each.since, str(each)))
    latest: dict[Any, E] = {}
    for entry in ordered:
        target = tuple(entry.target.items())
        latest.pop(target, None)
        latest[target] = entry
    return tuple(latest.values())


async def poll_forever(reload: Callable[[], Awaitable[None] | None]) -> None:
    """Polls, since a folder that replicas share over the network sends no change events."""
    problem = ""
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            if waiting := reload():
                await waiting
            problem = ""
        except StoreDown:
            pass  # The store reports its own outages.
        except ConfigError as error:
            if str(error) != problem:
                log.error("%s; what it last held stays in force", error)
            problem = str(error)
