"""A backend's lists, cached so that connecting and listing start no instance for each user."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from gateway.auth.context import CallerContext
from gateway.backends.pool import InstancePool
from gateway.backends.transports.interface import backend_down
from gateway.base.cache import Cache
from gateway.base.instance_key import InstanceKey
from gateway.base.principal import Principal
from gateway.base.tasks import FAILURES, spawn
from gateway.catalog.items import KINDS
from gateway.catalog.listings import DATA_KINDS, READ_SECONDS, SERVER, Listing, ListReader
from gateway.catalog.saved import SAVED_KINDS, SavedLists, read_saved_list
from gateway.config.credential_rights import credential_rights
from gateway.protocol.errors import Failure, RpcError
from gateway.protocol.messages import LIST_KINDS, Json, ListKind
from gateway.workers.pool import workers

log = logging.getLogger(__name__)

MAX_CATALOGS = 20_000
MAX_CREDENTIALS = 8
"""How many of one user's differing tokens have lists of their own at a time."""
MAX_SIZE_IN_LISTS = 4
"""All of one backend's cached lists together may be as large as this many of the largest."""
STOPPED_FRESH_SECONDS = 3600
"""A child that is not running changes nothing, and costs a start to ask."""
RETRY_SECONDS = 0.5
KEEP_SECONDS = 7 * 86400
RESTORE_SECONDS = 1
"""A store that is slow must not keep the backend itself from being asked."""
WARM_UP_SECONDS = 6
"""Some servers answer at once, but register their tools a little later and tell nobody."""
ROOM_SECONDS = 15
"""How long a list that is not known waits for room for a spare instance."""
POLL_SECONDS = 0.25


@dataclass(slots=True)
class CachedList:
    """The state of one list: what is known of it, and whether it is being read."""

    listing: Listing | None = None
    """The last that could be read."""
    failure: Failure | None = None
    read_at: float = 0
    first_read_at: float = 0
    changed: bool = False
    reading: asyncio.Task[Listing | None] | None = None
    joined_by: CallerContext | None = None
    """A client that has begun to wait for a first read that is already under way."""
    awaited_since: float = 0
    """When clients began to wait for it. A backend that stays slow does not get a new timeout each time."""
    missed: bool = False
    """A client has been sent a list without this part."""

    @property
    def must_be_read(self) -> bool:
        """Whether a call has to wait for this list: it has changed, or reading it was never tried."""
        if self.listing is None:
            return self.changed or not (self.failure or self.missed)
        # The backend may have been upgraded, and pins must be checked against what it has now.
        return self.changed or self.listing.is_restored

    def hold(self) -> Callable[[], Listing | None]:
        """Returns a function that gives the latest list, even if the cache has evicted it meanwhile."""
        known, reading = self.listing, self.reading

        def latest() -> Listing | None:
            read = reading and reading.done() and not (reading.cancelled() or reading.exception())
            return self.listing or (reading.result() if reading and read else None) or known

        return latest


class ListSet:
    """The lists of one tenant, user or instance, kept apart for each credential that reads them."""

    __slots__ = ("_by_rights", "kinds", "volatile")

    def __init__(self, kinds: Iterable[str] = ()) -> None:
        self.kinds = set(kinds)
        self.volatile: set[str] = set()
        """The kinds that an instance in use has changed, so that the change ends with that instance."""
        self._by_rights: dict[str, dict[str, CachedList]] = {}

    def entry(self, kind: str, rights: str) -> CachedList:
        entries = self._by_rights.get(rights)
        if entries is None:
            if len(self._by_rights) >= MAX_CREDENTIALS:
                del self._by_rights[next(iter(self._by_rights))]
            entries = self._by_rights[rights] = {}
        if kind not in entries:
            entries[kind] = CachedList()
        return entries[kind]

    def entries(self, kinds: Iterable[str]) -> list[CachedList]:
        """Those of every credential."""
        return [each[kind] for kind in kinds for each in self._by_rights.values() if kind in each]

    def mark_changed(self, kinds: Iterable[str]) -> None:
        for entry in self.entries(kinds):
            entry.changed = True


