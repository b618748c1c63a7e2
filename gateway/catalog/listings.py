"""Reading one of a backend's lists, every page of it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.auth.context import CallerContext
from gateway.backends.transports.interface import backend_down, bad_reply
from gateway.base.instance_key import InstanceKey
from gateway.base.meter import Meter
from gateway.base.principal import Principal
from gateway.catalog.items import KINDS, Definitions, Item, ItemMaker, report_withheld
from gateway.protocol.apps import page_of
from gateway.protocol.errors import METHOD_NOT_FOUND, Failure, RpcError
from gateway.protocol.messages import Json, encode, object_at
from gateway.protocol.skills import skills_offer
from gateway.workers.pacing import free_gradually, paced
from gateway.workers.pool import workers
from gateway.workers.unparsed import whole

SERVER = "server"
"""The kind of listing that holds a backend's capabilities and instructions."""

DATA_KINDS = ("resources", "skills")
"""The lists that describe a backend's data, which any call may change."""

MAX_PAGES = 1000
MAX_ITEMS = 20_000
MAX_CURSOR_LENGTH = 2**18
READ_SECONDS = 30
FRESH_SECONDS = 300
MANY_ITEMS = 1000
BYTES_PER_LISTED = 32
"""What a list spends on an item that it shares with others."""

ReadPage = Callable[[CallerContext, InstanceKey, str, Json], Awaitable[Json]]


@dataclass(slots=True, weakref_slot=True)
class Listing:
    """One whole list of one backend."""

    items: dict[str, Item] = field(default_factory=dict)
    """By the name that clients see."""
    capabilities: Json = field(default_factory=dict)
    instructions: str = ""
    ttl_ms: int = 0
    """The backend's own hint."""
    fresh_for: float = FRESH_SECONDS
    is_restored: bool = False
    """Whether it was saved before the gateway started, and only stands in until the backend has answered."""

    tools_with_pages: list[Item] = field(default_factory=list)
    largest_size: int = 0
    """That of its largest definition, in bytes."""

    def __del__(self) -> None:
        if len(self.items) > MANY_ITEMS:
            free_gradually(list(self.items.values()))

    def declares(self, kind: str) -> bool:
        """Whether the backend says that it has things of this kind."""
        if kind == "skills":
            return skills_offer(self.capabilities) is not None
        return kind != SERVER and KINDS[kind].capability in self.capabilities

    def lacks(self, kind: str) -> bool:
        return not self.items and self.declares(kind)


class _Page(NamedTuple):
    """What the reader needs of one page of a list."""

    definitions: Definitions
    cursor: str | None
    ttl_ms: int | None

    @classmethod
    def of(cls, result: Json, kind: str) -> "_Page":
        """A job for `workers.run_if_slow`."""
        page = whole(result)
        definitions, cursor, hint = page.get(kind, False), page.get("nextCursor"), page.get("ttlMs")
        if definitions is None:  # Go writes an empty list so.
            definitions = []
        if not isinstance(definitions, list):
            raise bad_reply(f"a list with no `{kind}` in it")
        if isinstance(cursor, str) and len(cursor) > MAX_CURSOR_LENGTH:
            raise bad_reply(f"a list with a cursor of more than {MAX_CURSOR_LENGTH} characters")
        return cls(
            Definitions.of(definitions[: MAX_ITEMS + 1]),  # One too many shows that there are too many.
            cursor if isinstance(cursor, str) else None,
            hint if hint is None or type(hint) is int else 0,
        )


class ListReader:
    """Reads the lists of one backend, within the bounds on their size and time."""

    def __init__(self, backend: str, prefix: str, max_size: int, read_page: ReadPage) -> None:
        self._backend = backend
        self.held = Meter()
        """The size of all that was read and is still kept."""
        self._maker = ItemMaker(backend, prefix, self.held)
        self.max_size = max_size
        self._read_page = read_page

    async def read(self, context: CallerContext, kind: str, source: InstanceKey) -> Listing:
        server = await self._read_page(context, source, "server/discover", {})
        listing = Listing({}, server["capabilities"], server["instructions"] if kind == SERVER else "")
        self.held.add(listing, len(encode(listing.capabilities)) + len(listing.instructions))
        if not listing.declares(kind):
            return listing
        try:
            async with asyncio.timeout(min(READ_SECONDS, context.limits.timeout)):
                hint = await self._read_pages(context, kind, source, listing)
        except TimeoutError:
            raise backend_down("the list took too long") from None
        except RpcError as error:
            if error.code != METHOD_NOT_FOUND:
                raise
            return listing
        self.held.add(listing, len(listing.items) * BYTES_PER_LISTED)
        announces = object_at(listing.capabilities, KINDS[kind].capability).get("listChanged")
        if hint and hint > 0:
            listing.ttl_ms, listing.fresh_for = hint, min(hint, FRESH_SECONDS * 1000) / 1000
        # Resources are data, and many servers that promise to announce a change in them do not.
        elif kind in DATA_KINDS or (hint is not None and not announces):
            listing.fresh_for = 0
        return listing

    async def restore(
        self, caller: Principal, kind: str, capabilities: Json, instructions: str, definitions: Definitions
    ) -> Listing:
        listing = Listing({}, capabilities, instructions, is_restored=True)
        await self._add_items(caller, listing, kind, definitions)
        return listing

    async def _read_pages(
        self, context: CallerContext, kind: str, source: InstanceKey, listing: Listing
    ) -> int | None:
        """Returns the backend's `ttlMs`."""
        params: Json = {}
        size, hint = 0, None
        cursors_sent: set[str] = set()
        pages_seen: set[int] = set()
        may_have_ended = False
        for _ in range(MAX_PAGES):
            try:
                result = await self._read_page(context, source, KINDS[kind].method, params)
            except RpcError as error:
                if may_have_ended and not isinstance(error, Failure):
                    return hint
                raise
            definitions, cursor, hint = await workers.run_if_slow(context.caller, _Page.of, result, kind)
            del result  # It may be large, and keeps its room among the bytes in flight.
            digest = hash(tuple(definitions.digests))
            if may_have_ended and (not definitions.sizes or digest in pages_seen):
                return hint
            pages_seen.add(digest)
            size += len(definitions.text) + len(str(cursor))
            if size > self.max_size or len(listing.items) + len(definitions.sizes) > MAX_ITEMS:
                break
            await self._add_items(context.caller, listing, kind, definitions)
            if cursor is None:
                return hint
            # Some servers end a list with an empty cursor, or with the last one again. For others, both lead
            # to a further page. So the page is asked for, and the list ends if that brings nothing new.
            may_have_ended = cursor == "" or cursor in cursors_sent
            cursors_sent.add(cursor)
            params = {"cursor": cursor}
        raise bad_reply(f"a list of more than {MAX_PAGES} pages, {MAX_ITEMS} items or {self.max_size} bytes")

    async def _add_items(
        self, caller: Principal, listing: Listing, kind: str, definitions: Definitions
    ) -> None:
        async for text, digest in paced(caller, definitions.with_digests()):
            item = await self._maker.make(caller, kind, text, digest)
            if item is None:
                continue
            listing.largest_size = max(listing.largest_size, len(text))
            if listing.items.setdefault(item.public, item) is not item:
                report_withheld(self._backend, item.name, "collision", "its name is listed twice")
            elif kind == "tools" and page_of(item.listed):
                listing.tools_with_pages.append(item)
