"""The lists of every backend, read through their caches."""

import asyncio

from gateway.auth.context import CallerContext
from gateway.backends.backend import Backend
from gateway.base.cache import Cache
from gateway.base.instance_key import InstanceKey
from gateway.base.throttle import Throttled
from gateway.catalog.cache import KEEP_SECONDS, CachedList, ListCache
from gateway.catalog.listings import Listing, ListReader
from gateway.catalog.saved import SavedLists
from gateway.cluster.events import AccountReplaced, EventBus, LeasedInstanceChanged, ListChanged
from gateway.protocol.errors import Failure
from gateway.protocol.messages import LIST_KINDS, ListKind
from gateway.protocol.names import MAX_URI_LENGTH
from gateway.protocol.skills import has_skill_scheme

MAX_SKILL_FILES = 20_000
MAX_REMEMBERED_NAMES = 16_384


class BackendCatalog:
    """The lists of one backend. It emits `ListChanged` when clients should read one again."""

    def __init__(
        self, backend: Backend, max_size: int, events: EventBus, saved: SavedLists | None = None
    ) -> None:
        self._saved = saved
        self.backend = backend
        self.name = backend.name
        self._max_size = max_size
        self._events = events
        self._settings = backend.settings
        self._announce = Throttled(self._emit_list_changed)
        self.cache = self._new_cache()
        self.preloading: asyncio.Task[Listing | None] | None = None
        """Set while a spare instance is starting for the lists that are read ahead of need."""
        self._skill_files: Cache[str, bool] = Cache(MAX_SKILL_FILES)
        backend.pool.on_change = self._on_local_change

    def _new_cache(self) -> ListCache:
        reader = ListReader(self.name, self.backend.prefix, self._max_size, self.backend.read_page)
        return ListCache(self.backend.pool, reader, self._announce, self._saved)

    def reconfigure(self) -> None:
        """Drops the cached lists if a reload has changed how they are named, redacted or shared."""
        before, now = self._settings, self.backend.settings
        self._settings = now
        if (now.prefix, now.secrets, now.catalog) == (before.prefix, before.secrets, before.catalog):
            return
        reports = self.cache.reports()
        if now.catalog != before.catalog:
            # What one user's instance has changed in its lists must not be lost, nor shown to others.
            in_use = {instance_key for instance_key, _ in reports}
            reports += [(instance_key, kind) for instance_key in in_use for kind in LIST_KINDS]
        self.cache = self._new_cache()
        for instance_key, change in reports:
            self.cache.note_change(instance_key, change)

    def refresh(self, context: CallerContext, kind: str) -> CachedList:
        """The caller's cached list. If it is not fresh, a task is now reading it again."""
        return self.cache.refresh(context, kind, self.backend.pool.key_for(context.caller, context.session))

    async def listing(self, context: CallerContext, kind: str, timeout: float | None = None) -> Listing:
        """Fresh, if the backend answers in time; else the last one read. Raises Failure if there is none."""
        backend = self.backend
        if backend.accounts:
            await backend.accounts.require(backend.name, backend.settings, context.caller)
        entry = self.refresh(context, kind)
        latest = entry.hold()
        if entry.reading:
            context.audit.begin_list_wait()
            try:
                await asyncio.wait([entry.reading], timeout=timeout)
            finally:
                context.audit.end_list_wait()
        listing = latest()
        if listing and not listing.is_restored:
            return listing
        if entry.failure:
            raise entry.failure.as_failure()
        raise Failure("backend_down", "The backend is still starting. Try again shortly.")

    def note_skill_files(self, uris: list[str]) -> None:
        """A skill may use any scheme, so the files of those that clients have been given are remembered."""
        for uri in uris:
            if not has_skill_scheme(uri) and len(uri) <= MAX_URI_LENGTH:
                self._skill_files.put(uri, True, KEEP_SECONDS)

    def is_skill_file(self, uri: str) -> bool:
        return has_skill_scheme(uri) or bool(self._skill_files.get(uri))

    def note_change(self, instance_key: InstanceKey, change: str) -> None:
        """Takes what an instance has reported, on whichever replica, and tells this replica's clients."""
        session = "" if instance_key.is_spare else instance_key.client_session
        audience = InstanceKey(instance_key.tenant, instance_key.user, session)
        for kind in self.cache.note_change(instance_key, change):
            self._announce(audience, kind)

    def forget_user(self, tenant: str, user: str) -> None:
        self.cache.forget_user(tenant, user)
        for kind in LIST_KINDS:
            self._announce(InstanceKey(tenant, user), kind)

    def _on_local_change(self, instance_key: InstanceKey, change: str) -> None:
        self.note_change(instance_key, change)
        if self.backend.pool.needs_lease(instance_key):
            self._events.emit(
                LeasedInstanceChanged(backend=self.name, instance_key=instance_key, change=change)
            )

    def _emit_list_changed(self, audience: InstanceKey, kind: ListKind) -> None:
        self._events.emit(ListChanged(backend=self.name, audience=audience, kind=kind))


class Catalog:
    """A BackendCatalog for each backend, in the order of the config."""

    def __init__(self, max_list_size: int, events: EventBus, saved: SavedLists | None = None) -> None:
        self._saved = saved
        self.by_backend: dict[str, BackendCatalog] = {}
        self._longest_prefix = 0
        self._by_start_of_name: dict[str, list[BackendCatalog]] = {}
        self._max_list_size = max_list_size
        self._events = events
        events.subscribe(AccountReplaced, self._forget_account)

    def configure(self, backends: dict[str, Backend]) -> None:
        """A backend that a reload has kept keeps its cache."""
        by_backend = {}
        for name, backend in backends.items():
            earlier = self.by_backend.get(name)
            if earlier and earlier.backend is backend:
                earlier.reconfigure()
                by_backend[name] = earlier
            else:
                by_backend[name] = BackendCatalog(backend, self._max_list_size, self._events, self._saved)
        self.by_backend = by_backend
        self._longest_prefix = max((len(backend.prefix) for backend in backends.values()), default=0)
        self._by_start_of_name = {}

    def with_prefix_of(self, name: str) -> list[BackendCatalog]:
        """Returns those whose prefix the name has. It remembers, so that a call does not try them all."""
        start = name[: self._longest_prefix]
        found = self._by_start_of_name.get(start)
        if found is None:
            if len(self._by_start_of_name) >= MAX_REMEMBERED_NAMES:
                self._by_start_of_name.clear()
            found = [each for each in self.by_backend.values() if start.startswith(each.backend.prefix)]
            self._by_start_of_name[start] = found
        return found

    def _forget_account(self, event: AccountReplaced) -> None:
        if catalog := self.by_backend.get(event.backend):
            catalog.forget_user(event.tenant, event.user)
