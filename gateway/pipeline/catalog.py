"""A backend's lists, cached so that connecting and listing start no instance for each user."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from gateway.backends.backend import Backend
from gateway.backends.call import Owner
from gateway.backends.transport import backend_down, bad_reply
from gateway.base.cache import Cache
from gateway.base.tasks import spawn
from gateway.pipeline.items import KINDS, Item, ItemMaker, report_withheld
from gateway.pipeline.request import Request
from gateway.protocol.errors import METHOD_NOT_FOUND, Failure, RpcError
from gateway.protocol.messages import Json, encode, object_at

log = logging.getLogger(__name__)

SERVER = "server"
"""The kind of listing that holds a backend's capabilities and instructions."""

MAX_PAGES = 1000
MAX_ITEMS = 20_000
MAX_CATALOGS = 20_000
READ_SECONDS = 30
FRESH_SECONDS = 300
STOPPED_FRESH_SECONDS = 3600
"""A child that is not running changes nothing, and costs a start to ask."""
RETRY_SECONDS = 0.5


@dataclass(slots=True)
class Listing:
    items: dict[str, Item] = field(default_factory=dict)
    """By the name that clients see."""
    capabilities: Json = field(default_factory=dict)
    instructions: str = ""
    ttl_ms: int = 0
    """The backend's own hint."""
    fresh_for: float = FRESH_SECONDS


@dataclass(slots=True)
class Entry:
    listing: Listing | None = None
    """The last that could be read."""
    failure: Failure | None = None
    read_at: float = 0
    changed: bool = False
    volatile: bool = False
    """Changed by an instance in use, so the change ends with that instance."""
    reading: asyncio.Task[None] | None = None
    awaited_since: float = 0
    missed: bool = False
    """A client has been sent a list without this part."""


Ask = Callable[[Request, Owner, str, Json], Awaitable[Json]]