class ListCache:
    """The cached lists of one backend.

    All callers share their lists, unless the backend is told the tenant or the user. Once an instance that
    serves only some of them reports a change, it gets a list of its own, which is dropped when it stops.
    """

    def __init__(
        self,
        pool: InstancePool,
        reader: ListReader,
        announce: Callable[[InstanceKey, ListKind], None],
        saved: SavedLists | None,
    ) -> None:
        self._saved = saved
        self._pool = pool
        self._reader = reader
        self._announce = announce
        self._common: Cache[tuple[str, str], ListSet] = Cache(MAX_CATALOGS)
        self._personal: Cache[InstanceKey, ListSet] = Cache(MAX_CATALOGS)
        """The lists of single instances, where these differ from the common ones."""
        self._used: Cache[InstanceKey, bool] = Cache(MAX_CATALOGS)

    def entry(self, caller: Principal, kind: str, instance_key: InstanceKey) -> CachedList:
        """`instance_key` is that of the caller's own instance."""
        lists = self._personal_lists(instance_key, kind) or self._common_lists(caller)
        settings = self._pool.settings
        return lists.entry(kind, credential_rights(settings, caller) if settings.auth else "")

    def _personal_lists(self, instance_key: InstanceKey, kind: str) -> ListSet | None:
        lists = self._personal.get(instance_key)
        return lists if lists and kind in lists.kinds else None

    def _common_lists(self, caller: Principal) -> ListSet:
        if self._pool.lists_alike_for_all:
            key = ("", "")
        else:
            key = (caller.tenant, caller.user if self._pool.tells_users_apart else "")
        lists = self._common.get(key)
        if lists is None:
            lists = ListSet((SERVER, *KINDS))
            self._common.put(key, lists, KEEP_SECONDS)
        return lists

    def refresh(self, context: CallerContext, kind: str, instance_key: InstanceKey) -> CachedList:
        """Begins to read the list again, unless it is fresh."""
        entry = self.entry(context.caller, kind, instance_key)
        personal = self._personal_lists(instance_key, kind) is not None
        source = instance_key if personal else self._pool.listing_key_for(context.caller)
        if entry.reading and context.caller.tenant and not entry.read_at:
            entry.joined_by = context
        if entry.reading is None and not self._is_fresh(entry, kind, source, personal):
            # A new child is asked for everything at once, before it is handed to a user or stopped.
            wanted = {kind: entry}
            if self._pool.settings.command and not personal and not entry.read_at:
                lists = self._common_lists(context.caller)
                rights = credential_rights(self._pool.settings, context.caller)
                wanted = {name: lists.entry(name, rights) for name in (SERVER, *KINDS)}
            for name, each in wanted.items():
                if each.reading is None:
                    each.awaited_since = each.awaited_since or time.monotonic()
                    together = [*wanted.values()]
                    each.reading = spawn(self._update(each, context, name, source, together, personal))
        return entry

    def _is_fresh(self, entry: CachedList, kind: str, source: InstanceKey, personal: bool) -> bool:
        age = time.monotonic() - entry.read_at
        if entry.failure or entry.listing is None:
            return bool(entry.failure) and age < RETRY_SECONDS
        stopped = (
            self._pool.settings.command
            and not personal
            and not (self._pool.is_running(source) or self._used.get(source))
        )
        fresh_for = entry.listing.fresh_for
        if stopped:
            fresh_for = STOPPED_FRESH_SECONDS
        elif entry.listing.lacks(kind):
            # It may yet be filled. It is trusted for as long again as it has been known.
            fresh_for = min(fresh_for, max(1, entry.read_at - entry.first_read_at))
        return not entry.changed and age < fresh_for

    async def _update(
        self,
        entry: CachedList,
        context: CallerContext,
        kind: str,
        source: InstanceKey,
        together: list[CachedList],
        personal: bool,
    ) -> Listing | None:
        began = time.monotonic()
        # What a backend lists for one user is never written down.
        saved = self._saved if kind in SAVED_KINDS and not (personal or source.user) else None
        try:
            if saved and not entry.read_at:
                await self._restore(saved, entry, context.caller, kind, source)
            before = entry.listing
            for _ in range(3):
                entry.listing, entry.failure = await self._read(entry, context, kind, source), None
                if not entry.changed:
                    break
            if saved and entry.listing and _differs(entry.listing, before):
                spawn(saved.save(self._pool.name, self._pool.settings, source.tenant, kind, entry.listing))
        except RpcError as error:
            error.drop_traceback()
            if error.reason == "instances" and not context.caller.tenant:
                # No client has asked yet. One that does may evict an instance, which this read may not.
                entry.awaited_since = 0
                return entry.listing
            self._note_failure(entry, kind, error)
        finally:
            entry.reading = entry.joined_by = None
        entry.read_at = time.monotonic()
        entry.first_read_at = entry.first_read_at or entry.read_at
        listing = entry.listing
        self._make_room()
        # After a slow failure, lists do not wait for the next attempt.
        if not entry.failure or entry.read_at - began < 1:
            entry.awaited_since = 0
        if entry.missed and not entry.failure and kind != SERVER:
            entry.missed = False
            self._announce(InstanceKey(source.tenant, source.user), KINDS[kind].capability)
        if others := [each.reading for each in together if each.reading]:
            await asyncio.wait(others, timeout=0.25)
        return listing

    async def _restore(
        self, saved: SavedLists, entry: CachedList, caller: Principal, kind: str, source: InstanceKey
    ) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(RESTORE_SECONDS):
                text = await saved.load(self._pool.name, self._pool.settings, source.tenant, kind)
            if text and (found := await workers.run_if_slow(caller, read_saved_list, text)):
                entry.listing = await self._reader.restore(caller, kind, *found)

    def _may_be_warming_up(self, entry: CachedList, source: InstanceKey) -> bool:
        """Whether an empty list would be doubtful: the backend is new, or has lost its tools unannounced."""
        if entry.listing is None or entry.listing.is_restored or not self._pool.is_running(source):
            return True
        return bool(entry.listing.items) and not entry.changed

    async def _read(
        self, entry: CachedList, context: CallerContext, kind: str, source: InstanceKey
    ) -> Listing:
        """Raises only RpcError, and always ends, so that no list is "still starting" for ever."""
        # The reader times the pages. Before them come up to two starts, of which one finds the era.
        seconds = 2 * self._pool.settings.start_timeout + 2 * READ_SECONDS
        may_be_warming_up = kind == "tools" and self._may_be_warming_up(entry, source)
        entry.changed = False
        try:
            async with asyncio.timeout(seconds):
                listing = await self._read_when_there_is_room(entry, context, kind, source)
                give_up_at = time.monotonic() + WARM_UP_SECONDS
                while may_be_warming_up and listing.lacks(kind) and time.monotonic() < give_up_at:
                    await asyncio.sleep(POLL_SECONDS)
                    listing = await self._reader.read(context, kind, source)
                return listing
        except RpcError:
            raise
        except TimeoutError:
            raise backend_down("the list took too long") from None
        except Exception as error:
            FAILURES.labels("catalog").inc()
            log.exception("backend %s: reading its %s list failed unexpectedly", self._pool.name, kind)
            message = "The gateway could not read the backend's list. Its log says why."
            raise Failure("internal", message, detail=type(error).__name__) from None

    async def _read_when_there_is_room(
        self, entry: CachedList, context: CallerContext, kind: str, source: InstanceKey
    ) -> Listing:
        """With more backends than room for children, they take turns, so that no list lacks any."""
        give_up_at = time.monotonic() + ROOM_SECONDS
        while source.is_spare and not entry.listing and time.monotonic() < give_up_at:
            try:
                return await self._reader.read(context, kind, source)
            except Failure as failure:
                if not context.caller.tenant and entry.joined_by:
                    context = entry.joined_by  # A client is now waiting for what was being read ahead.
                if failure.reason != "instances" or not context.caller.tenant:
                    raise
            await asyncio.sleep(POLL_SECONDS)
        return await self._reader.read(context, kind, source)

    def _make_room(self) -> None:
        """Evicts the lists that were read longest ago. It frees more than it must, so that this is rare."""
        held, largest = self._reader.held, self._reader.max_size
        if held.size > MAX_SIZE_IN_LISTS * largest:
            tables = (*self._common.values(), *self._personal.values())
            entries = [entry for table in tables for entry in table.entries(table.kinds) if entry.listing]
            for entry in sorted(entries, key=lambda entry: entry.read_at)[:-1]:
                if held.size > (MAX_SIZE_IN_LISTS - 1) * largest:
                    entry.listing = None

    def _note_failure(self, entry: CachedList, kind: str, error: RpcError) -> None:
        if error.reason == "instances" and entry.listing:
            # The backend is well, and others' calls must not take its tools from the list.
            entry.changed, entry.failure = True, None
            return
        failure = error if isinstance(error, Failure) else backend_down(f"error {error.code} for a list")
        if not entry.failure:
            log.warning(
                "backend %s: no %s list: %s", self._pool.name, kind, failure.detail or failure.message
            )
        entry.failure = failure.as_failure()

    def note_change(self, instance_key: InstanceKey, change: str) -> list[ListKind]:
        """Takes note of what an instance reports. Returns the lists of which clients should be told."""
        personal = self._serves_only_some(instance_key)
        if change == "used":
            self._used.put(instance_key, True, KEEP_SECONDS)
            if personal:
                for kind in DATA_KINDS:
                    self._add_personal_kind(instance_key, kind)
            return []
        if change == "stopped":
            return self._stopped(instance_key, personal)
        kinds = [kind for kind in KINDS if KINDS[kind].capability == change]
        if personal:
            for kind in kinds:
                self._add_personal_kind(instance_key, kind)
        for lists in self._lists_of(instance_key, personal):
            lists.mark_changed(kinds)
            if self._used.get(instance_key):
                lists.volatile.update(kinds)
            else:
                lists.volatile.difference_update(kinds)
        return [kind for kind in LIST_KINDS if kind == change]

    def _serves_only_some(self, instance_key: InstanceKey) -> bool:
        """Whether the instance serves fewer callers than share its common lists."""
        if instance_key.user:
            return bool(instance_key.client_session) or not self._pool.tells_users_apart
        return bool(instance_key.tenant) and self._pool.lists_alike_for_all

    def _stopped(self, instance_key: InstanceKey, personal: bool) -> list[ListKind]:
        volatile: set[str] = set()
        for lists in self._lists_of(instance_key, personal):
            lists.mark_changed(lists.volatile)
            volatile |= lists.volatile
            lists.volatile.clear()
        self._personal.discard(instance_key)
        self._used.discard(instance_key)
        return sorted({KINDS[kind].capability for kind in volatile}) if personal else []

    def known_tools(self, tenant: str | None) -> list[Json] | None:
        """Returns the definitions that were last listed to a tenant, or to any. None if there is no list."""
        sets = [
            lists for (owner, _), lists in self._common.items() if tenant is None or owner in ("", tenant)
        ]
        listings = [entry.listing for lists in sets for entry in lists.entries(["tools"]) if entry.listing]
        # Equal definitions are one item.
        items = dict.fromkeys(item for listing in listings for item in listing.items.values())
        return [item.definition for item in items] if listings else None

    def forget_user(self, tenant: str, user: str) -> None:
        self._common.discard((tenant, user))
        for instance_key, _ in self._personal.items():
            if (instance_key.tenant, instance_key.user) == (tenant, user):
                self._personal.discard(instance_key)

    def invalidate_remote_lists(self) -> None:
        """Marks the lists of instances on other replicas as changed, since reports may have been missed."""
        for instance_key, _ in self._used.items():
            if not self._pool.is_running(instance_key):
                for lists in self._lists_of(instance_key, self._personal.get(instance_key) is not None):
                    lists.mark_changed(lists.kinds)

    def reports(self) -> list[tuple[InstanceKey, str]]:
        """What running instances have reported, for a replica that has not heard it."""
        used = [(instance_key, "used") for instance_key, _ in self._used.items()]
        return used + [
            (instance_key, KINDS[kind].capability)
            for instance_key, _ in used
            for lists in self._lists_of(instance_key, personal=True)
            for kind in lists.volatile
        ]

    def _add_personal_kind(self, instance_key: InstanceKey, kind: str) -> None:
        lists = self._personal.get(instance_key) or ListSet()
        lists.kinds.add(kind)
        self._personal.put(instance_key, lists, KEEP_SECONDS)

    def _lists_of(self, instance_key: InstanceKey, personal: bool) -> list[ListSet]:
        if personal:
            tables = [self._personal.get(instance_key)]
        elif instance_key.tenant:
            tables = [self._common.get((instance_key.tenant, instance_key.user))]
        else:
            tables = [*self._common.values()]
        return [table for table in tables if table]


def _differs(listing: Listing, before: Listing | None) -> bool:
    """Whether a list has to be saved. One that was restored is saved anew, so that it does not expire."""
    if before is None or before.is_restored:
        return True
    # Equal definitions are the same Item, so this compares no JSON.
    return listing.items != before.items or listing.instructions != before.instructions