class Catalog:
    def __init__(
        self, backend: Backend, prefix: str, max_size: int, ask: Ask, announce: Callable[[Owner, str], None]
    ) -> None:
        self._backend = backend
        self._maker = ItemMaker(backend.name, prefix)
        self._max_size = max_size
        self._ask = ask
        self._announce = announce
        self._common: Cache[tuple[str, str], dict[str, Entry]] = Cache(MAX_CATALOGS)
        self._personal: Cache[Owner, dict[str, Entry]] = Cache(MAX_CATALOGS)
        """The lists of single instances, where these differ from the common ones."""
        self._used: Cache[Owner, bool] = Cache(MAX_CATALOGS)

    def entry(self, request: Request, kind: str, owner: Owner) -> Entry:
        """`owner` is that of the caller's own instance."""
        personal = self._personal.get(owner)
        if personal and kind in personal:
            return personal[kind]
        return self._common_entries(request)[kind]

    def _common_entries(self, request: Request) -> dict[str, Entry]:
        key = (request.caller.tenant, request.caller.user if self._backend.tells_users_apart else "")
        entries = self._common.get(key)
        if entries is None:
            entries = {kind: Entry() for kind in (SERVER, *KINDS)}
            self._common.put(key, entries, 7 * 86400)
        return entries

    def refresh(self, request: Request, kind: str, owner: Owner) -> Entry:
        """Begins to read the list again, unless it is fresh."""
        entry = self.entry(request, kind, owner)
        personal = kind in (self._personal.get(owner) or ())
        source = owner if personal else self._backend.lister_of(request.caller)
        if entry.reading is None and not self._is_fresh(entry, source, personal):
            # A new child is asked for everything at once, before it is handed to a user or stopped.
            first = self._backend.settings.command and not personal and not entry.read_at
            wanted = self._common_entries(request) if first else {kind: entry}
            for name, each in wanted.items():
                if each.reading is None:
                    each.awaited_since = each.awaited_since or time.monotonic()
                    each.reading = spawn(self._update(each, request, name, source, [*wanted.values()]))
        return entry

    def _is_fresh(self, entry: Entry, source: Owner, personal: bool) -> bool:
        age = time.monotonic() - entry.read_at
        if entry.failure or entry.listing is None:
            return bool(entry.failure) and age < RETRY_SECONDS
        stopped = (
            self._backend.settings.command
            and not personal
            and not (self._backend.is_running(source) or self._used.get(source))
        )
        return not entry.changed and age < (STOPPED_FRESH_SECONDS if stopped else entry.listing.fresh_for)

    async def _update(
        self, entry: Entry, request: Request, kind: str, source: Owner, together: list[Entry]
    ) -> None:
        began = time.monotonic()
        try:
            for _ in range(3):
                entry.changed = False
                entry.listing, entry.failure = await self._read(request, kind, source), None
                if not entry.changed:
                    break
        except RpcError as error:
            failure = error if isinstance(error, Failure) else backend_down(f"error {error.code} for a list")
            if not entry.failure:
                log.warning(
                    "backend %s: no %s list: %s", self._backend.name, kind, failure.detail or failure.message
                )
            entry.failure = failure
        finally:
            entry.read_at, entry.reading = time.monotonic(), None
        # After a slow failure, lists do not wait for the next attempt.
        if not entry.failure or entry.read_at - began < 1:
            entry.awaited_since = 0
        if entry.missed and not entry.failure and kind != SERVER:
            entry.missed = False
            self._announce(Owner(request.caller.tenant, source.user), KINDS[kind][1])
        if others := [each.reading for each in together if each.reading]:
            await asyncio.wait(others, timeout=0.25)

    async def _read(self, request: Request, kind: str, source: Owner) -> Listing:
        server = await self._ask(request, source, "server/discover", {})
        listing = Listing(capabilities=server["capabilities"], instructions=server["instructions"])
        if kind == SERVER or KINDS[kind][1] not in listing.capabilities:
            return listing
        try:
            async with asyncio.timeout(min(READ_SECONDS, request.limits.timeout)):
                hint = await self._read_pages(request, kind, source, listing)
        except TimeoutError:
            raise backend_down("the list took too long") from None
        except RpcError as error:
            if error.code != METHOD_NOT_FOUND:
                raise
            return listing
        announces = object_at(listing.capabilities, KINDS[kind][1]).get("listChanged")
        if type(hint) is int and hint > 0:
            listing.ttl_ms, listing.fresh_for = hint, min(hint, FRESH_SECONDS * 1000) / 1000
        # Resources are data, and many servers that promise to announce a change in them do not.
        elif kind == "resources" or (hint is not None and not announces):
            listing.fresh_for = 0
        return listing

    async def _read_pages(self, request: Request, kind: str, source: Owner, listing: Listing) -> object:
        """Returns the backend's `ttlMs`."""
        params: Json = {}
        size = 0
        for _ in range(MAX_PAGES):
            page = await self._ask(request, source, KINDS[kind][0], params)
            definitions, size = page.get(kind), size + len(encode(page))
            if not isinstance(definitions, list):
                raise bad_reply(f"a list with no `{kind}` in it")
            if size > self._max_size or len(listing.items) + len(definitions) > MAX_ITEMS:
                break
            rested = time.monotonic()
            for definition in definitions:
                item = self._maker.make(kind, definition if isinstance(definition, dict) else {})
                if item and listing.items.setdefault(item.public, item) is not item:
                    report_withheld(self._backend.name, item.name, "collision", "its name is listed twice")
                # Compiling schemas would hold up calls. After a very slow one, they get longer.
                if (worked := time.monotonic() - rested) > 0.002:
                    await asyncio.sleep(worked * 4 if worked > 0.2 else 0)
                    rested = time.monotonic()
            if not isinstance(page.get("nextCursor"), str) or not page["nextCursor"]:
                return page.get("ttlMs")
            params = {"cursor": page["nextCursor"]}
        raise bad_reply(f"a list of more than {MAX_PAGES} pages, {MAX_ITEMS} items or {self._max_size} bytes")

    def changed(self, owner: Owner, change: str) -> list[str]:
        """Takes note of what an instance reports. Returns the lists of which clients should be told."""
        personal = bool(owner.user and (owner.session or not self._backend.tells_users_apart))
        if change == "used":
            self._used.put(owner, True, 7 * 86400)
            if personal:
                self._personal_entry(owner, "resources")  # Its calls may make some, unannounced.
            return []
        if change == "stopped":
            volatile = [(kind, entry) for kind, entry in self._entries_of(owner, personal) if entry.volatile]
            for _, entry in volatile:
                entry.changed, entry.volatile = True, False
            self._personal.discard(owner)
            self._used.discard(owner)
            return sorted({KINDS[kind][1] for kind, _ in volatile}) if personal else []
        kinds = [kind for kind, (_, capability, _) in KINDS.items() if capability == change]
        for kind in kinds if personal else ():
            self._personal_entry(owner, kind)
        for kind, entry in self._entries_of(owner, personal):
            if kind in kinds:
                entry.changed, entry.volatile = True, bool(self._used.get(owner))
        return [change]

    def forget(self, tenant: str, user: str) -> None:
        self._common.discard((tenant, user))
        for owner, _ in self._personal.items():
            if (owner.tenant, owner.user) == (tenant, user):
                self._personal.discard(owner)

    def doubt(self) -> None:
        """Reports may have been missed, so what came from an instance in use is read again."""
        for owner, _ in self._used.items():
            for _, entry in self._entries_of(owner, self._personal.get(owner) is not None):
                entry.changed |= not self._backend.is_running(owner)

    def reports(self) -> list[tuple[Owner, str]]:
        """What running instances have reported, for a replica that has not heard it."""
        used = [(owner, "used") for owner, _ in self._used.items()]
        return used + [
            (owner, KINDS[kind][1])
            for owner, _ in used
            for kind, entry in (self._personal.get(owner) or {}).items()
            if entry.volatile
        ]

    def _personal_entry(self, owner: Owner, kind: str) -> None:
        entries = self._personal.get(owner) or {}
        entries.setdefault(kind, Entry())
        self._personal.put(owner, entries, 7 * 86400)

    def _entries_of(self, owner: Owner, personal: bool) -> list[tuple[str, Entry]]:
        if personal:
            tables = [self._personal.get(owner)]
        else:
            tables = (
                [self._common.get((owner.tenant, owner.user))] if owner.tenant else [*self._common.values()]
            )
        return [pair for table in tables if table for pair in table.items()]
